"""Joins the results of a union or a row that was split over SMs."""

import triton
import triton.language as tl

from triton_qsa.kernels.attention.gpu.common import finish_tile
from triton_qsa.kernels.attention.gpu.rows import finish_row
from triton_qsa.kernels.common.softmax import LOWEST

MAX_SPLITS = tl.constexpr(64)
CHUNK = tl.constexpr(16)  # Splits that are read at a time.


@triton.jit(do_not_specialize=["lse", "done", "group", "splits"])
def join_splits_kernel(
    out: tl.tensor, lse: tl.tensor, done: tl.tensor, accs: tl.tensor, row_maxes: tl.tensor, row_sums: tl.tensor,
    scale: tl.tensor, group: tl.tensor, splits: tl.tensor, DIM: tl.constexpr,
) -> None:
    """A program joins one query head of one row. `accs` is [rows, q_heads, splits, DIM]. Only tiles have `done`.

    Maxima and sums come apart, as an LSE would lose a sum beside a large score.
    """
    target = tl.program_id(0).to(tl.int64) + tl.arange(0, 1)
    first, d = tl.program_id(0).to(tl.int64) * splits, tl.arange(0, DIM)[None, :]
    maxes = tl.load(row_maxes + first + tl.arange(0, MAX_SPLITS), tl.arange(0, MAX_SPLITS) < splits, float("-inf"))
    row_max = tl.max(maxes, 0, keep_dims=True)
    sums, parts = tl.zeros([CHUNK], tl.float32), tl.zeros([CHUNK, DIM], tl.float32)
    for start in range(0, splits, CHUNK):
        at, used = first + start + tl.arange(0, CHUNK), start + tl.arange(0, CHUNK) < splits
        weights = tl.exp((tl.load(row_maxes + at, used, float("-inf")) - tl.maximum(row_max, LOWEST)) * scale)
        sums += tl.load(row_sums + at, used, 0.0) * weights
        parts += tl.load(accs + at[:, None] * DIM + d, used[:, None], 0.0) * weights[:, None]

    acc, row_sum = tl.sum(parts, 0, keep_dims=True), tl.sum(sums, 0, keep_dims=True)
    if done is None:
        result = finish_row(lse + target, target >= 0, acc, row_max, row_sum, out.dtype.element_ty)
    else:
        result = finish_tile(lse + target, done + target // group, target >= 0, acc, row_max, row_sum, scale,
                             out.dtype.element_ty)
    tl.store(out + target[:, None] * DIM + d, result)
