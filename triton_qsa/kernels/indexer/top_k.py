"""Keeps the best of a vector of grades, in order, with only what Ascend's vector unit does well.

Counting finds the threshold, and each place in the result then looks up its grade.
"""

import triton
import triton.language as tl

from triton_qsa.kernels.common.indexing import below, take
from triton_qsa.kernels.common.target import fence
from triton_qsa.kernels.indexer.grades import NO_FLOOR, ZERO, raise_floor
from triton_qsa.kernels.indexer.marks import find_marks, first_marks, mark_over, search_tree, word_bits

PIECE = tl.constexpr(512)  # Places of the result that are filled at a time.


@triton.jit
def load_grades(grades: tl.tensor, count: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    return tl.load(grades + tl.arange(0, SIZE), tl.arange(0, SIZE) < count, NO_FLOOR)


@triton.jit
def _take_to_store(values: tl.tensor, index: tl.tensor) -> tl.tensor:
    """The maximum changes no value. Without it, Ascend copies the bitcast one element at a time to store it."""
    return tl.maximum(take(values, index), 0)


@triton.jit
def _store_piece(
    to_indices: tl.tensor, to_grades: tl.tensor, start: tl.tensor, count: tl.tensor, indices: tl.tensor,
    grades: tl.tensor, found: tl.tensor,
) -> None:
    place = tl.arange(0, PIECE)
    tl.store(to_indices + start + place, indices, place < count - start)
    if to_grades is not None:
        tl.store(to_grades + start + place, _take_to_store(grades, found), place < count - start)


@triton.jit
def keep_best(
    out: tl.tensor, out_grades: tl.tensor, kept: tl.tensor, kept_grades: tl.tensor, final: tl.tensor,
    grades: tl.tensor, indices: tl.tensor, first_index: tl.tensor, most: tl.tensor, floor: tl.tensor, top_k: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """Stores the best `top_k` of the grades over `floor`, with their indices. Of equals, the earlier wins.

    They go to `out` if `final`, or else to `kept`. No more than `most` are over `floor`. `indices` points at one for
    each grade, and may be `kept`. If None, they count from `first_index`. Returns how many it stored, and a floor that
    a later grade must be over to be among the best.
    """
    floor, count, above = raise_floor(grades, floor, most, top_k)
    bits = word_bits()  # Outside every `if`, so that the compiler makes it once for all rows.
    words = mark_over(grades, floor, count, bits)
    if count > top_k:  # The lowest of those are equal.
        better = mark_over(grades, floor + 1, above, bits)
        words = better + first_marks(words - better, top_k - above)
        floor, count = floor + 1, top_k

    tree, leaves = search_tree(words)
    if indices is not None:
        known = tl.load(indices + tl.arange(0, grades.shape[0]))
        fence()
    for start in range(0, count, PIECE):
        found = find_marks(tree, leaves, start + tl.arange(0, PIECE))
        chosen = first_index + found if indices is None else _take_to_store(known, found)
        if final:
            _store_piece(out, out_grades, start, count, chosen, grades, found)
        else:
            _store_piece(kept, kept_grades, start, count, chosen, grades, found)
    return count, floor


@triton.jit
def pad(out: tl.tensor, out_grades: tl.tensor, count: tl.tensor, unscored: tl.tensor, top_k: tl.tensor) -> None:
    """Fills a result from place `count` on. A row that has `unscored` keys and nothing else lists them first."""
    for start in range(count, top_k, PIECE):
        place = tl.arange(0, PIECE)
        listed, room = below(place, unscored - start), place < top_k - start
        tl.store(out + start + place, tl.where(listed, start + place, -1), room)
        if out_grades is not None:
            tl.store(out_grades + start + place, tl.where(listed, ZERO, NO_FLOOR), room)
