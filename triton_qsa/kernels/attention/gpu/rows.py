"""The row path for a GPU. It needs no plan, and splits each row over several SMs if there are few, as in decode.

A row's maximum is -inf only if it has no slot. Its sum is NaN if it has a slot past the pool.
"""

import triton
import triton.language as tl

from triton_qsa.kernels.attention.gpu.common import clamp, store_part
from triton_qsa.kernels.common.indexing import HUGE_INDEX, slot_offsets, strided
from triton_qsa.kernels.common.softmax import LOWEST, normalise, round_weights, softmax_step

HEADS = tl.constexpr(16)  # The smallest product that a tensor core does.


@triton.jit
def _expand_blocks(
    column: tl.tensor, blocks: tl.tensor, top_k: tl.tensor, block_size: tl.tensor, length: tl.tensor,
    table: tl.tensor, table_width: tl.tensor, page_size: tl.tensor, pool_slots: tl.tensor,
) -> tl.tensor:
    """The slots in some columns of a row's expanded selection: its blocks' tokens, then its causal tail."""
    complete = length // block_size
    index = column // block_size
    block = clamp(tl.load(blocks + index, index < top_k, -1))
    block = tl.where(index == top_k, complete, tl.where(block < complete, block, -1))
    token = block * block_size + column % block_size
    selected = (block >= 0) & (token < length)
    logical = token // page_size
    page = clamp(tl.load(table + logical, selected & (logical < table_width), HUGE_INDEX))
    slots = tl.minimum(page, pool_slots // page_size) * page_size + token % page_size
    return tl.where(length > HUGE_INDEX, HUGE_INDEX, tl.where(selected, slots, -1))


@triton.jit
def finish_row(
    lse: tl.tensor, used: tl.tensor, acc: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor, dtype: tl.constexpr
) -> tl.tensor:
    """Stores the LSE and returns the output. A row that has slots and no weight has scores that overflowed."""
    row_sum = tl.where((row_sum == 0) & (row_max != float("-inf")), float("nan"), row_sum)
    tl.store(lse, row_max + tl.log(row_sum), used)
    return normalise(acc, row_sum, dtype)


@triton.jit(do_not_specialize=["lse", "done", "indices", "page_table", "request_ids", "positions", "rows", "splits",
                               "group", "kv_heads", "width", "index_stride", "block_size", "requests",
                               "table_stride", "table_width", "pool_slots", "page_size"])
def split_row_kernel(
    out: tl.tensor, lse: tl.tensor, row_sums: tl.tensor, done: tl.tensor,
    q: tl.tensor, k_cache: tl.tensor, v_cache: tl.tensor,
    indices: tl.tensor, scale: tl.tensor, rows: tl.tensor, group: tl.tensor, kv_heads: tl.tensor, splits: tl.tensor,
    width: tl.tensor, index_stride: tl.tensor, pool_slots: tl.tensor,
    page_table: tl.tensor, request_ids: tl.tensor, positions: tl.tensor, block_size: tl.tensor,
    requests: tl.tensor, table_width: tl.tensor, table_stride: tl.tensor,
    q_row_stride: tl.tensor, q_head_stride: tl.tensor, page_size: tl.tensor,
    k_page_gap: tl.tensor, k_slot_stride: tl.tensor, k_head_stride: tl.tensor, k_dim_stride: tl.tensor,
    v_page_gap: tl.tensor, v_slot_stride: tl.tensor, v_head_stride: tl.tensor, v_dim_stride: tl.tensor,
    DIM: tl.constexpr, TOKENS: tl.constexpr,
) -> None:
    """A job is one split of one row, for HEADS query heads. After the tile path, the `done` rows are skipped.

    With `row_sums`, a job leaves its accumulator in `out` and its maximum in `lse`, for `join_splits_kernel`.
    """
    head = tl.arange(0, HEADS)
    d = tl.arange(0, DIM)[None, :]
    parts = tl.cdiv(group, HEADS)
    for job in range(tl.program_id(0), rows * kv_heads * parts * splits, tl.num_programs(0)):
        pair, split = tl.cast(job // parts % (rows * kv_heads), tl.int64), job // parts // (rows * kv_heads)
        if True if done is None else tl.load(done + pair) == 0:
            row, kv_head, first_head = pair // kv_heads, pair % kv_heads, job % parts * HEADS
            heads, own, columns = group - first_head, indices + row * index_stride, width
            if page_table is not None:
                request = clamp(tl.load(request_ids + row))
                length = tl.where(request < 0, 0, clamp(tl.load(positions + row)) + 1)
                table = page_table + request.to(tl.int64) * table_stride
                pages = tl.where(request < requests, table_width, 0)
                columns = (width + 1) * block_size

            first = row * q_row_stride + (kv_head * group + first_head) * q_head_stride
            queries = tl.load(q + first + strided(HEADS, q_head_stride)[:, None] + d, head[:, None] < heads, 0.0)
            keys = k_cache + kv_head * k_head_stride + strided(DIM, k_dim_stride)[None, :]
            values = v_cache + kv_head * v_head_stride + strided(DIM, v_dim_stride)[None, :]
            acc = tl.zeros([HEADS, DIM], tl.float32)
            row_max = tl.full([HEADS], LOWEST, tl.float32)
            row_sum = tl.zeros([HEADS], tl.float32)
            highest = tl.full([TOKENS], -1, tl.int32)
            for start in range(split * TOKENS, columns, splits * TOKENS):
                column = start + tl.arange(0, TOKENS)
                if page_table is None:
                    slots = clamp(tl.load(own + column, column < width, -1))
                else:
                    slots = _expand_blocks(column, own, width, block_size, length, table, pages, page_size, pool_slots)
                highest = tl.maximum(highest, slots)
                # Without this gather, every thread that reads a part of a token would work out its slot again.
                slots = tl.gather(tl.where(slots < pool_slots, slots, -1), tl.arange(0, TOKENS), 0)
                valid = slots >= 0
                k_at = slot_offsets(slots, page_size, k_page_gap, k_slot_stride)
                v_at = slot_offsets(slots, page_size, v_page_gap, v_slot_stride)
                k = tl.load(keys + k_at[:, None], valid[:, None], 0.0)
                v = tl.load(values + v_at[:, None], valid[:, None], 0.0)
                scores = tl.where(valid[None, :], tl.dot(queries, tl.trans(k)) * scale, float("-inf"))
                weights, row_max, row_sum, decay = softmax_step(scores, row_max, row_sum, 1.0)
                acc = tl.dot(round_weights(weights, v.dtype), v, acc * decay[:, None])

            last = tl.max(highest)
            row_max = tl.where(last < 0, float("-inf"), row_max)
            row_sum = tl.where(last < pool_slots, row_sum, float("nan"))
            target, used = pair * group + first_head + head, head < heads
            if row_sums is None:
                result = finish_row(lse + target, used, acc, row_max, row_sum, out.dtype.element_ty)
                tl.store(out + target[:, None] * DIM + d, result, used[:, None])
            else:
                store_part(out, lse, row_sums, target * splits + split, used, tl.arange(0, DIM), acc, row_max, row_sum)
