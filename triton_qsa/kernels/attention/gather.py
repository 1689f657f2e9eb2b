"""Vector. Packs scattered K or V into the workspace, from where the cube reads it in large copies."""

import triton
import triton.language as tl

from triton_qsa.kernels.common.indexing import BLOCK_SIZE, grid, strided


@triton.jit
def gather_tokens(
    packed: tl.tensor, cache: tl.tensor, slots: tl.tensor, pages: tl.tensor, kept: tl.tensor,
    page_gap: tl.tensor, slot_stride: tl.tensor, dim_stride: tl.tensor, DIM: tl.constexpr,
) -> None:
    """One copy for each slot. `pages` are the slots' own, or anything if there is no gap between the pages.

    If there is a vector `kept`, a token where it is 0 becomes zero.
    """
    offsets = slots.to(tl.int64) * slot_stride + pages.to(tl.int64) * page_gap
    values = tl.load(cache + offsets[:, None] + strided(DIM, dim_stride)[None, :])
    if kept is not None:
        values = tl.where(kept[:, None] != 0, values, tl.zeros_like(values))
    tl.store(packed + grid(slots.shape[0], DIM, DIM), values)


@triton.jit
def gather_blocks(
    packed: tl.tensor, cache: tl.tensor, slots: tl.tensor, pages: tl.tensor,
    page_gap: tl.tensor, slot_stride: tl.tensor, dim_stride: tl.tensor, DIM: tl.constexpr,
) -> None:
    """The same with one copy for each block, given its first slot."""
    offsets = slots.to(tl.int64) * slot_stride + pages.to(tl.int64) * page_gap
    within = strided(BLOCK_SIZE, slot_stride)[None, :, None] + strided(DIM, dim_stride)[None, None, :]
    values = tl.load(cache + offsets[:, None, None] + within)
    starts = packed + tl.arange(0, slots.shape[0])[:, None, None] * (BLOCK_SIZE * DIM)
    tl.store(starts + grid(BLOCK_SIZE, DIM, DIM)[None, :, :], values)
