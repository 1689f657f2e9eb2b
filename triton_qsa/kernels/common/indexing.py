"""Steps that several kernels share: integer handling, addressing and the softmax."""

import triton
import triton.language as tl

from triton_qsa.core.sizes import MAX_INDEX
from triton_qsa.kernels.common.target import row_max

HUGE_INDEX = tl.constexpr(MAX_INDEX)  # Past every pool and table that the backend accepts.
LOWEST = tl.constexpr(-3.0e38)  # The running maximum starts finite, so that a masked score never meets inf - inf.
FP16_LIFT = tl.constexpr(2.0**15)  # Times this, weights from 1 down to e^-20 are all normal numbers in FP16.


@triton.jit
def below(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """`a < b` for int32. Ascend orders integers one by one on its scalar unit; a float keeps the sign exactly."""
    return (a - b).to(tl.float32) < 0


@triton.jit
def narrow(index: tl.tensor) -> tl.tensor:
    """A user's int32 or int64 indices as int32, with no int64 arithmetic.

    A negative one becomes -1. One under HUGE_INDEX stays as it is, and any other ends at or just above that.
    """
    size = index.to(tl.float32)
    return tl.where(size < 0, -1, tl.where(size <= HUGE_INDEX, index.to(tl.int32), HUGE_INDEX))


@triton.jit
def shift_right(x: tl.tensor, bits: tl.tensor) -> tl.tensor:
    """`x >> bits`. The 3.2 line marks a vector shift as rounding, so the bits that fall off are cleared first."""
    return (x & -(1 << bits)) >> bits


@triton.jit
def take(values: tl.tensor, index: tl.tensor) -> tl.tensor:
    """`values[index]` for a vector of int32, on chip. Ascend gathers floats only."""
    return tl.gather(values.to(tl.float32, bitcast=True), index, 0).to(tl.int32, bitcast=True)


@triton.jit
def strided(COUNT: tl.constexpr, stride: tl.tensor) -> tl.tensor:
    """Offsets along an axis of a user's tensor, whose stride may be as large as the tensor."""
    return tl.arange(0, COUNT).to(tl.int64) * stride


@triton.jit
def slot_offsets(slots: tl.tensor, page_size: tl.tensor, page_gap: tl.tensor, slot_stride: tl.tensor) -> tl.tensor:
    """Where each slot starts in a cache whose pages lie `page_gap` elements apart. A large pool needs all 64 bits."""
    return slots.to(tl.int64) * slot_stride + (slots // page_size).to(tl.int64) * page_gap


@triton.jit
def softmax_step(
    scores: tl.tensor, peak: tl.tensor, total: tl.tensor, scale: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Adds columns to an online softmax of `scores * scale`, for a positive scale.

    Returns their weights, each row's new maximum and sum, and the factor by which earlier weights shrink.
    """
    new_peak = tl.maximum(peak, row_max(scores), propagate_nan=tl.PropagateNan.ALL)
    weights = tl.exp((scores - new_peak[:, None]) * scale)
    decay = tl.exp((peak - new_peak) * scale)
    return weights, new_peak, total * decay + tl.sum(weights, 1), decay


@triton.jit
def round_weights(weights: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Weights of at most 1, as the operand of a product with V. `normalise` undoes the scaling."""
    if dtype == tl.float16:
        weights *= FP16_LIFT
    return weights.to(dtype)


@triton.jit
def normalise(acc: tl.tensor, total: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """The output, from the sum of rounded weights times V. With no weight at all, it is zero."""
    if dtype == tl.float16:
        total *= FP16_LIFT
    return (acc * (1.0 / tl.where(total == 0, 1.0, total))[:, None]).to(dtype)


@triton.jit
def store_result(
    out: tl.tensor, lse: tl.tensor, acc: tl.tensor, peak: tl.tensor, total: tl.tensor, heads: tl.tensor
) -> None:
    """Normalises and stores the first `heads` rows of `acc`. With no weight at all, that is zero and -inf."""
    head = tl.arange(0, acc.shape[0])
    d = tl.arange(0, acc.shape[1])
    result = normalise(acc, total, out.dtype.element_ty)
    tl.store(out + head[:, None] * acc.shape[1] + d[None, :], result, head[:, None] < heads)
    tl.store(lse + head, peak + tl.log(total), head < heads)
