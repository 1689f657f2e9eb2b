"""SGLang's tensors, as the ops take them."""

from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from triton_qsa.core.sizes import BLOCK_SIZE


class Paging(NamedTuple):
    """The block op's arguments that all of a forward pass's layers share."""

    page_table: Tensor
    request_ids: Tensor
    positions: Tensor


def page_size(pool: Any) -> int:
    """The tile path needs a power of two, and a page of the pool is a run of such pages."""
    return int(pool.page_size & -pool.page_size)


def paging(metadata: Any, batch: Any, size: int, own_rows: slice | None, rows: int) -> Paging:
    """For a rank's own rows of a prefill, padded to `rows`."""
    request_ids = metadata.token_to_batch_idx
    per_row = [request_ids, batch.positions.flatten()[: request_ids.shape[0]].long()]
    if own_rows or request_ids.shape[0] != rows:
        per_row = [pad(own, (0, rows - len(own)), value=-1) for own in (x[own_rows or slice(None)] for x in per_row)]
    return Paging(_divide(metadata.token_slot_table[:, ::size], size), *per_row)


def blocks(logical_indices: Tensor) -> Tensor:
    """Undoes SGLang's expansion into tokens. A short row's tail becomes an incomplete block, which the op ignores."""
    return _divide(logical_indices[:, : 1 - BLOCK_SIZE : BLOCK_SIZE], BLOCK_SIZE)


def _divide(indices: Tensor, divisor: int) -> Tensor:
    return torch.floor_divide(indices, _constant(divisor, indices.device))


@cache
def _constant(value: int, device: torch.device) -> Tensor:
    """Torch would convert a Python number on every call."""
    return torch.tensor(value, dtype=torch.int32, device=device)


def pages(cache: Tensor, size: int) -> Tensor:
    """A view of [slots, heads, dim], [slots, 1, heads, dim] or [pages, page_size, heads, dim] in pages of `size`."""
    shape = cache.shape
    if len(shape) == 4 and shape[1] == size:
        return cache
    if len(shape) == 3 and shape[0] % size:
        cache = cache[: shape[0] // size * size]
    return cache.view(-1, size, shape[-2], shape[-1])


def fold(q: Tensor, kv_heads: int) -> Tensor:
    """[fragments, rows, heads, dim] as [rows, fragments * heads, dim], so that the fragments share one gather."""
    return q.unflatten(2, (kv_heads, -1)).permute(1, 2, 0, 3, 4).flatten(1, 3)


def unfold(out: Tensor, kv_heads: int, fragments: int) -> Tensor:
    """The result as [fragments * rows, heads, dim]."""
    return out.unflatten(1, (kv_heads, fragments, -1)).permute(2, 0, 1, 3, 4).flatten(2, 3).flatten(0, 1).contiguous()
