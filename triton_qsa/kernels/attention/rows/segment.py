"""Vector. Packs the K and V of one core's part of a row's segment, whose slots may be anything."""

import triton
import triton.language as tl

from triton_qsa.kernels.attention.gather import gather_blocks, gather_tokens
from triton_qsa.kernels.attention.products import STEP
from triton_qsa.kernels.common.indexing import BLOCK_SIZE, LAST_TOKEN, grid, largest, least, pages_of, take
from triton_qsa.kernels.common.target import piece

MANY, FEW = tl.constexpr(32), tl.constexpr(8)  # Tokens that are gathered at a time, without and with padding.


@triton.jit
def gather_segment(
    packed_k: tl.tensor, packed_v: tl.tensor, keys: tl.tensor, values: tl.tensor,
    slots: tl.tensor, valid: tl.tensor, tokens: tl.tensor, page_size: tl.tensor,
    k_page_gap: tl.tensor, k_slot_stride: tl.tensor, k_dim_stride: tl.tensor,
    v_page_gap: tl.tensor, v_slot_stride: tl.tensor, v_dim_stride: tl.tensor, DIM: tl.constexpr,
) -> None:
    """Packs so many `tokens`. Where `valid` is 0, they are zero, as any slot that wasn't selected may hold NaN.

    There are up to four stretches: whole blocks, single tokens, tokens among padding, and only padding. Each has a
    loop of its own, since a branch in a loop would make its copies wait for each other.
    """
    SIZE: tl.constexpr = slots.shape[0]
    BLOCKS: tl.constexpr = MANY // BLOCK_SIZE
    place = tl.arange(0, SIZE)
    pages = pages_of(slots, page_size, k_page_gap | v_page_gap)
    off = slots - (take(slots, place & -BLOCK_SIZE) & -BLOCK_SIZE) - (place & LAST_TOKEN)
    blocks_end = least(tl.maximum(valid - tl.maximum(off, -off), 0) * (-place + SIZE) + place) & -STEP
    blocks_end = tl.where(((k_page_gap | v_page_gap) == 0) | (page_size % BLOCK_SIZE == 0), blocks_end, 0)
    tokens_end, valid_end = blocks_end, blocks_end
    if blocks_end < tokens:
        tokens_end = least(valid * (-place + SIZE) + place) & -MANY
        valid_end = tl.cdiv(largest(valid * (place + 1)), FEW) * FEW

    firsts = tl.arange(0, SIZE // BLOCK_SIZE) * BLOCK_SIZE
    blocks, block_pages = take(slots, firsts), take(pages, firsts)
    for step in range(0, blocks_end, STEP):
        for part in tl.static_range(STEP // MANY):  # With four buffers, no load waits for the store of an earlier one.
            at = step + part * MANY
            own, own_pages = piece(blocks, at // BLOCK_SIZE, BLOCKS), piece(block_pages, at // BLOCK_SIZE, BLOCKS)
            gather_blocks(packed_k + at * DIM, keys, own, own_pages, k_page_gap, k_slot_stride, k_dim_stride, DIM)
            gather_blocks(packed_v + at * DIM, values, own, own_pages, v_page_gap, v_slot_stride, v_dim_stride, DIM)
    for token in range(blocks_end, tokens_end, MANY):
        many, many_pages = take(slots, token + tl.arange(0, MANY)), take(pages, token + tl.arange(0, MANY))
        gather_tokens(packed_k + token * DIM, keys, many, many_pages, None,
                      k_page_gap, k_slot_stride, k_dim_stride, DIM)
        gather_tokens(packed_v + token * DIM, values, many, many_pages, None,
                      v_page_gap, v_slot_stride, v_dim_stride, DIM)
    for token in range(tokens_end, valid_end, FEW):
        columns = token + tl.arange(0, FEW)
        few, few_pages, kept = take(slots, columns), take(pages, columns), take(valid, columns)
        gather_tokens(packed_k + token * DIM, keys, few, few_pages, kept,
                      k_page_gap, k_slot_stride, k_dim_stride, DIM)
        gather_tokens(packed_v + token * DIM, values, few, few_pages, kept,
                      v_page_gap, v_slot_stride, v_dim_stride, DIM)
    zeros = tl.zeros([STEP, DIM], packed_k.dtype.element_ty)
    for token in range(valid_end, tokens, STEP):
        padding = tl.arange(0, STEP)[:, None] < tokens - token
        tl.store(packed_k + token * DIM + grid(STEP, DIM, DIM), zeros, padding)
        tl.store(packed_v + token * DIM + grid(STEP, DIM, DIM), zeros, padding)
