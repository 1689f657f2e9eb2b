"""Attention and the indexer in plain torch and fp32, on any device, with no sync."""

from dataclasses import dataclass

import torch
from torch import Tensor

from triton_qsa.problem import Case, Problem, Scoring, new_result


@dataclass(frozen=True)
class TorchConfig:
    chunk_elements: int = 2**23  # Of gathered K; V has as many. The indexer's products get half.
    chunk_keys: int = 8192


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


def select(scoring: Scoring, config: TorchConfig) -> Tensor:
    """With no sync it can't know the ranges, so every row scores every key."""
    q, keys, table, top_k, longest = scoring.q, scoring.keys, scoring.page_table, scoring.top_k, scoring.longest
    firsts, lasts = scoring.firsts.long()[:, None], scoring.lasts.long()[:, None].clamp(0, longest)
    starts = firsts.clamp(0, longest) if table is None else torch.zeros_like(firsts)
    known = (firsts >= 0) & (firsts < (longest if table is None else len(table)))
    lengths = torch.where(known, lasts - starts, 0).int()
    starts, out = starts.int(), q.new_empty((len(q), top_k), dtype=torch.int32)

    per_row = (min(config.chunk_keys, longest) + top_k) * max(q.shape[1], 4 if table is None else q.shape[2])
    step = max(config.chunk_elements // 2 // per_row, 1)
    for rows in (slice(start, start + step) for start in range(0, len(q), step)):
        best, indices = q.new_empty((len(q[rows]), 0), dtype=torch.float32), out[rows, :0]
        for first in range(0, longest, config.chunk_keys):
            places = torch.arange(first, min(first + config.chunk_keys, longest), dtype=torch.int32, device=q.device)
            if table is None:
                chunk = keys[first : first + config.chunk_keys]
            else:
                pages = table[firsts[rows].clamp(0, len(table) - 1), places // keys.shape[1]]
                chunk = keys[pages.clamp(0, len(keys) - 1), places % keys.shape[1]]
            with torch.autocast(q.device.type, enabled=False):
                scores = (q[rows].float() @ chunk.float().mT).relu_().sum(1)
            own = places - starts[rows]
            scores = torch.where(lengths[rows] <= top_k, 0, scores)
            scores = torch.where((own >= 0) & (own < lengths[rows]) & (scores >= 0), scores, -1)
            best, indices = _keep_best(torch.cat([best, scores], 1), torch.cat([indices, own], 1), top_k)
        out[rows] = indices
    return out


def _keep_best(scores: Tensor, indices: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    """The best that aren't negative, in their order, then -1. Of equals, the earlier wins."""
    least = scores.topk(min(top_k, scores.shape[1]), sorted=False).values.amin(1, keepdim=True).clamp(min=0)
    better, equal = scores > least, scores == least
    kept = better | (equal & (equal.cumsum(1, dtype=torch.int32) <= top_k - better.sum(1, keepdim=True)))
    places = torch.where(kept, kept.cumsum(1) - 1, top_k)
    best, their_indices = (x.new_full((len(x), top_k + 1), -1).scatter_(1, places, x) for x in (scores, indices))
    return best[:, :top_k], their_indices[:, :top_k]


def _dense_float(x: Tensor) -> Tensor:
    """Casts and reorders in one pass; the product would otherwise copy again."""
    return x.to(torch.float32, memory_format=torch.contiguous_format)
