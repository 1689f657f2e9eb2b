"""One round of merging the sorted codes of a tile's rows, with only what Ascend's vector unit does well."""

import triton
import triton.language as tl

from triton_qsa.kernels.attention.plan.sort import NO_CODE
from triton_qsa.kernels.common.indexing import below, take
from triton_qsa.kernels.common.target import sort

ROUND = tl.constexpr(2048)  # Codes merged at a time: the most that Ascend's sort takes in three passes.
SIGN = tl.constexpr(-(2**31))


@triton.jit
def share_round(rows: tl.tensor, LANES: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each row's quota of a round. For each of its places, where `next_codes` finds the code, and whose it is."""
    WINDOW: tl.constexpr = 2 * ROUND // LANES
    place = tl.arange(0, ROUND)
    quota = tl.minimum(ROUND // rows, WINDOW - 1)  # So a window's last column is never a code.
    owner = ((place.to(tl.float32) + 0.5) / quota).to(tl.int32)
    return quota, tl.where(below(owner, rows), owner * (WINDOW - quota) + place, WINDOW - 1), owner


@triton.jit
def next_codes(
    codes: tl.tensor, starts: tl.tensor, unread: tl.tensor, quota: tl.tensor, source: tl.tensor, owner: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """A round's codes, each tagged with its row, and how many each row gave.

    Each row offers its next `quota` codes. The round takes those up to the lowest code at which an offer ends, so no
    block is split between two rounds.
    """
    LANES: tl.constexpr = starts.shape[0]
    WINDOW: tl.constexpr = 2 * ROUND // LANES
    column = tl.arange(0, WINDOW)[None, :]
    offered = tl.load(codes + starts[:, None] + column).to(tl.int32, bitcast=True)
    offered = tl.where(below(column, tl.minimum(unread, quota)[:, None]), offered, NO_CODE)
    flat = tl.reshape(offered, [2 * ROUND])
    end = tl.minimum(tl.min(take(flat, tl.arange(0, LANES) * WINDOW + quota - 1)), NO_CODE - 1)
    packed = take(flat, source)
    given = tl.sum(below(offered, end + 1).to(tl.float32), 1).to(tl.int32)
    return tl.where(below(packed, end + 1), packed + owner, NO_CODE), given


@triton.jit
def merge(codes: tl.tensor, row_bits: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Sorts tagged codes. Returns them untagged, with masks of rows, then the distinct ones' places and number."""
    place = tl.arange(0, ROUND)
    codes = sort(codes.to(tl.float32, bitcast=True)).to(tl.int32, bitcast=True)
    blocks = codes & -32
    first = ((take(blocks, tl.maximum(place - 1, 0)) != blocks) | (place == 0)) & (codes != NO_CODE)
    last = take(blocks, tl.minimum(place + 1, ROUND - 1)) != blocks

    # Equal blocks are neighbours, so doubling steps collect all of a block's rows in its first place.
    # The sign bit says that a place has reached the end of its run.
    members = take(row_bits, codes & 31) | tl.where(last, SIGN, 0)
    for doubling in tl.static_range(5):
        if (1 << doubling) < row_bits.shape[0]:
            members |= tl.where(below(members, 0), 0, take(members, tl.minimum(place + (1 << doubling), ROUND - 1)))

    # Ascend has no scatter on chip, so a second sort lists the first places.
    distinct = sort(tl.where(first, place.to(tl.float32), ROUND - 1.0))
    return blocks, members, distinct, tl.sum(first.to(tl.float32)).to(tl.int32)
