"""One round of merging the sorted codes of a tile's rows, with only what Ascend's vector unit does well."""

import triton
import triton.language as tl

from triton_qsa.kernels.attention.plan.sort import MAX_TOKENS, code_of, token_of
from triton_qsa.kernels.common.indexing import below, least, take, total
from triton_qsa.kernels.common.target import sort

ROUND = tl.constexpr(2048)  # Codes merged at a time: the most that Ascend's sort takes in four passes.


@triton.jit
def share_round(rows: tl.tensor, LANES: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each row's quota of a round. For each of its places, where `next_codes` finds the code, and whose it is."""
    WINDOW: tl.constexpr = 2 * ROUND // LANES
    place = tl.arange(0, ROUND)
    quota = tl.minimum((ROUND - 1) // rows, WINDOW - 1)  # So no code is in the last place, or in a window's last.
    owner = tl.minimum(((place.to(tl.float32) + 0.5) / quota).to(tl.int32), rows)
    return quota, tl.where(below(owner, rows), owner * (WINDOW - quota) + place, WINDOW - 1), owner


@triton.jit
def next_codes(
    codes: tl.tensor, starts: tl.tensor, quota: tl.tensor, source: tl.tensor, owner: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """A round's codes, each tagged with its row, and how many each row gave. One higher code fills the other places.

    Each row offers its next `quota` codes. The round takes those up to the lowest code at which an offer ends, so no
    block is split between two rounds.
    """
    LANES: tl.constexpr = starts.shape[0]
    WINDOW: tl.constexpr = 2 * ROUND // LANES
    offered = tl.load(codes + starts[:, None] + tl.arange(0, WINDOW)[None, :])
    flat = tl.reshape(offered, [2 * ROUND])
    ends = tl.gather(flat, tl.arange(0, LANES) * WINDOW + quota - 1, 0).to(tl.int32, bitcast=True)
    beyond = code_of(tl.minimum(least(token_of(ends)) + 1, MAX_TOKENS))
    given = tl.sum(tl.where(offered < beyond.to(tl.float32, bitcast=True), 1.0, 0.0), 1)
    return tl.minimum(tl.gather(flat, source, 0).to(tl.int32, bitcast=True), beyond) + owner, given


@triton.jit
def _row_bits(codes: tl.tensor) -> tl.tensor:
    return (((codes & 31) + 127) << 23).to(tl.float32, bitcast=True)


@triton.jit
def merge(codes: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Sorts tagged codes, so that each block's make a run. Returns them, their masks, the runs' ends and number.

    A place's mask has the bit of its own row, and that of the next place in its run.
    """
    place = tl.arange(0, ROUND)
    codes = sort(codes.to(tl.float32, bitcast=True)).to(tl.int32, bitcast=True)
    following = take(codes, tl.minimum(place + 1, ROUND - 1))
    goes_on = 1 - tl.minimum((following | 31) - (codes | 31), 1)
    masks = _row_bits(codes).to(tl.int32) | _row_bits(following).to(tl.int32) * goes_on
    # Ascend has no scatter on chip, so a second sort lists the ends.
    return codes, masks, sort((place + goes_on * ROUND).to(tl.float32)), total(1 - goes_on)


@triton.jit
def collect(
    codes: tl.tensor, masks: tl.tensor, ends: tl.tensor, runs: tl.tensor, rows: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The codes and the members of some runs, from what `merge` returned."""
    end = tl.gather(ends, runs, 0).to(tl.int32)
    start = (tl.gather(ends, tl.maximum(runs - 1, 0), 0).to(tl.int32) + 1) * tl.minimum(runs, 1)
    members = tl.zeros_like(runs)
    for skipped in range(0, rows, 2):
        members |= take(masks, tl.minimum(start + skipped, end))
    return take(codes, end), members
