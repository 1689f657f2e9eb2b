"""The online softmax, and storing its result. `row_max` and `row_sum` are each row's running maximum and sum."""

import triton
import triton.language as tl

from triton_qsa.kernels.common.target import max_of_rows

LOWEST = tl.constexpr(-3.0e38)  # The running maximum starts finite, so that a masked score never meets inf - inf.
TRUSTED = tl.constexpr(2.0**100)  # Beyond this, a row has had no token, or has come near to overflowing.
HEAVIEST = tl.constexpr((127 + 40) << 23)  # The bits of 2^40. Weights with a larger sum need a higher reference.
FP16_LIFT = tl.constexpr(2.0**15)  # Times this, weights from 1 down to e^-20 are all normal numbers in FP16.


@triton.jit
def larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)  # On Ascend, ignoring NaN takes further passes.


@triton.jit
def smaller(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def softmax_step(
    scores: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor, scale: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Adds columns to an online softmax of `scores * scale`, for a positive scale.

    Returns their weights, each row's new maximum and sum, and the factor by which earlier weights shrink.
    """
    new_max = larger(row_max, max_of_rows(scores))
    weights = tl.exp((scores - new_max[:, None]) * scale)
    decay = tl.exp((row_max - new_max) * scale)
    return weights, new_max, row_sum * decay + tl.sum(weights, 1), decay


@triton.jit
def join(
    acc: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor,
    other_acc: tl.tensor, other_max: tl.tensor, other_sum: tl.tensor, scale: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The state of a softmax over the columns of two others."""
    new_max = larger(row_max, other_max)
    share, other_share = tl.exp((row_max - new_max) * scale), tl.exp((other_max - new_max) * scale)
    return acc * share[:, None] + other_acc * other_share[:, None], new_max, row_sum * share + other_sum * other_share


@triton.jit
def outgrown(row_sum: tl.tensor) -> tl.tensor:
    """Whether some rows' weights are too large, or NaN. Ascend would send a scalar float through global memory."""
    return tl.sum(row_sum).to(tl.int32, bitcast=True) & 0x7FFFFFFF > HEAVIEST


@triton.jit
def doubt(row_max: tl.tensor, row_sum: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """What `trustworthy` holds against a row, beside its accumulator."""
    return tl.abs(row_max) + tl.abs(row_max * scale) + row_sum


@triton.jit
def trustworthy(acc: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """False for a row that the plan left out, or that a neighbour's NaN or Inf reached through a weight of zero."""
    return doubt(row_max, row_sum, scale) + tl.abs(tl.sum(acc, 1)) < TRUSTED


@triton.jit
def round_weights(weights: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Weights as the operand of a product with V. For FP16 they must be at most 1, and are lifted."""
    if dtype == tl.float16:
        weights *= FP16_LIFT
    return weights.to(dtype)


@triton.jit
def unlifted(row_sum: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """What a sum of rounded weights times V is divided by."""
    if dtype == tl.float16:
        row_sum *= FP16_LIFT
    return row_sum


@triton.jit
def normalise(acc: tl.tensor, row_sum: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """The output, from the sum of rounded weights times V. With no weight at all, it is zero."""
    return (acc * (1.0 / tl.where(row_sum == 0, 1.0, unlifted(row_sum, dtype)))[:, None]).to(dtype)


@triton.jit
def store_result(
    out: tl.tensor, lse: tl.tensor, acc: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor, heads: tl.tensor
) -> None:
    """Normalises and stores the first `heads` rows of `acc`. With no weight at all, that is zero and -inf.

    A row whose scores all overflowed to LOWEST is NaN.
    """
    row_sum = tl.where((row_max > LOWEST) | (row_sum == 0), row_sum, float("nan"))
    head = tl.arange(0, acc.shape[0])
    d = tl.arange(0, acc.shape[1])
    result = normalise(acc, row_sum, out.dtype.element_ty)
    tl.store(out + head[:, None] * acc.shape[1] + d[None, :], result, head[:, None] < heads)
    tl.store(lse + head, row_max + tl.log(row_sum), head < heads)
