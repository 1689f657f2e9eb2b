"""The derivative of the softmax, for both kernels of the backward pass."""

import triton
import triton.language as tl

NO_WEIGHT = tl.constexpr(3.0e38)  # As an LSE, it gives every token a weight of zero.


@triton.jit
def differentiate_softmax(
    scores: tl.tensor, dweights: tl.tensor, lse: tl.tensor, delta: tl.tensor, scale: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The weights, and the gradient of the scaled scores. `dweights` is the output's gradient times V^T."""
    weights = tl.exp(scores * scale - lse[:, None])
    return weights, weights * (dweights - delta[:, None])
