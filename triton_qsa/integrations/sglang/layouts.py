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
    """A power of two, which the kernels divide by fastest. A page of the pool is a run of such pages."""
    return int(pool.page_size & -pool.page_size)


def paging(metadata: Any, batch: Any, size: int, own_rows: slice | None, rows: int) -> Paging:
    """For a rank's own rows of a prefill, padded to `rows`."""
    request_ids = metadata.token_to_batch_idx
    per_row = [request_ids, batch.positions.flatten()[: request_ids.shape[0]].long()]
    if own_rows or request_ids.shape[0] != rows:
        per_row = [pad(own, (0, rows - len(own)), value=-1) for own in (x[own_rows or slice(None)] for x in per_row)]
    return Paging(_page_table(metadata, size), *per_row)


def zigzag_paging(metadata: Any, batch: Any, size: int, rows: int) -> Paging:
    """Under context parallelism, a rank has an early run of each request's rows, and then a late run of each."""
    runs = batch.attn_cp_metadata
    ends, row = runs.cu_seqlens_q_combined_tensor[1:], torch.arange(rows, device=runs.kv_len_combined_tensor.device)
    run = (row[:, None] >= ends).sum(1)
    return Paging(_page_table(metadata, size), (run % runs.bs).int(), row + (runs.kv_len_combined_tensor - ends)[run])


def _page_table(metadata: Any, size: int) -> Tensor:
    return _divide(metadata.token_slot_table[:, ::size], size)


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


def fold(q: Tensor, k_cache: Tensor) -> Tensor:
    """[fragments, rows, heads, dim] as [rows, fragments * heads, dim], so that the fragments share one gather."""
    return q if q.ndim == 3 else q.unflatten(2, (k_cache.shape[-2], -1)).permute(1, 2, 0, 3, 4).flatten(1, 3)


def unfold(out: Tensor, q: Tensor, k_cache: Tensor) -> Tensor:
    """The result of a `q` that had fragments, as [fragments * rows, heads, dim]."""
    if q.ndim == 3:
        return out
    out = out.unflatten(1, (k_cache.shape[-2], len(q), -1))
    return out.permute(2, 0, 1, 3, 4).flatten(2, 3).flatten(0, 1).contiguous()
