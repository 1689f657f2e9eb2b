"""The plan's second half: the codes of a tile's rows become one list of entries, with a mask of rows for each."""

import triton
import triton.language as tl

from triton_qsa.kernels.attention.plan.entries import PIECE, STEP_BLOCKS, append_tails, store_entries
from triton_qsa.kernels.attention.plan.merge import SIGN, merge, next_codes, share_round
from triton_qsa.kernels.attention.plan.sort import code_of
from triton_qsa.kernels.common.indexing import BLOCK_SIZE, HUGE_INDEX, LAST_TOKEN, take


@triton.jit
def _find_members(
    blocks: tl.tensor, codes: tl.tensor, counts: tl.tensor, positions: tl.tensor, rows: tl.tensor, BLOCKS: tl.constexpr
) -> tl.tensor:
    """Which rows selected each of some logical blocks, by a binary search in each row's codes.

    A row that skipped n of its blocks has block b at one of the places b - n to b. Within the budget, n is 0.
    """
    wanted = code_of(blocks * BLOCK_SIZE + LAST_TOKEN).to(tl.float32, bitcast=True)
    masks = tl.zeros_like(blocks)
    for row in range(rows):
        count = tl.load(counts + row)
        if count > 0:
            skipped = (tl.load(positions + row) + 1) // BLOCK_SIZE - count
            own = tl.load(codes + row * BLOCKS + tl.arange(0, BLOCKS))
            place = tl.minimum(tl.maximum(blocks - skipped, 0), count - 1)
            for halving in range(1, 12):
                if (BLOCKS >> halving > 0) & (BLOCKS >> halving <= skipped):
                    ahead = tl.minimum(place + (BLOCKS >> halving), count - 1)
                    place = tl.where(tl.gather(own, ahead, 0) <= wanted, ahead, place)
            masks |= tl.where(tl.gather(own, place, 0) == wanted, 1 << row, 0)
    return masks


@triton.jit(do_not_specialize=["positions", "rows", "tile_rows", "capacity", "request_ids", "page_table",
                               "table_stride", "table_width", "page_shift", "pool_pages"])
