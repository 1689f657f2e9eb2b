"""The stages through which the tile kernel passes one segment of a union. `tile` schedules them.

Stages exchange data through scratch in global memory, as Ascend's cube and vector cores have no other way. A tile
has ROWS (query, head) rows, query by query; a segment has SEGMENT tokens. `blocks` is the number of the union's
entries from the segment's start on, so it may exceed what the segment holds.
"""

import triton
import triton.language as tl

from triton_qsa.kernels.steps import LOWEST, below, shift_right, slot_offsets, softmax_step, store_result, strided, take
from triton_qsa.kernels.target import VECTOR_CORES, vector_core

STEP = tl.constexpr(128)  # Tokens per product on the cube.
GATHER = tl.constexpr(16)  # Blocks that pass through a vector core at a time.
CHUNK = tl.constexpr(16)  # Rows that a vector core works on at a time.

# A masked score has MASKED added. It is finite, as the one-hot product that adds it multiplies it by zero too.
MASKED = tl.constexpr(-(2.0**126))
TRUSTED = tl.constexpr(2.0**100)  # A row's maximum beyond this came from a masked score, or may have.


@triton.jit
def _grid(ROWS: tl.constexpr, COLUMNS: tl.constexpr, stride: tl.tensor) -> tl.tensor:
    return tl.arange(0, ROWS)[:, None] * stride + tl.arange(0, COLUMNS)[None, :]


