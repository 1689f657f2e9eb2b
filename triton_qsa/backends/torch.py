"""Attention and the indexer in plain torch and fp32, on any device, with no sync."""

from dataclasses import dataclass
from math import ceil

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
    # A product's order of sums varies with its size.
    elements = 1 if problem.batch_invariant else config.chunk_elements
    for rows in problem.row_chunks(elements, per_slot=kv_heads * dim):
        slots = problem.slots(rows)
        padding = slots < 0
        k, v = (x.transpose(1, 2) for x in problem.gather(slots.clamp(0, problem.pool_slots - 1)))
        v.masked_fill_(padding[:, None, :, None], 0)  # A weight of zero would not silence a NaN.
        q = problem.q[rows].unflatten(1, (kv_heads, -1))
        with torch.autocast(q.device.type, enabled=False):
            scores = (q.float() @ _dense_float(k).mT * problem.scale).masked_fill_(padding[:, None, None], -torch.inf)
            out[rows] = (scores.softmax(-1) @ _dense_float(v)).flatten(1, 2)
        lse[rows] = scores.logsumexp(-1).flatten(1)
        problem.settle_edge_rows(out[rows], lse[rows], slots)
    return out, lse


def select(scoring: Scoring, config: TorchConfig) -> Tensor:
    """On a CPU each request scores its own keys. Elsewhere that would need a sync, so every row scores them all."""
    q, table, top_k, longest = scoring.q, scoring.page_table, scoring.top_k, scoring.longest
    firsts, lasts = scoring.firsts.long()[:, None], scoring.lasts.long()[:, None].clamp(0, longest)
    starts = firsts.clamp(0, longest) if table is None else torch.zeros_like(firsts)
    known = (firsts >= 0) & (firsts < (longest if table is None else len(table)))
    starts, lengths = starts.int(), torch.where(known, lasts - starts, 0).int()
    if not _on_host(q):
        return _select_in(range(longest), scoring, starts, lengths, config)

    ranks = torch.arange(top_k, dtype=torch.int32, device=q.device)
    out = torch.where(ranks < lengths, ranks, -1)  # Right for a range that fits.
    firsts_listed, sizes = firsts.flatten().tolist(), lengths.flatten().tolist()
    for rows in _groups(firsts_listed, sizes, top_k, paged=table is not None):
        first = firsts_listed[rows[0]]
        if table is None:
            span, pages = range(first, max(firsts_listed[row] + sizes[row] for row in rows)), None
        else:
            span, pages = range(max(sizes[row] for row in rows)), table[first, None]
        group = Scoring(q[rows], scoring.keys, pages, scoring.firsts[rows], scoring.lasts[rows], top_k)
        out[rows] = _select_in(span, group, starts[rows], lengths[rows], config)
    return out


def _groups(firsts: list[int], sizes: list[int], top_k: int, paged: bool) -> list[list[int]]:
    """The rows that must be scored. A group's are of one request, or start in the first half of one's range."""
    groups: list[list[int]] = []
    reach = 0
    for row in sorted((row for row, size in enumerate(sizes) if size > top_k), key=firsts.__getitem__):
        if firsts[row] >= reach:
            groups.append([])
            reach = firsts[row] + (1 if paged else ceil(sizes[row] / 2))
        groups[-1].append(row)
    return groups


def _on_host(x: Tensor) -> bool:
    return x.is_cpu


def _select_in(span: range, scoring: Scoring, starts: Tensor, lengths: Tensor, config: TorchConfig) -> Tensor:
    q, table, top_k = scoring.q, scoring.page_table, scoring.top_k
    out = q.new_empty((len(q), top_k), dtype=torch.int32)
    page_size = 1 if table is None else scoring.keys.shape[1]
    chunk_keys = ceil(min(config.chunk_keys, len(span)) / page_size) * page_size
    per_row = (chunk_keys + top_k) * max(q.shape[1], 4 if table is None or len(table) == 1 else q.shape[2])
    step = max(config.chunk_elements // 2 // per_row, 1)
    for rows in (slice(start, start + step) for start in range(0, len(q), step)):
        best, indices = q.new_empty((len(q[rows]), 0), dtype=torch.float32), out[rows, :0]
        for first in span[::chunk_keys]:
            end = min(first + chunk_keys, span.stop)
            with torch.autocast(q.device.type, enabled=False):
                scores = (q[rows].float() @ _keys(scoring, rows, first, end).float().mT).relu_().sum(1)
            own = torch.arange(first, end, dtype=torch.int32, device=q.device) - starts[rows]
            scores = torch.where(lengths[rows] <= top_k, 0, scores)
            scores = torch.where((own >= 0) & (own < lengths[rows]) & (scores >= 0), scores, -1)
            best, indices = _keep_best(torch.cat([best, scores], 1), torch.cat([indices, own], 1), top_k)
        out[rows] = indices
    return out


def _keys(scoring: Scoring, rows: slice, first: int, end: int) -> Tensor:
    """[end - first, dim] if the rows share them, or else [rows, end - first, dim]. `first` starts a page."""
    keys, table = scoring.keys, scoring.page_table
    if table is None:
        return keys[first:end]
    pages = table[:, first // keys.shape[1] : ceil(end / keys.shape[1])]
    pages = pages[0] if len(table) == 1 else pages[scoring.firsts[rows].clamp(0, len(table) - 1)]
    gathered = keys.index_select(0, pages.clamp(0, len(keys) - 1).flatten())
    return gathered.reshape(*pages.shape[:-1], -1, keys.shape[2])[..., : end - first, :]


def _keep_best(scores: Tensor, indices: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    """The best that aren't negative, in their order, then -1. Of equals, the earlier wins."""
    top = scores.topk(min(top_k, scores.shape[1]), sorted=scores.device.type == "npu")  # torch-npu has only that.
    least = top.values.amin(1, keepdim=True).clamp(min=0)
    better, equal = scores > least, scores == least
    kept = better | (equal & (equal.cumsum(1, dtype=torch.int32) <= top_k - better.sum(1, keepdim=True)))
    places = torch.where(kept, kept.cumsum(1) - 1, top_k)
    best, their_indices = (x.new_full((len(x), top_k + 1), -1).scatter_(1, places, x) for x in (scores, indices))
    return best[:, :top_k], their_indices[:, :top_k]


def _dense_float(x: Tensor) -> Tensor:
    """Casts and reorders in one pass; the product would otherwise copy again."""
    return x.to(torch.float32, memory_format=torch.contiguous_format)
