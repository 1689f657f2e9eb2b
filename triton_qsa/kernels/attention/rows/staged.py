"""The row path on Ascend. It is the tile kernel's pipeline for one query, with the slots found on the way."""

import triton
import triton.language as tl

from triton_qsa.kernels.attention.products import pv, qk, segment_tokens
from triton_qsa.kernels.attention.rows.row import (
    HEADS,
    UNSPECIALISED,
    heads_left,
    load_slots,
    locate,
    mask_scores,
    store_row,
    used_width,
)
from triton_qsa.kernels.attention.rows.segment import gather_segment
from triton_qsa.kernels.common.indexing import grid, largest, strided
from triton_qsa.kernels.common.softmax import LOWEST, join, larger, round_weights
from triton_qsa.kernels.common.target import VECTOR_CORES, fence, max_of_rows, rendezvous, vector_core

IDLE = tl.constexpr(-1)
DRAIN = tl.constexpr(4)  # Beats after a segment's gathering until it has been accumulated.
MINUS_INFINITY, NAN = tl.constexpr(-0x800000), tl.constexpr(0x7FC00000)  # Their bits.


@triton.jit
def _columns(
    job: tl.tensor, segment: tl.tensor, kv_heads: tl.tensor, splits: tl.tensor, share: tl.tensor, width: tl.tensor,
    request_ids: tl.tensor, positions: tl.tensor, block_size: tl.tensor, SEGMENT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Of a job's segment: its row and KV head, its first column, the job's end, and the columns that the cube takes."""
    row, kv_head, first, end = locate(
        tl.maximum(job, 0), kv_heads, splits, share, width, request_ids, positions, block_size)
    first += segment * SEGMENT
    left = tl.where(job == IDLE, 0, tl.maximum(end - first, 0))
    return row, kv_head, first, end, segment_tokens(left, SEGMENT)


@triton.jit
def _softmax(
    weights: tl.tensor, stats: tl.tensor, scores: tl.tensor, bias: tl.tensor, tokens: tl.tensor, scale: tl.tensor,
    OWN: tl.constexpr, SEGMENT: tl.constexpr,
) -> None:
    """Of one segment alone, for OWN heads. `stats` gets their maxima, and HEADS further on their sums.

    `bias` has the bits of what is added to each column's scores. Then it has what each vector core adds to the sums,
    which is NaN if it found a slot past the pool.
    """
    at, column, head = grid(OWN, SEGMENT, SEGMENT), tl.arange(0, SEGMENT), tl.arange(0, OWN)
    fault = tl.zeros([OWN], tl.float32)
    for core in tl.static_range(VECTOR_CORES):
        fault += tl.load(bias + SEGMENT + core * OWN + head).to(tl.float32, bitcast=True)
    own = mask_scores(tl.load(scores + at, column[None, :] < tokens, 0.0),
                      tl.load(bias + column, column < tokens, MINUS_INFINITY).to(tl.float32, bitcast=True), scale)
    highest = larger(max_of_rows(own), LOWEST)
    own = tl.exp(own - highest[:, None])
    tl.store(weights + at, round_weights(own, weights.dtype.element_ty))
    tl.store(stats + head, highest)
    tl.store(stats + HEADS + head, tl.sum(own, 1) + fault)


@triton.jit
def _load_state(
    acc: tl.tensor, stats: tl.tensor, exists: tl.tensor, OWN: tl.constexpr, DIM: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A softmax's accumulator, maxima and sums, or those of no columns."""
    head = tl.arange(0, OWN)
    count = tl.where(exists, OWN, 0)
    return (tl.load(acc + grid(OWN, DIM, DIM), head[:, None] < count, 0.0), tl.load(stats + head, head < count, LOWEST),
            tl.load(stats + HEADS + head, head < count, 0.0))


@triton.jit(do_not_specialize=UNSPECIALISED)
def row_kernel(
    out: tl.tensor, lse: tl.tensor, done: tl.tensor, row_sums: tl.tensor,
    q: tl.tensor, k_cache: tl.tensor, v_cache: tl.tensor, indices: tl.tensor,
    packed_k: tl.tensor, packed_v: tl.tensor, bias: tl.tensor, scores: tl.tensor, weights: tl.tensor,
    stats: tl.tensor, products: tl.tensor, acc: tl.tensor, acc_stats: tl.tensor,
    scale: tl.tensor, rows: tl.tensor, group: tl.tensor, kv_heads: tl.tensor,
    run: tl.tensor, splits: tl.tensor, share: tl.tensor,
    width: tl.tensor, index_stride: tl.tensor, pool_slots: tl.tensor,
    page_table: tl.tensor, request_ids: tl.tensor, positions: tl.tensor, block_size: tl.tensor,
    requests: tl.tensor, table_width: tl.tensor, table_stride: tl.tensor, table_page_size: tl.tensor,
    q_row_stride: tl.tensor, q_head_stride: tl.tensor, page_size: tl.tensor,
    k_page_gap: tl.tensor, k_slot_stride: tl.tensor, k_head_stride: tl.tensor, k_dim_stride: tl.tensor,
    v_page_gap: tl.tensor, v_slot_stride: tl.tensor, v_head_stride: tl.tensor, v_dim_stride: tl.tensor,
    SEGMENT: tl.constexpr, DIM: tl.constexpr,
) -> None:
    """One program per cube core loops over the (row, KV head) pairs that aren't `done`, HEADS query heads at a time.

        beat     0                1     2          3     4
        vector   gather K and V         softmax          join
        cube                      qk               pv

    The pipeline runs on from one job to the next. Programs take their jobs in turn, `run` at a time. Each vector core
    finds the slots of its own part of a segment, and gathers them. In the other stages, they share the heads. The
    state of the softmax is in memory, as the 3.2 line can't carry a vector through a loop that has work for the cube.

    With `splits` > 1, a job is a `share` of a row's columns, and its state goes to `out`, `lse` and `row_sums`, as
    `combine_kernel` reads it.
    """
    OWN: tl.constexpr = HEADS // VECTOR_CORES
    PART: tl.constexpr = SEGMENT // VECTOR_CORES
    program, programs = tl.program_id(0), tl.num_programs(0)
    jobs, own_head = rows * kv_heads * splits, vector_core() * OWN
    packed_k += program * 2 * SEGMENT * DIM
    packed_v += program * 4 * SEGMENT * DIM
    scores += program * 2 * HEADS * SEGMENT
    weights += program * 2 * HEADS * SEGMENT
    products += program * 2 * HEADS * DIM
    bias += program * 4 * (SEGMENT + HEADS)
    stats += program * 4 * 2 * HEADS + own_head
    acc += (program * HEADS + own_head) * DIM
    acc_stats += program * 2 * HEADS + own_head

    # Each stage's work is a job, the first of its heads, a segment's number in it, and its row's width.
    beat = 0
    to_qk, to_softmax, to_pv, to_join = IDLE, IDLE, IDLE, IDLE
    qk_head, softmax_head, pv_head, join_head = 0, 0, 0, 0
    qk_age, softmax_age, pv_age, join_age = 0, 0, 0, 0
    qk_width, softmax_width, pv_width, join_width = 0, 0, 0, 0
    for first_job in range(program * run, jobs + programs * run, programs * run):  # The last drains the pipeline.
        for job in range(first_job, tl.maximum(tl.minimum(first_job + run, jobs), first_job + 1)):
            heads = heads_left(done, tl.minimum(job, jobs - 1), run, group)
            for head in range(0, tl.where(job < jobs, heads, tl.minimum(beat, 1)), HEADS):
                used = tl.where(job < jobs, width, 0)
                if row_sums is None:  # The splits of a short row would end no sooner.
                    used = used_width(indices + tl.cast(job // kv_heads, tl.int64) * index_stride, used)
                _row, _kv_head, start, stop = locate(
                    tl.minimum(job, jobs - 1), kv_heads, splits, share, used, request_ids, positions, block_size)
                for age in range(tl.where(job < jobs, tl.maximum(tl.cdiv(stop - start, SEGMENT), 1), DRAIN)):
                    to_gather = tl.where(job < jobs, job, IDLE)
                    new, old = beat % 2, (beat + 1) % 2
                    if beat >= 0:  # Always true, for the reason that `tile_kernel` gives.
                        row, kv_head, first, end, tokens = _columns(
                            to_qk, qk_age, kv_heads, splits, share, qk_width, request_ids, positions,
                            block_size, SEGMENT)
                        if tokens > 0:
                            queries = q + row * q_row_stride + (kv_head * group + qk_head) * q_head_stride
                            qk(scores + new * HEADS * SEGMENT,
                               queries + strided(HEADS, q_head_stride)[:, None] + tl.arange(0, DIM)[None, :],
                               tl.arange(0, HEADS)[:, None] < group - qk_head, None, None, tokens,
                               packed_k + old * SEGMENT * DIM, None, 0, 0, 0, 0, HEADS, 0, SEGMENT, DIM)

                        row, kv_head, first, end, tokens = _columns(
                            to_pv, pv_age, kv_heads, splits, share, pv_width, request_ids, positions,
                            block_size, SEGMENT)
                        if tokens > 0:
                            pv(products + new * HEADS * DIM, weights + old * HEADS * SEGMENT, tokens,
                               packed_v + (beat + 1) % 4 * SEGMENT * DIM, None, 0, 0, 0, 0, False, HEADS, SEGMENT, DIM)

                        row, kv_head, first, end, tokens = _columns(
                            to_gather, age, kv_heads, splits, share, used, request_ids, positions,
                            block_size, SEGMENT)
                        if tokens > 0:
                            count = tokens // VECTOR_CORES
                            at = vector_core() * count
                            end = tl.minimum(end, first + at + count)
                            slots = load_slots(indices + row * index_stride, row, tl.minimum(first + at, end), end,
                                               used, pool_slots, page_table, request_ids, positions, block_size,
                                               requests, table_width, table_stride, table_page_size, PART)
                            inside = tl.where(largest(slots) < pool_slots, 1, 0)
                            valid = tl.minimum(slots + 1, inside)
                            own_bias = bias + beat % 4 * (SEGMENT + HEADS)
                            tl.store(own_bias + at + tl.arange(0, PART), (1 - valid) * MINUS_INFINITY,
                                     tl.arange(0, PART) < count)
                            fault = tl.full([OWN], (1 - inside) * NAN, tl.int32)
                            tl.store(own_bias + SEGMENT + own_head + tl.arange(0, OWN), fault)
                            gather_segment(packed_k + (new * SEGMENT + at) * DIM,
                                           packed_v + (beat % 4 * SEGMENT + at) * DIM,
                                           k_cache + kv_head * k_head_stride, v_cache + kv_head * v_head_stride,
                                           slots * valid, valid, count, page_size, k_page_gap, k_slot_stride,
                                           k_dim_stride, v_page_gap, v_slot_stride, v_dim_stride, DIM)

                        row, kv_head, first, end, tokens = _columns(
                            to_join, join_age, kv_heads, splits, share, join_width, request_ids, positions,
                            block_size, SEGMENT)
                        if to_join != IDLE:
                            values, row_max, row_sum = _load_state(acc, acc_stats, join_age > 0, OWN, DIM)
                            more, more_max, more_sum = _load_state(products + (old * HEADS + own_head) * DIM,
                                                                   stats + beat % 4 * 2 * HEADS, tokens > 0, OWN, DIM)
                            values, row_max, row_sum = join(values, row_max, row_sum, more, more_max, more_sum, 1.0)
                            fence()
                            if first + SEGMENT < end:
                                store_row(acc, acc_stats, acc_stats + HEADS, 0, values, row_max, row_sum, OWN)
                            else:
                                pair = (to_join % splits * rows + row) * kv_heads + kv_head
                                store_row(out, lse, row_sums, pair * group + join_head + own_head,
                                          values, row_max, row_sum, tl.maximum(group - join_head - own_head, 0))

                        row, kv_head, first, end, tokens = _columns(
                            to_softmax, softmax_age, kv_heads, splits, share, softmax_width, request_ids, positions,
                            block_size, SEGMENT)
                        if tokens > 0:
                            _softmax(weights + (new * HEADS + own_head) * SEGMENT, stats + (beat + 2) % 4 * 2 * HEADS,
                                     scores + (old * HEADS + own_head) * SEGMENT,
                                     bias + (beat + 2) % 4 * (SEGMENT + HEADS), tokens, scale, OWN, SEGMENT)

                    rendezvous()
                    beat += 1
                    to_join, to_pv, to_softmax, to_qk = to_pv, to_softmax, to_qk, to_gather
                    join_head, pv_head, softmax_head, qk_head = pv_head, softmax_head, qk_head, head
                    join_age, pv_age, softmax_age, qk_age = pv_age, softmax_age, qk_age, age
                    join_width, pv_width, softmax_width, qk_width = pv_width, softmax_width, qk_width, used