@triton.jit
def _steps(blocks: tl.tensor, SEGMENT: tl.constexpr) -> tl.tensor:
    return tl.minimum(tl.cdiv(blocks * 4, STEP), SEGMENT // STEP)


@triton.jit
def mark_queries(one_hot: tl.tensor, group: tl.tensor, ROWS: tl.constexpr, LANES: tl.constexpr) -> None:
    """Vector. Writes the [ROWS, LANES] matrix that has a one where a row belongs to a query."""
    for row in range(vector_core() * CHUNK, ROWS, VECTOR_CORES * CHUNK):
        head = (row + tl.arange(0, CHUNK))[:, None] - (tl.arange(0, LANES) * group)[None, :]
        marks = tl.where(below(-1, head) & below(head, group), 1.0, 0.0)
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
def gather_blocks(
    packed: tl.tensor, cache: tl.tensor, entries: tl.tensor, blocks: tl.tensor,
    page_size: tl.tensor, page_stride: tl.tensor, slot_stride: tl.tensor, dim_stride: tl.tensor,
    SEGMENT: tl.constexpr, DIM: tl.constexpr,
) -> None:
    """Vector. Packs the segment's K or V into [SEGMENT, DIM], with one copy per block.

    The last step is filled up with the first block, so that nothing is read that no row of the tile selected.
    """
    block = tl.arange(0, GATHER)
    token = tl.arange(0, 4)[None, :, None]
    d = tl.arange(0, DIM)[None, None, :]
    within = strided(4, slot_stride)[None, :, None] + strided(DIM, dim_stride)[None, None, :]
    filler = tl.load(entries)
    for start in range(vector_core() * GATHER, _steps(blocks, SEGMENT) * (STEP // 4), VECTOR_CORES * GATHER):
        slots = tl.where(below(block, blocks - start), tl.load(entries + start + block), filler) & -4
        offsets = slot_offsets(slots, page_size, page_stride, slot_stride)
        values = tl.load(cache + offsets[:, None, None] + within)
        tl.store(packed + start * 4 * DIM + block[:, None, None] * (4 * DIM) + token * DIM + d, values)


@triton.jit
def expand_masks(
    bias: tl.tensor, entries: tl.tensor, members: tl.tensor, blocks: tl.tensor,
    LANES: tl.constexpr, SEGMENT: tl.constexpr,
) -> None:
    """Vector. Writes [LANES, SEGMENT]: zero where a query selected a token, MASKED elsewhere."""
    block = tl.arange(0, STEP // 4)
    token = tl.arange(0, STEP)
    query_bit = 1 << tl.arange(0, LANES)
    for step in range(vector_core(), _steps(blocks, SEGMENT), VECTOR_CORES):
        start = step * (STEP // 4)
        last = take(tl.load(entries + start + block), shift_right(token, 2)) & 3
        queries = take(tl.load(members + start + block), shift_right(token, 2))
        queries = tl.where(below(token & 3, last + 1) & below(token, (blocks - start) * 4), queries, 0)
        masks = tl.where((queries[None, :] & query_bit[:, None]) == 0, MASKED, 0.0)
        tl.store(bias + step * STEP + _grid(LANES, STEP, SEGMENT), masks.to(tl.bfloat16))


@triton.jit
def score(
    scores: tl.tensor, q: tl.tensor, k: tl.tensor, one_hot: tl.tensor, bias: tl.tensor, blocks: tl.tensor,
    ROWS: tl.constexpr, LANES: tl.constexpr, SEGMENT: tl.constexpr, DIM: tl.constexpr,
) -> None:
    """Cube. scores = Q K^T + one_hot bias. The second product spreads each query's mask over its heads."""
    queries = tl.load(q + _grid(ROWS, DIM, DIM))
    marks = tl.load(one_hot + _grid(ROWS, LANES, LANES))
    for step in range(_steps(blocks, SEGMENT)):
        keys = tl.load(k + step * STEP * DIM + _grid(STEP, DIM, DIM))
        masks = tl.dot(marks, tl.load(bias + step * STEP + _grid(LANES, STEP, SEGMENT)))
        tl.store(scores + step * STEP + _grid(ROWS, STEP, SEGMENT), tl.dot(queries, tl.trans(keys), masks))


@triton.jit
def weigh(
    weights: tl.tensor, stats: tl.tensor, scores: tl.tensor, earlier_stats: tl.tensor,
    blocks: tl.tensor, rows: tl.tensor, is_first: tl.tensor, scale: tl.tensor,
    ROWS: tl.constexpr, SEGMENT: tl.constexpr,
) -> None:
    """Vector. One step of the online softmax. `stats` is [3, ROWS]: the maximum, the sum and the decay."""
    scored = tl.arange(0, SEGMENT)[None, :] < _steps(blocks, SEGMENT) * STEP
    for start in range(vector_core() * CHUNK, rows, VECTOR_CORES * CHUNK):
        row = start + tl.arange(0, CHUNK)
        chunk = start * SEGMENT + _grid(CHUNK, SEGMENT, SEGMENT)
        peak = tl.load(earlier_stats + row)
        total = tl.load(earlier_stats + ROWS + row)
        if is_first:
            peak = tl.full([CHUNK], LOWEST, tl.float32)
            total = tl.zeros([CHUNK], tl.float32)
        p, peak, total, decay = softmax_step(tl.load(scores + chunk, scored, MASKED), peak, total, scale)
        tl.store(weights + chunk, p.to(weights.dtype.element_ty))
        tl.store(stats + row, peak)
        tl.store(stats + ROWS + row, total)
        tl.store(stats + 2 * ROWS + row, decay)


@triton.jit
def mix(
    partial: tl.tensor, weights: tl.tensor, v: tl.tensor, blocks: tl.tensor,
    ROWS: tl.constexpr, SEGMENT: tl.constexpr, DIM: tl.constexpr,
) -> None:
    """Cube. partial = weights V. Nothing is rescaled within a segment, so the sum stays in L0C."""
    # The first step stands apart, or the compiler adds a vector-core store of zeros for a loop that never runs.
    acc = tl.dot(tl.load(weights + _grid(ROWS, STEP, SEGMENT)), tl.load(v + _grid(STEP, DIM, DIM)))
    for step in range(1, _steps(blocks, SEGMENT)):
        p = tl.load(weights + step * STEP + _grid(ROWS, STEP, SEGMENT))
        acc = tl.dot(p, tl.load(v + step * STEP * DIM + _grid(STEP, DIM, DIM)), acc)
    tl.store(partial + _grid(ROWS, DIM, DIM), acc)


@triton.jit
def accumulate(
    acc: tl.tensor, earlier_acc: tl.tensor, partial: tl.tensor, stats: tl.tensor,
    rows: tl.tensor, is_first: tl.tensor, ROWS: tl.constexpr, DIM: tl.constexpr,
) -> None:
    """Vector. acc = earlier_acc * decay + partial."""
    for start in range(vector_core() * CHUNK, rows, VECTOR_CORES * CHUNK):
        chunk = start * DIM + _grid(CHUNK, DIM, DIM)
        total = tl.load(partial + chunk)
        if not is_first:
            decay = tl.load(stats + 2 * ROWS + start + tl.arange(0, CHUNK))
            total += tl.load(earlier_acc + chunk) * decay[:, None]
        tl.store(acc + chunk, total)


@triton.jit
def finish(
    out: tl.tensor, lse: tl.tensor, done: tl.tensor, acc: tl.tensor, stats: tl.tensor,
    queries: tl.tensor, group: tl.tensor, kv_heads: tl.tensor, scale: tl.tensor,
    ROWS: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr,
) -> None:
    """Vector. Stores each query's result, and marks it done if it can be trusted.

    It can't if the plan left the query out, or if a neighbour's NaN or Inf reached it through a weight of zero.
    """
    head = tl.arange(0, HEADS)
    for query in range(vector_core(), queries, VECTOR_CORES):
        trusted = tl.full([HEADS], 1, tl.int32)
        for start in range(0, group, HEADS):
            row = query * group + start
            heads = group - start
            values = tl.load(acc + row * DIM + _grid(HEADS, DIM, DIM), head[:, None] < heads, 0.0)
            peak = tl.load(stats + row + head, head < heads, 0.0)
            total = tl.load(stats + ROWS + row + head, head < heads, 1.0)
            target = query * kv_heads * group + start
            store_result(out + target * DIM, lse + target, values, peak * scale, total, heads)
            size = tl.abs(peak) + tl.abs(tl.sum(values, 1)) + total
            trusted = tl.where(size < TRUSTED, trusted, 0)
        tl.store(done + query * kv_heads + tl.arange(0, 1), tl.min(trusted, 0, keep_dims=True))
