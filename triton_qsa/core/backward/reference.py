"""Attention's gradients, by autograd through the float64 reference."""

from collections.abc import Sequence

import torch
from torch import Tensor

from triton_qsa.core.attention.reference import attention, relative_l2

MAX_RELATIVE_L2 = 0.01
ZERO = 1e-5  # If every row has one token, dq and dk are zero, and no relative error exists. This is fp32's rounding.


def gradients(
    inputs: Sequence[Tensor], slots: list[list[int]], upstream: Sequence[Tensor], scale: float | None = None
) -> tuple[Tensor, ...]:
    """Of Q, K and V. `upstream` has the gradient of the output, and may have that of the LSE."""
    q, k, v = (x.detach().cpu().contiguous() for x in inputs)
    dq, dk, dv = (torch.zeros(x.shape, dtype=torch.float64) for x in (q, k, v))
    for row, listed in enumerate(slots):
        if valid := [slot for slot in listed if slot >= 0]:
            own = [x.double().requires_grad_() for x in (q[row, None], *(x.flatten(0, -3)[valid] for x in (k, v)))]
            with torch.enable_grad():
                results = attention(own[0], own[1], own[2], [list(range(len(valid)))], scale)[: len(upstream)]
            found = torch.autograd.grad(results, own, [x[row, None].cpu().double() for x in upstream])
            dq[row] = found[0][0]
            for total, share in zip((dk, dv), found[1:], strict=True):
                total.flatten(0, -3).index_add_(0, torch.tensor(valid), share)
    return dq, dk, dv


def mismatch(result: Sequence[Tensor], expected: Sequence[Tensor]) -> str | None:
    """The first of dq, dk and dv that is wrong, or None. `expected` may have dq alone."""
    for name, own, right in zip(("dq", "dk", "dv"), result, expected, strict=False):
        if not right.any() and (own.abs() < ZERO).all():
            continue
        if not relative_l2(own, right.cpu().double()) < MAX_RELATIVE_L2:
            return f"the relative L2 error of {name} is over {MAX_RELATIVE_L2}"
    return None
