"""Combines the results of a union that was split over cores."""

import triton
import triton.language as tl

from triton_qsa.kernels.steps import LOWEST, store_result
from triton_qsa.kernels.tile_stages import split_union, trustworthy


@triton.jit(do_not_specialize=["lse", "done", "rows", "tile_rows", "group", "kv_heads", "splits"])
def combine_kernel(
    out: tl.tensor, lse: tl.tensor, done: tl.tensor, split_out: tl.tensor, split_lse: tl.tensor, lengths: tl.tensor,
    scale: tl.tensor, rows: tl.tensor, tile_rows: tl.tensor, group: tl.tensor, kv_heads: tl.tensor, splits: tl.tensor,
    HEADS: tl.constexpr, SEGMENT: tl.constexpr, DIM: tl.constexpr,
) -> None:
    """A program loops over (row, KV head) pairs, and weighs each split's fp32 result by its LSE.

    A split in which a row selected nothing has an LSE of -inf, and so a weight of zero.
    """
    head = tl.arange(0, HEADS)
    at = head[:, None] * DIM + tl.arange(0, DIM)[None, :]
    for pair in range(tl.program_id(0), rows * kv_heads, tl.num_programs(0)):
        needed, each = split_union(tl.load(lengths + pair // kv_heads // tile_rows), splits, SEGMENT)
        trusted = tl.full([HEADS], 1, tl.int32)
        for start in range(0, group, HEADS):
            heads = group - start
            acc = tl.zeros([HEADS, DIM], tl.float32)
            peak = tl.full([HEADS], LOWEST, tl.float32)
            total = tl.zeros([HEADS], tl.float32)
            for split in range(tl.cdiv(needed, each)):
                source = (split * rows * kv_heads + pair) * group + start
                own = tl.load(split_lse + source + head, head < heads, 0.0)
                new_peak = tl.maximum(peak, own, propagate_nan=tl.PropagateNan.ALL)
                decay, weight = tl.exp(peak - new_peak), tl.exp(own - new_peak)
                result = tl.load(split_out + source * DIM + at, head[:, None] < heads, 0.0)
                acc = acc * decay[:, None] + result * weight[:, None]
                peak, total = new_peak, total * decay + weight
            target = pair * group + start
            store_result(out + target * DIM, lse + target, acc, peak, total, heads)
            trusted = tl.where(trustworthy(acc, peak / scale, total), trusted, 0)
        tl.store(done + pair + tl.arange(0, 1), tl.min(trusted, 0, keep_dims=True))
