"""Vector. Packs the K and V of one segment of a row, whose slots may be anything."""

import triton
import triton.language as tl

from triton_qsa.kernels.attention.gather import gather_blocks, gather_tokens
from triton_qsa.kernels.attention.products import STEP
from triton_qsa.kernels.common.indexing import BLOCK_SIZE, LAST_TOKEN, grid, largest, least, pages_of, take
from triton_qsa.kernels.common.target import VECTOR_CORES, piece, vector_core

MANY, FEW = tl.constexpr(32), tl.constexpr(8)  # Single tokens that are gathered at a time, without and with padding.


@triton.jit
def gather_segment(
    packed_k: tl.tensor, packed_v: tl.tensor, keys: tl.tensor, values: tl.tensor,
    slots: tl.tensor, valid: tl.tensor, tokens: tl.tensor, page_size: tl.tensor,
    k_page_gap: tl.tensor, k_slot_stride: tl.tensor, k_dim_stride: tl.tensor,
    v_page_gap: tl.tensor, v_slot_stride: tl.tensor, v_dim_stride: tl.tensor, DIM: tl.constexpr,
) -> None:
    """Packs a segment's K and V. Where `valid` is 0, they are zero, as any slot that wasn't selected may hold NaN.

    The segment has up to four stretches: whole blocks, single tokens, tokens among padding, and only padding. Each has
    a loop of its own, since a branch in a loop would make its copies wait for each other.
    """
    SEGMENT: tl.constexpr = slots.shape[0]
    BLOCKS: tl.constexpr = STEP // BLOCK_SIZE
    place = tl.arange(0, SEGMENT)
    pages = pages_of(slots, page_size, k_page_gap | v_page_gap)
    off = slots - (take(slots, place & -BLOCK_SIZE) & -BLOCK_SIZE) - (place & LAST_TOKEN)
    blocks_end = least(tl.maximum(valid - tl.maximum(off, -off), 0) * (-place + SEGMENT) + place) & -STEP
    blocks_end = tl.where(((k_page_gap | v_page_gap) == 0) | (page_size % BLOCK_SIZE == 0), blocks_end, 0)
    tokens_end, valid_end = blocks_end, blocks_end
    if blocks_end < tokens:
        tokens_end = least(valid * (-place + SEGMENT) + place) & -MANY
        valid_end = tl.cdiv(largest(valid * (place + 1)), FEW) * FEW

    firsts = tl.arange(0, SEGMENT // BLOCK_SIZE) * BLOCK_SIZE
    blocks, block_pages = take(slots, firsts), take(pages, firsts)
    for token in range(vector_core() * STEP, blocks_end, VECTOR_CORES * STEP):
        own, own_pages = piece(blocks, token // BLOCK_SIZE, BLOCKS), piece(block_pages, token // BLOCK_SIZE, BLOCKS)
        gather_blocks(packed_k + token * DIM, keys, own, own_pages, k_page_gap, k_slot_stride, k_dim_stride, DIM)
        gather_blocks(packed_v + token * DIM, values, own, own_pages, v_page_gap, v_slot_stride, v_dim_stride, DIM)
    for token in range(blocks_end + vector_core() * MANY, tokens_end, VECTOR_CORES * MANY):
        many, many_pages = take(slots, token + tl.arange(0, MANY)), take(pages, token + tl.arange(0, MANY))
        gather_tokens(packed_k + token * DIM, keys, many, many_pages, None,
                      k_page_gap, k_slot_stride, k_dim_stride, DIM)
        gather_tokens(packed_v + token * DIM, values, many, many_pages, None,
                      v_page_gap, v_slot_stride, v_dim_stride, DIM)
    for token in range(tokens_end + vector_core() * FEW, valid_end, VECTOR_CORES * FEW):
        columns = token + tl.arange(0, FEW)
        few, few_pages, kept = take(slots, columns), take(pages, columns), take(valid, columns)
        gather_tokens(packed_k + token * DIM, keys, few, few_pages, kept,
                      k_page_gap, k_slot_stride, k_dim_stride, DIM)
        gather_tokens(packed_v + token * DIM, values, few, few_pages, kept,
                      v_page_gap, v_slot_stride, v_dim_stride, DIM)
    for token in range(valid_end + vector_core() * FEW, tokens, VECTOR_CORES * FEW):
        zeros = tl.zeros([FEW, DIM], packed_k.dtype.element_ty)
        tl.store(packed_k + token * DIM + grid(FEW, DIM, DIM), zeros)
        tl.store(packed_v + token * DIM + grid(FEW, DIM, DIM), zeros)
