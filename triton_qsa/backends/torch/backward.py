"""Attention's gradients in plain torch. Under `torch.use_deterministic_algorithms`, their sums have a fixed order."""

import torch
from torch import Tensor

from triton_qsa.backends.torch.attention import chunking, dense_float, online_softmax, score
from triton_qsa.backends.torch.chunks import TorchConfig
from triton_qsa.core.backward.arguments import BackwardCall, Gradients


def differentiate(call: BackwardCall, config: TorchConfig) -> Gradients:
    gradients = Gradients.zeros(call.forward)
    add_rows(gradients, call, torch.arange(len(call.out), device=call.out.device), config)
    return gradients


def add_rows(gradients: Gradients, call: BackwardCall, chosen: Tensor, config: TorchConfig) -> None:
    """Writes the chosen rows' dq, and adds their shares of dk and dv.

    It computes the softmax again, as the saved output is rounded, and an LSE loses its digits beside large scores.
    """
    forward, (kv_heads, room, _, _) = call.forward, gradients.sums.shape
    q, grad, grad_lse, dq = (
        x.unflatten(1, (kv_heads, -1)) for x in (forward.q, call.grad, call.grad_lse[..., None], gradients.dq)
    )
    sums = gradients.sums.flatten(0, 2)  # A device may copy the whole of a strided tensor that is added to.
    head_starts = torch.arange(kv_heads, device=q.device)[:, None] * room
    step, parts, columns = chunking(forward, config.chunk_elements // 2)
    for rows in chosen.split(step):
        slots = forward.slots(rows)
        pieces, faulty = slots.split(columns, 1), (slots >= forward.pool_slots).any(1)[:, None, None, None]
        for kv, own in parts:
            queries, upstream = q[rows, kv, own].float(), grad[rows, kv, own].float()
            with torch.autocast(q.device.type, enabled=False):
                out, row_max, row_sum = online_softmax(forward, kv, queries, pieces)
                row_sum.masked_fill_(faulty, torch.nan)
                delta = (out * upstream).sum(-1, keepdim=True) - grad_lse[rows, kv, own]
                total = torch.zeros_like(queries)
                for piece in pieces:
                    scores, k, v = score(forward, kv, queries, piece)
                    padding = piece[:, None, :] < 0
                    weights = scores.sub_(row_max).exp_().div_(row_sum)
                    dscores = (upstream @ dense_float(v).mT).sub_(delta).mul_(weights)
                    dscores.masked_fill_(padding[:, :, None], 0)
                    total += dscores @ dense_float(k.masked_fill_(padding[..., None], 0))
                    outside = padding | (piece[:, None] >= forward.pool_slots)
                    targets = 2 * (head_starts[kv] + torch.where(outside, room - 1, piece[:, None])).flatten()
                    sums.index_add_(0, targets, (dscores.mT @ queries).flatten(0, 2))
                    sums.index_add_(0, targets + 1, (weights.mT @ upstream).flatten(0, 2))
            dq[rows, kv, own] = total.mul_(forward.scale).to(dq.dtype)
