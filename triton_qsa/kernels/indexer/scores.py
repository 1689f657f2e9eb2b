"""The cube's products of a tile's queries with a segment of keys, and the scores that a vector core sums from them."""

import triton
import triton.language as tl

from triton_qsa.core.indexer.config import PAGE_STEP
from triton_qsa.kernels.common.indexing import below, narrow, strided
from triton_qsa.kernels.common.softmax import larger

RUN = tl.constexpr(PAGE_STEP)


@triton.jit
def _relu(x: tl.tensor) -> tl.tensor:
    return larger(x, 0.0)


@triton.jit
def multiply(
    products: tl.tensor, products_again: tl.tensor, q: tl.tensor, rows: tl.tensor, first: tl.tensor, end: tl.tensor,
    k_cache: tl.tensor, key_stride: tl.tensor, page_table: tl.tensor, page_stride: tl.tensor, page_size: tl.tensor,
    pages: tl.tensor, HEADS: tl.constexpr, SUMMED: tl.constexpr, LINES: tl.constexpr, STEP: tl.constexpr,
    SEGMENT: tl.constexpr, DIM: tl.constexpr,
) -> None:
    """Stores a line of products with the keys from `first` to `end` for each (row, head), or if SUMMED for each row."""
    line, column, d = tl.arange(0, LINES)[:, None], tl.arange(0, STEP), tl.arange(0, DIM)[None, :]
    lines = rows if SUMMED else rows * HEADS
    if not SUMMED:
        queries = tl.load(q + line * DIM + d, line < lines)
    # Ascend's compiler gives a loop's product one buffer. With two in turn, one is stored while the other is made.
    # A store waits for any earlier one through the same pointer, so each has its own.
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
                for head in range(HEADS):
                    block += _relu(tl.dot(tl.load(q + (line * HEADS + head) * DIM + d, line < lines), tl.trans(keys)))
            else:
                block = tl.dot(queries, tl.trans(keys))
            # The 3.2 line computes only the unmasked keys' columns, and a store of the others could wait for ever.
            target = (products_again if half else products) + (pair + half * STEP - first)
            tl.store(target + line * SEGMENT + column[None, :], block, column[None, :] < end - key)


@triton.jit
def sum_lines(products: tl.tensor, count: tl.tensor, ROW_LINES: tl.constexpr, SEGMENT: tl.constexpr) -> tl.tensor:
    """A row's first `count` scores, then NaN. Lines are loaded in pairs, so one arrives while the other is added."""
    key = tl.arange(0, SEGMENT)
    if ROW_LINES % 2 == 0:  # The first line comes second, as it waits for its padding to be filled.
        second, first = tl.load(products + SEGMENT + key), tl.load(products + key, key < count, float("nan"))
        scores = _relu(second) + _relu(first)
    else:
        scores = _relu(tl.load(products + key, key < count, float("nan")))
    for line in range(2 - ROW_LINES % 2, ROW_LINES, 2):
        one, other = tl.load(products + line * SEGMENT + key), tl.load(products + (line + 1) * SEGMENT + key)
        scores += _relu(one)
        scores += _relu(other)
    return scores


@triton.jit
def sum_paged_lines(
    products: tl.tensor, lines: tl.tensor, count: tl.tensor, first: tl.tensor,
    page_table: tl.tensor, page_size: tl.tensor, pages: tl.tensor, SEGMENT: tl.constexpr,
) -> tl.tensor:
    """As `sum_lines`, but with no lines a key scores 0. One on a page outside the cache scores NaN."""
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
    for line in range(lines):
        scores += _relu(tl.load(products + line * SEGMENT + tl.arange(0, SEGMENT)))
    # Without the `if`, triton-ascend 3.2.0 overflows UB. Before the loop, it makes the load overwrite the sum.
    if count < SEGMENT:
        scores = tl.where(tl.arange(0, SEGMENT) < count, scores, float("nan"))
    return scores
