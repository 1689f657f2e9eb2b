"""The plan's kernel. The sorted codes of a tile's rows become one list of entries, with a mask of rows for each."""

import triton
import triton.language as tl

from triton_qsa.kernels.attention.plan.bitmap import STRETCH, list_stretch
from triton_qsa.kernels.attention.plan.entries import FILLED, append_blocks, append_tails, slots_of
from triton_qsa.kernels.attention.plan.merge import collect, merge, next_codes, share_round
from triton_qsa.kernels.attention.plan.sort import PADDING, pad_codes, sort_blocks, sort_slots
from triton_qsa.kernels.common.indexing import (
    BLOCK_BITS,
    HUGE_INDEX,
    is_under,
    largest,
    least,
    narrow,
    shift_right,
    take,
    total,
)
from triton_qsa.kernels.common.target import fence


@triton.jit(do_not_specialize=["done", "indices", "request_ids", "positions", "page_table", "rows", "tile_rows",
                               "kv_heads", "width", "index_stride", "capacity", "requests", "table_stride",
                               "table_width", "page_size", "pool_slots", "dense"])
def plan_kernel(
    entries: tl.tensor, members: tl.tensor, lengths: tl.tensor, paged: tl.tensor, done: tl.tensor, codes: tl.tensor,
    cursors: tl.tensor, indices: tl.tensor,
    rows: tl.tensor, tile_rows: tl.tensor, kv_heads: tl.tensor, width: tl.tensor,
    index_stride: tl.tensor, capacity: tl.tensor, max_share: tl.tensor, max_context: tl.tensor, dense: tl.tensor,
    request_ids: tl.tensor, positions: tl.tensor, page_table: tl.tensor, requests: tl.tensor, table_stride: tl.tensor,
    table_width: tl.tensor, page_size: tl.tensor, pool_slots: tl.tensor, LANES: tl.constexpr, BLOCKS: tl.constexpr,
) -> None:
    """Lists each tile's blocks, then its tails, and clears `done`. A program loops over tiles of up to LANES rows.

    entries, members  [tiles, capacity]
    lengths  [tiles]  The number of entries, or 0 to leave the tile to the row path: when the union is over
                      `max_share` of the rows' own lists laid end to end, or a page is past the pool.
    paged    [tiles]  How many leading entries are all the blocks of a request, in order.

    A context of at most `max_context` times a row's selection is planned from bitmaps. As far as it is dense from its
    start on, it is listed whole, so that the cube can read its pages in place. Otherwise the rows' codes merge, in
    rounds, so that no list has to fit on chip. With a page table, a round serves one request, in logical order, so the
    order of the entries doesn't depend on where the pages lie.
    """
    PIECE: tl.constexpr = 512  # Entries that are written at a time.
    RUNS: tl.constexpr = 8192 // LANES  # The same in a round, which has fewer blocks the more rows share them.
    lane, place = tl.arange(0, LANES), tl.arange(0, PIECE)
    quota, source, owner = share_round(tile_rows, LANES)
    cursors += tl.program_id(0) * LANES
    codes += tl.program_id(0) * tile_rows * (BLOCKS + PADDING)
    pad_codes(codes, tile_rows, BLOCKS)

    for tile in range(tl.program_id(0), tl.cdiv(rows, tile_rows), tl.num_programs(0)):
        first_row = tile * tile_rows
        live = tl.minimum(rows - first_row, tile_rows)
        for start in range(0, live * kv_heads, LANES):
            flags = done + first_row * kv_heads + start + lane
            tl.store(flags, tl.zeros([LANES], tl.int32), lane < live * kv_heads - start)

        selected = indices + tl.cast(first_row, tl.int64) * index_stride
        if page_table is None:
            counts, tails = sort_slots(codes, selected, live, width, index_stride, pool_slots, LANES, BLOCKS)
            owners = tl.zeros([LANES], tl.int32)
        else:
            counts, tails = sort_blocks(codes, selected, live, width, index_stride, request_ids + first_row,
                                        positions + first_row, page_table, requests, table_stride, table_width,
                                        page_size, pool_slots, LANES, BLOCKS)
            owners = narrow(tl.load(request_ids + first_row + lane, lane < live, 0))
        fence()

        remaining = total(counts)
        limit = tl.minimum((remaining * max_share).to(tl.int32), capacity - live)
        own_entries, own_members = entries + tile * capacity, members + tile * capacity
        length, whole, filler = 0, 0, -1

        if page_table is not None:
            listed = tl.minimum(counts, 1)
            last = narrow(tl.load(positions + first_row + lane, lane < live, 0))
            complete = shift_right(last + 1, BLOCK_BITS) * listed
            context, sole = largest(complete), largest(owners * listed)
            short = (context >= FILLED) & (context <= limit) & (context <= largest(counts) * max_context)
            if short & (largest((sole - owners) * listed) == 0):
                remaining, row_bits = 0, listed << lane
                for start in range(0, context, STRETCH):
                    blocks, masks, size, full = list_stretch(start, context, whole == start, dense, codes, row_bits,
                                                             live, BLOCKS)
                    if size > 0:
                        slots = slots_of(blocks, page_table, sole, table_stride, page_size, pool_slots)
                        whole += tl.where(full & (total(tl.minimum(slots, 0)) == 0), size, 0)
                        length, filler = append_blocks(own_entries, own_members, length, filler, slots, masks, size)

        # A round finishes a request or takes a row's whole quota. (A `while` crashes the compilers of the 3.2 line.)
        firsts = tl.minimum(lane, live - 1) * (BLOCKS + PADDING)
        unread = counts.to(tl.float32)  # triton-ascend 3.2.0 would take a loop's integers for addresses.
        for _ in range(tl.where(remaining > 0, remaining // quota + live, 0)):
            if (remaining > 0) & (length <= limit):
                request, offers = tl.full([], 0, tl.int32), tl.minimum(unread.to(tl.int32), 1)
                if page_table is not None:
                    request = least((owners - HUGE_INDEX) * offers + HUGE_INDEX)
                    offers *= is_under(owners, request + 1)
                starts = firsts + BLOCKS + (counts - unread.to(tl.int32) - BLOCKS) * offers

                if total(offers) == 1:  # A row on its own, as in a mixed batch's decode, has nothing to merge with.
                    given = unread * offers
                    count, row = total(given), total(lane * offers)
                    own = codes + total(starts * offers)
                    length = tl.where(length + count <= limit, length, capacity)
                    for start in range(0, tl.where(length <= limit, count, 0), PIECE):
                        rest = tl.load(own + start + place, place < count - start, 0.0).to(tl.int32, bitcast=True)
                        rest = take(rest, tl.minimum(place, count - start - 1))
                        slots = slots_of(rest, page_table, request, table_stride, page_size, pool_slots)
                        length, filler = append_blocks(own_entries, own_members, length, filler, slots,
                                                       tl.full([PIECE], 1 << row, tl.int32), count - start)
                else:
                    # Ascend reads one element at a time if an address depends on a vector that a loop carries.
                    tl.store(cursors + lane, starts)
                    fence()
                    tagged, given = next_codes(codes, tl.load(cursors + lane), quota, source, owner)
                    ordered, pairs, ends, count = merge(tagged)
                    length = tl.where(length + count <= limit, length, capacity)
                    for start in range(0, tl.where(length <= limit, count, 0), RUNS):
                        runs = tl.minimum(start + tl.arange(0, RUNS), count - 1)
                        found, found_members = collect(ordered, pairs, ends, runs, live)
                        found_slots = slots_of(found, page_table, request, table_stride, page_size, pool_slots)
                        length, filler = append_blocks(own_entries, own_members, length, filler, found_slots,
                                                       found_members, count - start)
                unread -= given
                remaining -= total(given)
                fence()

        if (length <= limit) & (filler < pool_slots):
            length = append_tails(own_entries, own_members, length, filler, tails)
        else:
            length = 0
        tl.store(lengths + tile, length)
        tl.store(paged + tile, whole)
