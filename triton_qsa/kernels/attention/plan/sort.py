"""The plan's first half: each row's selection becomes a sorted list of codes, and a tail.

A block, whole or partial, is named by its last selected token: a logical position in the block op, a slot in the
token op. Its code is `token * 32 + FIRST_CODE`, and the low five bits are left for a row's number in its tile. Read as
fp32, every code is a positive normal number, and these order as their bits do. So the chip's float sort handles
31-bit codes exactly.

    codes   [rows, BLOCKS]  Ascending, as fp32.
    counts  [rows]          How many of them are in use.
    tails   [rows]          The slot of the last token of the row's causal tail, or -1.

A row that these can't describe exactly gets no code and no tail, which leaves it to the row path.
"""

import triton
import triton.language as tl

from triton_qsa.kernels.common.indexing import BLOCK_SIZE, LAST_TOKEN, below, narrow, take
from triton_qsa.kernels.common.target import sort

FIRST_CODE = tl.constexpr(0x00800000)
NO_CODE = tl.constexpr(0x7F000000)
MAX_TOKENS = tl.constexpr((0x7F000000 - 0x00800000) // 32)  # 66 million


@triton.jit
def code_of(token: tl.tensor) -> tl.tensor:
    return token * 32 + FIRST_CODE


@triton.jit
def _store_row(
    codes: tl.tensor, counts: tl.tensor, tails: tl.tensor, row: tl.tensor,
    tokens: tl.tensor, used: tl.tensor, tail: tl.tensor, fits: tl.tensor,
) -> None:
    BLOCKS: tl.constexpr = tokens.shape[0]
    lane = tl.arange(0, BLOCKS)
    ordered = sort(tl.where(used, code_of(tokens), NO_CODE).to(tl.float32, bitcast=True))
    tl.store(codes + row * BLOCKS + lane, ordered)

    # A mask can't count a block twice. With no such repeat, only the first code and the padding equal the one before.
    count = tl.sum(used.to(tl.float32)).to(tl.int32)
    repeats = tl.sum((ordered == tl.gather(ordered, tl.maximum(lane - 1, 0), 0)).to(tl.float32)).to(tl.int32)
    fits &= repeats == tl.maximum(BLOCKS - count, 1)
    tl.store(counts + row, tl.where(fits, count, 0))
    tl.store(tails + row, tl.where(fits, tail, -1))


@triton.jit(do_not_specialize=["block_indices", "positions", "rows", "top_k", "row_stride", "requests", "request_ids",
                               "page_table", "table_stride", "table_width", "page_shift", "pool_pages"])
def sort_blocks_kernel(
    codes: tl.tensor, counts: tl.tensor, tails: tl.tensor, block_indices: tl.tensor,
    rows: tl.tensor, top_k: tl.tensor, row_stride: tl.tensor, requests: tl.tensor,
    positions: tl.tensor, request_ids: tl.tensor, page_table: tl.tensor, table_stride: tl.tensor,
    table_width: tl.tensor, page_shift: tl.tensor, pool_pages: tl.tensor, BLOCKS: tl.constexpr,
) -> None:
    """Codes from logical blocks. A program loops over rows, and sorts each in one vector of BLOCKS >= top_k."""
    lane = tl.arange(0, BLOCKS)
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        request = tl.load(request_ids + row)
        position = tl.load(positions + row)
        known = (request >= 0) & (request < requests) & (position >= 0) & (position < MAX_TOKENS)
        known &= (position >> page_shift) < table_width
        last = tl.where(known, position, 0)
        page = tl.load(page_table + tl.where(known, request, 0).to(tl.int64) * table_stride + (last >> page_shift))
        tail = (page.to(tl.int32) << page_shift) + (last & ((1 << page_shift) - 1))
        has_tail = last % BLOCK_SIZE != LAST_TOKEN
        known &= ~has_tail | ((page >= 0) & (page < pool_pages))

        blocks = tl.load(block_indices + tl.cast(row, tl.int64) * row_stride + lane, lane < top_k, -1)
        size = blocks.to(tl.float32)  # Exact for every complete block.
        complete = (size >= 0) & (size < ((last + 1) // BLOCK_SIZE).to(tl.float32))
        tokens = blocks.to(tl.int32) * BLOCK_SIZE + LAST_TOKEN
        _store_row(codes, counts, tails, row, tokens, complete, tl.where(has_tail, tail, -1), known)


@triton.jit
def _find_blocks(slots: tl.tensor, limit: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The last slot in each block of columns, and how many aren't the start of an aligned block, then padding."""
    column = tl.arange(0, slots.shape[0] // BLOCK_SIZE) * BLOCK_SIZE
    first = narrow(take(slots, column))
    last = first
    gaps = first & 0
    for i in tl.static_range(1, BLOCK_SIZE):
        slot = take(slots, column + i)
        padding = below(slot, 0)
        gaps |= tl.where(padding, 0, (slot - (first + i)) | (slot - (last + 1)))
        last = tl.where(padding, last, slot)
    fits = (gaps == 0) & ((last == -1) | (((first & LAST_TOKEN) == 0) & below(first + LAST_TOKEN, limit)))
    return last, tl.sum(tl.where(fits, 0.0, 1.0))


@triton.jit
def _load_slots(slots: tl.tensor, count: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    column = tl.arange(0, COLUMNS)
    loaded = tl.load(slots + column, column < count, -1)
    if loaded.dtype == tl.int64:
        loaded = narrow(loaded)
    return loaded


@triton.jit(do_not_specialize=["token_slots", "rows", "width", "row_stride", "pool_slots"])
def sort_slots_kernel(
    codes: tl.tensor, counts: tl.tensor, tails: tl.tensor, token_slots: tl.tensor,
    rows: tl.tensor, width: tl.tensor, row_stride: tl.tensor, pool_slots: tl.tensor, BLOCKS: tl.constexpr,
) -> None:
    """Codes from plain slots, for up to BLOCKS blocks. The columns after the last whole block are the row's tail."""
    PIECE: tl.constexpr = 512  # Blocks found at a time, as the widest rows' slots don't fit in UB.
    COLUMNS: tl.constexpr = PIECE * BLOCK_SIZE
    block = tl.arange(0, BLOCKS)
    whole = width // BLOCK_SIZE * BLOCK_SIZE
    limit = tl.minimum(pool_slots, MAX_TOKENS)
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        slots = token_slots + tl.cast(row, tl.int64) * row_stride
        tokens, misfits = _find_blocks(_load_slots(slots, whole, COLUMNS), limit)
        if BLOCKS > PIECE:
            tokens = tl.where(below(block, PIECE), take(tokens, block & (PIECE - 1)), -1)
            for start in range(COLUMNS, whole, COLUMNS):
                found, more = _find_blocks(_load_slots(slots + start, whole - start, COLUMNS), limit)
                tokens = tl.where((block & -PIECE) == start // BLOCK_SIZE, take(found, block & (PIECE - 1)), tokens)
                misfits += more

        # The same test for the tail, on the scalar unit: a vector would take as long as for all the blocks.
        tail = tl.full([], -1, tl.int64)
        fits = misfits == 0
        for i in range(width - whole):
            slot = tl.load(slots + whole + i).to(tl.int64)
            follows = (i == 0) | ((tail >= 0) & (slot == tail + 1))
            fits &= (slot < 0) | (follows & (slot % BLOCK_SIZE == i) & ((slot | LAST_TOKEN) < limit))
            tail = tl.maximum(tail, slot)
        _store_row(codes, counts, tails, row, tokens, tokens != -1, tail.to(tl.int32), fits)
