"""Inputs for the indexer, in both its forms, and what is timed beside it."""

from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from types import SimpleNamespace
from typing import NamedTuple

import torch
from torch import Tensor

from triton_qsa.backends import TORCH
from triton_qsa.bench import cann_peers
from triton_qsa.bench.catalogue import PAGE_SIZE
from triton_qsa.bench.inputs import Inputs, Suite, UnsuitedError
from triton_qsa.core import peers
from triton_qsa.core.attention.arguments import Blocks
from triton_qsa.core.indexer import reference
from triton_qsa.core.op import Shape
from triton_qsa.core.sizes import BLOCK_SIZE, is_decode
from triton_qsa.ops.select import select_blocks, select_paged_blocks

PAGE_KEYS = PAGE_SIZE // BLOCK_SIZE
SPREAD = 32  # Q and K are normal, rounded to integers. Every sum is then exact, and so is the right result.
PEER_SCORES = 2**25  # At a time: the 128 MiB that SGLang allows itself.


class Unordered(NamedTuple):
    """A peer's result, which may be in any order and break ties in any way."""

    indices: Tensor


class IndexBatch:
    """Random index queries and keys for these rows. `packed` and `paged` are the two ops' arguments."""

    def __init__(
        self, request_ids: Tensor, positions: Tensor, shape: Shape, top_k: int, device: torch.device, paged: bool
    ) -> None:
        generator, dtype = torch.Generator().manual_seed(0), getattr(torch, shape.dtype)

        def integers(*size: int) -> Tensor:
            return (torch.randn(*size, shape.dim, generator=generator) * SPREAD).round().to(device, dtype)

        lengths, requests = ((positions + 1) // BLOCK_SIZE).to(request_ids.dtype), int(request_ids.max()) + 1
        longest = lengths.new_zeros(requests).scatter_reduce_(0, request_ids.long(), lengths, "amax")
        pages = (-(-longest // PAGE_KEYS)).clamp(min=1).tolist()
        order = torch.randperm(sum(pages), generator=generator, dtype=request_ids.dtype)
        table = torch.nn.utils.rnn.pad_sequence(list(order.split(pages)), batch_first=True)
        starts = torch.tensor([0, *pages], dtype=lengths.dtype).cumsum(0, dtype=lengths.dtype)[request_ids] * PAGE_KEYS
        q, cache = integers(len(positions), shape.q_heads), integers(sum(pages), PAGE_KEYS, 1)

        self.device, self.top_k, self.is_paged, self.positions = device, top_k, paged, positions
        self.packed = q, cache[order.to(device)].flatten(0, 1), starts.to(device), (starts + lengths).to(device)
        self.paged = q, cache, table.to(device), request_ids.to(device), lengths.to(device)
        self.useful_flops = 2 * shape.q_heads * shape.dim * int(lengths[lengths > top_k].sum())

    def call(self, backend: str) -> Callable[[], Tensor]:
        if self.is_paged:
            return partial(select_paged_blocks, *self.paged, self.top_k, backend=backend)
        return partial(select_blocks, *self.packed, self.top_k, backend=backend)


class IndexInputs(IndexBatch, Inputs):
    def __init__(
        self, request_ids: Tensor, positions: Tensor, shape: Shape, top_k: int, device: torch.device, paged: bool
    ) -> None:
        IndexBatch.__init__(self, request_ids, positions, shape, top_k, device, paged)
        Inputs.__init__(self, len(positions))

    def _take_sample(self) -> None:
        (q, keys, starts, ends), rows = self.packed, self.sampled_rows
        self._ranges = starts[rows].tolist(), ends[rows].tolist()
        self._expected = reference.select(q[rows], keys, *self._ranges, self.top_k)

    def _sample_fault(self, result: Sequence[Tensor]) -> str | None:
        sample = result[0][self.sampled_rows].tolist()
        if isinstance(result, Unordered):
            return None if self._scores(sample) == self._scores(self._expected) else "it doesn't select the best keys"
        return None if sample == self._expected else "the selection isn't the reference's"

    def _by_torch(self) -> Tensor:
        return self.call(TORCH)()

    def _wrong_rows(self, result: Sequence[Tensor], whole: Tensor) -> Tensor:
        """A peer is held to the sample alone."""
        return torch.zeros(0) if isinstance(result, Unordered) else (result[0] != whole).any(1)

    def _scores(self, selections: list[list[int]]) -> list[list[float]]:
        q, keys = self.packed[:2]
        return [
            sorted(
                reference.index_scores(
                    q[row], keys[[start + key for key in set(chosen) if 0 <= key < end - start]]
                ).tolist()
            )
            for row, start, end, chosen in zip(self.sampled_rows, *self._ranges, selections, strict=True)
        ]


def _make_inputs(shape: Shape, blocks: Blocks, scattered: bool, device: torch.device) -> IndexInputs:
    if scattered:
        raise UnsuitedError("single slots come from no indexer")
    paged = is_decode(len(blocks.positions), len(blocks.page_table))
    return IndexInputs(blocks.request_ids, blocks.positions, shape, blocks.indices.shape[1], device, paged)


def _einsum_and_topk(inputs: IndexBatch) -> Callable[[], Unordered]:
    """It is told each request's rows and keys on the host."""
    q, keys, starts, ends = inputs.packed
    firsts, counts = (x.tolist() for x in starts.unique_consecutive(return_counts=True))
    chunks, row = [], 0
    for first, count in zip(firsts, counts, strict=True):
        step = max(PEER_SCORES // max(int(ends[row : row + count].amax()) - first, 1), 1)
        for rows in (slice(start, min(start + step, row + count)) for start in range(row, row + count, step)):
            chunks.append((rows, keys[first : int(ends[rows].amax()), 0], ends[rows, None] - first))
        row += count

    def call() -> Unordered:
        out = starts.new_full((len(q), inputs.top_k), -1)
        for rows, own, lengths in chunks:
            scores = torch.einsum("rhd,kd->rhk", q[rows].float(), own.float()).relu_().sum(1)
            best = scores.masked_fill_(torch.arange(len(own), device=q.device) >= lengths, -1)
            values, indices = best.topk(min(inputs.top_k, len(own)), sorted=q.device.type == "npu")
            out[rows, : indices.shape[1]] = indices.masked_fill_(values < 0, -1)
        return Unordered(out)

    return call


def _sglang(inputs: IndexBatch) -> Callable[[], Unordered]:
    """Its own kernels for the device, which on an NPU are sgl_kernel_npu's."""
    indexer = import_module("sglang.srt.layers.attention.qsa.qsa_indexer").QSAIndexer
    q, cache, table, requests, lengths = inputs.paged
    sizes = SimpleNamespace(block_topk=inputs.top_k, index_n_heads=q.shape[1])
    if inputs.is_paged:
        paging = table[requests], lengths, table.shape[1] * PAGE_KEYS
        call = partial(indexer.select_decode_tokens, sizes, q, cache, *paging, None, None)
    else:
        call = partial(indexer.select_prefill_tokens, sizes, *inputs.packed, None, None, int(lengths.amax()))
    return lambda: Unordered(call(defer_expansion=True))


def _lightning(inputs: IndexBatch) -> Callable[[], Unordered]:
    call = cann_peers.lightning_indexer(*inputs.paged[:4], inputs.positions, inputs.top_k)
    return lambda: Unordered(call())


PEERS = {"einsum and topk": _einsum_and_topk, peers.SGLANG_INDEXER: _sglang}
SUITE = Suite(
    _make_inputs,
    ours={"select": lambda backend, inputs: inputs.call(backend)},
    peers={"npu": PEERS | {peers.LIGHTNING_INDEXER: _lightning}, "cuda": PEERS, "cpu": PEERS},
)
