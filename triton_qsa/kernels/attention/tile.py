"""The tile path: neighbouring queries attend to the union of their blocks together."""

import triton
import triton.language as tl

from triton_qsa.kernels.attention.products import STEP, pv, qk
from triton_qsa.kernels.attention.segments import DRAIN, IDLE, locate, queries_of
from triton_qsa.kernels.attention.stages import (
    add_product,
    clear_queries,
    expand_masks,
    finish,
    gather_queries,
    gather_step,
    gather_tails,
    mark_queries,
    softmax,
    split_union,
)
from triton_qsa.kernels.common.indexing import BLOCK_SIZE, grid, pages_of
from triton_qsa.kernels.common.softmax import LOWEST, outgrown
from triton_qsa.kernels.common.target import CUBE_ADDS, VECTOR_CORES, rendezvous, vector_core


@triton.jit(do_not_specialize=["lse", "done", "rows", "tile_rows", "group", "kv_heads", "segments", "splits",
                               "page_size"])
def tile_kernel(
    out: tl.tensor, lse: tl.tensor, done: tl.tensor, row_sums: tl.tensor,
    q: tl.tensor, k_cache: tl.tensor, v_cache: tl.tensor,
    entries: tl.tensor, members: tl.tensor, lengths: tl.tensor, paged: tl.tensor,
    packed_q: tl.tensor, packed_k: tl.tensor, packed_v: tl.tensor, one_hot: tl.tensor, bias: tl.tensor,
    scores: tl.tensor, weights: tl.tensor, references: tl.tensor, sums: tl.tensor, acc: tl.tensor,
    scale: tl.tensor, rows: tl.tensor, tile_rows: tl.tensor, group: tl.tensor, kv_heads: tl.tensor,
    segments: tl.tensor, splits: tl.tensor, q_row_stride: tl.tensor, q_head_stride: tl.tensor, page_size: tl.tensor,
    k_page_gap: tl.tensor, k_slot_stride: tl.tensor, k_head_stride: tl.tensor, k_dim_stride: tl.tensor,
    v_page_gap: tl.tensor, v_slot_stride: tl.tensor, v_head_stride: tl.tensor, v_dim_stride: tl.tensor,
    ROWS: tl.constexpr, LANES: tl.constexpr, HEADS: tl.constexpr, SEGMENT: tl.constexpr, DIM: tl.constexpr,
) -> None:
    """One program per cube core loops over (tile, KV head) jobs and streams each union through a pipeline.

        beat     0             1     2           3     4
        vector   gather K            softmax,          finish, after a
                 and masks           gather V          job's last segment
        cube                   qk                pv

    A beat is one turn of the inner loop. In it the five stages work on five consecutive segments, across jobs, so the
    cube and the vector cores are busy at once. The workspace has two banks. Every stage reads the bank written in the
    last beat and writes the other, so one rendezvous per beat is all the ordering that the cores need.

    The cube adds each segment's product to `acc` itself. A job's even and odd segments make two separate softmaxes,
    its halves. So while the cube adds to one half, the softmax stage is free to rescale the other.

    A segment of whole pages isn't gathered, as the cube reads it in place. With `splits` > 1, a job is a share of
    a union, and its state goes to `out`, `lse` and `row_sums`, as `combine_kernel` reads it.
    """
    ENTRIES: tl.constexpr = SEGMENT // BLOCK_SIZE
    OWN: tl.constexpr = ROWS // VECTOR_CORES  # The rows whose softmax is this vector core's.
    LAPS: tl.constexpr = SEGMENT // STEP // VECTOR_CORES
    program, programs = tl.program_id(0), tl.num_programs(0)
    jobs = tl.cdiv(rows, tile_rows) * kv_heads * splits
    one_hot += program * ROWS * LANES
    packed_q += program * 2 * ROWS * DIM
    references += program * 8 * ROWS
    sums += program * 8 * ROWS
    acc += program * 6 * ROWS * DIM
    query_bits = 1 << tl.minimum(tl.arange(0, LANES), 30)
    mark_queries(one_hot, group, ROWS, LANES)

    # Each stage's work is the number of a segment. Its age is how many segments of its job came before it, and its
    # turn is how many jobs this program has begun.
    beat, turn = 0, 0
    to_qk, to_softmax, to_pv, to_finish = IDLE, IDLE, IDLE, IDLE
    qk_age, softmax_age, pv_age, finish_age = 0, 0, 0, 0
    qk_turn, softmax_turn, pv_turn, finish_turn = 0, 0, 0, 0
    for job in range(program, jobs + programs, programs):
        pair = tl.minimum(job, jobs - 1) // splits
        needed, each = split_union(tl.load(lengths + pair // kv_heads), splits, SEGMENT)
        first = job % splits * each
        for step in range(tl.where(job < jobs, tl.minimum(each, needed - first), DRAIN)):
            to_gather, age = tl.where(job < jobs, pair * segments + first + step, IDLE), tl.where(job < jobs, step, 0)
            turn += tl.where(step == 0, 1, 0)
            new, old = program * 2 + beat % 2, program * 2 + (beat + 1) % 2

            # Always true. Without a branch that holds both cube and vector work, AscendNPU-IR 1.2 pipelines this
            # loop once more, and silently drops the rendezvous.
            if beat >= 0:
                head, at, tokens, _tails, in_place = locate(
                    to_pv, lengths, paged, tile_rows, kv_heads, segments, SEGMENT)
                adds = pv_age >= 2
                slot = pv_turn % 2 * 2 + pv_age % 2
                if not CUBE_ADDS:  # A vector core adds it in the next beat.
                    slot, adds = tl.where(adds, 4 + beat % 2, slot), pv_age < 0
                # A branch between a product and its store would send the product through a vector core.
                for ADDS in tl.static_range(2 if CUBE_ADDS else 1):
                    if (tokens > 0) & (adds == (ADDS == 1)):
                        if in_place:
                            pv(acc + slot * ROWS * DIM, weights + old * ROWS * SEGMENT, tokens,
                               v_cache + head * v_head_stride, entries + at,
                               page_size, v_page_gap, v_slot_stride, v_dim_stride, ADDS, ROWS, SEGMENT, DIM)
                        else:
                            pv(acc + slot * ROWS * DIM, weights + old * ROWS * SEGMENT, tokens,
                               packed_v + old * SEGMENT * DIM, None, 0, 0, 0, 0, ADDS, ROWS, SEGMENT, DIM)

                head, at, tokens, _tails, in_place = locate(
                    to_qk, lengths, paged, tile_rows, kv_heads, segments, SEGMENT)
                if tokens > 0:
                    target, masks = scores + new * ROWS * SEGMENT, bias + old * LANES * SEGMENT
                    queries = packed_q + qk_turn % 2 * ROWS * DIM + grid(ROWS, DIM, DIM)
                    if in_place:
                        qk(target, queries, None, one_hot, masks, tokens, k_cache + head * k_head_stride, entries + at,
                           page_size, k_page_gap, k_slot_stride, k_dim_stride, ROWS, LANES, SEGMENT, DIM)
                    else:
                        qk(target, queries, None, one_hot, masks, tokens, packed_k + old * SEGMENT * DIM,
                           None, 0, 0, 0, 0, ROWS, LANES, SEGMENT, DIM)

                if not CUBE_ADDS:
                    if finish_age >= 2:
                        add_product(acc + (finish_turn % 2 * 2 + finish_age % 2) * ROWS * DIM,
                                    acc + (4 + (beat + 1) % 2) * ROWS * DIM, ROWS, DIM)

                k_head, k_at, k_tokens, k_tails, k_in_place = locate(
                    to_gather, lengths, paged, tile_rows, kv_heads, segments, SEGMENT)
                v_head, v_at, v_tokens, v_tails, v_in_place = locate(
                    to_softmax, lengths, paged, tile_rows, kv_heads, segments, SEGMENT)
                keys, values = packed_k + new * SEGMENT * DIM, packed_v + new * SEGMENT * DIM

                # A copy takes as long for a few bytes as for a block, so what is small comes on chip once a beat.
                k_entries = tl.load(entries + k_at + tl.arange(0, ENTRIES))
                v_entries = tl.load(entries + v_at + tl.arange(0, ENTRIES))
                k_members = tl.load(members + k_at + tl.arange(0, ENTRIES))
                k_pages = pages_of(k_entries, page_size, k_page_gap)
                v_pages = pages_of(v_entries, page_size, v_page_gap)
                half = softmax_turn % 4 * 2 + softmax_age % 2
                begun = softmax_age >= 2
                own = half * ROWS + vector_core() * OWN + tl.arange(0, OWN)
                known = tl.arange(0, OWN) < tl.where(begun, OWN, 0)
                reference, row_sum = tl.load(references + own, known, LOWEST), tl.load(sums + own, known, 0.0)

                # Once a half has begun, its references stay. If the scores outgrow them, the softmax is done again.
                careful = (softmax_age < 2) | (weights.dtype.element_ty == tl.float16)
                pending = True
                for attempt in range(2):
                    if pending:
                        total = tl.zeros([OWN // LAPS], tl.float32)
                        for lap in range(LAPS):  # The gathers' copies hide the softmax's arithmetic.
                            row = vector_core() * OWN + lap * (OWN // LAPS)
                            chunk = lap * (OWN // LAPS) + tl.arange(0, OWN // LAPS)
                            token = (lap * VECTOR_CORES + vector_core()) * STEP
                            if v_tokens > 0:
                                total += softmax(
                                    weights + (new * ROWS + row) * SEGMENT, references + half * ROWS + row,
                                    sums + half * ROWS + row, acc + (half % 4 * ROWS + row) * DIM,
                                    scores + (old * ROWS + row) * SEGMENT,
                                    tl.gather(reference, chunk, 0), tl.gather(row_sum, chunk, 0),
                                    v_tokens, scale, careful, begun, SEGMENT, DIM)
                            if (token < k_tails) & ~k_in_place & (attempt == 0):
                                gather_step(keys, k_cache + k_head * k_head_stride, k_entries, k_pages, token,
                                            k_page_gap, k_slot_stride, k_dim_stride, DIM)
                            if (token < v_tails) & ~v_in_place & (attempt == 0):
                                gather_step(values, v_cache + v_head * v_head_stride, v_entries, v_pages, token,
                                            v_page_gap, v_slot_stride, v_dim_stride, DIM)
                        pending = (careful == 0) & outgrown(total)
                        careful = True

                gather_tails(keys, k_cache + k_head * k_head_stride, k_entries, k_pages, k_tails, k_tokens,
                             k_page_gap, k_slot_stride, k_dim_stride, DIM)
                gather_tails(values, v_cache + v_head * v_head_stride, v_entries, v_pages, v_tails, v_tokens,
                             v_page_gap, v_slot_stride, v_dim_stride, DIM)
                if k_tokens > 0:
                    expand_masks(bias + new * LANES * SEGMENT, k_entries, k_members, query_bits, SEGMENT)
                if (k_tokens > 0) & (age == 0):
                    row_0, count = queries_of(to_gather, rows, tile_rows, kv_heads, segments)
                    gather_queries(packed_q + turn % 2 * ROWS * DIM,
                                   q + row_0 * q_row_stride + k_head * group * q_head_stride,
                                   count, group, q_row_stride, q_head_stride, HEADS, DIM)
                    if turn <= 2:  # Each bank's first use.
                        clear_queries(packed_q + turn % 2 * ROWS * DIM, count * group, ROWS, DIM)
                if (to_finish != IDLE) & (pv_age == 0):  # The segment after it is another job's.
                    row_0, count = queries_of(to_finish, rows, tile_rows, kv_heads, segments)
                    _all, share = split_union(tl.load(lengths + to_finish // segments // kv_heads), splits, SEGMENT)
                    split = to_finish % segments // share
                    first_pair = (split * rows + row_0) * kv_heads + to_finish // segments % kv_heads
                    finish(out, lse, done, row_sums, first_pair, acc + finish_turn % 2 * 2 * ROWS * DIM,
                           references + finish_turn % 4 * 2 * ROWS, sums + finish_turn % 4 * 2 * ROWS,
                           tl.minimum(finish_age, 1), count, group, kv_heads, scale, ROWS, HEADS, DIM)

            rendezvous()
            beat += 1
            to_finish, to_pv, to_softmax, to_qk = to_pv, to_softmax, to_qk, to_gather
            finish_age, pv_age, softmax_age, qk_age = pv_age, softmax_age, qk_age, age
            finish_turn, pv_turn, softmax_turn, qk_turn = pv_turn, softmax_turn, qk_turn, turn