def union_kernel(
    entries: tl.tensor, members: tl.tensor, lengths: tl.tensor, paged: tl.tensor,
    codes: tl.tensor, counts: tl.tensor, tails: tl.tensor,
    rows: tl.tensor, tile_rows: tl.tensor, capacity: tl.tensor, max_share: tl.tensor, max_context: tl.tensor,
    positions: tl.tensor, request_ids: tl.tensor, page_table: tl.tensor, table_stride: tl.tensor,
    table_width: tl.tensor, page_shift: tl.tensor, pool_pages: tl.tensor, LANES: tl.constexpr, BLOCKS: tl.constexpr,
) -> None:
    """Lists each tile's blocks, then its tails. A program loops over tiles of `tile_rows` <= LANES rows.

    entries, members  [tiles, capacity]
    lengths  [tiles]  The number of entries, or 0 to leave the tile to the row path: when the union is over
                      `max_share` of the rows' own lists laid end to end, or a page isn't in the pool.
    paged    [tiles]  How many leading entries are all the blocks of a request, in order.

    A context of at most `max_context` times a row's selection is listed whole, so that the cube can read its pages
    in place. Otherwise the rows' codes merge, in rounds, so that no list has to fit on chip. With a page table, a
    round serves one request, in logical order, so the order of the entries doesn't depend on where the pages lie.
    """
    lane = tl.arange(0, LANES)
    place = tl.arange(0, PIECE)
    row_bits = 1 << lane
    quota, source, owner = share_round(tile_rows, LANES)

    for tile in range(tl.program_id(0), tl.cdiv(rows, tile_rows), tl.num_programs(0)):
        first_row = tile * tile_rows
        live = tl.minimum(rows - first_row, tile_rows)
        own_counts = tl.load(counts + first_row + lane, lane < live, 0)
        ends = (first_row + tl.minimum(lane, live - 1)) * BLOCKS + own_counts
        remaining = tl.sum(own_counts)
        limit = tl.minimum((remaining * max_share).to(tl.int32), capacity - live)
        at = tile * capacity
        length = 0
        whole = 0
        filler = -1  # The slot of some entry.
        requests = tl.zeros([LANES], tl.int32)

        if page_table is not None:
            requests = tl.load(request_ids + first_row + lane, lane < live, 0)
            last = tl.load(positions + first_row + lane, lane < live, 0)
            context = (tl.max(tl.where(own_counts == 0, 0, last)) + 1) // BLOCK_SIZE
            sole = tl.max(tl.where(own_counts == 0, -1, requests))
            one_request = sole == tl.min(tl.where(own_counts == 0, HUGE_INDEX, requests))
            short = (context >= STEP_BLOCKS) & (context <= limit) & (context <= tl.max(own_counts) * max_context)
            if one_request & short:
                length = context
                whole = context
                remaining = 0
                for start in range(0, context, PIECE):
                    listed = tl.minimum(start + place, context - 1)
                    found = _find_members(listed, codes + first_row * BLOCKS, counts + first_row,
                                          positions + first_row, live, BLOCKS)
                    filler = store_entries(entries + at + start, members + at + start,
                                           code_of(listed * BLOCK_SIZE + LAST_TOKEN), found, context - start,
                                           page_table, sole, table_stride, table_width, page_shift, pool_pages)
                    length = tl.where(filler < 0, capacity, length)

        # A round finishes a request or takes a row's whole quota. (A `while` crashes the compilers of the 3.2 line.)
        for _ in range(tl.where(remaining > 0, remaining // quota + live, 0)):
            if (remaining > 0) & (length <= limit):
                # The counts go down in memory: an address from a loop-carried vector is read one by one on Ascend.
                unread = tl.load(counts + first_row + lane, lane < live, 0)
                request = tl.min(tl.where(unread == 0, HUGE_INDEX, requests))
                offer = unread if page_table is None else tl.where(requests == request, unread, 0)
                to = at + length

                count = tl.max(offer)
                if count == tl.sum(offer):  # A row on its own, as in decode, has nothing to merge with.
                    given = offer
                    length += count
                    own = codes + tl.max(tl.where(offer == 0, 0, ends)) - count
                    bit = tl.max(tl.where(offer == 0, 0, row_bits))
                    for start in range(0, tl.where(length <= limit, count, 0), PIECE):
                        rest = tl.load(own + start + place, place < count - start, 0.0).to(tl.int32, bitcast=True)
                        rest = tl.maximum(rest, take(rest, place * 0))  # The first code fills the unused places.
                        filler = store_entries(entries + to + start, members + to + start,
                                               rest, tl.full([PIECE], bit, tl.int32), count - start,
                                               page_table, request, table_stride, table_width, page_shift, pool_pages)
                        length = tl.where(filler < 0, capacity, length)
                else:
                    tagged, given = next_codes(codes, ends - unread, offer, quota, source, owner)
                    blocks, masks, distinct, count = merge(tagged, row_bits)
                    length += count
                    for start in range(0, tl.where(length <= limit, count, 0), PIECE):
                        first = tl.gather(distinct, tl.minimum(start + place, count - 1), 0).to(tl.int32)
                        filler = store_entries(entries + to + start, members + to + start,
                                               take(blocks, first), take(masks, first) & ~SIGN, count - start,
                                               page_table, request, table_stride, table_width, page_shift, pool_pages)
                        length = tl.where(filler < 0, capacity, length)

                tl.debug_barrier()
                tl.store(counts + first_row + lane, unread - given, lane < live)
                tl.debug_barrier()
                remaining -= tl.sum(given)

        if length <= limit:
            length = append_tails(entries + at, members + at, length, tails + first_row, live, filler)
        else:
            length = 0
        tl.store(lengths + tile, length)
        tl.store(paged + tile, whole)
