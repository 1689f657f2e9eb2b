"""Joins the results of a row whose keys were split over several cores."""

import triton
import triton.language as tl

from triton_qsa.kernels.indexer.grades import NO_FLOOR, count_over
from triton_qsa.kernels.indexer.top_k import keep_best, load_grades, pad


@triton.jit(do_not_specialize=["rows", "top_k", "splits"])
def join_kernel(
    out: tl.tensor, part_indices: tl.tensor, part_grades: tl.tensor, rows: tl.tensor, top_k: tl.tensor,
    splits: tl.tensor, SIZE: tl.constexpr,
) -> None:
    """Keeps the best of a row's splits, which are in order. A program loops over rows."""
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        at = row * splits * top_k
        grades, floor = load_grades(part_grades + at, splits * top_k, SIZE), tl.full([], NO_FLOOR, tl.int32)
        count, _floor = keep_best(out + row * top_k, None, None, None, True, grades, part_indices + at, 0,
                                  count_over(grades, floor), floor, top_k)
        pad(out + row * top_k, None, count, 0, top_k)
