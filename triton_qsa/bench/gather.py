"""The tile kernel's gather on its own, whose time for each block is the cost model's time of a copy.

Importing this fixes the kernels' target.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from triton_qsa.bench.catalogue import PAGE_SIZE
from triton_qsa.kernels.attention.stages import STEP, gather_blocks
from triton_qsa.kernels.common import target
from triton_qsa.kernels.common.indexing import BLOCK_SIZE
from triton_qsa.kernels.common.launcher import launch

SEGMENT = tl.constexpr(512)
BLOCKS = SEGMENT.value // BLOCK_SIZE.value


class Pool(NamedTuple):
    kv_heads: int
    dim: int
    mib: int

    def __str__(self) -> str:
        return "{} x {} in {} MiB".format(*self)


# The smallest copy; a block in one piece; in four pieces, between another head's; and from a pool that L2 can't hold.
POOLS = Pool(1, 64, 8), Pool(1, 256, 8), Pool(2, 256, 8), Pool(2, 256, 1024)


@triton.jit(do_not_specialize=["segments"])
def gather_kernel(
    packed: tl.tensor,
    cache: tl.tensor,
    entries: tl.tensor,
    segments: tl.tensor,
    page_size: tl.tensor,
    page_gap: tl.tensor,
    slot_stride: tl.tensor,
    DIM: tl.constexpr,
) -> None:
    """A program gathers its segments one after another, each into the same [SEGMENT, DIM]."""
    own = packed + tl.program_id(0) * SEGMENT * DIM
    for segment in range(segments):
        listed = entries + (tl.program_id(0) * segments + segment) * (SEGMENT // BLOCK_SIZE)
        for part in range(SEGMENT // STEP):
            gather_blocks(own, cache, listed, part, page_size, page_gap, slot_stride, 1, DIM)


class Gather:
    """Each vector core copies `segments` times BLOCKS random blocks of one KV head."""

    def __init__(self, pool: Pool, segments: int, device: torch.device) -> None:
        programs = target.cores(device) * target.VECTOR_PROGRAMS_PER_CORE
        slots = pool.mib * 2**20 // (2 * pool.kv_heads * pool.dim)
        self.cache = torch.randn(slots, pool.kv_heads, pool.dim, dtype=torch.bfloat16, device=device)
        blocks = torch.randint(slots // BLOCK_SIZE.value, (programs, segments, BLOCKS), dtype=torch.int32)
        self.entries = (blocks * BLOCK_SIZE.value).to(device)

    def __call__(self) -> Tensor:
        (programs, segments, _), dim = self.entries.shape, self.cache.shape[2]
        packed = self.cache.new_empty(programs, SEGMENT.value, dim)
        with target.launching_on(packed.device):
            launch(gather_kernel, programs, packed=packed, cache=self.cache, entries=self.entries, segments=segments,
                   page_size=PAGE_SIZE, page_gap=0, slot_stride=self.cache.stride(0), DIM=dim)  # fmt: skip
        return packed

    def expected(self) -> Tensor:
        slots = self.entries[:, -1, :, None] + torch.arange(BLOCK_SIZE.value, device=self.cache.device)
        return self.cache[slots.flatten(1), 0]
