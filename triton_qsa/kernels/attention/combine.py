"""Combines the results of a union that was split over cores."""

import triton
import triton.language as tl

from triton_qsa.kernels.attention.stages import split_union
from triton_qsa.kernels.common.softmax import LOWEST, join, store_result, trustworthy


@triton.jit(do_not_specialize=["lse", "done", "rows", "tile_rows", "group", "kv_heads", "splits"])
def combine_kernel(
    out: tl.tensor, lse: tl.tensor, done: tl.tensor,
    accs: tl.tensor, row_maxes: tl.tensor, row_sums: tl.tensor, lengths: tl.tensor,
    scale: tl.tensor, rows: tl.tensor, tile_rows: tl.tensor, group: tl.tensor, kv_heads: tl.tensor, splits: tl.tensor,
    HEADS: tl.constexpr, SEGMENT: tl.constexpr, DIM: tl.constexpr,
) -> None:
    """A program loops over (row, KV head) pairs, and joins their splits' states of the online softmax.

    `accs` is [splits, rows, q_heads, DIM]. Maxima and sums come apart, as an LSE would lose a sum beside a large score.
    """
    head = tl.arange(0, HEADS)
    at = head[:, None] * DIM + tl.arange(0, DIM)[None, :]
    for pair in range(tl.program_id(0), rows * kv_heads, tl.num_programs(0)):
        used = splits
        if lengths is not None:
            needed, each = split_union(tl.load(lengths + pair // kv_heads // tile_rows), splits, SEGMENT)
            used = tl.cdiv(needed, each)
        trusted = tl.full([HEADS], 1, tl.int32)
        for start in range(0, group, HEADS):
            heads = group - start
            acc = tl.zeros([HEADS, DIM], tl.float32)
            row_max = tl.full([HEADS], LOWEST, tl.float32)
            row_sum = tl.zeros([HEADS], tl.float32)
            for split in range(used):
                source = (split * rows * kv_heads + pair) * group + start
                own = tl.load(row_maxes + source + head, head < heads, 0.0)
                own_sum = tl.load(row_sums + source + head, head < heads, 1.0)
                result = tl.load(accs + source * DIM + at, head[:, None] < heads, 0.0)
                acc, row_max, row_sum = join(acc, row_max, row_sum, result, own, own_sum, scale)
            target = pair * group + start
            store_result(out + target * DIM, lse + target, acc, row_max * scale, row_sum, heads)
            trusted = tl.where(trustworthy(acc, row_max, row_sum, scale), trusted, 0)
        if done is not None:
            tl.store(done + pair + tl.arange(0, 1), tl.min(trusted, 0, keep_dims=True))
