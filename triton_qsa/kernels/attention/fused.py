"""The tile path for a GPU, where one SM gathers, multiplies and sums in its own registers, with no workspace."""

import triton
import triton.language as tl

from triton_qsa.kernels.attention.products import STEP
from triton_qsa.kernels.attention.stages import split_union
from triton_qsa.kernels.common.indexing import BLOCK_SIZE, slot_offsets, strided
from triton_qsa.kernels.common.softmax import LOWEST, normalise, round_weights, softmax_step, trustworthy


@triton.jit(do_not_specialize=["lse", "done", "rows", "tile_rows", "group", "kv_heads", "segments", "splits",
                               "page_size"])
def fused_tile_kernel(
    out: tl.tensor, lse: tl.tensor, done: tl.tensor, row_sums: tl.tensor,
    q: tl.tensor, k_cache: tl.tensor, v_cache: tl.tensor,
    entries: tl.tensor, members: tl.tensor, lengths: tl.tensor,
    scale: tl.tensor, rows: tl.tensor, tile_rows: tl.tensor, group: tl.tensor, kv_heads: tl.tensor,
    segments: tl.tensor, splits: tl.tensor, q_row_stride: tl.tensor, q_head_stride: tl.tensor, page_size: tl.tensor,
    k_page_gap: tl.tensor, k_slot_stride: tl.tensor, k_head_stride: tl.tensor, k_dim_stride: tl.tensor,
    v_page_gap: tl.tensor, v_slot_stride: tl.tensor, v_head_stride: tl.tensor, v_dim_stride: tl.tensor,
    ROWS: tl.constexpr, LANES: tl.constexpr, SEGMENT: tl.constexpr, DIM: tl.constexpr,
) -> None:
    """One program computes one of `tile_kernel`'s jobs, from the same plan."""
    split = tl.program_id(0) % splits
    kv_head = (tl.program_id(0) // splits % kv_heads).to(tl.int64)
    tile = tl.program_id(0) // splits // kv_heads
    first_row = (tile * tile_rows).to(tl.int64)
    live = tl.minimum(rows - first_row, tile_rows)
    length = tl.load(lengths + tile)
    _all, each = split_union(length, splits, SEGMENT)
    share = each * (SEGMENT // BLOCK_SIZE)

    query = tl.arange(0, ROWS) // group
    head = kv_head * group + tl.arange(0, ROWS) % group
    used = query < live
    token = tl.arange(0, STEP)
    d = tl.arange(0, DIM)[None, :]
    queries = tl.load(q + ((first_row + query) * q_row_stride + head * q_head_stride)[:, None] + d, used[:, None], 0.0)
    keys = k_cache + kv_head * k_head_stride + strided(DIM, k_dim_stride)[None, :]
    values = v_cache + kv_head * v_head_stride + strided(DIM, v_dim_stride)[None, :]
    query_bit = tl.where(used, 1 << tl.minimum(query, 31), 0)

    acc = tl.zeros([ROWS, DIM], tl.float32)
    row_max = tl.full([ROWS], LOWEST, tl.float32)
    row_sum = tl.zeros([ROWS], tl.float32)
    for start in range(split * share, tl.minimum((split + 1) * share, length), STEP // BLOCK_SIZE):
        at = tile * segments * (SEGMENT // BLOCK_SIZE) + start + token // BLOCK_SIZE
        last = tl.load(entries + at)
        slots = (last & -BLOCK_SIZE) + token % BLOCK_SIZE
        selected = (tl.where(slots <= last, tl.load(members + at), 0)[None, :] & query_bit[:, None]) != 0
        slots = tl.minimum(slots, last)
        k = tl.load(keys + slot_offsets(slots, page_size, k_page_gap, k_slot_stride)[:, None])
        v = tl.load(values + slot_offsets(slots, page_size, v_page_gap, v_slot_stride)[:, None])
        scores = tl.where(selected, tl.dot(queries, tl.trans(k)), float("-inf"))
        weights, row_max, row_sum, decay = softmax_step(scores, row_max, row_sum, scale)
        acc = tl.dot(round_weights(weights, v.dtype), v, acc * decay[:, None])

    result = (split * rows + first_row + query) * kv_heads * group + head
    if row_sums is None:
        tl.store(out + result[:, None] * DIM + d, normalise(acc, row_sum, out.dtype.element_ty), used[:, None])
        tl.store(lse + result, row_max * scale + tl.log(row_sum), used)
        lane = tl.arange(0, LANES)
        doubted = (query[None, :] == lane[:, None]) & ~trustworthy(acc, row_max, row_sum, scale)[None, :]
        tl.store(done + (first_row + lane) * kv_heads + kv_head, 1 - tl.max(doubted.to(tl.int32), 1), lane < live)
    else:
        tl.store(out + result[:, None] * DIM + d, acc, used[:, None])
        tl.store(lse + result, row_max, used)
        tl.store(row_sums + result, row_sum, used)
