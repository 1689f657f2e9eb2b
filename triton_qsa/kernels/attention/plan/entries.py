"""Writing a tile's list of entries, which is what the tile path reads. Whole blocks come first, and then the tails.

    entries  The slot of a block's last selected token.
    members  Bit i is set if the tile's row i selected that block.

An entry that no row selects repeats one of the others, the filler, so that it brings no other block into the tile.
"""

import triton
import triton.language as tl

from triton_qsa.core.attention.config import WIDE_STEP_TOKENS
from triton_qsa.kernels.attention.plan.sort import token_of
from triton_qsa.kernels.common.indexing import BLOCK_SIZE, HUGE_INDEX, divide, largest, least, look_up, take

FILLED = tl.constexpr(WIDE_STEP_TOKENS // BLOCK_SIZE.value)  # A list is filled up to a multiple of this.


@triton.jit
def slots_of(
    codes: tl.tensor, page_table: tl.tensor, request: tl.tensor, table_stride: tl.tensor, page_size: tl.tensor,
    pool_slots: tl.tensor,
) -> tl.tensor:
    """Of ascending codes, which are logical if there is a page table. It is -1 on a negative page."""
    slots = token_of(codes)
    if page_table is not None:
        logical = divide(slots, page_size)
        first, last = least(take(logical, tl.arange(0, 16))), largest(logical)
        table = page_table + tl.cast(request, tl.int64) * table_stride
        pages = look_up(table, logical, first, last, pool_slots // page_size)
        slots = tl.minimum(tl.maximum(slots + (pages - logical) * page_size, -1), HUGE_INDEX)
    return slots


@triton.jit
def append_blocks(
    entries: tl.tensor, members: tl.tensor, length: tl.tensor, filler: tl.tensor,
    slots: tl.tensor, masks: tl.tensor, count: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """Adds the first `count` of these, or all. Returns the new length and filler, which is the highest slot so far.

    A slot of -1 becomes the filler. If there is none yet, nothing is added.
    """
    filler = tl.maximum(filler, largest(slots))
    count = tl.where(filler < 0, 0, tl.minimum(count, slots.shape[0]))
    place, missing = tl.arange(0, slots.shape[0]), tl.minimum(slots, 0)
    tl.store(entries + length + place, slots - missing * (filler + 1), place < count)
    tl.store(members + length + place, masks * (missing + 1), place < count)
    return length + count, filler


@triton.jit
def append_tails(
    entries: tl.tensor, members: tl.tensor, length: tl.tensor, filler: tl.tensor, tails: tl.tensor
) -> tl.tensor:
    """Adds an entry for each row up to the last that has a tail, and fills up the list. Returns the new length."""
    LANES: tl.constexpr = tails.shape[0]
    lane = tl.arange(0, LANES)
    used = largest((tl.minimum(tails, 0) + 1) * (lane + 1))
    length, filler = append_blocks(entries, members, length, filler, tails, 1 << lane, used)
    place = tl.arange(0, FILLED)
    tl.store(entries + length + place, tl.full([FILLED], filler, tl.int32), place < (-length & (FILLED - 1)))
    tl.store(members + length + place, tl.zeros([FILLED], tl.int32), place < (-length & (FILLED - 1)))
    return length
