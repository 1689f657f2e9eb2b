"""Attention in plain torch and fp32, on any device, with no sync."""

from dataclasses import dataclass

import torch
from torch import Tensor

from triton_qsa.problem import Case, Problem, new_result


@dataclass(frozen=True)
class TorchConfig:
    chunk_elements: int = 2**23  # Of gathered K; V has as many.


def decline(case: Case) -> str | None:
    return None


def run(problem: Problem, config: TorchConfig) -> tuple[Tensor, Tensor]:
    kv_heads, dim = problem.k_cache.shape[2:]
    out, lse = new_result(problem.q)
    elements = (
        1 if problem.batch_invariant else config.chunk_elements
    )  # A product's order of sums varies with its size.
    for rows in problem.row_chunks(elements, per_slot=kv_heads * dim):
        slots = problem.slots(rows)
        padding = (slots < 0)[:, None, :]
        k, v = (x.transpose(1, 2) for x in problem.gather(slots.clamp(0, problem.pool_slots - 1)))
        v.masked_fill_(padding[..., None], 0)  # A weight of zero would not silence a NaN.
        q = problem.q[rows].unflatten(1, (kv_heads, -1))
        with torch.autocast(q.device.type, enabled=False):
            scores = (q.float() @ _dense_float(k).mT * problem.scale).masked_fill_(padding[:, :, None], -torch.inf)
            out[rows] = (scores.softmax(-1) @ _dense_float(v)).flatten(1, 2)
        lse[rows] = scores.logsumexp(-1).flatten(1)
        problem.settle_edge_rows(out[rows], lse[rows], slots)
    return out, lse


def _dense_float(x: Tensor) -> Tensor:
    """Casts and reorders in one pass; the product would otherwise copy again."""
    return x.to(torch.float32, memory_format=torch.contiguous_format)
