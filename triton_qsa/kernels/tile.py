"""The tile path: neighbouring queries attend to the union of their blocks together."""

import triton
import triton.language as tl

from triton_qsa.kernels.target import rendezvous
from triton_qsa.kernels.tile_stages import (
    accumulate,
    expand_masks,
    finish,
    gather_blocks,
    gather_queries,
    mark_queries,
    mix,
    score,
    weigh,
)

IDLE = tl.constexpr(-1)
DRAIN = tl.constexpr(5)  # Beats after a segment's gathering until its tile's result is stored.


@triton.jit
def _locate(
    work: tl.tensor, lengths: tl.tensor, kv_heads: tl.tensor, segments: tl.tensor, SEGMENT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """A piece of work's tile, KV head and segment, and how many blocks of the union remain from there on."""
    job = work // segments
    segment = work % segments
    tile = job // kv_heads
    return tile, job % kv_heads, segment, tl.load(lengths + tile) - segment * (SEGMENT // 4)


@triton.jit(do_not_specialize=["lse", "done", "rows", "tile_rows", "group", "kv_heads", "segments",
                               "page_size"])
def tile_kernel(
    out: tl.tensor, lse: tl.tensor, done: tl.tensor, q: tl.tensor, k_cache: tl.tensor, v_cache: tl.tensor,
    entries: tl.tensor, members: tl.tensor, lengths: tl.tensor,
    packed_q: tl.tensor, packed_k: tl.tensor, packed_v: tl.tensor, one_hot: tl.tensor, bias: tl.tensor,
    scores: tl.tensor, weights: tl.tensor, stats: tl.tensor, partial: tl.tensor, acc: tl.tensor,
    scale: tl.tensor, rows: tl.tensor, tile_rows: tl.tensor, group: tl.tensor, kv_heads: tl.tensor,
    segments: tl.tensor, q_row_stride: tl.tensor, q_head_stride: tl.tensor, page_size: tl.tensor,
    k_page_stride: tl.tensor, k_slot_stride: tl.tensor, k_head_stride: tl.tensor, k_dim_stride: tl.tensor,
    v_page_stride: tl.tensor, v_slot_stride: tl.tensor, v_head_stride: tl.tensor, v_dim_stride: tl.tensor,
    ROWS: tl.constexpr, LANES: tl.constexpr, HEADS: tl.constexpr, SEGMENT: tl.constexpr, DIM: tl.constexpr,
) -> None:
    """One program per cube core loops over (tile, KV head) jobs and streams each union through a pipeline.

        beat     0          1        2           3      4            5
        vector   gather K            weigh,             accumulate   finish, after a
                 and masks           gather V                        tile's last segment
        cube                score                mix

    In one beat the six stages work on six consecutive segments, across tiles, so the cube and the vector cores
    are busy at once. Scratch has two banks. Every stage reads the bank written in the last beat and writes the
    other, so one rendezvous per beat is all the ordering that the cores need. Only `stats` is read later than
    that, and has four banks.
    """
    program = tl.program_id(0)
    programs = tl.num_programs(0)
    jobs = tl.cdiv(rows, tile_rows) * kv_heads
    one_hot += program * ROWS * LANES
    stats += program * 4 * 3 * ROWS
    mark_queries(one_hot, group, ROWS, LANES)

    beat = 0
    to_score = IDLE
    to_weigh = IDLE
    to_mix = IDLE
    to_accumulate = IDLE
    to_finish = IDLE
    for job in range(program, jobs + programs, programs):
        length = tl.load(lengths + tl.minimum(job, jobs - 1) // kv_heads)
        for index in range(tl.where(job < jobs, tl.cdiv(length, SEGMENT // 4), DRAIN)):
            to_gather = tl.where(job < jobs, job * segments + index, IDLE)
            new = program * 2 + beat % 2
            old = program * 2 + (beat + 1) % 2

            # Always true. Without a branch that holds both cube and vector work, AscendNPU-IR 1.2 pipelines this
            # loop once more, and silently drops the rendezvous.
            if beat >= 0:
                if to_score != IDLE:
                    tile, head, segment, blocks = _locate(to_score, lengths, kv_heads, segments, SEGMENT)
                    score(scores + new * ROWS * SEGMENT, packed_q + old * ROWS * DIM, packed_k + old * SEGMENT * DIM,
                          one_hot, bias + old * LANES * SEGMENT, blocks, ROWS, LANES, SEGMENT, DIM)

                if to_mix != IDLE:
                    tile, head, segment, blocks = _locate(to_mix, lengths, kv_heads, segments, SEGMENT)
                    mix(partial + new * ROWS * DIM, weights + old * ROWS * SEGMENT, packed_v + old * SEGMENT * DIM,
                        blocks, ROWS, SEGMENT, DIM)

                if to_gather != IDLE:
                    tile, head, segment, blocks = _locate(to_gather, lengths, kv_heads, segments, SEGMENT)
                    at = (tile * segments + segment) * (SEGMENT // 4)
                    gather_blocks(packed_k + new * SEGMENT * DIM, k_cache + head.to(tl.int64) * k_head_stride,
                                  entries + at, blocks, page_size, k_page_stride, k_slot_stride, k_dim_stride,
                                  SEGMENT, DIM)
                    expand_masks(bias + new * LANES * SEGMENT, entries + at, members + at, blocks, LANES, SEGMENT)
                    if segment < 2:  # From then on both banks hold the tile's queries.
                        first = (tile * tile_rows).to(tl.int64) * q_row_stride + (head * group).to(tl.int64) * q_head_stride
                        gather_queries(packed_q + new * ROWS * DIM, q + first,
                                       tl.minimum(rows - tile * tile_rows, tile_rows), group,
                                       q_row_stride, q_head_stride, HEADS, DIM)

                if to_weigh != IDLE:
                    tile, head, segment, blocks = _locate(to_weigh, lengths, kv_heads, segments, SEGMENT)
                    at = (tile * segments + segment) * (SEGMENT // 4)
                    gather_blocks(packed_v + new * SEGMENT * DIM, v_cache + head.to(tl.int64) * v_head_stride,
                                  entries + at, blocks, page_size, v_page_stride, v_slot_stride, v_dim_stride,
                                  SEGMENT, DIM)
                    weigh(weights + new * ROWS * SEGMENT, stats + beat % 4 * 3 * ROWS, scores + old * ROWS * SEGMENT,
                          stats + (beat - 1) % 4 * 3 * ROWS, blocks, tile_rows * group, segment == 0, scale,
                          ROWS, SEGMENT)

                if to_accumulate != IDLE:
                    accumulate(acc + new * ROWS * DIM, acc + old * ROWS * DIM, partial + old * ROWS * DIM,
                               stats + (beat - 2) % 4 * 3 * ROWS, tile_rows * group, to_accumulate % segments == 0,
                               ROWS, DIM)

                if to_finish != IDLE:
                    tile, head, segment, blocks = _locate(to_finish, lengths, kv_heads, segments, SEGMENT)
                    if blocks <= SEGMENT // 4:
                        pair = (tile * tile_rows * kv_heads + head).to(tl.int64)
                        finish(out + pair * group * DIM, lse + pair * group, done + pair, acc + old * ROWS * DIM,
                               stats + (beat - 3) % 4 * 3 * ROWS, tl.minimum(rows - tile * tile_rows, tile_rows),
                               group, kv_heads, scale, ROWS, HEADS, DIM)

            rendezvous()
            beat += 1
            to_finish = to_accumulate
            to_accumulate = to_mix
            to_mix = to_weigh
            to_weigh = to_score
            to_score = to_gather
