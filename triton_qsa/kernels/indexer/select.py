"""The indexer: it scores a segment of keys at a time and keeps each row's best so far, so no score matrix exists."""

import triton
import triton.language as tl

from triton_qsa.kernels.common.target import VECTOR_CORES, rendezvous, vector_core
from triton_qsa.kernels.indexer.grades import NO_FLOOR, grade
from triton_qsa.kernels.indexer.kept import STATE, load_state, store_state, thin_out
from triton_qsa.kernels.indexer.ranges import next_segment, row_range, share_segments
from triton_qsa.kernels.indexer.scores import multiply, sum_lines, sum_paged_lines
from triton_qsa.kernels.indexer.top_k import keep_best, pad


@triton.jit(do_not_specialize=["firsts", "lasts", "limit", "requests", "page_table", "rows", "tile_rows", "top_k",
                               "splits", "page_size", "pages"])
def select_kernel(
    out: tl.tensor, out_grades: tl.tensor, q: tl.tensor,
    firsts: tl.tensor, lasts: tl.tensor, limit: tl.tensor, requests: tl.tensor,
    products: tl.tensor, products_again: tl.tensor, kept_grades: tl.tensor, kept_indices: tl.tensor, states: tl.tensor,
    rows: tl.tensor, tile_rows: tl.tensor, top_k: tl.tensor, splits: tl.tensor,
    k_cache: tl.tensor, key_stride: tl.tensor, page_table: tl.tensor, page_stride: tl.tensor, page_size: tl.tensor,
    pages: tl.tensor, HEADS: tl.constexpr, SUMMED: tl.constexpr, LINES: tl.constexpr, STEP: tl.constexpr,
    SEGMENT: tl.constexpr, KEPT: tl.constexpr, DIM: tl.constexpr,
) -> None:
    """One program per cube core loops over tiles of rows, and streams their keys up to SEGMENT at a time.

    In each beat the cube multiplies one segment into a bank of `products`, while the vector cores take the rows of
    the segment before from the other bank. A row appends the grades that are over its floor to its kept ones. When
    those fill up, it thins them out, so later segments add few. A row with one segment goes straight to `out`.

    With `splits` > 1, a job is a share of a tile's segments, and `out` and `out_grades` are [rows, splits, top_k].
    """
    program, programs = tl.program_id(0), tl.num_programs(0)
    jobs = tl.cdiv(rows, tile_rows) * splits
    ROW_LINES: tl.constexpr = 1 if SUMMED else HEADS
    bank = LINES * SEGMENT

    beat = 0
    old_tile, old_rows, old_split, old_first, old_end, old_age, old_left = 0, 0, 0, 0, 0, 0, 0
    for job in range(program, jobs + programs, programs):  # The last has no rows, and drains the pipeline.
        tile = job // splits * tile_rows
        live = tl.where(job < jobs, tl.minimum(rows - tile, tile_rows), 0)
        cursor, segments, span = share_segments(firsts + tile, lasts + tile, limit, requests, live, top_k,
                                                job % splits, splits, SEGMENT)
        for age in range(tl.maximum(segments, 1)):
            first, cursor = next_segment(firsts + tile, lasts + tile, limit, requests, tl.where(segments > 0, live, 0),
                                         top_k, cursor, span)

            if segments > 0:
                at = (program * 2 + beat % 2) * bank
                multiply(products + at, products_again + at, q + tl.cast(tile, tl.int64) * HEADS * DIM, live, first,
                         cursor, k_cache, key_stride, page_table, page_stride, page_size, pages, HEADS, SUMMED, LINES,
                         STEP, SEGMENT, DIM)

            for own in range(vector_core(), old_rows, VECTOR_CORES):
                row, slot, last = old_tile + own, program * tile_rows + own, old_left <= 0
                kept, grades, state = kept_indices + slot * KEPT, kept_grades + slot * KEPT, states + slot * STATE
                part = (tl.cast(row, tl.int64) * splits + old_split) * top_k
                result, result_grades = out + part, out_grades
                if out_grades is not None:
                    result_grades = out_grades + part

                start, length = row_range(firsts + row, lasts + row, limit, requests)
                fits = length <= top_k  # Then the cube has skipped it, and the first split lists it.
                unscored = tl.where(fits & (old_split == 0) & last, length, 0)
                own_first = tl.where(fits, start, tl.maximum(start, old_first))
                new = tl.where(fits, 0, tl.minimum(start + length, old_end) - own_first)
                if page_table is not None:  # Even those keys must be on a page of the cache.
                    new, unscored = new + unscored, 0

                direct, count = last & (old_age == 0), 0
                if (old_age == 0) & (new <= 0) & ~last:
                    store_state(state, 0, NO_FLOOR)
                # At most once. The compiler lifts constant vectors out of a loop, but not out of an `if`.
                for _ in range(0, new, SEGMENT):
                    line = (program * 2 + (beat + 1) % 2) * bank + own * ROW_LINES * SEGMENT + own_first - old_first
                    if page_table is None:
                        scores = sum_lines(products + line, new, ROW_LINES, SEGMENT)
                    else:
                        scores = sum_paged_lines(products + line, tl.where(fits, 0, ROW_LINES), new, own_first,
                                                 page_table, page_size, pages, SEGMENT)
                    held, floor = 0, NO_FLOOR
                    if old_age > 0:
                        held, floor = load_state(state, KEPT)
                    added, floor = keep_best(result, result_grades, kept + held, grades + held, direct, grade(scores),
                                             None, own_first - start, new, floor, top_k)
                    count = held + added
                    if not direct:
                        store_state(state, count, floor)
                if (last & ~direct) | (count > KEPT - top_k):
                    count = thin_out(result, result_grades, kept, grades, state, last, top_k, KEPT)
                if last:
                    pad(result, result_grades, count, unscored, top_k)

            # Always true. AscendNPU-IR 1.2 would pipeline this loop, but for a branch with work for both kinds of core.
            if beat >= 0:
                rendezvous()
            beat += 1
            old_tile, old_rows, old_split, old_first, old_end = tile, live, job % splits, first, cursor
            old_age, old_left = age, segments - 1 - age
