"""The indexer written plainly, row by row, in float64 on the CPU. It shares no code with the backends."""

import torch
from torch import Tensor


def index_scores(index_q: Tensor, keys: Tensor) -> Tensor:
    """Of one row's [heads, dim] for [keys, 1, dim]."""
    return (keys[:, 0].cpu().double() @ index_q.cpu().double().T).relu().sum(1)


def select(
    index_q: Tensor, index_k: Tensor, starts: list[int], ends: list[int], top_k: int, present: Tensor | None = None
) -> list[list[int]]:
    """Each row's best keys, of those that are `present`. Only a range that fits `top_k` keeps one that scores NaN."""
    rows, index_k = [], index_k.cpu().double()
    for query, start, end in zip(index_q, starts, ends, strict=True):
        own = slice(start, max(end, 0)) if start >= 0 else slice(0)
        scores = index_scores(query, index_k[own])
        chosen = torch.arange(len(scores))
        if len(scores) > top_k:
            chosen = scores.sort(descending=True, stable=True).indices
            chosen = chosen[~scores[chosen].isnan()]
        chosen = (chosen if present is None else chosen[present[own][chosen]])[:top_k]
        rows.append(sorted(chosen.tolist()) + [-1] * (top_k - len(chosen)))
    return rows


def select_paged(
    index_q: Tensor, index_k: Tensor, page_table: Tensor, request_ids: list[int], lengths: list[int], top_k: int
) -> list[list[int]]:
    """The same, over the page table's lines laid end to end. A page outside the cache has no keys."""
    table, page_size = page_table.cpu(), index_k.shape[1]
    inside, room = (table >= 0) & (table < len(index_k)), table.shape[1] * page_size
    starts = [request * room if 0 <= request < len(table) else -1 for request in request_ids]
    ends = [start + min(length, room) for start, length in zip(starts, lengths, strict=True)]
    keys = index_k.cpu()[table * inside].flatten(0, 2)
    return select(index_q, keys, starts, ends, top_k, inside.repeat_interleave(page_size))
