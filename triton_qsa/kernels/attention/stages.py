"""The stages through which the tile kernel passes one segment of a union. `tile` schedules them.

Stages exchange data through the workspace in global memory, as Ascend's cube and vector cores have no other way. A tile
has ROWS (query, head) rows, query by query; a segment has SEGMENT tokens. `blocks` is the number of the union's
entries from the segment's start on, so it may exceed what the segment holds.
"""

import triton
import triton.language as tl

from triton_qsa.core.attention.config import STEP_TOKENS
from triton_qsa.kernels.attention.plan.entries import STEP_BLOCKS
from triton_qsa.kernels.common.indexing import BLOCK_SIZE, LAST_TOKEN, below, shift_right, slot_offsets, strided, take
from triton_qsa.kernels.common.softmax import LOWEST, round_weights, softmax_step, store_result
from triton_qsa.kernels.common.target import VECTOR_CORES, vector_core

STEP = tl.constexpr(STEP_TOKENS)
BLOCK_BITS = tl.constexpr(LAST_TOKEN.value.bit_length())

# A masked score has MARK * MASKED added, which overflows to -inf. Both are finite, as both also meet zeros.
MARK = tl.constexpr(4.0)
MASKED = tl.constexpr(-(2.0**126))
TRUSTED = tl.constexpr(2.0**100)  # Beyond this, a row has had no token, or has come near to overflowing.


@triton.jit
def _grid(ROWS: tl.constexpr, COLUMNS: tl.constexpr, stride: tl.tensor) -> tl.tensor:
    return tl.arange(0, ROWS)[:, None] * stride + tl.arange(0, COLUMNS)[None, :]


