"""The tile path for a GPU. One SM gathers, multiplies and sums in its own registers."""

import triton
import triton.language as tl

from triton_qsa.kernels.attention.gpu.common import (
    STEP,
    STEP_BLOCKS,
    find_job,
    finish_tile,
    store_part,
    token_members,
    token_slots,
)
from triton_qsa.kernels.common.indexing import BLOCK_SIZE, slot_offsets, strided
from triton_qsa.kernels.common.softmax import LOWEST, round_weights, softmax_step


@triton.jit(do_not_specialize=["lse", "done", "rows", "tile_rows", "group", "kv_heads", "splits", "page_size"])
def fused_tile_kernel(
    out: tl.tensor, lse: tl.tensor, done: tl.tensor, row_sums: tl.tensor,
    q: tl.tensor, k_cache: tl.tensor, v_cache: tl.tensor,
    entries: tl.tensor, members: tl.tensor, lengths: tl.tensor,
    scale: tl.tensor, rows: tl.tensor, tile_rows: tl.tensor, group: tl.tensor, kv_heads: tl.tensor,
    capacity: tl.tensor, splits: tl.tensor, q_row_stride: tl.tensor, q_head_stride: tl.tensor, page_size: tl.tensor,
    k_page_gap: tl.tensor, k_slot_stride: tl.tensor, k_head_stride: tl.tensor, k_dim_stride: tl.tensor,
    v_page_gap: tl.tensor, v_slot_stride: tl.tensor, v_head_stride: tl.tensor, v_dim_stride: tl.tensor,
    ROWS: tl.constexpr, DIM: tl.constexpr,
) -> None:
    """A program computes one split of one tile, for one KV head. A tile has up to ROWS (query, head) pairs.

    With `row_sums`, it leaves its accumulator in `out` and its maximum in `lse`, for `join_splits_kernel`.
    """
    kv_head, split, first_row, live, start, steps = find_job(lengths, rows, tile_rows, splits, capacity)
    query, head = tl.arange(0, ROWS) // group, kv_head * group + tl.arange(0, ROWS) % group
    used, token, d = query < live, tl.arange(0, STEP), tl.arange(0, DIM)
    sources = q + (first_row + query) * q_row_stride + head * q_head_stride
    queries = tl.load(sources[:, None] + d[None, :], used[:, None], 0.0)
    keys = k_cache + kv_head * k_head_stride + strided(DIM, k_dim_stride)[None, :]
    values = v_cache + kv_head * v_head_stride + strided(DIM, v_dim_stride)[None, :]
    query_bit = tl.where(used, 1 << tl.minimum(query, 31), 0)

    acc = tl.zeros([ROWS, DIM], tl.float32)
    row_max = tl.full([ROWS], LOWEST, tl.float32)
    row_sum = tl.zeros([ROWS], tl.float32)
    last = tl.load(entries + start + token // BLOCK_SIZE, steps > 0, 0)
    for step in range(steps):
        at = start + step * STEP_BLOCKS
        slots = token_slots(last, token)
        # Triton pipelines the loads of K and V only if their addresses come from an earlier turn of the loop.
        last = tl.load(entries + at + STEP_BLOCKS + token // BLOCK_SIZE, step + 1 < steps, 0)
        k = tl.load(keys + slot_offsets(slots, page_size, k_page_gap, k_slot_stride)[:, None])
        v = tl.load(values + slot_offsets(slots, page_size, v_page_gap, v_slot_stride)[:, None])
        selected = (token_members(entries + at, members + at, token)[None, :] & query_bit[:, None]) != 0
        scores = tl.where(selected, tl.dot(queries, tl.trans(k)), float("-inf"))
        weights, row_max, row_sum, decay = softmax_step(scores, row_max, row_sum, scale)
        acc = tl.dot(round_weights(weights, v.dtype), v, acc * decay[:, None])

    target = (first_row + query) * kv_heads * group + head
    if row_sums is None:
        flags = done + (first_row + query) * kv_heads + kv_head
        result = finish_tile(lse + target, flags, used, acc, row_max, row_sum, scale, out.dtype.element_ty)
        tl.store(out + target[:, None] * DIM + d[None, :], result, used[:, None])
    else:
        store_part(out, lse, row_sums, target * splits + split, used, d, acc, row_max, row_sum)
