"""The rows' ranges of keys, and the segments that cover a tile's. It is all scalar, as the cube has no vector unit.

A paged cache is addressed as if its page table's lines were laid end to end. `firsts` and `lasts` are the rows' starts
and ends, in `limit` keys. Unless `requests` is None, they are request ids and lengths, and a line has `limit` keys.
"""

import triton
import triton.language as tl

from triton_qsa.kernels.common.indexing import HUGE_INDEX

GRAIN = tl.constexpr(256)  # Keys. A segment that is shortened is a multiple of it, and so of a page's runs.


@triton.jit
def row_range(
    firsts: tl.tensor, lasts: tl.tensor, limit: tl.tensor, requests: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The start and the length of the first row's keys, in int32, and cut to lie inside the keys."""
    first, length = tl.load(firsts), tl.minimum(tl.maximum(tl.load(lasts), 0), limit).to(tl.int32)
    known = (first >= 0) & (first < (limit if requests is None else requests))
    start = tl.where(known, first, 0).to(tl.int32)
    if requests is None:
        length = tl.maximum(length - start, 0)
    else:
        start *= limit
    return start, tl.where(known, length, 0)


@triton.jit
def next_segment(
    firsts: tl.tensor, lasts: tl.tensor, limit: tl.tensor, requests: tl.tensor, rows: tl.tensor, top_k: tl.tensor,
    cursor: tl.tensor, span: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """Up to `span` keys from `cursor` on that some row must score, with no gap. With none, both are HUGE_INDEX."""
    first, end = HUGE_INDEX, HUGE_INDEX
    for row in range(rows):
        start, length = row_range(firsts + row, lasts + row, limit, requests)
        own_first, own_end = tl.maximum(start, cursor), start + length
        better = (own_first < first) | ((own_first == first) & (own_end > end))
        better &= (length > top_k) & (own_end > cursor)
        first, end = tl.where(better, own_first, first), tl.where(better, own_end, end)
    return first, tl.minimum(end, first + span)


@triton.jit
def share_segments(
    firsts: tl.tensor, lasts: tl.tensor, limit: tl.tensor, requests: tl.tensor, rows: tl.tensor, top_k: tl.tensor,
    split: tl.tensor, splits: tl.tensor, SEGMENT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The cursor at which one split of a tile starts, how many segments it has, and the most keys in each.

    Segments are shortened until every split has one.
    """
    longest, last = 1, 0
    for row in range(rows):
        start, length = row_range(firsts + row, lasts + row, limit, requests)
        longest, last = tl.maximum(longest, length), tl.maximum(last, tl.where(length > top_k, start + length, 0))
    span = tl.minimum(tl.cdiv(longest, splits * GRAIN) * GRAIN, SEGMENT)
    cursor, segments = 0, 0
    for _ in range(rows * tl.cdiv(longest, span)):
        if cursor < last:
            _first, cursor = next_segment(firsts, lasts, limit, requests, rows, top_k, cursor, span)
            segments += 1
    cursor, skipped = 0, segments * split // splits
    for _ in range(skipped):
        _first, cursor = next_segment(firsts, lasts, limit, requests, rows, top_k, cursor, span)
    return cursor, segments * (split + 1) // splits - skipped, span
