"""The derivative of the softmax, for both kernels of the backward pass.

A delta comes from the rounded output, so it is a little off. The gradients of a head's scores then sum to more than
they should, by its *excess*. Each of them is too large by the excess times its weight.
"""

import triton
import triton.language as tl

NO_WEIGHT = tl.constexpr(3.0e38)  # As an LSE, it gives every token a weight of zero.


@triton.jit
def differentiate_softmax(
    scores: tl.tensor, dweights: tl.tensor, lse: tl.tensor, delta: tl.tensor, scale: tl.tensor
) -> tuple[tl.tensor, ...]:
    """The weights and the gradient of the scaled scores. `dweights` is the output's gradient times V^T.

    After them come each row's sums: of its weights, of those gradients, and of its weights' squares.
    """
    weights = tl.exp(scores * scale - lse[:, None])
    dscores = weights * (dweights - delta[:, None])
    return weights, dscores, tl.sum(weights, 1), tl.sum(dscores, 1), tl.sum(weights * weights, 1)
