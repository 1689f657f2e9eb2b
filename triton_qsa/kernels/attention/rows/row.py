"""A row's slots, its scores and its result, on Ascend's row path."""

import triton
import triton.language as tl

from triton_qsa.kernels.attention.tiling import ROW_HEADS
from triton_qsa.kernels.common.indexing import HUGE_INDEX, divide, grid, is_under, look_up, narrow
from triton_qsa.kernels.common.softmax import LOWEST, larger, store_result

HEADS = tl.constexpr(ROW_HEADS)
UNSPECIALISED = ["lse", "done", "indices", "page_table", "request_ids", "positions", "rows", "group", "kv_heads",
                 "width", "index_stride", "block_size", "requests", "table_stride", "table_width", "table_page_size",
                 "pool_slots", "page_size", "run", "splits", "share"]


@triton.jit
def heads_left(done: tl.tensor, job: tl.tensor, run: tl.tensor, group: tl.tensor) -> tl.tensor:
    """A job's query heads, or 0 if the tile path served it. With no tile path, `run` is 1 and `done` is not read."""
    heads = group
    if run > 1:
        heads = tl.where(tl.load(done + job) == 0, group, 0)
    return heads


@triton.jit
def _trim(indices: tl.tensor, width: tl.tensor, most: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    """Takes RUN indices at a time off the end while they are all negative, and fewer than `most` in all."""
    padding = True
    for _ in range(RUN, most, RUN):
        if padding:
            common = tl.load(indices + width - RUN)
            for place in tl.static_range(1, RUN):
                common &= tl.load(indices + width - RUN + place)
            padding = common < 0
            width -= tl.where(padding, RUN, 0)
    return width


@triton.jit
def used_width(indices: tl.tensor, width: tl.tensor) -> tl.tensor:
    """A row's width without the padding at its end, and at least 1. It uses scalars, as the cube must know it too."""
    RUN: tl.constexpr = 16
    width = _trim(indices, width, width, RUN)
    return _trim(indices, width, tl.minimum(width, RUN), 1)


@triton.jit
def locate(
    job: tl.tensor, kv_heads: tl.tensor, splits: tl.tensor, share: tl.tensor, width: tl.tensor,
    request_ids: tl.tensor, positions: tl.tensor, block_size: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """A job's row and KV head, and where its columns start and end.

    In the block op, a row's columns are the tokens of its `width` blocks, and then its causal tail.
    """
    row, kv_head = tl.cast(job // splits // kv_heads, tl.int64), tl.cast(job // splits % kv_heads, tl.int64)
    if request_ids is not None:
        width = tl.where((tl.load(request_ids + row) < 0) | (tl.load(positions + row) < 0), 0,
                         (width + 1) * block_size - 1)
    first = job % splits * share
    return row, kv_head, first, tl.minimum(first + share, width)


@triton.jit
def load_slots(
    indices: tl.tensor, row: tl.tensor, first: tl.tensor, end: tl.tensor, width: tl.tensor, pool_slots: tl.tensor,
    page_table: tl.tensor, request_ids: tl.tensor, positions: tl.tensor, block_size: tl.tensor, requests: tl.tensor,
    table_width: tl.tensor, table_stride: tl.tensor, page_size: tl.tensor, COUNT: tl.constexpr,
) -> tl.tensor:
    """The slots in a row's columns from `first` on. One that is past the pool marks a fault.

    Padding is -1, as is all from `end` on. `indices` points at the row's `width` slots, or at its logical
    blocks if there is a page table.
    """
    place = tl.arange(0, COUNT)
    if page_table is None:
        slots = narrow(tl.load(indices + first + place, place < end - first, -1))
    else:
        request, position = tl.load(request_ids + row), tl.load(positions + row)
        length = tl.minimum(tl.maximum(position, -1), HUGE_INDEX).to(tl.int32) + 1
        complete = length // block_size
        index = divide(first + place, block_size)
        last = tl.minimum((first + COUNT - 1) // block_size, width - 1)
        block = look_up(indices, tl.minimum(index, last), tl.minimum(first // block_size, last), last, complete)
        listed = is_under(index, width)
        selected = listed * is_under(block, complete) * is_under(-1, block) + 1 - listed
        token = (complete + (block - complete) * listed * selected - index) * block_size + first + place
        selected *= is_under(token, length) * is_under(place, end - first)

        pages = tl.where(request < requests, table_width, 0)
        table = page_table + tl.minimum(request, requests - 1).to(tl.int64) * table_stride
        logical = divide(token * selected, page_size)
        last = tl.maximum(tl.minimum((length - 1) // page_size, pages - 1), 0)
        page = look_up(table, tl.minimum(logical, last), 0, last, pool_slots // page_size)
        slots = tl.minimum(tl.maximum(token * selected + (page - logical) * page_size, -1), HUGE_INDEX)
        slots += (slots - HUGE_INDEX) * (is_under(logical, pages) - 1)
        slots = tl.maximum((slots + 1) * selected - 1, tl.where(length > HUGE_INDEX, HUGE_INDEX, -1))
    return slots


@triton.jit
def mask_scores(products: tl.tensor, bias: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """`bias` is 0 or -inf for each column. A score that overflowed to -inf must not pass for padding."""
    return larger(products * scale, LOWEST) + bias[None, :]


@triton.jit
def store_row(
    out: tl.tensor, lse: tl.tensor, row_sums: tl.tensor, target: tl.tensor,
    acc: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor, heads: tl.tensor,
) -> None:
    """Stores the first `heads` results. A split has `row_sums`, and leaves its state for `combine_kernel`."""
    head, DIM = tl.arange(0, acc.shape[0]), acc.shape[1]
    if row_sums is None:
        store_result(out + target * DIM, lse + target, acc, row_max, row_sum, heads)
    else:
        tl.store(out + target * DIM + grid(acc.shape[0], acc.shape[1], DIM), acc, head[:, None] < heads)
        tl.store(lse + target + head, row_max, head < heads)
        tl.store(row_sums + target + head, row_sum, head < heads)
