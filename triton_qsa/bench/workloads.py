"""Whole inputs for the ops: requests with shuffled pages, their selections, and random Q, K and V."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from triton_qsa.bench.selections import select
from triton_qsa.problem import Blocks

SHIPPED_SHAPES = ((24, 2), (12, 1), (6, 1), (3, 1), (16, 2), (8, 1), (4, 1), (2, 1))  # (query heads, KV heads)
PAGE_SIZE = 64


class Request(NamedTuple):
    prefix: int  # Tokens already cached.
    rows: int


class Batch(NamedTuple):
    """The arguments of `block_sparse_attention`, in order."""

    q: Tensor
    k_cache: Tensor
    v_cache: Tensor
    block_indices: Tensor
    page_table: Tensor
    request_ids: Tensor
    positions: Tensor

    def as_slots(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The same attention, as the arguments of `sparse_attention`."""
        blocks = Blocks(self.block_indices, self.page_table, self.request_ids, self.positions, 4)
        slots = blocks.slots(slice(None), self.k_cache.shape[1], len(self.k_cache))
        return self.q, self.k_cache, self.v_cache, slots.int()


def make_batch(
    requests: Sequence[Request],
    heads: tuple[int, int] = (24, 2),
    *,
    dim: int = 256,
    top_k: int = 512,
    page_size: int = PAGE_SIZE,
    shared: bool = True,
    dtype: torch.dtype = torch.bfloat16,
    device: torch.device | str = "cpu",
    seed: int = 0,
) -> Batch:
    generator = torch.Generator().manual_seed(seed)
    pages = [-(-(request.prefix + request.rows) // page_size) for request in requests]
    shuffled = torch.randperm(sum(pages), generator=generator, dtype=torch.int32)
    page_table = torch.nn.utils.rnn.pad_sequence(list(shuffled.split(pages)), batch_first=True, padding_value=-1)
    positions = [torch.arange(request.prefix, request.prefix + request.rows) for request in requests]
    request_ids = torch.cat([torch.full_like(own, index, dtype=torch.int32) for index, own in enumerate(positions)])
    blocks = torch.cat([select(own, top_k, generator, shared=shared) for own in positions])

    q = torch.randn(len(blocks), heads[0], dim, generator=generator, dtype=dtype)
    k, v = (torch.randn(sum(pages), page_size, heads[1], dim, generator=generator, dtype=dtype) for _ in "kv")
    return Batch(*(x.to(device) for x in (q, k, v, blocks, page_table, request_ids, torch.cat(positions))))
