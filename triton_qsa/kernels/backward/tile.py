"""The backward pass on Ascend. A tile's rows share the gather of their union, and the sums for its dk and dv."""

import torch
import triton
import triton.language as tl

from triton_qsa.kernels.attention.products import STEP, pv, qk
from triton_qsa.kernels.attention.segments import DRAIN, IDLE, locate, queries_of
from triton_qsa.kernels.attention.stages import (
    clear_queries,
    expand_masks,
    gather_queries,
    gather_step,
    gather_tails,
    mark_queries,
)
from triton_qsa.kernels.attention.tiling import Pipeline
from triton_qsa.kernels.backward.derivative import NO_WEIGHT, differentiate_softmax
from triton_qsa.kernels.backward.stages import SCATTERED, add_shares, load_shares, share_out, store_dq
from triton_qsa.kernels.common.indexing import BLOCK_SIZE, grid, pages_of
from triton_qsa.kernels.common.target import VECTOR_CORES, fence, rendezvous, vector_core
from triton_qsa.kernels.common.workspace import Buffer


def _workspace(programs: int, rows: int, lanes: int, segment: int, dim: int, dtype: torch.dtype) -> tuple[Buffer, ...]:
    """The second size is the number of banks."""
    return (
        Buffer("packed_q", (programs, 4, rows, dim), dtype),
        Buffer("packed_grad", (programs, 4, rows, dim), dtype),
        Buffer("packed_k", (programs, 4, segment, dim), dtype),
        Buffer("packed_v", (programs, 2, segment, dim), dtype),
        Buffer("one_hot", (programs, 1, rows, lanes), torch.bfloat16),
        Buffer("bias", (programs, 2, lanes, segment), torch.bfloat16),
        Buffer("scores", (programs, 2, rows, segment), torch.float32),
        Buffer("dweights", (programs, 2, rows, segment), torch.float32),
        Buffer("factors", (programs, 2, 2, rows, segment), dtype),  # The scores' gradients, and then the weights.
        Buffer("shares", (programs, 2, segment, 2, dim), torch.bfloat16),  # FP16 would have too little range.
        Buffer("acc", (programs, 2, 2, rows, dim), torch.float32),  # As `store_dq` reads it.
    )


PIPELINE = Pipeline(_workspace, 103 * 2**20, may_split=False)


@triton.jit(do_not_specialize=["lses", "deltas", "totals", "excesses", "squares", "rows", "tile_rows", "group",
                               "kv_heads", "segments", "page_size", "sum_slots", "sum_page_gap"])
