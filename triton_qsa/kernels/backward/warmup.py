"""Small calls that reach every specialisation of the backward pass's kernels for a head shape."""

from collections.abc import Iterator
from typing import Any

from triton_qsa.core.backward.arguments import BackwardCall
from triton_qsa.kernels.attention import warmup


def calls(*arguments: Any) -> Iterator[BackwardCall]:
    """It takes the arguments of the forward pass's. No union is split here, so one row is enough."""
    return (BackwardCall.of_zeros(call) for call in warmup.calls(*arguments) if len(call.q) == 1)
