"""The Triton backend's backward pass. It judges what the kernels computed, and has torch compute what they left."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from triton_qsa.backends.torch.backward import add_rows
from triton_qsa.backends.torch.chunks import TorchConfig
from triton_qsa.core.attention.reference import LSE_ATOL
from triton_qsa.core.backward.arguments import BackwardCall, Gradients
from triton_qsa.core.log import log_once

MAX_DK_ERROR = 0.005  # The relative L2 error that the rounding of the saved output may add.
UNTRUSTED = "A backward pass met NaN, Inf or very large scores. Such calls are computed again in torch, which is slow."


def differentiate(call: BackwardCall, kernels: Callable[..., Any]) -> tuple[Gradients, Tensor]:
    """With a flag for each row that the kernels served. They add in any order, so no deterministic call uses them."""
    found = None if torch.are_deterministic_algorithms_enabled() else _by_tiles(kernels)
    gradients, tiled = found or (Gradients.zeros(call.forward), call.lse.new_zeros(len(call.lse), dtype=torch.bool))
    if len(left := (~tiled & (call.lse != -torch.inf).any(1)).nonzero()[:, 0]):
        add_rows(gradients, call, left, TorchConfig())
    return gradients, tiled


def _by_tiles(kernels: Callable[..., Any]) -> tuple[Gradients, Tensor] | None:
    """`kernels` returns a `Tiled`."""
    gradients, totals, excesses, dk_errors = kernels()
    tiled = ((totals - 1).abs() < LSE_ATOL).all(0)
    # A weight of zero lets NaN pass from one row of a tile to the others, and then dq shows it.
    if not (tiled | (totals[1] == 0)).all() & torch.stack(gradients.dq.aminmax()).isfinite().all():
        log_once(logging.WARNING, UNTRUSTED)
        return None
    # Where most heads put nearly all their weight on one token, dk is small beside that error.
    if dk_errors.sum().sqrt() > MAX_DK_ERROR * gradients.sums.norm(dim=3)[..., 0].norm():
        del gradients
        gradients = kernels(excesses)[0]
    return gradients, tiled
