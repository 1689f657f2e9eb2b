"""Writing a tile's list of entries, which is what the tile path reads.

    entries  The slot of a block's last selected token.
    members  Bit i is set if the tile's row i selected that block.
"""

import triton
import triton.language as tl

from triton_qsa.core.attention.config import STEP_TOKENS
from triton_qsa.kernels.attention.plan.sort import FIRST_CODE
from triton_qsa.kernels.common.indexing import BLOCK_SIZE, below, narrow, shift_right, take

PIECE = tl.constexpr(512)  # Entries written at a time.
TABLE_WINDOW = tl.constexpr(512)  # Pages looked up at a time.
STEP_BLOCKS = tl.constexpr(STEP_TOKENS // BLOCK_SIZE.value)


@triton.jit
def store_entries(
    entries: tl.tensor, members: tl.tensor, codes: tl.tensor, masks: tl.tensor, count: tl.tensor,
    page_table: tl.tensor, request: tl.tensor, table_stride: tl.tensor, table_width: tl.tensor,
    page_shift: tl.tensor, pool_pages: tl.tensor,
) -> tl.tensor:
    """Stores the first `count` of PIECE codes, all of them real. Returns one of their slots, or -1 for a bad page.

    With a page table, the codes are logical. The request's line comes on chip in windows, as a load per code would be
    a scalar loop.
    """
    slots = shift_right(codes - FIRST_CODE, 5)
    inside = True
    if page_table is not None:
        table = page_table + request.to(tl.int64) * table_stride
        logical = shift_right(slots, page_shift)
        column = tl.arange(0, TABLE_WINDOW)
        pages = tl.zeros_like(slots)
        for start in range(tl.min(logical), tl.max(logical) + 1, TABLE_WINDOW):
            window = narrow(tl.load(table + start + column, column < table_width - start, -1))
            found = take(window, tl.minimum(tl.maximum(logical - start, 0), TABLE_WINDOW - 1))
            pages = tl.where(below(logical, start), pages, found)
        inside = (tl.min(pages) >= 0) & (tl.max(pages) < pool_pages)
        slots = (pages << page_shift) + (slots & ((1 << page_shift) - 1))
    place = tl.arange(0, PIECE)
    tl.store(entries + place, slots, place < count)
    tl.store(members + place, masks, place < count)
    return tl.where(inside, tl.max(slots), -1)


@triton.jit
def append_tails(
    entries: tl.tensor, members: tl.tensor, length: tl.tensor, tails: tl.tensor, rows: tl.tensor, filler: tl.tensor
) -> tl.tensor:
    """Adds an entry for each row's tail, and fills up the tile path's last step. Returns the new length.

    An entry that no row selects repeats one of the others, so that it brings no other block into the tile.
    """
    lane = tl.arange(0, 64)  # Up to 31 tails, and less than a step of filling.
    slots = tl.load(tails + lane, lane < rows, -1)
    filler = tl.maximum(filler, tl.max(slots))
    used = tl.max(tl.where(slots == -1, 0, lane + 1))
    room = lane < tl.cdiv(length + used, STEP_BLOCKS) * STEP_BLOCKS - length
    tl.store(entries + length + lane, tl.where(slots == -1, filler, slots), room)
    tl.store(members + length + lane, tl.where(slots == -1, 0, 1 << (lane & 31)), room)
    return length + used
