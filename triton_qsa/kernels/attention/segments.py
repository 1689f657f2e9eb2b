"""What a pipeline's stage needs to know of its work, which is the number of a segment of a (tile, KV head) pair."""

import triton
import triton.language as tl

from triton_qsa.kernels.attention.products import STEP, segment_tokens
from triton_qsa.kernels.common.indexing import BLOCK_SIZE

IDLE = tl.constexpr(-1)
DRAIN = tl.constexpr(4)  # Beats after a segment's gathering until its tile's result is stored.


@triton.jit
def locate(
    work: tl.tensor, lengths: tl.tensor, paged: tl.tensor, tile_rows: tl.tensor, kv_heads: tl.tensor,
    segments: tl.tensor, SEGMENT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Of a segment: its KV head, its first entry, its tokens, the step where tails may begin, and if it is whole pages.

    The tokens include the plan's filling.
    """
    ENTRIES: tl.constexpr = SEGMENT // BLOCK_SIZE
    pair = tl.maximum(work, 0) // segments
    tile = pair // kv_heads
    start = tl.maximum(work, 0) % segments * ENTRIES
    left = tl.where(work == IDLE, 0, tl.load(lengths + tile) - start) * BLOCK_SIZE
    tokens = segment_tokens(left, SEGMENT)
    in_place = start + ENTRIES <= tl.load(paged + tile)
    tails = tl.where(in_place, SEGMENT, tl.maximum(left - tile_rows * BLOCK_SIZE, 0) & -STEP)
    return (pair % kv_heads).to(tl.int64), tile * segments * ENTRIES + start, tokens, tails, in_place


@triton.jit
def queries_of(
    work: tl.tensor, rows: tl.tensor, tile_rows: tl.tensor, kv_heads: tl.tensor, segments: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The first row of a segment's tile, and how many it has."""
    first = work // segments // kv_heads * tile_rows
    return first.to(tl.int64), tl.minimum(rows - first, tile_rows)
