"""Vector. The stages through which the tile kernel passes a segment of a union, beside the cube's `products`.

Stages exchange data through the workspace in global memory, as Ascend's cube and vector cores have no other way. A tile
has ROWS (query, head) rows, query by query, and a segment has SEGMENT tokens.
"""

import triton
import triton.language as tl

from triton_qsa.kernels.attention.gather import gather_blocks, gather_tokens
from triton_qsa.kernels.attention.products import STEP
from triton_qsa.kernels.common.indexing import (
    BLOCK_BITS,
    BLOCK_SIZE,
    LAST_TOKEN,
    below,
    grid,
    is_under,
    shift_right,
    strided,
    take,
)
from triton_qsa.kernels.common.softmax import TRUSTED, doubt, larger, round_weights, unlifted
from triton_qsa.kernels.common.target import VECTOR_CORES, max_of_rows, piece, vector_core

CHUNK = tl.constexpr(16)  # Rows of [ROWS, DIM] that are on chip at a time.

# A masked score has MARK * MASKED or more added, which overflows to -inf. Both are finite, as both also meet zeros.
MARK = tl.constexpr(2.0**40)
MASKED = tl.constexpr(-(2.0**90))


@triton.jit
def split_union(length: tl.tensor, splits: tl.tensor, SEGMENT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A union's segments, and how many of them a split takes. The last splits may get fewer, or none."""
    needed = tl.cdiv(length, SEGMENT // BLOCK_SIZE)
    return needed, tl.maximum(tl.cdiv(needed, splits), 1)


@triton.jit
def mark_queries(one_hot: tl.tensor, group: tl.tensor, ROWS: tl.constexpr, LANES: tl.constexpr) -> None:
    """Writes the [ROWS, LANES] matrix that has MARK where a row belongs to a query."""
    for row in range(vector_core() * CHUNK, ROWS, VECTOR_CORES * CHUNK):
        head = (row + tl.arange(0, CHUNK))[:, None] - (tl.arange(0, LANES) * group)[None, :]
        marks = tl.where(below(-1, head) & below(head, group), MARK, 0.0)
        tl.store(one_hot + row * LANES + grid(CHUNK, LANES, LANES), marks.to(tl.bfloat16))


@triton.jit
def by_query(
    first: tl.tensor, query_stride: tl.tensor, head_stride: tl.tensor,
    QUERIES: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr,
) -> tl.tensor:
    """The addresses of [QUERIES, HEADS, DIM]."""
    rows = strided(QUERIES, query_stride)[:, None, None] + strided(HEADS, head_stride)[None, :, None]
    return first + rows + tl.arange(0, DIM)[None, None, :]


@triton.jit
def within(queries: tl.tensor, heads: tl.tensor, QUERIES: tl.constexpr, HEADS: tl.constexpr) -> tl.tensor:
    return (tl.arange(0, QUERIES)[:, None, None] < queries) & (tl.arange(0, HEADS)[None, :, None] < heads)


@triton.jit
def gather_queries(
    packed: tl.tensor, q: tl.tensor, queries: tl.tensor, group: tl.tensor,
    row_stride: tl.tensor, head_stride: tl.tensor, HEADS: tl.constexpr, DIM: tl.constexpr,
) -> None:
    """Packs one KV head's query heads, for each of the tile's queries, into [ROWS, DIM]."""
    QUERIES: tl.constexpr = 64 // HEADS
    for query in range(vector_core() * QUERIES, queries, VECTOR_CORES * QUERIES):
        for head in range(0, group, HEADS):
            used = within(queries - query, group - head, QUERIES, HEADS)
            first = q + tl.cast(query, tl.int64) * row_stride + tl.cast(head, tl.int64) * head_stride
            values = tl.load(by_query(first, row_stride, head_stride, QUERIES, HEADS, DIM), used)
            target = packed + (query * group + head) * DIM
            tl.store(by_query(target, group * DIM, DIM, QUERIES, HEADS, DIM), values, used)


@triton.jit
def clear_queries(packed: tl.tensor, used: tl.tensor, ROWS: tl.constexpr, DIM: tl.constexpr) -> None:
    """Zeroes the rest of [ROWS, DIM]. The cube multiplies all of it, and may fault on NaN."""
    FEW: tl.constexpr = 4  # More zeros would crowd UB, and the gathers of some shapes would then share a buffer.
    for row in range(used + vector_core() * FEW, ROWS, VECTOR_CORES * FEW):
        zeros = tl.zeros([FEW, DIM], packed.dtype.element_ty)
        tl.store(packed + row * DIM + grid(FEW, DIM, DIM), zeros, tl.arange(0, FEW)[:, None] < ROWS - row)


@triton.jit
def gather_step(
    packed: tl.tensor, cache: tl.tensor, entries: tl.tensor, pages: tl.tensor, token: tl.tensor,
    page_gap: tl.tensor, slot_stride: tl.tensor, dim_stride: tl.tensor, DIM: tl.constexpr,
) -> None:
    """Packs a STEP of the segment's K or V, from `token` on. The segment's `entries` and their `pages` are on chip."""
    BLOCKS: tl.constexpr = STEP // BLOCK_SIZE
    gather_blocks(packed + token * DIM, cache - tl.cast(slot_stride, tl.int64) * LAST_TOKEN,
                  piece(entries, token // BLOCK_SIZE, BLOCKS), piece(pages, token // BLOCK_SIZE, BLOCKS),
                  page_gap, slot_stride, dim_stride, DIM)


@triton.jit
def gather_tails(
    packed: tl.tensor, cache: tl.tensor, entries: tl.tensor, pages: tl.tensor, first: tl.tensor, end: tl.tensor,
    page_gap: tl.tensor, slot_stride: tl.tensor, dim_stride: tl.tensor, DIM: tl.constexpr,
) -> None:
    """The same for tokens whose blocks may end early. A block's last token stands in for the rest, which may be NaN."""
    SIZE: tl.constexpr = 32
    place = tl.arange(0, SIZE)
    for token in range(first + vector_core() * SIZE, end, VECTOR_CORES * SIZE):
        blocks = token // BLOCK_SIZE + shift_right(place, BLOCK_BITS)
        last = take(entries, blocks)
        gather_tokens(packed + token * DIM, cache, tl.minimum((last & -BLOCK_SIZE) + (place & LAST_TOKEN), last),
                      take(pages, blocks), None, page_gap, slot_stride, dim_stride, DIM)


@triton.jit
def expand_masks(
    bias: tl.tensor, entries: tl.tensor, members: tl.tensor, query_bits: tl.tensor, SEGMENT: tl.constexpr
) -> None:
    """Writes [LANES, SEGMENT]: zero where a query selected a token, and elsewhere the query's bit times MASKED."""
    COLUMNS: tl.constexpr = 128 if SEGMENT == 128 or query_bits.shape[0] > 16 else 256  # As many as fit.
    token = tl.arange(0, COLUMNS)
    for start in range(vector_core() * COLUMNS, SEGMENT, VECTOR_CORES * COLUMNS):
        block = start // BLOCK_SIZE + shift_right(token, BLOCK_BITS)
        listed = is_under(token & LAST_TOKEN, (take(entries, block) & LAST_TOKEN) + 1)
        others = -1 - take(members, block) * listed
        masks = (others[None, :] & query_bits[:, None]).to(tl.float32) * MASKED
        tl.store(bias + start + grid(query_bits.shape[0], COLUMNS, SEGMENT), masks.to(tl.bfloat16))


@triton.jit
def softmax(
    weights: tl.tensor, references: tl.tensor, sums: tl.tensor, acc: tl.tensor, scores: tl.tensor,
    reference: tl.tensor, row_sum: tl.tensor, tokens: tl.tensor, scale: tl.tensor, careful: tl.tensor,
    begun: tl.tensor, SEGMENT: tl.constexpr, DIM: tl.constexpr,
) -> tl.tensor:
    """Some rows' weights, exp((score - reference) * scale). Stores and returns the rows' new sums.

    If it is `careful`, it first raises the references to the highest scores, and scales down an `acc` that has `begun`.
    """
    OWN: tl.constexpr = reference.shape[0]
    own = tl.load(scores + grid(OWN, SEGMENT, SEGMENT), tl.arange(0, SEGMENT)[None, :] < tokens, float("-inf"))
    if careful:
        raised = larger(reference, max_of_rows(own))
        decay = tl.exp((reference - raised) * scale)
        tl.store(references + tl.arange(0, OWN), raised)
        if begun:
            tl.store(acc + grid(OWN, DIM, DIM), tl.load(acc + grid(OWN, DIM, DIM)) * decay[:, None])
        reference, row_sum = raised, row_sum * decay
    own = tl.exp((own - reference[:, None]) * scale)
    tl.store(weights + grid(OWN, SEGMENT, SEGMENT), round_weights(own, weights.dtype.element_ty))
    row_sum += tl.sum(own, 1)
    tl.store(sums + tl.arange(0, OWN), row_sum)
    return row_sum


@triton.jit
def add_product(acc: tl.tensor, product: tl.tensor, ROWS: tl.constexpr, DIM: tl.constexpr) -> None:
    """acc += product, where the cube can't do that."""
    for row in range(0, ROWS, CHUNK):
        chunk = row * DIM + grid(CHUNK, DIM, DIM)
        tl.store(acc + chunk, tl.load(acc + chunk) + tl.load(product + chunk))


@triton.jit
def finish(
    out: tl.tensor, lse: tl.tensor, done: tl.tensor, row_sums: tl.tensor, first_pair: tl.tensor,
    acc: tl.tensor, references: tl.tensor, sums: tl.tensor, odd: tl.tensor,
    queries: tl.tensor, group: tl.tensor, kv_heads: tl.tensor, scale: tl.tensor,
    ROWS: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr,
) -> None:
    """Joins a job's two halves, stores each query's result, and marks it done if it can be trusted.

    The half of the odd segments follows that of the even ones. `odd` is 1 if there is one, and otherwise 0.
    A split has `row_sums` in place of `done`. It leaves its accumulator in `out`, and its reference in `lse`.
    """
    SIZE: tl.constexpr = 32  # Rows at a time.
    QUERIES: tl.constexpr = SIZE // HEADS
    row, place = tl.arange(0, ROWS), tl.arange(0, SIZE)
    even_reference, odd_reference = tl.load(references + row), tl.load(references + odd * ROWS + row)
    even_sum, odd_sum = tl.load(sums + row), tl.load(sums + odd * ROWS + row)
    reference = larger(even_reference, odd_reference)
    even_share = tl.exp((even_reference - reference) * scale)
    odd_share = tl.exp((odd_reference - reference) * scale) * odd
    row_sum = even_sum * even_share + odd_sum * odd_share
    if row_sums is None:
        factor = 1.0 / unlifted(row_sum, out.dtype.element_ty)
        even_share, odd_share = even_share * factor, odd_share * factor
        logs, doubted = reference * scale + tl.log(row_sum), doubt(reference, row_sum, scale)

    own_query = ((place.to(tl.float32) + 0.5) * (1.0 / HEADS)).to(tl.int32)
    for query in range(vector_core() * QUERIES, queries, VECTOR_CORES * QUERIES):
        pair = first_pair + query * kv_heads
        doubts = tl.zeros([SIZE], tl.float32)
        for head in range(0, group, HEADS):
            used = within(queries - query, group - head, QUERIES, HEADS)
            source = acc + (query * group + head) * DIM
            even = tl.load(by_query(source, group * DIM, DIM, QUERIES, HEADS, DIM), used, 0.0)
            later = tl.load(by_query(source + odd * ROWS * DIM, group * DIM, DIM, QUERIES, HEADS, DIM), used, 0.0)
            own = tl.minimum(place - own_query * HEADS + head, group - 1) + own_query * group + query * group
            own = tl.minimum(own, ROWS - 1)
            values = tl.reshape(even, [SIZE, DIM]) * tl.gather(even_share, own, 0)[:, None]
            values += tl.reshape(later, [SIZE, DIM]) * tl.gather(odd_share, own, 0)[:, None]
            target = by_query(out + (pair * group + head) * DIM, kv_heads * group * DIM, DIM, QUERIES, HEADS, DIM)
            tl.store(target, tl.reshape(values.to(out.dtype.element_ty), [QUERIES, HEADS, DIM]), used)

            at = pair * group + head + grid(QUERIES, HEADS, kv_heads * group)
            listed = (tl.arange(0, QUERIES)[:, None] < queries - query) & (tl.arange(0, HEADS)[None, :] < group - head)
            if row_sums is None:
                tl.store(lse + at, tl.reshape(tl.gather(logs, own, 0), [QUERIES, HEADS]), listed)
                doubts += tl.gather(doubted, own, 0) + tl.abs(tl.sum(values, 1))
            else:
                tl.store(lse + at, tl.reshape(tl.gather(reference, own, 0), [QUERIES, HEADS]), listed)
                tl.store(row_sums + at, tl.reshape(tl.gather(row_sum, own, 0), [QUERIES, HEADS]), listed)
        if row_sums is None:
            # A flag has a row of 32 bytes. On a strided vector, the library's instructions race with each other.
            doubtful = tl.broadcast_to(tl.sum(tl.reshape(doubts, [QUERIES, HEADS]), 1)[:, None], QUERIES, 8)
            flagged = tl.arange(0, QUERIES)[:, None] < queries - query
            flagged &= tl.arange(0, 8)[None, :] < tl.minimum(group, 1)  # The first column, but not as a constant.
            tl.store(done + pair + grid(QUERIES, 8, kv_heads), tl.where(doubtful < TRUSTED, 1, 0), flagged)
