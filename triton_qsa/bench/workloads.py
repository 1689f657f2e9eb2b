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


class Workload(NamedTuple):
    requests: tuple[Request, ...]
    selections: str = "realistic"  # Or "uniform" blocks, or "scattered" single slots, which only the token op takes.


PREFILL_GRID = ("first-chunk", "serving", "long", "very-long", "mixed")
WORKLOADS = {
    "first-chunk": Workload((Request(0, 4_096),)),
    "serving": Workload((Request(6_016, 7_810),)),
    "long": Workload((Request(57_726, 7_810),)),
    "very-long": Workload((Request(253_952, 8_192),)),
    # Rows from 1 to 1,000 and prefixes from 0 to 30,000, evenly spread and out of step with each other.
    "mixed": Workload(tuple(Request(i * 13 % 32 * 30_000 // 31, 1 + i * 7 % 32 * 999 // 31) for i in range(32))),
    "unshared": Workload((Request(63_488, 2_048),), "uniform"),
    "scattered": Workload((Request(57_726, 7_810),), "scattered"),
    **{f"decode-{n}x{rows}": Workload((Request(32_768, rows),) * n) for n in (1, 16, 128) for rows in (1, 4)},
}


def make_blocks(
    requests: Sequence[Request], *, top_k: int = 512, page_size: int = PAGE_SIZE, shared: bool = True, seed: int = 0
) -> Blocks:
    """The requests' pages fill a pool, in no order."""
    generator = torch.Generator().manual_seed(seed)
    pages = [-(-(request.prefix + request.rows) // page_size) for request in requests]
    shuffled = torch.randperm(sum(pages), generator=generator, dtype=torch.int32)
    page_table = torch.nn.utils.rnn.pad_sequence(list(shuffled.split(pages)), batch_first=True, padding_value=-1)
    positions = [torch.arange(request.prefix, request.prefix + request.rows) for request in requests]
    request_ids = torch.cat([torch.full_like(own, index, dtype=torch.int32) for index, own in enumerate(positions)])
    indices = torch.cat([select(own, top_k, generator, shared=shared) for own in positions])
    return Blocks(indices, page_table, request_ids, torch.cat(positions), 4)


def page_window(indices: Tensor, positions: Tensor, copies: int = 1) -> Blocks:
    """One request's recorded selections, over pages in no order. Copies stand for the rest of its chunk."""
    pages = max(int(positions.max()), 0) // PAGE_SIZE + 1
    page_table = torch.randperm(pages, generator=torch.Generator().manual_seed(0), dtype=torch.int32)[None]
    indices, positions = indices.repeat(copies, 1), positions.repeat(copies)
    return Blocks(indices, page_table, torch.zeros_like(positions, dtype=torch.int32), positions, 4)


def scatter(token_slots: Tensor, pool_slots: int, seed: int = 0) -> Tensor:
    """Single slots from anywhere in the pool, in place of a selection's."""
    return torch.empty_like(token_slots).random_(pool_slots, generator=torch.Generator().manual_seed(seed))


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
    blocks = make_blocks(requests, top_k=top_k, page_size=page_size, shared=shared, seed=seed)
    generator = torch.Generator().manual_seed(seed)
    q = torch.randn(len(blocks.indices), heads[0], dim, generator=generator, dtype=dtype)
    pool = int(blocks.page_table.max()) + 1, page_size, heads[1], dim
    k, v = (torch.randn(pool, generator=generator, dtype=dtype) for _ in "kv")
    return Batch(*(x.to(device) for x in (q, k, v, *blocks[:4])))
