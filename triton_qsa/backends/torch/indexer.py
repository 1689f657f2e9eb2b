"""The indexer in plain torch."""

from math import ceil

import torch
from torch import Tensor

from triton_qsa.backends.torch.chunks import TorchConfig, cuts
from triton_qsa.core.indexer.arguments import IndexerCall


def select(call: IndexerCall, config: TorchConfig) -> Tensor:
    """On a CPU each request scores its own keys. Elsewhere that would need a sync, so every row scores them all."""
    q, table, top_k, longest = call.q, call.page_table, call.top_k, call.longest
    firsts, lasts = call.firsts.long()[:, None], call.lasts.long()[:, None].clamp(0, longest)
    starts = firsts.clamp(0, longest) if table is None else torch.zeros_like(firsts)
    known = (firsts >= 0) & (firsts < (longest if table is None else len(table)))
    starts, lengths = starts.int(), torch.where(known, lasts - starts, 0).int()
    if not _on_host(q):
        return _select_in(range(longest), call, starts, lengths, config)

    ranks = torch.arange(top_k, dtype=torch.int32, device=q.device)
    out = torch.where(ranks < lengths, ranks, -1)  # Right for a range that fits, and lacks no page.
    unsettled = lengths > top_k
    if table is not None:
        unbroken = _in_cache(call, table).cumprod(1).sum(1) * call.keys.shape[1]
        unsettled |= lengths > unbroken[firsts.clamp(0, len(table) - 1)]
    firsts_listed, sizes, todo = (x.flatten().tolist() for x in (firsts, lengths, unsettled.nonzero()[:, 0]))
    most = config.chunk_elements // (q[0].numel() + top_k)  # A group's queries and results are copies.
    for rows in _groups(todo, firsts_listed, sizes, most, paged=table is not None):
        first = firsts_listed[rows[0]]
        if table is None:
            span, pages = range(first, max(firsts_listed[row] + sizes[row] for row in rows)), None
        else:
            span, pages = range(max(sizes[row] for row in rows)), table[first, None]
        group = IndexerCall(q[rows], call.keys, pages, call.firsts[rows], call.lasts[rows], top_k)
        out[rows] = _select_in(span, group, starts[rows], lengths[rows], config)
    return out


def _groups(rows: list[int], firsts: list[int], sizes: list[int], most: int, paged: bool) -> list[list[int]]:
    """A group has up to `most` rows, which are of one request, or start in the first half of one's range."""
    groups: list[list[int]] = []
    reach = 0
    for row in sorted(rows, key=firsts.__getitem__):
        if firsts[row] >= reach or len(groups[-1]) >= most:
            groups.append([])
            reach = firsts[row] + (1 if paged else ceil(sizes[row] / 2))
        groups[-1].append(row)
    return groups


def _on_host(x: Tensor) -> bool:
    return x.is_cpu


def _select_in(span: range, call: IndexerCall, starts: Tensor, lengths: Tensor, config: TorchConfig) -> Tensor:
    q, table, top_k = call.q, call.page_table, call.top_k
    out = q.new_empty((len(q), top_k), dtype=torch.int32)
    page_size = 1 if table is None else call.keys.shape[1]
    room, (_, heads, dim) = config.chunk_elements // 2, q.shape
    chunk_keys = ceil(min(config.chunk_keys, len(span), room / max(heads, dim)) / page_size) * page_size
    per_row = (chunk_keys + top_k) * max(heads, 4 if table is None or len(table) == 1 else dim) + heads * dim
    for rows in cuts(len(q), room // per_row):
        best, indices = q.new_empty((len(q[rows]), 0), dtype=torch.float32), out[rows, :0]
        for first in span[::chunk_keys]:
            end = min(first + chunk_keys, span.stop)
            keys, present = _keys(call, rows, first, end)
            with torch.autocast(q.device.type, enabled=False):
                scores = (q[rows].float() @ keys.float().mT).relu_().sum(1)
            own = torch.arange(first, end, dtype=torch.int32, device=q.device) - starts[rows]
            scores = torch.where(lengths[rows] <= top_k, 0, scores)
            scores = torch.where((own >= 0) & (own < lengths[rows]) & (scores >= 0) & present, scores, -1)
            best, indices = _keep_best(torch.cat([best, scores], 1), torch.cat([indices, own], 1), top_k)
        out[rows] = indices
    return out


def _in_cache(call: IndexerCall, pages: Tensor) -> Tensor:
    return (pages >= 0) & (pages < len(call.keys))


def _keys(call: IndexerCall, rows: slice, first: int, end: int) -> tuple[Tensor, Tensor | bool]:
    """[end - first, dim] if the rows share them, or else [rows, end - first, dim], and which are in the cache.

    `first` starts a page.
    """
    keys, table = call.keys, call.page_table
    if table is None:
        return keys[first:end], True
    pages = table[:, first // keys.shape[1] : ceil(end / keys.shape[1])]
    pages = pages[0] if len(table) == 1 else pages[call.firsts[rows].clamp(0, len(table) - 1)]
    gathered = keys.index_select(0, pages.clamp(0, len(keys) - 1).flatten())
    present = _in_cache(call, pages)[..., None].expand(*pages.shape, keys.shape[1]).flatten(-2)
    return gathered.reshape(*pages.shape[:-1], -1, keys.shape[2])[..., : end - first, :], present[..., : end - first]


def _keep_best(scores: Tensor, indices: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    """The best that aren't negative, in their order, then -1. Of equals, the earlier wins."""
    top = scores.topk(min(top_k, scores.shape[1]), sorted=scores.device.type == "npu")  # torch-npu has only that.
    least = top.values.amin(1, keepdim=True).clamp(min=0)
    better, equal = scores > least, scores == least
    kept = better | (equal & (equal.cumsum(1, dtype=torch.int32) <= top_k - better.sum(1, keepdim=True)))
    places = torch.where(kept, kept.cumsum(1) - 1, top_k)
    best, their_indices = (x.new_full((len(x), top_k + 1), -1).scatter_(1, places, x) for x in (scores, indices))
    return best[:, :top_k], their_indices[:, :top_k]
