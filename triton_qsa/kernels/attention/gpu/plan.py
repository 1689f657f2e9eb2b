"""The plan for a GPU. It merges a tile's rows with atomic operations on a bitmap, and so needs no sort.

    entries  [tiles, capacity]  The slot of a block's last selected token.
    members  [tiles, capacity]  Bit i is set if the tile's row i selected that block.
    lengths  [tiles]            The number of entries, or 0 to leave the tile to the row path.

A selected block has a key, `kind * KIND + block`. In the block op, the block is logical, and the kind is the tile's
first row of the same request. In the token op, the kind is the place in the block of the last selected token.
Entries are in the order of their keys, so neither the atomics' timing nor the pages' places change a result's bits.
"""

import triton
import triton.language as tl

from triton_qsa.kernels.attention.gpu.common import STEP_BLOCKS, clamp
from triton_qsa.kernels.common.indexing import BLOCK_SIZE, LAST_TOKEN

KIND = tl.constexpr(2**24)
MAX_TOKENS = tl.constexpr(KIND.value * BLOCK_SIZE.value)
NO_KEY = tl.constexpr(2**31 - 1)
WORDS = tl.constexpr(2048)  # In the bitmap.
WINDOW = tl.constexpr(32 * WORDS.value)  # The keys that it covers at a time.
LANES = tl.constexpr(64)  # Up to 31 rows' tails, and less than a step of filling.


