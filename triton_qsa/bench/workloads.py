"""Whole inputs for the ops: requests with shuffled pages, their selections, and random Q, K and V."""

from argparse import Namespace
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from triton_qsa.bench.catalogue import PAGE_SIZE, TOP_K, WORKLOADS, Request
from triton_qsa.bench.selections import select
from triton_qsa.core.attention.arguments import Blocks
from triton_qsa.core.recordings import read_windows
from triton_qsa.core.sizes import BLOCK_SIZE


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
        blocks = Blocks(self.block_indices, self.page_table, self.request_ids, self.positions, BLOCK_SIZE)
        slots = blocks.slots(slice(None), self.k_cache.shape[1], len(self.k_cache))
        return self.q, self.k_cache, self.v_cache, slots.to(self.block_indices.dtype)


def make_blocks(
    requests: Sequence[Request], *, top_k: int = 512, page_size: int = PAGE_SIZE, shared: bool = True, seed: int = 0
) -> Blocks:
    """The requests' pages fill a pool, in no order."""
    generator = torch.Generator().manual_seed(seed)
    pages = [-(-(request.prefix + request.rows) // page_size) for request in requests]
    shuffled = torch.randperm(sum(pages), generator=generator, dtype=torch.int32)
    page_table = torch.nn.utils.rnn.pad_sequence(list(shuffled.split(pages)), batch_first=True, padding_value=-1)
    request_ids, positions = request_rows(requests)
    each = positions.split([request.rows for request in requests])
    indices = torch.cat([select(own, top_k, generator, shared=shared) for own in each])
    return Blocks(indices, page_table, request_ids, positions, BLOCK_SIZE)


def request_rows(requests: Sequence[Request]) -> tuple[Tensor, Tensor]:
    """Each row's request and position."""
    positions = [torch.arange(request.prefix, request.prefix + request.rows) for request in requests]
    request_ids = [torch.full_like(own, index, dtype=torch.int32) for index, own in enumerate(positions)]
    return torch.cat(request_ids), torch.cat(positions)


def runs(request_ids: Tensor, row_positions: Tensor) -> list[tuple[slice, int, int]]:
    """Each run of consecutive positions: its rows, its request, and the request's length at its end."""
    requests, positions = request_ids.tolist(), row_positions.tolist()
    starts = [
        row
        for row in range(len(requests))
        if not row or (requests[row], positions[row]) != (requests[row - 1], positions[row - 1] + 1)
    ]
    ends = [*starts[1:], len(requests)]
    return [
        (slice(start, end), requests[start], positions[end - 1] + 1) for start, end in zip(starts, ends, strict=True)
    ]


def as_pack(batch: Batch) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor] | None:
    """The same attention as the arguments of `packed_sparse_attention`, if every request starts at its first token."""
    spans = runs(batch.request_ids, batch.positions)
    if any(length != rows.stop - rows.start for rows, _, length in spans):
        return None
    page_size = batch.k_cache.shape[1]
    own = batch.page_table[batch.request_ids, batch.positions // page_size], batch.positions % page_size
    bounds = torch.tensor([0, *(rows.stop for rows, _, _ in spans)])
    return batch.q, batch.k_cache[own], batch.v_cache[own], batch.block_indices, bounds


def page_window(indices: Tensor, positions: Tensor, copies: int = 1) -> Blocks:
    """One request's recorded selections, over pages in no order. Copies stand for the rest of its chunk."""
    pages = int(positions.max()) // PAGE_SIZE + 1
    page_table = torch.randperm(pages, generator=torch.Generator().manual_seed(0), dtype=torch.int32)[None]
    indices, positions = indices.repeat(copies, 1), positions.repeat(copies)
    return Blocks(indices, page_table, torch.zeros_like(positions, dtype=torch.int32), positions, BLOCK_SIZE)


def mean_context(blocks: Blocks) -> float:
    return float(blocks.positions.double().mean()) + 1


def valid_slots(blocks: Blocks) -> int:
    length = blocks.positions + 1
    complete = (blocks.indices >= 0) & (blocks.indices < length[:, None] // BLOCK_SIZE)
    return int(BLOCK_SIZE * complete.sum() + (length % BLOCK_SIZE).sum())


def chosen_inputs(options: Namespace, top_k: int = TOP_K) -> Iterator[tuple[str, Blocks, bool]]:
    """The name, the selection and whether it is to be scattered, for what `cli.options.add_inputs` parsed.

    A file's windows keep their own `top_k`.
    """
    if options.selections:
        for name, (indices, positions) in read_windows(options.selections).items():
            yield name, page_window(indices, positions, options.repeat), False
        return
    for name in options.workload:
        requests, selections = WORKLOADS[name]
        blocks = make_blocks(requests, top_k=top_k, shared=selections != "uniform", seed=options.seed)
        yield name, blocks, selections == "scattered"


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
    return fill_batch(blocks, heads, dim, page_size, dtype, device, seed)


def fill_batch(
    blocks: Blocks,
    heads: tuple[int, int],
    dim: int = 256,
    page_size: int = PAGE_SIZE,
    dtype: torch.dtype = torch.bfloat16,
    device: torch.device | str = "cpu",
    seed: int = 0,
    pool_step: int = 1,
) -> Batch:
    """Adds random normal Q, K and V. The pool has a multiple of `pool_step` pages."""
    generator = torch.Generator().manual_seed(seed)
    q = torch.randn(len(blocks.indices), heads[0], dim, generator=generator, dtype=dtype)
    pool = (int(blocks.page_table.max()) // pool_step + 1) * pool_step, page_size, heads[1], dim
    k, v = (torch.randn(pool, generator=generator, dtype=dtype) for _ in "kv")
    return Batch(*(x.to(device) for x in (q, k, v, *blocks[:4])))
