"""Cube. The two matrix products of one segment, which has `tokens` tokens and room for SEGMENT.

K and V come either packed in the workspace or, if there are `entries`, from whole pages of the cache. Each row of a
copy costs time, so packed ones are multiplied WIDE_STEP tokens at a time. A page may hold only one STEP.
"""

import triton
import triton.language as tl

from triton_qsa.core.attention.config import STEP_TOKENS, WIDE_STEP_TOKENS
from triton_qsa.kernels.common.indexing import BLOCK_SIZE, grid, slot_offsets, strided

STEP = tl.constexpr(STEP_TOKENS)
WIDE_STEP = tl.constexpr(WIDE_STEP_TOKENS)


@triton.jit
def segment_tokens(left: tl.tensor, SEGMENT: tl.constexpr) -> tl.tensor:
    """How many tokens the cube takes of a segment, with `left` from its start on."""
    return tl.minimum(tl.cdiv(left, WIDE_STEP) * WIDE_STEP, SEGMENT)


@triton.jit
def _load_step(
    source: tl.tensor, token: tl.tensor, entries: tl.tensor,
    page_size: tl.tensor, page_gap: tl.tensor, slot_stride: tl.tensor, dim_stride: tl.tensor, DIM: tl.constexpr,
) -> tl.tensor:
    """One step of K or V, in one copy to L1."""
    if entries is None:
        at = token * DIM + grid(WIDE_STEP, DIM, DIM)
    else:
        source += slot_offsets(tl.load(entries + token // BLOCK_SIZE) & -BLOCK_SIZE, page_size, page_gap, slot_stride)
        at = strided(STEP, slot_stride)[:, None] + strided(DIM, dim_stride)[None, :]
    return tl.load(source + at)


@triton.jit
def qk(
    scores: tl.tensor, q: tl.tensor, used: tl.tensor, one_hot: tl.tensor, bias: tl.tensor, tokens: tl.tensor,
    k: tl.tensor, entries: tl.tensor,
    page_size: tl.tensor, page_gap: tl.tensor, slot_stride: tl.tensor, dim_stride: tl.tensor,
    ROWS: tl.constexpr, LANES: tl.constexpr, SEGMENT: tl.constexpr, DIM: tl.constexpr,
) -> None:
    """scores = Q K^T + one_hot bias. The second product, if there is one, spreads each query's mask over its heads.

    `q` has the addresses of [ROWS, DIM], and `used` is their mask or None.
    """
    WIDTH: tl.constexpr = WIDE_STEP if entries is None else STEP
    queries = tl.load(q, used)
    if one_hot is not None:
        marks = tl.load(one_hot + grid(ROWS, LANES, LANES))
    for pair in range(0, tokens, 2 * WIDTH):
        for second in tl.static_range(2):  # Two buffers in L0C, so that one is written out while the other fills.
            token = pair + second * WIDTH
            if second == 0 or token < tokens:
                keys = tl.trans(_load_step(k, token, entries, page_size, page_gap, slot_stride, dim_stride, DIM))
                if one_hot is None:
                    product = tl.dot(queries, keys)
                else:
                    product = tl.dot(queries, keys, tl.dot(marks, tl.load(bias + token + grid(LANES, WIDTH, SEGMENT))))
                tl.store(scores + token + grid(ROWS, WIDTH, SEGMENT), product)


@triton.jit
def pv(
    result: tl.tensor, weights: tl.tensor, tokens: tl.tensor, v: tl.tensor,
    entries: tl.tensor, page_size: tl.tensor, page_gap: tl.tensor, slot_stride: tl.tensor, dim_stride: tl.tensor,
    ADDS: tl.constexpr, ROWS: tl.constexpr, SEGMENT: tl.constexpr, DIM: tl.constexpr,
) -> None:
    """result = weights V, or with ADDS, result += weights V. The segment's own sum stays in L0C."""
    WIDTH: tl.constexpr = WIDE_STEP if entries is None else STEP
    # The first step stands apart, or the compiler adds a vector-core store of zeros for a loop that never runs.
    values = _load_step(v, 0, entries, page_size, page_gap, slot_stride, dim_stride, DIM)
    product = tl.dot(tl.load(weights + grid(ROWS, WIDTH, SEGMENT)), values)
    for token in range(WIDTH, tokens, WIDTH):
        values = _load_step(v, token, entries, page_size, page_gap, slot_stride, dim_stride, DIM)
        product = tl.dot(tl.load(weights + token + grid(ROWS, WIDTH, SEGMENT)), values, product)
    if ADDS:
        tl.atomic_add(result + grid(ROWS, DIM, DIM), product)
    else:
        tl.store(result + grid(ROWS, DIM, DIM), product)