@triton.jit
def _count_bits(x: tl.tensor) -> tl.tensor:
    x = x.to(tl.uint32, bitcast=True)
    x -= (x >> 1) & 0x55555555
    x = (x & 0x33333333) + ((x >> 2) & 0x33333333)
    return ((((x + (x >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24).to(tl.int32)


@triton.jit
def _either(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a | b


@triton.jit
def _look_up(
    tokens: tl.tensor, wanted: tl.tensor, table: tl.tensor, page_size: tl.tensor, pool_slots: tl.tensor
) -> tl.tensor:
    """The slots of a request's tokens: -1 if a token isn't wanted or its page is padding, NO_KEY past the pool."""
    page = clamp(tl.load(table + tokens // page_size, wanted, -1))
    slots = tl.where(page < pool_slots // page_size, page * page_size + tokens % page_size, NO_KEY)
    return tl.where(page < 0, -1, slots)


@triton.jit
def _last_slots(slots: tl.tensor, columns: tl.tensor, pool_slots: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """For each pointer to up to a block of columns: the last slot, and whether they start a block and then stop."""
    last = clamp(tl.load(slots, columns > 0, -1))
    fits = (last < 0) | ((last % BLOCK_SIZE == 0) & (last + LAST_TOKEN < tl.minimum(pool_slots, MAX_TOKENS)))
    for i in tl.static_range(1, BLOCK_SIZE):
        slot = clamp(tl.load(slots + i, columns > i, -1))
        fits &= (slot < 0) | ((slot == last + 1) & (slot % BLOCK_SIZE == i))
        last = tl.maximum(last, slot)
    return last, fits


@triton.jit
def _mark(bitmap: tl.tensor, keys: tl.tensor, count: tl.tensor, base: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    """Sets the bit of each key in the window that starts at `base`. Returns the lowest key past it."""
    tl.store(bitmap + tl.arange(0, WORDS), 0)
    tl.debug_barrier()
    later = tl.full([CHUNK], NO_KEY, tl.int32)
    for start in range(0, count, CHUNK):
        key = tl.load(keys + start + tl.arange(0, CHUNK))
        tl.atomic_or(bitmap + (key & (WINDOW - 1)) // 32, 1 << (key & 31), key & -WINDOW == base, "relaxed", "cta")
        later = tl.minimum(later, tl.where(key < base + WINDOW, NO_KEY, key))
    tl.debug_barrier()
    return tl.min(later)


# With no pointer known to be aligned, every vector has the layout of the atomics, and none is converted.
@triton.jit(do_not_specialize=["entries", "members", "done", "keys", "bitmap", "ranks", "indices", "page_table",
                               "request_ids", "positions", "rows", "tile_rows", "kv_heads", "width", "index_stride",
                               "pool_slots", "capacity", "requests", "table_width", "table_stride", "page_size"])
def bitmap_plan_kernel(
    entries: tl.tensor, members: tl.tensor, lengths: tl.tensor, done: tl.tensor,
    keys: tl.tensor, bitmap: tl.tensor, ranks: tl.tensor,
    indices: tl.tensor, rows: tl.tensor, tile_rows: tl.tensor, kv_heads: tl.tensor, width: tl.tensor,
    index_stride: tl.tensor, pool_slots: tl.tensor, capacity: tl.tensor, max_share: tl.tensor,
    page_table: tl.tensor, request_ids: tl.tensor, positions: tl.tensor,
    requests: tl.tensor, table_width: tl.tensor, table_stride: tl.tensor, page_size: tl.tensor,
    BLOCKS: tl.constexpr, CHUNK: tl.constexpr,
) -> None:
    """A program loops over tiles, with its own part of `keys`, `bitmap` and `ranks`. It sets every row's `done`.

    A row that the entries can't describe exactly is a member of none, so the tile kernel clears its `done`.
    """
    keys += tl.program_id(0) * tl.cdiv(tile_rows * BLOCKS, CHUNK) * CHUNK
    bitmap += tl.program_id(0) * WORDS
    ranks += tl.program_id(0) * WORDS
    lane, place, word = tl.arange(0, LANES), tl.arange(0, CHUNK), tl.arange(0, WORDS)
    column = tl.arange(0, BLOCKS)[None, :]

    for tile in range(tl.program_id(0), tl.cdiv(rows, tile_rows), tl.num_programs(0)):
        first_row = tl.cast(tile * tile_rows, tl.int64)
        live = tl.minimum(rows - tile * tile_rows, tile_rows)
        own_entries, own_members = entries + tile * capacity, members + tile * capacity
        for start in range(0, live * kv_heads, LANES):
            tl.store(done + first_row * kv_heads + start + lane, 1, start + lane < live * kv_heads)

        # Each row's tail, and whether the row can be planned so far.
        if page_table is None:
            after = indices + (first_row + lane) * index_stride + width // BLOCK_SIZE * BLOCK_SIZE
            tails, fit = _last_slots(after, tl.where(lane < live, width % BLOCK_SIZE, 0), pool_slots)
        else:
            request = clamp(tl.load(request_ids + first_row + lane, lane < live, -1))
            last = clamp(tl.load(positions + first_row + lane, lane < live, -1))
            fit = (request >= 0) & (request < requests) & (last >= 0) & (last < MAX_TOKENS)
            fit &= last // page_size < table_width
            has_tail = fit & (last % BLOCK_SIZE != LAST_TOKEN)
            tails = _look_up(last, has_tail, page_table + request.to(tl.int64) * table_stride, page_size, pool_slots)
            fit &= tails != NO_KEY
            complete = tl.where(fit, (last + 1) // BLOCK_SIZE, 0)
            kinds = tl.min(tl.where(request[:, None] == request[None, :], lane[None, :], LANES), 1)
        left_out = tl.sum(tl.where(fit | (lane >= live), 0, 1 << (lane & 31)))  # A mask of rows.

        lowest, selected = tl.full([], NO_KEY, tl.int32), 0
        for start in range(0, live, CHUNK // BLOCKS):
            row = start + tl.arange(0, CHUNK // BLOCKS)
            own = indices + ((first_row + row) * index_stride)[:, None]
            if page_table is None:
                columns = tl.where((row[:, None] < live) & (column < width // BLOCK_SIZE), BLOCK_SIZE, 0)
                slots, fits = _last_slots(own + column * BLOCK_SIZE, columns, pool_slots)
                clean = tl.min(fits.to(tl.int32), 1) == 1
                left_out |= tl.sum(tl.where(clean, 0, 1 << (row & 31)))
                key = tl.where(clean[:, None] & (slots >= 0), slots % BLOCK_SIZE * KIND + slots // BLOCK_SIZE, NO_KEY)
            else:
                block = clamp(tl.load(own + column, (row[:, None] < live) & (column < width), -1))
                valid = (block >= 0) & (block < tl.gather(complete, row, 0)[:, None])
                key = tl.where(valid, tl.gather(kinds, row, 0)[:, None] * KIND + block, NO_KEY)
            tl.store(keys + row[:, None] * BLOCKS + column, key)
            lowest, selected = tl.minimum(lowest, tl.min(key)), selected + tl.sum((key != NO_KEY).to(tl.int32))

        # A key's entry comes after as many others as there are bits set before its own.
        limit = tl.minimum((selected * max_share).to(tl.int32), capacity - live)
        length, filler, padded = 0, -1, 0
        while (lowest != NO_KEY) & (length <= limit):
            base = lowest & -WINDOW
            lowest = _mark(bitmap, keys, live * BLOCKS, base, CHUNK)
            counts = _count_bits(tl.load(bitmap + word))
            tl.store(ranks + word, length + tl.cumsum(counts, 0) - counts)
            earlier, length = length, length + tl.sum(counts)
            if length <= limit:
                for start in range(earlier, length, CHUNK):
                    tl.store(own_members + start + place, 0, start + place < length)
                tl.debug_barrier()
                if page_table is not None:
                    table = page_table + tl.load(request_ids + first_row + base // KIND).to(tl.int64) * table_stride
                repeats, highest = tl.zeros([CHUNK], tl.int32), tl.full([CHUNK], -1, tl.int32)
                holes = tl.zeros([CHUNK], tl.int1)
                for start in range(0, live * BLOCKS, CHUNK):
                    chosen = tl.load(keys + start + place)
                    inside, at = chosen & -WINDOW == base, (chosen & (WINDOW - 1)) // 32
                    before = tl.load(bitmap + at, inside, 0) & ~(-1 << (chosen & 31))
                    rank = tl.load(ranks + at, inside, 0) + _count_bits(before)
                    bit = 1 << ((start + place) // BLOCKS & 31)
                    others = tl.atomic_or(own_members + rank, bit, inside, "relaxed", "cta")
                    repeats |= tl.where(inside, others & bit, 0)  # A mask can't count a block twice.
                    new, token = inside & (others == 0), (chosen & (KIND - 1)) * BLOCK_SIZE
                    if page_table is None:
                        entry = token + base // KIND
                    else:
                        entry = _look_up(token + LAST_TOKEN, new, table, page_size, pool_slots)
                    tl.store(own_entries + rank, entry, new)
                    highest = tl.maximum(highest, tl.where(new, entry, -1))
                    holes |= new & (entry < 0)
                left_out |= tl.reduce(repeats, 0, _either)
                filler, padded = tl.maximum(filler, tl.max(highest)), padded | tl.max(holes.to(tl.int32))
            tl.debug_barrier()

        # An entry with no member repeats one of the others, so that it brings no other block into the tile.
        tailed = (tails >= 0) & ((left_out >> (lane & 31)) & 1 == 0)
        filler = tl.maximum(filler, tl.max(tl.where(tailed, tails, -1)))
        if (length <= limit) & (filler >= 0) & (filler != NO_KEY):  # Which it is after a page past the pool.
            for start in range(0, tl.where((left_out | padded) == 0, 0, length), CHUNK):
                listed = start + place < length
                hole = tl.load(own_entries + start + place, listed, 0) < 0
                tl.store(own_entries + start + place, filler, hole)
                tl.atomic_and(own_members + start + place, tl.where(hole, 0, ~left_out), listed, "relaxed", "cta")
            used = tl.max(tl.where(tailed, lane + 1, 0))
            room = lane < tl.cdiv(length + used, STEP_BLOCKS) * STEP_BLOCKS - length
            tl.store(own_entries + length + lane, tl.where(tailed, tails, filler), room)
            tl.store(own_members + length + lane, tl.where(tailed, 1 << (lane & 31), 0), room)
            length += used
        else:
            length = 0
        tl.store(lengths + tile, length)
        tl.debug_barrier()
