"""The backward pass on a GPU. One SM gathers and multiplies in its own registers, and keeps a tile's dq there."""

import triton
import triton.language as tl

from triton_qsa.kernels.attention.gpu.common import STEP, STEP_BLOCKS, find_job, token_members, token_slots
from triton_qsa.kernels.backward.derivative import NO_WEIGHT, differentiate_softmax
from triton_qsa.kernels.common.indexing import BLOCK_SIZE, slot_offsets, strided


@triton.jit(do_not_specialize=["lses", "deltas", "totals", "excesses", "squares", "rows", "tile_rows", "group",
                               "kv_heads", "page_size", "sum_slots", "sum_page_gap"])
def fused_backward_kernel(
    dq: tl.tensor, dk_dv: tl.tensor, totals: tl.tensor, excesses: tl.tensor, squares: tl.tensor,
    grad: tl.tensor, lses: tl.tensor, deltas: tl.tensor, q: tl.tensor, k_cache: tl.tensor, v_cache: tl.tensor,
    entries: tl.tensor, members: tl.tensor, lengths: tl.tensor,
    scale: tl.tensor, rows: tl.tensor, tile_rows: tl.tensor, group: tl.tensor, kv_heads: tl.tensor,
    capacity: tl.tensor, sum_slots: tl.tensor, sum_page_gap: tl.tensor,
    q_row_stride: tl.tensor, q_head_stride: tl.tensor, page_size: tl.tensor,
    k_page_gap: tl.tensor, k_slot_stride: tl.tensor, k_head_stride: tl.tensor, k_dim_stride: tl.tensor,
    v_page_gap: tl.tensor, v_slot_stride: tl.tensor, v_head_stride: tl.tensor, v_dim_stride: tl.tensor,
    ROWS: tl.constexpr, DIM: tl.constexpr,
) -> None:
    """A program computes one tile for one KV head. The tensors are those of `backward_kernel`."""
    kv_head, _split, first_row, live, start, steps = find_job(lengths, rows, tile_rows, 1, capacity)
    query, head = tl.arange(0, ROWS) // group, kv_head * group + tl.arange(0, ROWS) % group
    used, token, d = query < live, tl.arange(0, STEP), tl.arange(0, DIM)[None, :]
    own = (((first_row + query) * kv_heads * group + head) * DIM)[:, None] + d
    queries = tl.load(q + ((first_row + query) * q_row_stride + head * q_head_stride)[:, None] + d, used[:, None], 0.0)
    upstream = tl.load(grad + own, used[:, None], 0.0)
    line = (kv_head * rows + first_row) * group + tl.arange(0, ROWS)
    lse, delta = tl.load(lses + line, used, NO_WEIGHT), tl.load(deltas + line, used, 0.0)
    keys = k_cache + kv_head * k_head_stride + strided(DIM, k_dim_stride)[None, :]
    values = v_cache + kv_head * v_head_stride + strided(DIM, v_dim_stride)[None, :]
    query_bit = tl.where(used, 1 << tl.minimum(query, 31), 0)

    acc, mean_key = tl.zeros([ROWS, DIM], tl.float32), tl.zeros([ROWS, DIM], tl.float32)
    total, square = tl.zeros([ROWS], tl.float32), tl.zeros([ROWS], tl.float32)
    excess = tl.load(excesses + line, used, 0.0)
    for step in range(steps):
        at = start + step * STEP_BLOCKS
        slots = token_slots(tl.load(entries + at + token // BLOCK_SIZE), token)
        k = tl.load(keys + slot_offsets(slots, page_size, k_page_gap, k_slot_stride)[:, None])
        v = tl.load(values + slot_offsets(slots, page_size, v_page_gap, v_slot_stride)[:, None])
        selectors = token_members(entries + at, members + at, token)
        scores = tl.where((selectors[None, :] & query_bit[:, None]) != 0, tl.dot(queries, tl.trans(k)), float("-inf"))
        weights, dscores, more, more_excess, more_square = differentiate_softmax(
            scores, tl.dot(upstream, tl.trans(v)), lse, delta, scale)
        total, excess, square = total + more, excess + more_excess, square + more_square
        weights, dscores = weights.to(k.dtype), dscores.to(k.dtype)
        acc, mean_key = tl.dot(dscores, k, acc), tl.dot(weights, k, mean_key)
        dk = dk_dv + ((kv_head * sum_slots + slot_offsets(slots, page_size, sum_page_gap, 1)) * 2 * DIM)[:, None] + d
        tl.atomic_add(dk, tl.dot(tl.trans(dscores), queries), selectors[:, None] != 0, sem="relaxed")
        tl.atomic_add(dk + DIM, tl.dot(tl.trans(weights), upstream), selectors[:, None] != 0, sem="relaxed")

    tl.store(dq + own, ((acc - mean_key * excess[:, None]) * scale).to(dq.dtype.element_ty), used[:, None])
    tl.store(totals + line, total, used)
    tl.store(excesses + line, excess, used)
    tl.store(squares + line, square, used)