@triton.jit
def _steps(blocks: tl.tensor, SEGMENT: tl.constexpr) -> tl.tensor:
    return tl.minimum(tl.cdiv(blocks * BLOCK_SIZE, STEP), SEGMENT // STEP)


@triton.jit
def split_union(length: tl.tensor, splits: tl.tensor, SEGMENT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A union's segments, and how many of them a split takes. The last splits may get fewer, or none."""
    needed = tl.cdiv(length, SEGMENT // BLOCK_SIZE)
    return needed, tl.maximum(tl.cdiv(needed, splits), 1)


@triton.jit
def mark_queries(one_hot: tl.tensor, group: tl.tensor, ROWS: tl.constexpr, LANES: tl.constexpr) -> None:
    """Vector. Writes the [ROWS, LANES] matrix that has MARK where a row belongs to a query."""
    CHUNK: tl.constexpr = 16
    for row in range(vector_core() * CHUNK, ROWS, VECTOR_CORES * CHUNK):
        head = (row + tl.arange(0, CHUNK))[:, None] - (tl.arange(0, LANES) * group)[None, :]
        marks = tl.where(below(-1, head) & below(head, group), MARK, 0.0)
        tl.store(one_hot + row * LANES + _grid(CHUNK, LANES, LANES), marks.to(tl.bfloat16))


@triton.jit
def gather_queries(
    packed: tl.tensor, q: tl.tensor, queries: tl.tensor, group: tl.tensor,
    row_stride: tl.tensor, head_stride: tl.tensor, HEADS: tl.constexpr, DIM: tl.constexpr,
) -> None:
    """Vector. Packs one KV head's query heads, for each of the tile's queries, into [ROWS, DIM]."""
    for query in range(vector_core(), queries, VECTOR_CORES):
        for head in range(0, group, HEADS):
            used = tl.arange(0, HEADS)[:, None] < group - head
            first = tl.cast(query, tl.int64) * row_stride + tl.cast(head, tl.int64) * head_stride
            heads = tl.load(q + first + strided(HEADS, head_stride)[:, None] + tl.arange(0, DIM)[None, :], used)
            tl.store(packed + (query * group + head) * DIM + _grid(HEADS, DIM, DIM), heads, used)


@triton.jit
def clear_queries(packed: tl.tensor, used: tl.tensor, ROWS: tl.constexpr, DIM: tl.constexpr) -> None:
    """Vector. Zeroes the rest of [ROWS, DIM]. The cube multiplies all of it, and may fault on NaN."""
    CHUNK: tl.constexpr = 4  # More zeros would crowd UB, and the gathers of some shapes would then share a buffer.
    for row in range(used + vector_core() * CHUNK, ROWS, VECTOR_CORES * CHUNK):
        zeros = tl.zeros([CHUNK, DIM], packed.dtype.element_ty)
        tl.store(packed + row * DIM + _grid(CHUNK, DIM, DIM), zeros, tl.arange(0, CHUNK)[:, None] < ROWS - row)


@triton.jit
def gather_blocks(
    packed: tl.tensor, cache: tl.tensor, entries: tl.tensor, part: tl.tensor,
    page_size: tl.tensor, page_gap: tl.tensor, slot_stride: tl.tensor, dim_stride: tl.tensor, DIM: tl.constexpr,
) -> None:
    """Vector. Packs one part of the segment's K or V into [SEGMENT, DIM], with one copy per block."""
    block = tl.arange(0, STEP_BLOCKS)
    firsts = tl.load(entries + part * STEP_BLOCKS + block) & -BLOCK_SIZE
    offsets = slot_offsets(firsts, page_size, page_gap, slot_stride)
    within = strided(BLOCK_SIZE, slot_stride)[None, :, None] + strided(DIM, dim_stride)[None, None, :]
    values = tl.load(cache + offsets[:, None, None] + within)
    starts = packed + part * STEP * DIM + block[:, None, None] * (BLOCK_SIZE * DIM)
    tl.store(starts + _grid(BLOCK_SIZE, DIM, DIM)[None, :, :], values)


@triton.jit
def expand_masks(
    bias: tl.tensor, entries: tl.tensor, members: tl.tensor, query_bits: tl.tensor, part: tl.tensor,
    SEGMENT: tl.constexpr,
) -> None:
    """Vector. Writes one part of [LANES, SEGMENT]: zero where a query selected a token, MASKED elsewhere.

    `entries` and `members` are the segment's, already on chip.
    """
    token = tl.arange(0, STEP)
    block = part * STEP_BLOCKS + shift_right(token, BLOCK_BITS.value)
    queries = tl.where(below(take(entries, block) & LAST_TOKEN, token & LAST_TOKEN), 0, take(members, block))
    masks = tl.where((queries[None, :] & query_bits[:, None]) == 0, MASKED, 0.0)
    tl.store(bias + part * STEP + _grid(query_bits.shape[0], STEP, SEGMENT), masks.to(tl.bfloat16))


@triton.jit
def _load_step(
    source: tl.tensor, step: tl.tensor, entries: tl.tensor,
    page_size: tl.tensor, page_gap: tl.tensor, slot_stride: tl.tensor, dim_stride: tl.tensor, DIM: tl.constexpr,
) -> tl.tensor:
    """[STEP, DIM] of K or V in one copy to L1: from the pool itself if there are `entries`, or else packed."""
    if entries is None:
        at = step * STEP * DIM + _grid(STEP, DIM, DIM)
    else:
        source += slot_offsets(tl.load(entries + step * STEP_BLOCKS) & -BLOCK_SIZE, page_size, page_gap, slot_stride)
        at = strided(STEP, slot_stride)[:, None] + strided(DIM, dim_stride)[None, :]
    return tl.load(source + at)


@triton.jit
def qk(
    scores: tl.tensor, q: tl.tensor, one_hot: tl.tensor, bias: tl.tensor, blocks: tl.tensor, k: tl.tensor,
    entries: tl.tensor, page_size: tl.tensor, page_gap: tl.tensor, slot_stride: tl.tensor, dim_stride: tl.tensor,
    ROWS: tl.constexpr, LANES: tl.constexpr, SEGMENT: tl.constexpr, DIM: tl.constexpr,
) -> None:
    """Cube. scores = Q K^T + one_hot bias. The second product spreads each query's mask over its heads."""
    queries = tl.load(q + _grid(ROWS, DIM, DIM))
    marks = tl.load(one_hot + _grid(ROWS, LANES, LANES))
    steps = _steps(blocks, SEGMENT)
    for pair in range(0, steps, 2):
        for second in tl.static_range(2):  # Two buffers in L0C, so that one is written out while the other fills.
            step = pair + second
            if second == 0 or step < steps:
                keys = _load_step(k, step, entries, page_size, page_gap, slot_stride, dim_stride, DIM)
                masks = tl.dot(marks, tl.load(bias + step * STEP + _grid(LANES, STEP, SEGMENT)))
                tl.store(scores + step * STEP + _grid(ROWS, STEP, SEGMENT), tl.dot(queries, tl.trans(keys), masks))


@triton.jit
def softmax(
    weights: tl.tensor, stats: tl.tensor, scores: tl.tensor, earlier_stats: tl.tensor, part: tl.tensor,
    blocks: tl.tensor, is_first: tl.tensor, scale: tl.tensor, ROWS: tl.constexpr, SEGMENT: tl.constexpr,
) -> None:
    """Vector. The online softmax's step for one part of the rows.

    `stats` is [3, ROWS] in the workspace: maximum, sum and decay. `earlier_stats` holds the last segment's first two.
    """
    CHUNK: tl.constexpr = ROWS * STEP // SEGMENT
    row = part * CHUNK + tl.arange(0, CHUNK)
    chunk = part * CHUNK * SEGMENT + _grid(CHUNK, SEGMENT, SEGMENT)
    if is_first:  # AscendNPU-IR 1.1 may mishandle a `tl.where` of vectors on a scalar condition.
        row_max, row_sum = tl.full([CHUNK], LOWEST, tl.float32), tl.zeros([CHUNK], tl.float32)
    else:
        row_max, row_sum = tl.gather(earlier_stats, row, 0), tl.gather(earlier_stats, ROWS + row, 0)
    scored = tl.arange(0, SEGMENT)[None, :] < _steps(blocks, SEGMENT) * STEP
    p, row_max, row_sum, decay = softmax_step(tl.load(scores + chunk, scored, float("-inf")), row_max, row_sum, scale)
    tl.store(weights + chunk, round_weights(p, weights.dtype.element_ty))
    tl.store(stats + row, row_max)
    tl.store(stats + ROWS + row, row_sum)
    tl.store(stats + 2 * ROWS + row, decay)


@triton.jit
def pv(
    partial: tl.tensor, weights: tl.tensor, blocks: tl.tensor, v: tl.tensor,
    entries: tl.tensor, page_size: tl.tensor, page_gap: tl.tensor, slot_stride: tl.tensor, dim_stride: tl.tensor,
    ROWS: tl.constexpr, SEGMENT: tl.constexpr, DIM: tl.constexpr,
) -> None:
    """Cube. partial = weights V. Nothing is rescaled within a segment, so the sum stays in L0C."""
    # The first step stands apart, or the compiler adds a vector-core store of zeros for a loop that never runs.
    values = _load_step(v, 0, entries, page_size, page_gap, slot_stride, dim_stride, DIM)
    acc = tl.dot(tl.load(weights + _grid(ROWS, STEP, SEGMENT)), values)
    for step in range(1, _steps(blocks, SEGMENT)):
        values = _load_step(v, step, entries, page_size, page_gap, slot_stride, dim_stride, DIM)
        acc = tl.dot(tl.load(weights + step * STEP + _grid(ROWS, STEP, SEGMENT)), values, acc)
    tl.store(partial + _grid(ROWS, DIM, DIM), acc)


@triton.jit
def accumulate(
    acc: tl.tensor, earlier_acc: tl.tensor, partial: tl.tensor, decays: tl.tensor, part: tl.tensor, is_first: tl.tensor,
    ROWS: tl.constexpr, SEGMENT: tl.constexpr, DIM: tl.constexpr,
) -> None:
    """Vector. acc = earlier_acc * decay + partial, for one part of the rows."""
    CHUNK: tl.constexpr = ROWS * STEP // SEGMENT
    row = tl.arange(0, CHUNK)
    chunk = part * CHUNK * DIM + _grid(CHUNK, DIM, DIM)
    decay = tl.gather(decays, part * CHUNK + row, 0)
    earlier = tl.load(earlier_acc + chunk, row[:, None] < tl.where(is_first, 0, CHUNK), 0.0)
    tl.store(acc + chunk, earlier * decay[:, None] + tl.load(partial + chunk))


@triton.jit
def trustworthy(acc: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """False for a row that the plan left out, or that a neighbour's NaN or Inf reached through a weight of zero."""
    return tl.abs(row_max) + tl.abs(row_max * scale) + tl.abs(tl.sum(acc, 1)) + row_sum < TRUSTED


@triton.jit
def finish(
    out: tl.tensor, lse: tl.tensor, done: tl.tensor, row_sums: tl.tensor, first_pair: tl.tensor,
    acc: tl.tensor, stats: tl.tensor, queries: tl.tensor, group: tl.tensor, kv_heads: tl.tensor, scale: tl.tensor,
    ROWS: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr,
) -> None:
    """Vector. Stores each query's result, and marks it done if it can be trusted.

    A split has `row_sums` in place of `done`. It leaves its accumulator in `out` and its maximum in `lse`, as they are.
    """
    head = tl.arange(0, HEADS)
    for query in range(vector_core(), queries, VECTOR_CORES):
        pair = first_pair + query * kv_heads
        trusted = tl.full([HEADS], 1, tl.int32)
        for start in range(0, group, HEADS):
            row, target, heads = query * group + start, pair * group + start, group - start
            values = tl.load(acc + row * DIM + _grid(HEADS, DIM, DIM), head[:, None] < heads, 0.0)
            row_max = tl.load(stats + row + head, head < heads, 0.0)
            row_sum = tl.load(stats + ROWS + row + head, head < heads, 1.0)
            if row_sums is None:
                store_result(out + target * DIM, lse + target, values, row_max * scale, row_sum, heads)
                trusted = tl.where(trustworthy(values, row_max, row_sum, scale), trusted, 0)
            else:
                tl.store(out + target * DIM + _grid(HEADS, DIM, DIM), values, head[:, None] < heads)
                tl.store(lse + target + head, row_max, head < heads)
                tl.store(row_sums + target + head, row_sum, head < heads)
        if row_sums is None:
            tl.store(done + pair + tl.arange(0, 1), tl.min(trusted, 0, keep_dims=True))
