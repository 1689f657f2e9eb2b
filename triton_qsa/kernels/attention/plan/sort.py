"""The plan's first half: each row's selection becomes a sorted list of codes, and a tail.

A whole block is named by its last token: a logical position in the block op, a slot in the token op. Its code is
`token * 32 + FIRST_CODE`, and the low five bits are left for a row's number in its tile. Read as fp32, every code is a
positive normal number, and these order as their bits do. So the chip's float sort handles 31-bit codes exactly.

    codes   [LANES, BLOCKS + PADDING]  Each row's, ascending, as fp32. The unused ones are NO_CODE or more.
    counts  [LANES]                    How many of them are in use.
    tails   [LANES]                    The slot of the last token of the row's partial block, or -1.

A row that these can't describe exactly gets no code and no tail, which leaves it to the row path.
"""

import triton
import triton.language as tl

from triton_qsa.core.attention.config import CODE_PADDING
from triton_qsa.kernels.common.indexing import BLOCK_SIZE, LAST_TOKEN, below, largest, narrow, shift_right, take, total
from triton_qsa.kernels.common.softmax import larger, smaller
from triton_qsa.kernels.common.target import fence, sort

FIRST_CODE = tl.constexpr(0x00800000)
NO_CODE = tl.constexpr(0x7F000000)
MAX_TOKENS = tl.constexpr((0x7F000000 - 0x00800000) // 32)  # 66 million
PADDING = tl.constexpr(CODE_PADDING)


@triton.jit
def code_of(token: tl.tensor) -> tl.tensor:
    return token * 32 + FIRST_CODE


@triton.jit
def token_of(code: tl.tensor) -> tl.tensor:
    return shift_right(code - FIRST_CODE, 5)


@triton.jit
def _sort_row(
    codes: tl.tensor, counts: tl.tensor, tails: tl.tensor, row: tl.tensor,
    tokens: tl.tensor, used: tl.tensor, tail: tl.tensor, fits: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """Stores the codes of the tokens whose `used` is 1. Returns `counts` and `tails` with this row's."""
    BLOCKS: tl.constexpr = tokens.shape[0]
    place = tl.arange(0, BLOCKS)
    unused = place + NO_CODE
    ordered = sort((unused + (code_of(tokens) - unused) * used).to(tl.float32, bitcast=True))
    tl.store(codes + row * (BLOCKS + PADDING) + place, ordered)

    # A mask can't count a block twice. With no such repeat, every code but the first is over the one before.
    before = tl.gather(ordered, tl.maximum(place - 1, 0), 0)
    rises = tl.minimum(ordered.to(tl.int32, bitcast=True) - before.to(tl.int32, bitcast=True), 1)
    count = total(used - rises * (2 * BLOCKS)) + (BLOCKS - 1) * (2 * BLOCKS)  # Over BLOCKS if there is a repeat.
    own = tl.arange(0, counts.shape[0]) == tl.where(fits & (count <= BLOCKS), row, -1)
    return tl.where(own, count, counts), tl.where(own, tail, tails)


@triton.jit
def pad_codes(codes: tl.tensor, rows: tl.tensor, BLOCKS: tl.constexpr) -> None:
    padding = tl.full([PADDING], NO_CODE, tl.int32).to(tl.float32, bitcast=True)
    for row in range(rows):
        tl.store(codes + row * (BLOCKS + PADDING) + BLOCKS + tl.arange(0, PADDING), padding)


@triton.jit
def sort_blocks(
    codes: tl.tensor, indices: tl.tensor, rows: tl.tensor, top_k: tl.tensor, row_stride: tl.tensor,
    request_ids: tl.tensor, positions: tl.tensor, page_table: tl.tensor, requests: tl.tensor, table_stride: tl.tensor,
    table_width: tl.tensor, page_size: tl.tensor, pool_slots: tl.tensor, LANES: tl.constexpr, BLOCKS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Codes from a tile's rows of up to BLOCKS logical blocks. Returns the counts and the tails."""
    place = tl.arange(0, BLOCKS)
    counts, tails = tl.zeros([LANES], tl.int32), tl.full([LANES], -1, tl.int32)
    upcoming = tl.load(indices + place, place < top_k, -1)  # Each row is loaded while the one before is sorted.
    for row in range(rows):
        size, blocks = upcoming.to(tl.float32), upcoming.to(tl.int32)  # Both are exact for every complete block.
        upcoming = tl.load(indices + tl.minimum(row + 1, rows - 1).to(tl.int64) * row_stride + place, place < top_k, -1)
        request, position = tl.load(request_ids + row), tl.load(positions + row)
        known = (request >= 0) & (request < requests) & (position >= 0) & (position < MAX_TOKENS)
        last = tl.where(known, position, 0).to(tl.int32)
        known &= last // page_size < table_width
        page = tl.load(page_table + tl.where(known, request.to(tl.int64) * table_stride + last // page_size, 0))
        has_tail = (last % BLOCK_SIZE != LAST_TOKEN) & (page >= 0)
        known &= ~has_tail | (page < pool_slots // page_size)
        tail = tl.where(has_tail, page.to(tl.int32) * page_size + last % page_size, -1)

        margin = smaller(size + 1.0, ((last + 1) // BLOCK_SIZE).to(tl.float32) - size)  # Positive if it is complete.
        used = larger(smaller(margin, 1.0), 0.0).to(tl.int32)
        tokens = blocks * BLOCK_SIZE + LAST_TOKEN
        counts, tails = _sort_row(codes, counts, tails, row, tokens, used, tail, known)
    return counts, tails


@triton.jit
def _find_blocks(
    slots: tl.tensor, count: tl.tensor, limit: tl.tensor, SIZE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The last slot in each block of columns, and how many aren't the start of an aligned block, then padding."""
    column = tl.arange(0, SIZE * BLOCK_SIZE)
    loaded = tl.load(slots + column, column < count, -1)
    if loaded.dtype == tl.int64:
        loaded = narrow(loaded)
    starts = tl.arange(0, SIZE) * BLOCK_SIZE
    first = narrow(take(loaded, starts))
    last = first
    gaps = first & 0
    for i in tl.static_range(1, BLOCK_SIZE):
        slot = take(loaded, starts + i)
        padding = below(slot, 0)
        gaps |= tl.where(padding, 0, (slot - (first + i)) | (slot - (last + 1)))
        last = tl.where(padding, last, slot)
    fits = (gaps == 0) & ((last == -1) | (((first & LAST_TOKEN) == 0) & below(first + LAST_TOKEN, limit)))
    return last, tl.sum(tl.where(fits, 0.0, 1.0)).to(tl.int32)


@triton.jit
def sort_slots(
    codes: tl.tensor, indices: tl.tensor, rows: tl.tensor, width: tl.tensor, row_stride: tl.tensor,
    pool_slots: tl.tensor, LANES: tl.constexpr, BLOCKS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The same from plain slots. A row may have one partial block, in its last columns or anywhere before."""
    PIECE: tl.constexpr = 512  # Blocks found at a time, as the widest rows' slots don't fit in UB.
    whole = width // BLOCK_SIZE * BLOCK_SIZE
    limit = tl.minimum(pool_slots, MAX_TOKENS)
    counts, tails = tl.zeros([LANES], tl.int32), tl.full([LANES], -1, tl.int32)
    for row in range(rows):
        slots = indices + tl.cast(row, tl.int64) * row_stride
        if BLOCKS == PIECE:
            tokens, misfits = _find_blocks(slots, whole, limit, PIECE)
        else:  # The pieces meet in the row's own codes. Joining them on chip would overflow UB.
            own, misfits = codes + row * (BLOCKS + PADDING), 0
            for start in range(0, BLOCKS, PIECE):
                column = tl.minimum(start * BLOCK_SIZE, whole)
                found, more = _find_blocks(slots + column, whole - column, limit, PIECE)
                tl.store(own + start + tl.arange(0, PIECE), found.to(tl.float32, bitcast=True))
                misfits += more
            fence()
            tokens = tl.load(own + tl.arange(0, BLOCKS)).to(tl.int32, bitcast=True)
            fence()

        # The same test for the last columns, on the scalar unit: a vector would take as long as for all the blocks.
        last = tl.full([], -1, tl.int64)
        fits = misfits == 0
        for i in range(width - whole):
            slot = tl.load(slots + whole + i).to(tl.int64)
            follows = (i == 0) | ((last >= 0) & (slot == last + 1))
            fits &= (slot < 0) | (follows & (slot % BLOCK_SIZE == i) & ((slot | LAST_TOKEN) < limit))
            last = tl.maximum(last, slot)

        tail = last.to(tl.int32)
        partial = tl.minimum((tokens + 1) & LAST_TOKEN, 1)
        partials = total(partial)
        if partials > 0:
            fits &= (partials == 1) & (tail < 0)
            tail = largest(tokens * partial)
        used = tl.minimum(tokens + 1, 1) - partial
        counts, tails = _sort_row(codes, counts, tails, row, tokens, used, tail, fits)
    return counts, tails
