"""The tile path: neighbouring queries attend to the union of their blocks together."""

import triton
import triton.language as tl

from triton_qsa.kernels.attention.stages import (
    STEP,
    accumulate,
    clear_queries,
    expand_masks,
    finish,
    gather_blocks,
    gather_queries,
    mark_queries,
    pv,
    qk,
    softmax,
    split_union,
)
from triton_qsa.kernels.common.indexing import BLOCK_SIZE
from triton_qsa.kernels.common.target import VECTOR_CORES, rendezvous, vector_core

IDLE = tl.constexpr(-1)
DRAIN = tl.constexpr(5)  # Beats after a segment's gathering until its tile's result is stored.


@triton.jit
def _locate(
    work: tl.tensor, lengths: tl.tensor, paged: tl.tensor, kv_heads: tl.tensor, segments: tl.tensor,
    SEGMENT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Of a segment: its KV head, its first entry, the blocks that remain from there on, and if it is whole pages."""
    ENTRIES: tl.constexpr = SEGMENT // BLOCK_SIZE
    pair = tl.maximum(work, 0) // segments
    tile = pair // kv_heads
    start = tl.maximum(work, 0) % segments * ENTRIES
    blocks = tl.where(work == IDLE, 0, tl.load(lengths + tile) - start)
    in_place = start + ENTRIES <= tl.load(paged + tile)
    return (pair % kv_heads).to(tl.int64), tile * segments * ENTRIES + start, blocks, in_place


@triton.jit
def _queries_of(
    work: tl.tensor, rows: tl.tensor, tile_rows: tl.tensor, kv_heads: tl.tensor, segments: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The first row of a segment's tile, and how many it has."""
    first = work // segments // kv_heads * tile_rows
    return first.to(tl.int64), tl.minimum(rows - first, tile_rows)


@triton.jit(do_not_specialize=["lse", "done", "rows", "tile_rows", "group", "kv_heads", "segments", "splits",
                               "page_size"])
def tile_kernel(
    out: tl.tensor, lse: tl.tensor, done: tl.tensor, row_sums: tl.tensor,
    q: tl.tensor, k_cache: tl.tensor, v_cache: tl.tensor,
    entries: tl.tensor, members: tl.tensor, lengths: tl.tensor, paged: tl.tensor,
    packed_q: tl.tensor, packed_k: tl.tensor, packed_v: tl.tensor, one_hot: tl.tensor, bias: tl.tensor,
    scores: tl.tensor, weights: tl.tensor, partial: tl.tensor, stats: tl.tensor, acc: tl.tensor,
    old_stats: tl.tensor, old_acc: tl.tensor,
    scale: tl.tensor, rows: tl.tensor, tile_rows: tl.tensor, group: tl.tensor, kv_heads: tl.tensor,
    segments: tl.tensor, splits: tl.tensor, q_row_stride: tl.tensor, q_head_stride: tl.tensor, page_size: tl.tensor,
    k_page_gap: tl.tensor, k_slot_stride: tl.tensor, k_head_stride: tl.tensor, k_dim_stride: tl.tensor,
    v_page_gap: tl.tensor, v_slot_stride: tl.tensor, v_head_stride: tl.tensor, v_dim_stride: tl.tensor,
    ROWS: tl.constexpr, LANES: tl.constexpr, HEADS: tl.constexpr, SEGMENT: tl.constexpr, DIM: tl.constexpr,
) -> None:
    """One program per cube core loops over (tile, KV head) jobs and streams each union through a pipeline.

        beat     0          1     2           3     4            5
        vector   gather K         softmax,          accumulate   finish, after a
                 and masks        gather V                       tile's last segment
        cube                qk                pv

    A beat is one turn of the inner loop. In it the six stages work on six consecutive segments, across tiles, so the
    cube and the vector cores are busy at once. The workspace has two banks. Every stage reads the bank written in the
    last beat and writes the other, so one rendezvous per beat is all the ordering that the cores need. Only `stats`
    is read later than that, and has four banks. `old_stats` and `old_acc` are `stats` and `acc` again: were they read
    through the pointer that they are written through, Ascend's compiler would stall every load behind the stores.

    A segment of whole pages isn't gathered, as the cube reads it in place. With `splits` > 1, a job is a share of
    a union, and its state goes to `out`, `lse` and `row_sums`, as `combine_kernel` reads it.
    """
    program = tl.program_id(0)
    programs = tl.num_programs(0)
    jobs = tl.cdiv(rows, tile_rows) * kv_heads * splits
    one_hot += program * ROWS * LANES
    stats += program * 4 * 3 * ROWS
    old_stats += program * 4 * 3 * ROWS
    query_bits = 1 << tl.arange(0, LANES)
    mark_queries(one_hot, group, ROWS, LANES)

    # Each stage's work is the number of a segment. Its age is how many segments of its job came before it.
    beat = 0
    to_qk, to_softmax, to_pv, to_accumulate, to_finish = IDLE, IDLE, IDLE, IDLE, IDLE
    qk_age, softmax_age, pv_age, accumulate_age = 0, 0, 0, 0
    for job in range(program, jobs + programs, programs):
        pair = tl.minimum(job, jobs - 1) // splits
        needed, each = split_union(tl.load(lengths + pair // kv_heads), splits, SEGMENT)
        first = job % splits * each
        for age in range(tl.where(job < jobs, tl.minimum(each, needed - first), DRAIN)):
            to_gather = tl.where(job < jobs, pair * segments + first + age, IDLE)
            gather_age = tl.where(job < jobs, age, 0)
            new = program * 2 + beat % 2
            old = program * 2 + (beat + 1) % 2

            # Always true. Without a branch that holds both cube and vector work, AscendNPU-IR 1.2 pipelines this
            # loop once more, and silently drops the rendezvous.
            if beat >= 0:
                head, at, blocks, in_place = _locate(to_qk, lengths, paged, kv_heads, segments, SEGMENT)
                if blocks > 0:
                    target = scores + new * ROWS * SEGMENT
                    queries = packed_q + old * ROWS * DIM
                    masks = bias + old * LANES * SEGMENT
                    if in_place:
                        qk(target, queries, one_hot, masks, blocks, k_cache + head * k_head_stride, entries + at,
                           page_size, k_page_gap, k_slot_stride, k_dim_stride, ROWS, LANES, SEGMENT, DIM)
                    else:
                        qk(target, queries, one_hot, masks, blocks, packed_k + old * SEGMENT * DIM,
                           None, 0, 0, 0, 0, ROWS, LANES, SEGMENT, DIM)

                head, at, blocks, in_place = _locate(to_pv, lengths, paged, kv_heads, segments, SEGMENT)
                if blocks > 0:
                    if in_place:
                        pv(partial + new * ROWS * DIM, weights + old * ROWS * SEGMENT, blocks,
                           v_cache + head * v_head_stride, entries + at,
                           page_size, v_page_gap, v_slot_stride, v_dim_stride, ROWS, SEGMENT, DIM)
                    else:
                        pv(partial + new * ROWS * DIM, weights + old * ROWS * SEGMENT, blocks,
                           packed_v + old * SEGMENT * DIM, None, 0, 0, 0, 0, ROWS, SEGMENT, DIM)

                k_head, k_at, k_blocks, k_in_place = _locate(to_gather, lengths, paged, kv_heads, segments, SEGMENT)
                v_head, v_at, v_blocks, v_in_place = _locate(to_softmax, lengths, paged, kv_heads, segments, SEGMENT)
                # A copy takes as long for a few bytes as for a block, so what is small comes on chip once a beat.
                k_entries = tl.load(entries + k_at + tl.arange(0, SEGMENT // BLOCK_SIZE))
                k_members = tl.load(members + k_at + tl.arange(0, SEGMENT // BLOCK_SIZE))
                earlier_stats = tl.load(old_stats + (beat + 3) % 4 * 3 * ROWS + tl.arange(0, 2 * ROWS))
                decays = tl.load(old_stats + ((beat + 2) % 4 * 3 + 2) * ROWS + tl.arange(0, ROWS))

                # The vector stages take turns, part by part, so that the gathers' copies hide the others' arithmetic.
                for part in range(vector_core(), SEGMENT // STEP, VECTOR_CORES):
                    if k_blocks * BLOCK_SIZE > part * STEP:
                        expand_masks(bias + new * LANES * SEGMENT, k_entries, k_members, query_bits, part, SEGMENT)
                    if v_blocks > 0:
                        softmax(weights + new * ROWS * SEGMENT, stats + beat % 4 * 3 * ROWS,
                                scores + old * ROWS * SEGMENT, earlier_stats,
                                part, v_blocks, softmax_age == 0, scale, ROWS, SEGMENT)
                    if (k_blocks * BLOCK_SIZE > part * STEP) & ~k_in_place:
                        gather_blocks(packed_k + new * SEGMENT * DIM, k_cache + k_head * k_head_stride,
                                      entries + k_at, part, page_size, k_page_gap, k_slot_stride, k_dim_stride, DIM)
                    if to_accumulate != IDLE:
                        accumulate(acc + new * ROWS * DIM, old_acc + old * ROWS * DIM, partial + old * ROWS * DIM,
                                   decays, part, accumulate_age == 0, ROWS, SEGMENT, DIM)
                    if (v_blocks * BLOCK_SIZE > part * STEP) & ~v_in_place:
                        gather_blocks(packed_v + new * SEGMENT * DIM, v_cache + v_head * v_head_stride,
                                      entries + v_at, part, page_size, v_page_gap, v_slot_stride, v_dim_stride, DIM)

                if (to_gather != IDLE) & (gather_age < 2):  # From then on both banks hold the tile's queries.
                    row, count = _queries_of(to_gather, rows, tile_rows, kv_heads, segments)
                    gather_queries(packed_q + new * ROWS * DIM, q + row * q_row_stride + k_head * group * q_head_stride,
                                   count, group, q_row_stride, q_head_stride, HEADS, DIM)
                    if beat < 2:  # Each bank's first use.
                        clear_queries(packed_q + new * ROWS * DIM, count * group, ROWS, DIM)
                if (to_finish != IDLE) & (accumulate_age == 0):  # The segment after it is another job's.
                    row, count = _queries_of(to_finish, rows, tile_rows, kv_heads, segments)
                    _all, share = split_union(tl.load(lengths + to_finish // segments // kv_heads), splits, SEGMENT)
                    split = to_finish % segments // share
                    first_pair = (split * rows + row) * kv_heads + to_finish // segments % kv_heads
                    finish(out, lse, done, row_sums, first_pair, old_acc + old * ROWS * DIM,
                           old_stats + (beat - 3) % 4 * 3 * ROWS, count, group, kv_heads, scale, ROWS, HEADS, DIM)

            rendezvous()
            beat += 1
            to_finish, to_accumulate, to_pv, to_softmax, to_qk = to_accumulate, to_pv, to_softmax, to_qk, to_gather
            accumulate_age, pv_age, softmax_age, qk_age = pv_age, softmax_age, qk_age, gather_age
