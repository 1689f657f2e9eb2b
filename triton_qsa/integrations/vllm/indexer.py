"""Selects blocks from vLLM-Ascend's paged index cache.

Rows that decode come first in a batch, and read the cache in place. A prefill's rows share far more reads once its keys
are packed. With decode context parallelism, the metadata is a *view* of some requests, with the whole batch's counts.
"""

from operator import is_
from typing import Any

import torch
from torch import Tensor

from triton_qsa.core import machine
from triton_qsa.core.indexer.arguments import IndexerCall
from triton_qsa.core.sizes import is_decode
from triton_qsa.integrations.vllm.policy import VLLM
from triton_qsa.ops.select import select_blocks, select_paged_blocks

PACKED_BYTES = 128 * 2**20  # The most index keys that are copied for a prefill.


def _used_pages(keys: Tensor, cache: Tensor) -> Tensor | None:
    """Of requests with so many keys, on the host. None if they can't be packed.

    This syncs, as vLLM-Ascend does for each prefill: the metadata's `max_seq_len` is only the model's limit.
    """
    if machine.capturing(cache.device):
        return None
    pages = -(-keys.cpu() // cache.shape[1])
    return pages if pages.sum() * cache[0].nbytes <= PACKED_BYTES else None


class Batch:
    """What a forward pass's layers share. For decode it only has views, which follow a graph's buffers."""

    def __init__(self, q: Tensor, cache: Tensor, metadata: Any, top_k: int, ratio: int) -> None:
        rows, page_size, table = q.shape[0], cache.shape[1], metadata.block_table[: len(metadata.seq_lens)]
        self.positions, self.requests = metadata.logical_positions[:rows], metadata.token_to_req[:rows]
        is_view = metadata.visible_blocks.shape != metadata.logical_positions.shape
        lengths = ((self.positions + 1) // ratio).int() if is_view else metadata.visible_blocks[:rows]
        decodes, split = (0, 0) if is_view else (metadata.num_decodes, metadata.num_decode_tokens)
        pages = None
        if metadata.num_prefills and not is_decode(rows - split, len(table) - decodes):
            pages = _used_pages(metadata.seq_lens[decodes:] // ratio, cache)
        if pages is not None:
            owners, columns = (x.to(q.device) for x in (torch.arange(table.shape[1]) < pages[:, None]).nonzero().T)
            firsts = ((pages.cumsum(0) - pages) * page_size).to(q.device, torch.int32)
            starts = firsts[(self.requests[split:] - decodes).clamp(min=0)]  # Padding is request 0's, and has no keys.
            self._pages, self._ranges = table[decodes + owners, columns], (starts, starts + lengths[split:])
            keys = cache[0, 0].expand(len(owners) * page_size, -1)  # As large as the packed ones.
            call = IndexerCall(q[split:], keys, None, *self._ranges, top_k)
        else:
            decodes, split = len(table), rows
            call = IndexerCall(q, cache.squeeze(-2), table, self.requests, lengths, top_k)
        self._paging, self._split, self._top_k = (table[:decodes], self.requests[:split], lengths[:split]), split, top_k
        self.backend = VLLM.backend_for(call.case(), "selection")

    def select(self, q: Tensor, cache: Tensor) -> Tensor:
        split, top_k, backend = self._split, self._top_k, self.backend
        assert backend
        if split == q.shape[0]:
            return select_paged_blocks(q, cache, *self._paging, top_k, backend=backend)
        blocks = select_blocks(q[split:], cache[self._pages].flatten(0, 1), *self._ranges, top_k, backend=backend)
        if not split:
            return blocks
        return torch.cat([select_paged_blocks(q[:split], cache, *self._paging, top_k, backend=backend), blocks])


class Selector:
    """It keeps the last batch, for as long as the layers bring the very same metadata."""

    def __init__(self) -> None:
        self._last: tuple[tuple[Any, ...], tuple[Any, ...], Batch] | None = None

    def batch(self, q: Tensor, cache: Tensor, metadata: Any, top_k: int, ratio: int) -> Batch:
        sources = metadata, metadata.block_table, metadata.token_to_req, metadata.logical_positions, metadata.seq_lens
        sizes = q.shape, cache.shape, top_k, machine.capturing(q.device)
        if not (self._last and sizes == self._last[0] and all(map(is_, sources, self._last[1]))):
            self._last = sizes, sources, Batch(q, cache, metadata, top_k, ratio)
        return self._last[2]
