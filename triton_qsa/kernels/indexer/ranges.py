"""The rows' ranges of keys, and the segments that cover a tile's. The cube core has only a scalar unit for the second.

A paged cache is addressed as if its page table's lines were laid end to end.
"""

import triton
import triton.language as tl

from triton_qsa.kernels.common.indexing import HUGE_INDEX, SPAN, below, narrow


@triton.jit(do_not_specialize=["ends", "firsts", "lasts", "rows", "limit", "requests"])
def ranges_kernel(
    starts: tl.tensor, ends: tl.tensor, firsts: tl.tensor, lasts: tl.tensor, rows: tl.tensor, limit: tl.tensor,
    requests: tl.tensor,
) -> None:
    """int32 ranges inside the keys, from starts and ends. With `requests` > 0, from request ids and lengths."""
    lane = tl.arange(0, SPAN)
    for row in range(tl.program_id(0) * SPAN, rows, tl.num_programs(0) * SPAN):
        used = lane < rows - row
        first = narrow(tl.load(firsts + row + lane, used, 0))
        end = tl.minimum(narrow(tl.load(lasts + row + lane, used, 0)), limit)
        known = (first != -1) & below(first, tl.where(requests > 0, requests, limit))
        start = tl.where(known, first, 0) * tl.where(requests > 0, limit, 1)
        end += start * (requests > 0).to(tl.int32)
        tl.store(starts + row + lane, start, used)
        tl.store(ends + row + lane, tl.where(known, tl.maximum(end, start), start), used)


@triton.jit
def next_segment(
    starts: tl.tensor, ends: tl.tensor, rows: tl.tensor, top_k: tl.tensor, cursor: tl.tensor, SEGMENT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The next keys from `cursor` on that some row must score, with no gap. Both are HUGE_INDEX if there are none."""
    first, end = HUGE_INDEX, HUGE_INDEX
    for row in range(rows):
        own_start, own_end = tl.load(starts + row), tl.load(ends + row)
        own_first = tl.maximum(own_start, cursor)
        better = (own_first < first) | ((own_first == first) & (own_end > end))
        better &= (own_end - own_start > top_k) & (own_end > cursor)
        first, end = tl.where(better, own_first, first), tl.where(better, own_end, end)
    return first, tl.minimum(end, first + SEGMENT)


@triton.jit
def share_segments(
    starts: tl.tensor, ends: tl.tensor, rows: tl.tensor, top_k: tl.tensor, split: tl.tensor, splits: tl.tensor,
    SEGMENT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The cursor at which one split of a tile starts, and how many segments it has."""
    most, last = 0, 0
    for row in range(rows):
        length = tl.load(ends + row) - tl.load(starts + row)
        most += tl.cdiv(length, SEGMENT)
        last = tl.maximum(last, tl.where(length > top_k, tl.load(ends + row), 0))
    cursor, segments = 0, 0
    for _ in range(most):
        if cursor < last:
            _first, cursor = next_segment(starts, ends, rows, top_k, cursor, SEGMENT)
            segments += 1
    cursor, skipped = 0, segments * split // splits
    for _ in range(skipped):
        _first, cursor = next_segment(starts, ends, rows, top_k, cursor, SEGMENT)
    return cursor, segments * (split + 1) // splits - skipped
