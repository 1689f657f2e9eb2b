"""The online softmax, and storing its result. `row_max` and `row_sum` are each row's running maximum and sum."""

import triton
import triton.language as tl

from triton_qsa.kernels.common.target import max_of_rows

LOWEST = tl.constexpr(-3.0e38)  # The running maximum starts finite, so that a masked score never meets inf - inf.
FP16_LIFT = tl.constexpr(2.0**15)  # Times this, weights from 1 down to e^-20 are all normal numbers in FP16.


@triton.jit
def softmax_step(
    scores: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor, scale: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Adds columns to an online softmax of `scores * scale`, for a positive scale.

    Returns their weights, each row's new maximum and sum, and the factor by which earlier weights shrink.
    """
    new_max = tl.maximum(row_max, max_of_rows(scores), propagate_nan=tl.PropagateNan.ALL)
    weights = tl.exp((scores - new_max[:, None]) * scale)
    decay = tl.exp((row_max - new_max) * scale)
    return weights, new_max, row_sum * decay + tl.sum(weights, 1), decay


@triton.jit
def round_weights(weights: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Weights of at most 1, as the operand of a product with V. `normalise` undoes the scaling."""
    if dtype == tl.float16:
        weights *= FP16_LIFT
    return weights.to(dtype)


@triton.jit
def normalise(acc: tl.tensor, row_sum: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """The output, from the sum of rounded weights times V. With no weight at all, it is zero."""
    if dtype == tl.float16:
        row_sum *= FP16_LIFT
    return (acc * (1.0 / tl.where(row_sum == 0, 1.0, row_sum))[:, None]).to(dtype)


@triton.jit
def store_result(
    out: tl.tensor, lse: tl.tensor, acc: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor, heads: tl.tensor
) -> None:
    """Normalises and stores the first `heads` rows of `acc`. With no weight at all, that is zero and -inf."""
    head = tl.arange(0, acc.shape[0])
    d = tl.arange(0, acc.shape[1])
    result = normalise(acc, row_sum, out.dtype.element_ty)
    tl.store(out + head[:, None] * acc.shape[1] + d[None, :], result, head[:, None] < heads)
    tl.store(lse + head, row_max + tl.log(row_sum), head < heads)