def backward_kernel(
    dq: tl.tensor, dk_dv: tl.tensor, totals: tl.tensor, excesses: tl.tensor, squares: tl.tensor,
    grad: tl.tensor, lses: tl.tensor, deltas: tl.tensor, q: tl.tensor, k_cache: tl.tensor, v_cache: tl.tensor,
    entries: tl.tensor, members: tl.tensor, lengths: tl.tensor, paged: tl.tensor,
    packed_q: tl.tensor, packed_grad: tl.tensor, packed_k: tl.tensor, packed_v: tl.tensor,
    one_hot: tl.tensor, bias: tl.tensor, scores: tl.tensor, dweights: tl.tensor,
    factors: tl.tensor, shares: tl.tensor, acc: tl.tensor,
    scale: tl.tensor, rows: tl.tensor, tile_rows: tl.tensor, group: tl.tensor, kv_heads: tl.tensor,
    segments: tl.tensor, sum_slots: tl.tensor, sum_page_gap: tl.tensor,
    q_row_stride: tl.tensor, q_head_stride: tl.tensor, page_size: tl.tensor,
    k_page_gap: tl.tensor, k_slot_stride: tl.tensor, k_head_stride: tl.tensor, k_dim_stride: tl.tensor,
    v_page_gap: tl.tensor, v_slot_stride: tl.tensor, v_head_stride: tl.tensor, v_dim_stride: tl.tensor,
    ROWS: tl.constexpr, LANES: tl.constexpr, HEADS: tl.constexpr, SEGMENT: tl.constexpr, DIM: tl.constexpr,
) -> None:
    """One program per cube core streams (tile, KV head) jobs through a pipeline, with `tile_kernel`'s beats and banks.

        beat     0             1              2          3                      4
        vector   gather K, V                  weights,                          add the shares to dk and dv,
                 and masks                    dscores                           and store dq after a job
        cube                   Q K^T, dO V^T             dq += dscores K, and
                                                         the shares of dk, dv

    dk_dv                      [kv_heads, sum_slots, 2, DIM], in fp32. All the programs add to it.
    lses, deltas               [kv_heads, rows * group]
    totals, excesses, squares  The same. The three sums of `differentiate_softmax` are added to them.
    """
    ENTRIES: tl.constexpr = SEGMENT // BLOCK_SIZE
    OWN: tl.constexpr = ROWS // VECTOR_CORES
    LAPS: tl.constexpr = SEGMENT // STEP // VECTOR_CORES
    PART: tl.constexpr = OWN // LAPS // 2  # Rows that are weighed at a time.
    program, programs = tl.program_id(0), tl.num_programs(0)
    jobs = tl.cdiv(rows, tile_rows) * kv_heads
    one_hot += program * ROWS * LANES
    packed_q += program * 4 * ROWS * DIM
    packed_grad += program * 4 * ROWS * DIM
    packed_k += program * 4 * SEGMENT * DIM
    acc += program * 4 * ROWS * DIM
    query_bits = 1 << tl.minimum(tl.arange(0, LANES), 30)
    mark_queries(one_hot, group, ROWS, LANES)

    beat, turn = 0, 0
    to_score, to_weigh, to_share, to_scatter = IDLE, IDLE, IDLE, IDLE
    score_turn, weigh_turn, share_turn, scatter_turn = 0, 0, 0, 0
    for job in range(program, jobs + programs, programs):
        needed = tl.cdiv(tl.load(lengths + tl.minimum(job, jobs - 1) // kv_heads), ENTRIES)
        for step in range(tl.where(job < jobs, needed, DRAIN)):
            to_gather = tl.where(job < jobs, job * segments + step, IDLE)
            turn += tl.where(step == 0, 1, 0)
            new, old = program * 2 + beat % 2, program * 2 + (beat + 1) % 2

            if beat >= 0:  # Always true, for the reason that `tile_kernel` gives.
                head, at, tokens, _tails, in_place = locate(
                    to_share, lengths, paged, tile_rows, kv_heads, segments, SEGMENT)
                own_dscores, own_weights = factors + old * 2 * ROWS * SEGMENT, factors + (old * 2 + 1) * ROWS * SEGMENT
                queries, upstream = packed_q + share_turn % 4 * ROWS * DIM, packed_grad + share_turn % 4 * ROWS * DIM
                for ADDS in tl.static_range(2):
                    if (tokens > 0) & ((to_share % segments > 0) == (ADDS == 1)):
                        for which in tl.static_range(2):  # In a real loop, the cube may wait for a flag for ever.
                            result = acc + (share_turn % 2 * 2 + which) * ROWS * DIM
                            factor = own_dscores + which * ROWS * SEGMENT
                            if in_place:
                                pv(result, factor, tokens, k_cache + head * k_head_stride, entries + at,
                                   page_size, k_page_gap, k_slot_stride, k_dim_stride, ADDS, ROWS, SEGMENT, DIM)
                            else:
                                pv(result, factor, tokens, packed_k + (beat + 1) % 4 * SEGMENT * DIM,
                                   None, 0, 0, 0, 0, ADDS, ROWS, SEGMENT, DIM)
                if (tokens > 0) & in_place:
                    share_out(dk_dv + head * sum_slots * 2 * DIM, own_dscores, queries, tokens,
                              entries + at, page_size, sum_page_gap, ROWS, SEGMENT, DIM)
                    share_out(dk_dv + head * sum_slots * 2 * DIM + DIM, own_weights, upstream, tokens,
                              entries + at, page_size, sum_page_gap, ROWS, SEGMENT, DIM)
                tokens = tl.where(in_place, 0, tokens)
                if tokens > 0:
                    share_out(shares + new * SEGMENT * 2 * DIM, own_dscores, queries, tokens,
                              None, 0, 0, ROWS, SEGMENT, DIM)
                    share_out(shares + new * SEGMENT * 2 * DIM + DIM, own_weights, upstream, tokens,
                              None, 0, 0, ROWS, SEGMENT, DIM)

                head, at, tokens, _tails, in_place = locate(
                    to_score, lengths, paged, tile_rows, kv_heads, segments, SEGMENT)
                if tokens > 0:
                    own_scores, own_dweights = scores + new * ROWS * SEGMENT, dweights + new * ROWS * SEGMENT
                    bank, masks = score_turn % 4 * ROWS * DIM + grid(ROWS, DIM, DIM), bias + old * LANES * SEGMENT
                    if in_place:
                        qk(own_scores, packed_q + bank, None, one_hot, masks, tokens, k_cache + head * k_head_stride,
                           entries + at, page_size, k_page_gap, k_slot_stride, k_dim_stride, ROWS, LANES, SEGMENT, DIM)
                        qk(own_dweights, packed_grad + bank, None, None, None, tokens, v_cache + head * v_head_stride,
                           entries + at, page_size, v_page_gap, v_slot_stride, v_dim_stride, ROWS, LANES, SEGMENT, DIM)
                    else:
                        qk(own_scores, packed_q + bank, None, one_hot, masks, tokens,
                           packed_k + (beat + 3) % 4 * SEGMENT * DIM, None, 0, 0, 0, 0, ROWS, LANES, SEGMENT, DIM)
                        qk(own_dweights, packed_grad + bank, None, None, None, tokens,
                           packed_v + old * SEGMENT * DIM, None, 0, 0, 0, 0, ROWS, LANES, SEGMENT, DIM)

                head, at, tokens, tails, in_place = locate(
                    to_gather, lengths, paged, tile_rows, kv_heads, segments, SEGMENT)
                keys, values = packed_k + beat % 4 * SEGMENT * DIM, packed_v + new * SEGMENT * DIM
                k_head, v_head = k_cache + head * k_head_stride, v_cache + head * v_head_stride
                own_entries = tl.load(entries + at + tl.arange(0, ENTRIES))
                own_members = tl.load(members + at + tl.arange(0, ENTRIES))
                pages = pages_of(own_entries, page_size, k_page_gap | v_page_gap)

                weigh_head, _at, weigh_tokens, _tails, _in_place = locate(
                    to_weigh, lengths, paged, tile_rows, kv_heads, segments, SEGMENT)
                row_0, count = queries_of(tl.maximum(to_weigh, 0), rows, tile_rows, kv_heads, segments)
                line = (weigh_head * rows + row_0) * group + vector_core() * OWN
                lines = tl.where(to_weigh == IDLE, 0, tl.maximum(count * group - vector_core() * OWN, 0))
                lse = tl.load(lses + line + tl.arange(0, OWN), tl.arange(0, OWN) < lines, NO_WEIGHT)
                delta = tl.load(deltas + line + tl.arange(0, OWN), tl.arange(0, OWN) < lines, 0.0)
                total = tl.load(totals + line + tl.arange(0, OWN), tl.arange(0, OWN) < lines, 0.0)
                excess = tl.load(excesses + line + tl.arange(0, OWN), tl.arange(0, OWN) < lines, 0.0)
                square = tl.load(squares + line + tl.arange(0, OWN), tl.arange(0, OWN) < lines, 0.0)

                sum_head, at, sum_tokens, _tails, added = locate(
                    to_scatter, lengths, paged, tile_rows, kv_heads, segments, SEGMENT)
                sum_tokens = tl.where(added, 0, sum_tokens)
                firsts = tl.load(entries + at + tl.arange(0, ENTRIES)) & -BLOCK_SIZE
                firsts += pages_of(firsts, page_size, sum_page_gap) * sum_page_gap

                own_sums, own_shares = dk_dv + sum_head * sum_slots * 2 * DIM, shares + old * SEGMENT * 2 * DIM
                fence()
                for lap in range(LAPS):  # The copies hide the arithmetic.
                    token = (lap * VECTOR_CORES + vector_core()) * STEP
                    for half in range(tl.where((weigh_tokens > 0) | (token < sum_tokens), 2, 0)):
                        first, shared = (lap * 2 + half) * PART, token + half * 2 * SCATTERED
                        row, part = vector_core() * OWN + first, first + tl.arange(0, PART)
                        if token < sum_tokens:
                            add_shares(own_sums, load_shares(own_shares, shared, DIM), firsts, shared)

                        # These are added only after the arithmetic has been issued, or the two would share a buffer.
                        later = load_shares(own_shares, shared + SCATTERED, DIM)
                        source = (old * ROWS + row) * SEGMENT + grid(PART, SEGMENT, SEGMENT)
                        columns = tl.arange(0, SEGMENT)[None, :] < weigh_tokens
                        weights, dscores, more, more_excess, more_square = differentiate_softmax(
                            tl.load(scores + source, columns, float("-inf")), tl.load(dweights + source, columns, 0.0),
                            tl.gather(lse, part, 0), tl.gather(delta, part, 0), scale)
                        weights, dscores = weights.to(factors.dtype.element_ty), dscores.to(factors.dtype.element_ty)
                        more += tl.gather(total, part, 0)
                        more_excess += tl.gather(excess, part, 0)
                        more_square += tl.gather(square, part, 0)
                        if token < sum_tokens:
                            add_shares(own_sums, later, firsts, shared + SCATTERED)

                        target = factors + (new * 2 * ROWS + row) * SEGMENT + grid(PART, SEGMENT, SEGMENT)
                        tl.store(target, dscores)
                        tl.store(target + ROWS * SEGMENT, weights)
                        own, listed = line + first + tl.arange(0, PART), tl.arange(0, PART) < lines - first
                        tl.store(totals + own, more, listed)
                        tl.store(excesses + own, more_excess, listed)
                        tl.store(squares + own, more_square, listed)
                    if (token < tails) & ~in_place:
                        gather_step(keys, k_head, own_entries, pages, token,
                                    k_page_gap, k_slot_stride, k_dim_stride, DIM)
                        gather_step(values, v_head, own_entries, pages, token,
                                    v_page_gap, v_slot_stride, v_dim_stride, DIM)

                gather_tails(keys, k_head, own_entries, pages, tails, tokens,
                             k_page_gap, k_slot_stride, k_dim_stride, DIM)
                gather_tails(values, v_head, own_entries, pages, tails, tokens,
                             v_page_gap, v_slot_stride, v_dim_stride, DIM)
                if tokens > 0:
                    expand_masks(bias + new * LANES * SEGMENT, own_entries, own_members, query_bits, SEGMENT)
                if (tokens > 0) & (step == 0):
                    row_0, count = queries_of(to_gather, rows, tile_rows, kv_heads, segments)
                    gather_queries(packed_q + turn % 4 * ROWS * DIM,
                                   q + row_0 * q_row_stride + head * group * q_head_stride,
                                   count, group, q_row_stride, q_head_stride, HEADS, DIM)
                    gather_queries(packed_grad + turn % 4 * ROWS * DIM, grad + (row_0 * kv_heads + head) * group * DIM,
                                   count, group, kv_heads * group * DIM, DIM, HEADS, DIM)
                    if turn <= 4:  # Each bank's first use.
                        clear_queries(packed_q + turn % 4 * ROWS * DIM, count * group, ROWS, DIM)
                        clear_queries(packed_grad + turn % 4 * ROWS * DIM, count * group, ROWS, DIM)

                if (to_scatter != IDLE) & (share_turn != scatter_turn):  # The segment after it is another job's.
                    row_0, count = queries_of(to_scatter, rows, tile_rows, kv_heads, segments)
                    store_dq(dq + (row_0 * kv_heads + sum_head) * group * DIM, acc + scatter_turn % 2 * 2 * ROWS * DIM,
                             excesses + (sum_head * rows + row_0) * group, count, group, kv_heads, scale,
                             ROWS, HEADS, DIM)

            rendezvous()
            beat += 1
            to_scatter, to_share, to_weigh, to_score = to_share, to_weigh, to_score, to_gather
            scatter_turn, share_turn, weigh_turn, score_turn = share_turn, weigh_turn, score_turn, turn
