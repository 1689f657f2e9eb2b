"""The row path: one query at a time, token by token. It is exact for any selection and any cache contents."""

import triton
import triton.language as tl

from triton_qsa.kernels.common.indexing import HUGE_INDEX, below, narrow, slot_offsets, strided
from triton_qsa.kernels.common.softmax import LOWEST, round_weights, softmax_step, store_result

HEADS = tl.constexpr(16)  # The smallest product that a cube or a tensor core does.
TOKENS = tl.constexpr(32)


@triton.jit
def _expand_blocks(
    column: tl.tensor, blocks: tl.tensor, top_k: tl.tensor, block_size: tl.tensor, length: tl.tensor,
    table: tl.tensor, table_width: tl.tensor, table_page_size: tl.tensor, pool_slots: tl.tensor,
) -> tl.tensor:
    """The slots in some columns of a row's expanded selection: its blocks' tokens, then its causal tail."""
    complete = length // block_size
    index = column // block_size
    block = narrow(tl.load(blocks + tl.minimum(index, top_k - 1)))
    block = tl.where(below(index, top_k), tl.where(below(block, complete), block, -1), complete)
    token = block * block_size + column % block_size
    selected = (block != -1) & below(token, length) & below(index, top_k + 1)

    logical = tl.maximum(token, 0) // table_page_size
    page = narrow(tl.load(table + tl.maximum(tl.minimum(logical, table_width - 1), 0)))
    slots = tl.minimum(page, pool_slots // table_page_size) * table_page_size + token % table_page_size
    slots = tl.where(below(logical, table_width), tl.where(page == -1, -1, slots), HUGE_INDEX)
    return tl.maximum(tl.where(selected, slots, -1), tl.where(length > HUGE_INDEX, HUGE_INDEX, -1))


@triton.jit
def _used_width(slots: tl.tensor, width: tl.tensor) -> tl.tensor:
    """Where a row's trailing padding starts. A graph's padding rows are nothing else."""
    column = tl.arange(0, 1024)
    ends = tl.zeros([1024], tl.int32)
    for start in range(0, width, 1024):
        padding = tl.load(slots + start + column, column < width - start, -1).to(tl.float32) < 0
        ends = tl.where(padding, ends, start + 1 + column)
    return tl.max(ends)


@triton.jit(do_not_specialize=["lse", "done", "indices", "page_table", "request_ids", "positions", "rows",
                               "group", "kv_heads", "width", "index_stride", "block_size", "requests",
                               "table_stride", "table_width", "table_page_size", "pool_slots", "page_size"])
def row_kernel(
    out: tl.tensor, lse: tl.tensor, done: tl.tensor, q: tl.tensor, k_cache: tl.tensor, v_cache: tl.tensor,
    indices: tl.tensor, scale: tl.tensor, rows: tl.tensor, group: tl.tensor, kv_heads: tl.tensor,
    width: tl.tensor, index_stride: tl.tensor, pool_slots: tl.tensor,
    page_table: tl.tensor, request_ids: tl.tensor, positions: tl.tensor, block_size: tl.tensor,
    requests: tl.tensor, table_width: tl.tensor, table_stride: tl.tensor, table_page_size: tl.tensor,
    q_row_stride: tl.tensor, q_head_stride: tl.tensor, page_size: tl.tensor,
    k_page_gap: tl.tensor, k_slot_stride: tl.tensor, k_head_stride: tl.tensor, k_dim_stride: tl.tensor,
    v_page_gap: tl.tensor, v_slot_stride: tl.tensor, v_head_stride: tl.tensor, v_dim_stride: tl.tensor,
    DIM: tl.constexpr,
) -> None:
    """A program loops over the (row, KV head) pairs that aren't `done`, HEADS query heads at a time.

    `indices` is [rows, width]: slots, or logical blocks if there is a page table. The accumulator is rescaled at
    every step and so lives in UB, which holds this path to small steps.
    """
    head = tl.arange(0, HEADS)
    d = tl.arange(0, DIM)
    parts = tl.cdiv(group, HEADS)
    for job in range(tl.program_id(0), rows * kv_heads * parts, tl.num_programs(0)):
        pair = tl.cast(job // parts, tl.int64)
        if tl.load(done + pair) == 0:
            row = pair // kv_heads
            kv_head = pair % kv_heads
            first_head = job % parts * HEADS
            heads = group - first_head
            if page_table is not None:
                request = tl.load(request_ids + row).to(tl.int64)
                length = tl.load(positions + row) + 1
                table = page_table + tl.minimum(tl.maximum(request, 0), requests - 1) * table_stride
                pages = tl.where(request < requests, table_width, 0)
                columns = tl.where(request < 0, 0, (width + 1) * block_size)
            else:
                columns = _used_width(indices + row * index_stride, width)

            first = row * q_row_stride + (kv_head * group + first_head) * q_head_stride
            queries = tl.load(q + first + strided(HEADS, q_head_stride)[:, None] + d[None, :],
                              head[:, None] < heads, 0.0)
            acc = tl.zeros([HEADS, DIM], tl.float32)
            row_max = tl.full([HEADS], LOWEST, tl.float32)
            row_sum = tl.zeros([HEADS], tl.float32)
            tally = tl.zeros([TOKENS], tl.float32)  # Of the slots that count. One past the pool makes it NaN.
            for start in range(0, columns, TOKENS):
                column = start + tl.arange(0, TOKENS)
                if page_table is not None:
                    slots = _expand_blocks(column, indices + row * index_stride, width, block_size, length,
                                           table, pages, table_page_size, pool_slots)
                else:
                    slots = narrow(tl.load(indices + row * index_stride + column, column < width, -1))

                # Ascend reads masked lanes too, so padding and slots past the pool read slot 0 instead.
                # The first then counts for nothing, and the second makes the row NaN.
                inside = below(slots, pool_slots)
                valid = (slots != -1) & inside
                tally += tl.where(valid, 1.0, tl.where(inside, 0.0, float("nan")))
                slots = tl.where(valid, slots, 0)
                k_at = slot_offsets(slots, page_size, k_page_gap, k_slot_stride) + kv_head * k_head_stride
                v_at = slot_offsets(slots, page_size, v_page_gap, v_slot_stride) + kv_head * v_head_stride
                keys = tl.load(k_cache + k_at[:, None] + strided(DIM, k_dim_stride)[None, :])
                values = tl.load(v_cache + v_at[:, None] + strided(DIM, v_dim_stride)[None, :])
                # Slot 0 may hold NaN, which must not reach the cube. Also, AscendNPU-IR 1.1 deletes a gather that
                # feeds a product through nothing but a transpose.
                keys = tl.where(valid[:, None], keys, tl.zeros_like(keys))
                values = tl.where(valid[:, None], values, tl.zeros_like(values))

                scores = tl.where(valid[None, :], tl.dot(queries, tl.trans(keys)) * scale, float("-inf"))
                weights, row_max, row_sum, decay = softmax_step(scores, row_max, row_sum, 1.0)
                acc = acc * decay[:, None] + tl.dot(round_weights(weights, values.dtype), values)

            # A row that has slots and no weight has scores that overflowed. It must not pass for an empty one.
            count = tl.sum(tl.broadcast_to(tally[None, :], HEADS, TOKENS), 1)
            row_sum = tl.where((count > 0) & (row_sum > 0), row_sum, tl.where(count == 0, 0.0, float("nan")))
            target = pair * group + first_head
            store_result(out + target * DIM, lse + target, acc, row_max, row_sum, heads)
