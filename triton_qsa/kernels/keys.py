"""The plan's first half: each row's selection becomes a sorted list of keys.

A key stands for a block, whole or partial, by its last selected token: a logical position in the block op, a
slot in the token op. A causal tail is thus one more key. A row that keys can't describe exactly gets none, which
leaves it to the row path.

A key is `token * 32 + FIRST_KEY`, and the low five bits are left for a row's number in its tile. Read as fp32,
every key is a positive normal number, and these order as their bits do. So the chip's float sort and float
comparisons handle 31-bit keys exactly.
"""

import triton
import triton.language as tl

from triton_qsa.kernels.steps import below, narrow, take
from triton_qsa.kernels.target import sort

FIRST_KEY = tl.constexpr(0x00800000)
NO_KEY = tl.constexpr(0x7F000000)
MAX_TOKENS = tl.constexpr((0x7F000000 - 0x00800000) // 32)  # 66 million
KEY_PADDING = tl.constexpr(256)  # Room after a row's blocks for its tail, and for reading ahead.


@triton.jit
def as_float(keys: tl.tensor) -> tl.tensor:
    return keys.to(tl.float32, bitcast=True)


@triton.jit
def sort_keys(keys: tl.tensor) -> tl.tensor:
    return sort(as_float(keys)).to(tl.int32, bitcast=True)


@triton.jit
def _store_keys(
    keys: tl.tensor, counts: tl.tensor, row: tl.tensor, tokens: tl.tensor, tail: tl.tensor, faults: tl.tensor
) -> None:
    """Stores one row's keys, ascending, then NO_KEY. `tokens` and the scalar `tail` are negative where unused."""
    BLOCKS: tl.constexpr = tokens.shape[0]
    lane = tl.arange(0, BLOCKS)
    ordered = sort_keys(tl.where(below(tokens, 0), NO_KEY, tokens * 32 + FIRST_KEY))
    previous = tl.where(lane == 0, 0, take(ordered, tl.maximum(lane - 1, 0)))
    used = (ordered != NO_KEY).to(tl.float32)
    tail_key = tl.where(tail < 0, NO_KEY, tail * 32 + FIRST_KEY)

    # A mask can't count a block twice.
    faults += tl.sum(tl.where((ordered == previous) | (ordered == tail_key), used, 0.0))
    floor = tl.where(faults > 0, NO_KEY, 0)
    count = tl.where(faults > 0, 0, tl.sum(used).to(tl.int32) + tl.where(tail < 0, 0, 1))

    # Inserting the tail moves the keys above it up one place.
    merged = tl.maximum(previous, tl.minimum(ordered, tail_key))
    largest = tl.maximum(take(ordered, tl.full([KEY_PADDING], BLOCKS - 1, tl.int32)), tail_key)
    extra = tl.arange(0, KEY_PADDING)
    keys += row * (BLOCKS + KEY_PADDING)
    tl.store(keys + lane, tl.maximum(merged, floor))
    tl.store(keys + BLOCKS + extra, tl.maximum(tl.where(extra == 0, largest, NO_KEY), floor))
    tl.store(counts + row, count)


@triton.jit(do_not_specialize=["block_indices", "request_ids", "positions", "rows", "top_k", "row_stride",
                               "requests", "table_tokens"])
def block_keys_kernel(
    keys: tl.tensor, counts: tl.tensor, block_indices: tl.tensor, request_ids: tl.tensor, positions: tl.tensor,
    rows: tl.tensor, top_k: tl.tensor, row_stride: tl.tensor, requests: tl.tensor, table_tokens: tl.tensor,
    BLOCKS: tl.constexpr,
) -> None:
    """Keys from logical blocks. A program loops over rows, and sorts each in one vector of BLOCKS >= top_k."""
    lane = tl.arange(0, BLOCKS)
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        request = tl.load(request_ids + row)
        position = tl.load(positions + row)
        known = (request >= 0) & (request < requests) & (position >= 0)
        known &= position < tl.minimum(table_tokens, MAX_TOKENS)
        last = tl.where(known, position, -1).to(tl.int32)

        blocks = narrow(tl.load(block_indices + tl.cast(row, tl.int64) * row_stride + lane, lane < top_k, -1))
        tokens = tl.where(below(blocks, (last + 1) // 4), blocks, -1) * 4 + 3
        _store_keys(keys, counts, row, tokens, tl.where(last % 4 == 3, -1, last), 0.0)


@triton.jit
def _find_blocks(slots: tl.tensor, limit: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Each four columns' last slot, and how many fours aren't the start of an aligned block followed by padding."""
    column = tl.arange(0, slots.shape[0] // 4) * 4
    first = take(slots, column)
    fits = (first == -1) | (((first & 3) == 0) & below(first + 3, limit))
    last = first
    for i in tl.static_range(1, 4):
        slot = take(slots, column + i)
        fits &= (slot == -1) | ((slot == first + i) & (slot == last + 1) & (first != -1))
        last = tl.maximum(last, slot)
    return last, tl.sum(tl.where(fits, 0.0, 1.0))


@triton.jit(do_not_specialize=["token_slots", "rows", "width", "row_stride", "pool_slots"])
def slot_keys_kernel(
    keys: tl.tensor, counts: tl.tensor, token_slots: tl.tensor,
    rows: tl.tensor, width: tl.tensor, row_stride: tl.tensor, pool_slots: tl.tensor,
    BLOCKS: tl.constexpr,
) -> None:
    """Keys from plain slots, for `width // 4 <= BLOCKS`. The `width % 4` last columns are the row's tail."""
    PIECE: tl.constexpr = 512  # Blocks found at a time, as the widest rows' slots don't fit in UB.
    block = tl.arange(0, BLOCKS)
    column = tl.arange(0, PIECE * 4)
    extra = tl.arange(0, 64)
    whole = width // 4 * 4
    limit = tl.minimum(pool_slots, MAX_TOKENS)
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        slots = token_slots + tl.cast(row, tl.int64) * row_stride
        tail, faults = _find_blocks(narrow(tl.load(slots + whole + extra, extra < width - whole, -1)), limit)
        tokens = tl.full([BLOCKS], -1, tl.int32)
        for start in range(0, whole, PIECE * 4):
            found, misfits = _find_blocks(narrow(tl.load(slots + start + column, column < whole - start, -1)), limit)
            tokens = tl.where((block & -PIECE) == start // 4, take(found, block & (PIECE - 1)), tokens)
            faults += misfits
        _store_keys(keys, counts, row, tokens, tl.max(tail), faults)
