"""The row path for a GPU, where one SM gathers, multiplies and sums in its own registers, with no workspace."""

import triton
import triton.language as tl

from triton_qsa.kernels.attention.rows.row import (
    HEADS,
    UNSPECIALISED,
    heads_left,
    load_slots,
    locate,
    mask_scores,
    store_row,
)
from triton_qsa.kernels.common.indexing import slot_offsets, strided
from triton_qsa.kernels.common.softmax import LOWEST, round_weights, softmax_step

TOKENS = tl.constexpr(64)


@triton.jit(do_not_specialize=UNSPECIALISED)
def fused_row_kernel(
    out: tl.tensor, lse: tl.tensor, done: tl.tensor, row_sums: tl.tensor,
    q: tl.tensor, k_cache: tl.tensor, v_cache: tl.tensor, indices: tl.tensor,
    scale: tl.tensor, rows: tl.tensor, group: tl.tensor, kv_heads: tl.tensor,
    run: tl.tensor, splits: tl.tensor, share: tl.tensor,
    width: tl.tensor, index_stride: tl.tensor, pool_slots: tl.tensor,
    page_table: tl.tensor, request_ids: tl.tensor, positions: tl.tensor, block_size: tl.tensor,
    requests: tl.tensor, table_width: tl.tensor, table_stride: tl.tensor, table_page_size: tl.tensor,
    q_row_stride: tl.tensor, q_head_stride: tl.tensor, page_size: tl.tensor,
    k_page_gap: tl.tensor, k_slot_stride: tl.tensor, k_head_stride: tl.tensor, k_dim_stride: tl.tensor,
    v_page_gap: tl.tensor, v_slot_stride: tl.tensor, v_head_stride: tl.tensor, v_dim_stride: tl.tensor,
    DIM: tl.constexpr,
) -> None:
    """A program loops over `row_kernel`'s jobs."""
    for job in range(tl.program_id(0), rows * kv_heads * splits, tl.num_programs(0)):
        for first_head in range(0, heads_left(done, job, run, group), HEADS):
            row, kv_head, first, end = locate(job, kv_heads, splits, share, width, request_ids, positions, block_size)
            heads = q + row * q_row_stride + (kv_head * group + first_head) * q_head_stride
            queries = tl.load(heads + strided(HEADS, q_head_stride)[:, None] + tl.arange(0, DIM)[None, :],
                              tl.arange(0, HEADS)[:, None] < group - first_head, 0.0)
            keys = k_cache + kv_head * k_head_stride + strided(DIM, k_dim_stride)[None, :]
            values = v_cache + kv_head * v_head_stride + strided(DIM, v_dim_stride)[None, :]

            acc = tl.zeros([HEADS, DIM], tl.float32)
            row_max, row_sum = tl.full([HEADS], LOWEST, tl.float32), tl.zeros([HEADS], tl.float32)
            poison = tl.zeros([TOKENS], tl.float32)
            for start in range(first, end, TOKENS):
                slots = load_slots(indices + row * index_stride, row, start, end, width, pool_slots, page_table,
                                   request_ids, positions, block_size, requests, table_width, table_stride,
                                   table_page_size, TOKENS)
                poison = tl.where(slots < pool_slots, poison, float("nan"))
                valid = (slots >= 0) & (slots < pool_slots)
                slots = tl.where(valid, slots, 0)
                k = tl.load(keys + slot_offsets(slots, page_size, k_page_gap, k_slot_stride)[:, None])
                v = tl.load(values + slot_offsets(slots, page_size, v_page_gap, v_slot_stride)[:, None])
                k, v = tl.where(valid[:, None], k, tl.zeros_like(k)), tl.where(valid[:, None], v, tl.zeros_like(v))
                scores = mask_scores(tl.dot(queries, tl.trans(k)), tl.where(valid, 0.0, float("-inf")), scale)
                weights, row_max, row_sum, decay = softmax_step(scores, row_max, row_sum, 1.0)
                acc = tl.dot(round_weights(weights, v.dtype), v, acc * decay[:, None])

            target = ((job % splits * rows + row) * kv_heads + kv_head) * group + first_head
            store_row(out, lse, row_sums, target, acc, row_max, row_sum + tl.sum(poison), group - first_head)
