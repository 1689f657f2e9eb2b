"""The plan's second half: the sorted keys of a tile's rows merge into one list, with a mask of rows per entry."""

import triton
import triton.language as tl

from triton_qsa.kernels.keys import FIRST_KEY, KEY_PADDING, NO_KEY, sort_keys
from triton_qsa.kernels.steps import HUGE_INDEX, below, narrow, shift_right, take
from triton_qsa.kernels.target import sort

ROUND = tl.constexpr(2048)  # Keys merged at a time. Its temporaries fill most of Ascend's UB.
TABLE_WINDOW = tl.constexpr(1024)  # Pages looked up at a time.


@triton.jit
def _merge(keys: tl.tensor, LANES: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """From keys tagged with their rows: the distinct tokens in order, a bit for each row that has one, their number."""
    lane = tl.arange(0, ROUND)
    keys = sort_keys(keys)
    tokens = shift_right(keys - FIRST_KEY, 5)
    members = take(1 << tl.arange(0, 32), keys & 31)

    # Equal tokens are neighbours, so doubling steps collect all of a token's rows in its first key.
    for doubling in tl.static_range(5):
        if (1 << doubling) < LANES:
            ahead = tl.minimum(lane + (1 << doubling), ROUND - 1)
            members |= tl.where(take(tokens, ahead) == tokens, take(members, ahead), 0)
    first = ((take(tokens, tl.maximum(lane - 1, 0)) != tokens) | (lane == 0)) & below(keys, NO_KEY)

    # Ascend has no scatter on chip, so a second sort moves the first keys to the front.
    source = sort(tl.where(first, lane.to(tl.float32), ROUND - 1.0)).to(tl.int32)
    return take(tokens, source), take(members, source), tl.sum(first.to(tl.float32)).to(tl.int32)


@triton.jit
def _look_up(
    tokens: tl.tensor, count: tl.tensor, table: tl.tensor, table_width: tl.tensor, pool_pages: tl.tensor,
    page_shift: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """The slots of the first `count` logical tokens, and whether a page of theirs is outside the pool.

    The request's line of the page table comes on chip in windows, as a load per token would be a scalar loop.
    """
    used = below(tl.arange(0, ROUND), count)
    logical = shift_right(tokens, page_shift)
    lowest = tl.min(logical)
    highest = tl.max(tl.where(used, logical, 0))
    column = tl.arange(0, TABLE_WINDOW)
    pages = tl.zeros([ROUND], tl.int32)
    for start in range(lowest, highest + 1, TABLE_WINDOW):
        window = narrow(tl.load(table + start + column, column < table_width - start, -1))
        found = take(window, tl.minimum(tl.maximum(logical - start, 0), TABLE_WINDOW - 1))
        pages = tl.where(below(logical, start), pages, found)
    outside = used & ((pages == -1) | ~below(pages, pool_pages))
    return (pages << page_shift) + (tokens & ((1 << page_shift) - 1)), tl.sum(outside.to(tl.float32)) > 0


@triton.jit(do_not_specialize=["request_ids", "page_table", "rows", "tile_rows", "key_stride", "capacity",
                               "table_stride", "table_width", "page_shift", "pool_pages"])
def union_kernel(
    entries: tl.tensor, members: tl.tensor, lengths: tl.tensor, keys: tl.tensor, counts: tl.tensor,
    rows: tl.tensor, tile_rows: tl.tensor, key_stride: tl.tensor, capacity: tl.tensor, max_share: tl.tensor,
    request_ids: tl.tensor, page_table: tl.tensor, table_stride: tl.tensor, table_width: tl.tensor,
    page_shift: tl.tensor, pool_pages: tl.tensor, LANES: tl.constexpr,
) -> None:
    """Lists the union of each tile's blocks. A program loops over tiles of `tile_rows <= LANES <= 32` rows.

    entries   [tiles, capacity]  The slot of each block's last selected token.
    members   [tiles, capacity]  Bit i is set if the tile's row i selected that block.
    lengths   [tiles]            The union's size, or 0 to leave the tile to the row path: when the union is over
                                 `max_share` of the rows' own lists laid end to end, or a page isn't in the pool.

    The merge streams, so no list has to fit on chip. Each round reads the next keys of every row and takes those
    up to the smallest key at which a row's reading ended. With a page table, a round serves one request, in
    logical order, so the order of the union doesn't depend on where the pages lie.
    """
    READ: tl.constexpr = ROUND // LANES
    tl.static_assert(READ < KEY_PADDING)
    lane = tl.arange(0, LANES)
    output = tl.arange(0, ROUND)
    for tile in range(tl.program_id(0), tl.cdiv(rows, tile_rows), tl.num_programs(0)):
        first_row = tile * tile_rows
        live = tl.minimum(rows - first_row, tile_rows)
        own_counts = tl.load(counts + first_row + lane, lane < live, 0)
        ends = (first_row + tl.minimum(lane, live - 1)) * key_stride + own_counts
        if page_table is not None:
            requests = narrow(tl.load(request_ids + first_row + lane, lane < live, 0))

        remaining = tl.sum(own_counts)
        limit = tl.minimum((remaining * max_share).to(tl.int32), capacity)
        length = 0
        # A round finishes a request or takes READ keys. (A `while` crashes the compilers of the 3.2 line.)
        for _ in range(remaining // READ + live):
            if remaining > 0:
                # The counts go down in memory: an address from a loop-carried vector is read one by one on Ascend.
                unread = tl.load(counts + first_row + lane, lane < live, 0)
                active = unread != 0
                if page_table is not None:
                    request = tl.min(tl.where(active, requests, HUGE_INDEX))
                    active &= requests == request
                read = tl.load(keys + (ends - unread)[:, None] + tl.arange(0, READ)[None, :])
                read = tl.maximum(read, tl.where(active, 0, NO_KEY)[:, None])
                end = tl.minimum(tl.min(tl.max(read, 1)), NO_KEY - 1)
                taken = below(read, end + 1)
                unread -= tl.sum(taken.to(tl.float32), 1).to(tl.int32)
                tl.debug_barrier()
                tl.store(counts + first_row + lane, unread, lane < live)
                tl.debug_barrier()

                tagged = tl.where(taken, read + lane[:, None], NO_KEY)
                slots, rows_of, count = _merge(tl.reshape(tagged, [ROUND]), LANES)
                abandon = length + count > limit
                if page_table is not None:
                    table = page_table + request.to(tl.int64) * table_stride
                    slots, outside = _look_up(slots, count, table, table_width, pool_pages, page_shift)
                    abandon |= outside
                count = tl.where(abandon, 0, count)
                tl.store(entries + tile * capacity + length + output, slots, output < count)
                tl.store(members + tile * capacity + length + output, rows_of, output < count)
                length = tl.where(abandon, 0, length + count)
                remaining = tl.where(abandon, 0, tl.sum(unread))
        tl.store(lengths + tile, length)
