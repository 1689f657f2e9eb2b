"""The indexer: it scores a segment of keys at a time and keeps each row's best so far, so no score matrix exists."""

import triton
import triton.language as tl

from triton_qsa.core.indexer.config import PAGE_STEP
from triton_qsa.kernels.common.indexing import below, narrow, strided
from triton_qsa.kernels.common.target import VECTOR_CORES, fence, rendezvous, vector_core
from triton_qsa.kernels.indexer.ranges import next_segment, share_segments
from triton_qsa.kernels.indexer.top_k import NO_FLOOR, PIECE, keep_best

STATE = tl.constexpr(8)  # Copies of each number in a row's state. On Ascend, a scalar load may miss a recent store.
RUN = tl.constexpr(PAGE_STEP)


@triton.jit
def _relu(x: tl.tensor) -> tl.tensor:
    return tl.maximum(x, 0.0, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _multiply(
    products: tl.tensor, q: tl.tensor, rows: tl.tensor, heads: tl.tensor, first: tl.tensor, end: tl.tensor,
    k_cache: tl.tensor, key_stride: tl.tensor, page_table: tl.tensor, page_stride: tl.tensor, page_size: tl.tensor,
    pages: tl.tensor, SUMMED: tl.constexpr, LINES: tl.constexpr, STEP: tl.constexpr, SEGMENT: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    """Stores a line of products with the keys from `first` to `end` for each (row, head), or if SUMMED for each row."""
    line, column, d = tl.arange(0, LINES)[:, None], tl.arange(0, STEP), tl.arange(0, DIM)[None, :]
    lines = rows if SUMMED else rows * heads
    if not SUMMED:
        queries = tl.load(q + line * DIM + d, line < lines)
    # Ascend's compiler gives a loop's product one buffer. With two in turn, one is stored while the other is made.
    TURN: tl.constexpr = 1 if SUMMED else 2
    for pair in range(first, end, TURN * STEP):
        for half in tl.static_range(TURN):
            key = tl.where(pair + half * STEP < end, pair + half * STEP, pair)  # An odd last step is done twice.
            if page_table is None:
                at = tl.cast(key, tl.int64) * key_stride
            else:
                page = tl.minimum(tl.maximum(tl.load(page_table + key // page_size), 0), pages - 1)
                at = page.to(tl.int64) * page_stride + tl.cast(key % page_size, tl.int64) * key_stride
            keys = tl.load(k_cache + at + strided(STEP, key_stride)[:, None] + d, column[:, None] < end - key)
            if SUMMED:
                block = tl.zeros([LINES, STEP], tl.float32)
                for head in range(heads):
                    block += _relu(tl.dot(tl.load(q + (line * heads + head) * DIM + d, line < lines), tl.trans(keys)))
            else:
                block = tl.dot(queries, tl.trans(keys))
            # The 3.2 line computes only the unmasked keys' columns, and a store of the others could wait for ever.
            tl.store(products + (key - first) + line * SEGMENT + column[None, :], block, column[None, :] < end - key)


@triton.jit
def _load_scores(scores: tl.tensor, count: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    return tl.load(scores + tl.arange(0, SIZE), tl.arange(0, SIZE) < count, float("nan"))


@triton.jit
def _sum_lines(products: tl.tensor, lines: tl.tensor, count: tl.tensor, SEGMENT: tl.constexpr) -> tl.tensor:
    scores = _relu(_load_scores(products, count, SEGMENT))
    for line in range(1, lines):
        scores += _relu(tl.load(products + line * SEGMENT + tl.arange(0, SEGMENT)))
    return scores


@triton.jit
def _sum_paged_lines(
    products: tl.tensor, lines: tl.tensor, count: tl.tensor, first: tl.tensor,
    page_table: tl.tensor, page_size: tl.tensor, pages: tl.tensor, SEGMENT: tl.constexpr,
) -> tl.tensor:
    """As `_sum_lines`, but with no lines a key scores 0. One on a page outside the cache scores NaN."""
    RUNS: tl.constexpr = SEGMENT // RUN  # A page is a whole number of runs, and `first` starts one.
    run = tl.arange(0, RUNS)
    listed = (first + count - 1) // page_size - first // page_size + 1
    page = narrow(tl.load(page_table + first // page_size + run, run < listed, -1))
    by_page = tl.where((page != -1) & below(page, pages), 0.0, float("nan"))
    # Ascend divides integers one by one. Cut to the segment, these sizes are small enough for floats.
    each = tl.minimum(page_size // RUN, RUNS)
    passed = each - tl.minimum((page_size - first % page_size) // RUN, RUNS)
    by_run = tl.gather(by_page, (((run + passed).to(tl.float32) + 0.5) / each).to(tl.int32), 0)
    scores = tl.reshape(tl.broadcast_to(by_run[:, None], RUNS, RUN), [SEGMENT])
    scores = tl.where(tl.arange(0, SEGMENT) < count, scores, float("nan"))
    for line in range(lines):
        scores += _relu(tl.load(products + line * SEGMENT + tl.arange(0, SEGMENT)))
    return scores


@triton.jit
def _load_number(copies: tl.tensor) -> tl.tensor:
    return tl.max(tl.load(copies + tl.arange(0, STATE)))


@triton.jit
def _store_state(state: tl.tensor, count: tl.tensor, floor: tl.tensor) -> None:
    """How many scores a row has kept, and its floor.

    They go through memory even within a beat: the 3.2 line's compile time grows with the paths from a load to its uses.
    """
    lane = tl.arange(0, 2 * STATE)
    tl.store(state + lane, tl.where(lane.to(tl.float32) < STATE, count, floor))


@triton.jit
def _append(
    scores: tl.tensor, indices: tl.tensor, state: tl.tensor, new: tl.tensor, first_index: tl.tensor,
    candidates: tl.tensor, top_k: tl.tensor,
) -> None:
    count, floor = _load_number(state), _load_number(state + STATE)
    added, floor = keep_best(scores + count, indices + count, new, None, first_index, candidates, floor, top_k)
    _store_state(state, count + added, floor)
    fence()


@triton.jit
def _thin_out(
    scores: tl.tensor, indices: tl.tensor, state: tl.tensor, most: tl.tensor, top_k: tl.tensor, KEPT: tl.constexpr
) -> tl.tensor:
    """If a row has kept over `most` scores, keeps the best `top_k`. Returns how many it has."""
    # With one VECTOR_CORE, the other runs this too, and stores nothing. It may read anything here.
    count = tl.minimum(_load_number(state), KEPT)
    if count > most:
        # That minimum is NO_FLOOR. Given as a constant, it would take a whole vector of UB for good.
        _count, floor = keep_best(scores, indices, _load_scores(scores, count, KEPT), indices, 0, count,
                                  tl.minimum(top_k, NO_FLOOR), top_k)
        _store_state(state, top_k, floor)
        fence()
    return tl.where(count > most, top_k, count)


@triton.jit
def _store_row(
    out: tl.tensor, out_scores: tl.tensor, at: tl.tensor, indices: tl.tensor, scores: tl.tensor, count: tl.tensor,
    unscored: tl.tensor, top_k: tl.tensor,
) -> None:
    """The `count` that were kept, or else the first `unscored` keys, then padding."""
    place = tl.arange(0, PIECE)
    for start in range(0, top_k, PIECE):
        listed, room = place.to(tl.float32) < tl.cast(unscored - start, tl.float32), place < top_k - start
        kept = tl.load(indices + start + place, place < count - start, -1)
        tl.store(out + at + start + place, tl.where(listed, start + place, kept), room)
        if out_scores is not None:
            own = _load_scores(scores + start, count - start, PIECE)
            tl.store(out_scores + at + start + place, tl.where(listed, 0.0, own), room)


@triton.jit(do_not_specialize=["starts", "ends", "page_table", "rows", "tile_rows", "heads", "top_k", "splits",
                               "page_size", "pages"])
def select_kernel(
    out: tl.tensor, out_scores: tl.tensor, q: tl.tensor, starts: tl.tensor, ends: tl.tensor,
    products: tl.tensor, kept_scores: tl.tensor, kept_indices: tl.tensor, states: tl.tensor,
    rows: tl.tensor, tile_rows: tl.tensor, heads: tl.tensor, top_k: tl.tensor, splits: tl.tensor,
    k_cache: tl.tensor, key_stride: tl.tensor, page_table: tl.tensor, page_stride: tl.tensor, page_size: tl.tensor,
    pages: tl.tensor, SUMMED: tl.constexpr, LINES: tl.constexpr, STEP: tl.constexpr, SEGMENT: tl.constexpr,
    KEPT: tl.constexpr, DIM: tl.constexpr,
) -> None:
    """One program per cube core loops over tiles of rows, and streams their keys SEGMENT at a time.

    In each beat the cube multiplies one segment into a bank of `products`, while the vector cores take the rows of
    the segment before from the other bank. A row appends the scores that are over its floor to its kept ones, in
    order. When those fill up, it keeps the best `top_k` again, which raises the floor, so later segments add few.

    With `splits` > 1, a job is a share of a tile's segments, and `out` and `out_scores` are [rows, splits, top_k].
    """
    program, programs = tl.program_id(0), tl.num_programs(0)
    jobs = tl.cdiv(rows, tile_rows) * splits
    row_lines = 1 if SUMMED else heads
    bank = LINES * SEGMENT

    beat = 0
    old_tile, old_rows, old_split, old_first, old_end, old_age, old_left = 0, 0, 0, 0, 0, 0, 0
    for job in range(program, jobs + programs, programs):  # The last has no rows, and drains the pipeline.
        tile = job // splits * tile_rows
        live = tl.where(job < jobs, tl.minimum(rows - tile, tile_rows), 0)
        cursor, segments = share_segments(starts + tile, ends + tile, live, top_k, job % splits, splits, SEGMENT)
        for age in range(tl.maximum(segments, 1)):
            scored = tl.where(segments > 0, live, 0)
            first, cursor = next_segment(starts + tile, ends + tile, scored, top_k, cursor, SEGMENT)

            if beat >= 0:  # Always true, for the reason that `tile_kernel` gives.
                if segments > 0:
                    _multiply(products + (program * 2 + beat % 2) * bank, q + tl.cast(tile, tl.int64) * heads * DIM,
                              live, heads, first, cursor, k_cache, key_stride, page_table, page_stride, page_size,
                              pages, SUMMED, LINES, STEP, SEGMENT, DIM)

                for own in range(vector_core(), old_rows, VECTOR_CORES):
                    start, end = tl.load(starts + old_tile + own), tl.load(ends + old_tile + own)
                    slot = program * tile_rows + own
                    scores, indices = kept_scores + slot * KEPT, kept_indices + slot * KEPT
                    state = states + slot * 2 * STATE
                    fits = end - start <= top_k  # Then the cube has skipped it, and the first split lists it.
                    unscored = tl.where(fits & (old_split == 0) & (old_left <= 0), end - start, 0)
                    own_first = tl.where(fits, start, tl.maximum(start, old_first))
                    new = tl.where(fits, 0, tl.minimum(end, old_end) - own_first)
                    if page_table is not None:  # Even those keys must be on a page of the cache.
                        new, unscored = new + unscored, 0
                    if old_age == 0:
                        _store_state(state, 0, NO_FLOOR)
                        fence()
                    if new > 0:
                        at = (program * 2 + (beat + 1) % 2) * bank + own * row_lines * SEGMENT + own_first - old_first
                        if page_table is None:
                            sums = _sum_lines(products + at, row_lines, new, SEGMENT)
                        else:
                            sums = _sum_paged_lines(products + at, tl.where(fits, 0, row_lines), new, own_first,
                                                    page_table, page_size, pages, SEGMENT)
                        _append(scores, indices, state, sums, own_first - start, new, top_k)
                    count = _thin_out(scores, indices, state, tl.where(old_left > 0, KEPT - top_k, top_k), top_k, KEPT)
                    if old_left <= 0:
                        _store_row(out, out_scores, (tl.cast(old_tile + own, tl.int64) * splits + old_split) * top_k,
                                   indices, scores, count, unscored, top_k)

            rendezvous()
            beat += 1
            old_tile, old_rows, old_split, old_first, old_end = tile, live, job % splits, first, cursor
            old_age, old_left = age, segments - 1 - age


@triton.jit(do_not_specialize=["rows", "top_k", "splits"])
def join_kernel(
    out: tl.tensor, part_indices: tl.tensor, part_scores: tl.tensor, rows: tl.tensor, top_k: tl.tensor,
    splits: tl.tensor, SIZE: tl.constexpr,
) -> None:
    """Keeps the best of a row's splits, which are in order. A program loops over rows."""
    place = tl.arange(0, PIECE)
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        at = row * splits * top_k
        scores = _load_scores(part_scores + at, splits * top_k, SIZE)
        candidates = tl.sum(tl.where(scores >= 0, 1.0, 0.0)).to(tl.int32)
        count, _floor = keep_best(None, out + row * top_k, scores, part_indices + at, 0, candidates,
                                  tl.minimum(candidates, NO_FLOOR), top_k)
        for start in range(count, top_k, PIECE):
            tl.store(out + row * top_k + start + place, tl.full([PIECE], -1, tl.int32), place < top_k - start)
