"""The indexer's baseline: write all the scores, then sort them. It can be defined only on the stand-in device."""

import triton
import triton.language as tl

from triton_qsa.kernels.common.target import sort

LINES, STEP = tl.constexpr(128), tl.constexpr(128)
PIECE = tl.constexpr(4096)  # The largest power of two that the chip's sort takes.


@triton.jit
def score_kernel(
    scores: tl.tensor, q: tl.tensor, k_cache: tl.tensor, keys: tl.tensor, HEADS: tl.constexpr, DIM: tl.constexpr
) -> None:
    """One tile's scores."""
    d, column = tl.arange(0, DIM)[None, :], tl.arange(0, STEP)
    queries = tl.load(q + tl.arange(0, LINES)[:, None] * DIM + d)
    for key in range(0, keys, STEP):
        products = tl.dot(queries, tl.trans(tl.load(k_cache + (key + column[:, None]) * DIM + d)))
        kept = tl.maximum(products, 0.0, propagate_nan=tl.PropagateNan.ALL)
        summed = tl.sum(tl.reshape(kept, [LINES // HEADS, HEADS, STEP]), 1)
        tl.store(scores + tl.arange(0, LINES // HEADS)[:, None] * keys + key + column[None, :], summed)


@triton.jit
def sort_kernel(best: tl.tensor, scores: tl.tensor, pieces: tl.tensor) -> None:
    """It neither merges the pieces nor finds their indices, so it does less than a selection needs."""
    place = tl.arange(0, PIECE)
    for piece in range(pieces):
        ordered = sort(tl.load(scores + piece * PIECE + place))
        tl.store(best + piece * 512 + place, ordered, place < 512)
