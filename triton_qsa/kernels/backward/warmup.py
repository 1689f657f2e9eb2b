"""Small calls that reach every specialisation of the backward pass's kernels for a head shape."""

from collections.abc import Iterator
from typing import Any

from triton_qsa.core.backward.arguments import BackwardCall
from triton_qsa.kernels.attention import warmup


def calls(*arguments: Any) -> Iterator[BackwardCall]:
    """It takes the arguments of the forward pass's."""
    return map(BackwardCall.of_zeros, warmup.calls(*arguments))
