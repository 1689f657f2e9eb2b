"""CANN 9.3's ops as vLLM-Ascend calls them: the union form of its block attention, and LightningIndexerV2.

Both take each request's rows as the last tokens of its context, and need pages of their own size.
"""

from collections.abc import Callable
from importlib import import_module
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from triton_qsa.backends import gbsa
from triton_qsa.bench.workloads import Batch, runs
from triton_qsa.core.attention.paths import CANN_PAGE_SIZE, PAGED_MODULE, PAGED_PACKAGE
from triton_qsa.core.sizes import BLOCK_SIZE

UNION_ROWS, UNION_GROUP = 8, 16  # Rows in a union, and the most query heads to a KV head.
INDEX_DIM = 128


class Requests(NamedTuple):
    """On the host."""

    lines: list[int]  # Of the page table.
    bounds: Tensor  # Of their rows.
    lengths: Tensor


def _requests(request_ids: Tensor, positions: Tensor) -> Requests:
    rows, lines, lengths = zip(*runs(request_ids, positions), strict=True)
    bounds = torch.tensor([0, *accumulate(own.stop - own.start for own in rows)])
    return Requests(list(lines), bounds, torch.tensor(lengths, dtype=torch.int32))


def _joined_pages(table: Tensor, factor: int, *caches: Tensor) -> tuple[Tensor, ...]:
    """The table, and copies of the caches, with each `factor` pages of a request as one. They stay in no order."""
    groups = torch.nn.functional.pad(table.clamp(min=0), (0, -table.shape[1] % factor)).view(-1, factor)
    distinct, joined = groups.cpu().unique(dim=0, return_inverse=True)
    copies = (cache[distinct.to(table.device)].flatten(1, 2) for cache in caches)
    return joined.view(len(table), -1).to(table.device, torch.int32), *copies


def union_attention(batch: Batch) -> Callable[[], Tensor]:
    make_unions, (rows, q_heads, dim) = import_module("cann_ops_nn").union_sparse_gen, batch.q.shape
    import_module(PAGED_MODULE)
    if q_heads > UNION_GROUP * batch.k_cache.shape[2]:
        raise ValueError(f"it takes up to {UNION_GROUP} query heads to a KV head")
    lines, bounds, lengths = _requests(batch.request_ids, batch.positions)
    table, k, v = _joined_pages(batch.page_table, CANN_PAGE_SIZE // batch.k_cache.shape[1], *batch[1:3])
    blocks, table = batch.block_indices.int()[None], table[lines]
    counts = blocks.new_full((1, rows), blocks.shape[2])  # It skips negative blocks.
    options: dict[str, Any] = dict(cu_seqlens_q=bounds.to(table.device), seqused_kv=lengths.to(table.device))
    options |= dict(rows_in_block=UNION_ROWS, longest_q=int(bounds.diff().max()), mask_mode=3, residual_block_mode=0)

    def call() -> Tensor:
        unions, sizes, mask = make_unions(
            blocks, counts, cu_sqlen_q=bounds, seq_used_kv=lengths, max_q_seqlen=-1, max_kv_seqlen=-1,
            block_shape=(1, BLOCK_SIZE), union_size=UNION_ROWS, mask_type=1, residual_block_mode=1,
            is_input_idx_sorted=False,
        )  # fmt: skip
        return gbsa.run_op(batch.q, k, v, unions, sizes, table, dim**-0.5, mask=mask, **options)[0]

    return call


def lightning_indexer(
    q: Tensor, cache: Tensor, table: Tensor, request_ids: Tensor, positions: Tensor, top_k: int
) -> Callable[[], Tensor]:
    import_module(PAGED_PACKAGE)  # That registers the ops.
    ops, (rows, heads, dim) = getattr(torch.ops, PAGED_PACKAGE), q.shape
    if dim != INDEX_DIM:
        raise ValueError(f"it takes a head dimension of {INDEX_DIM} only")
    lines, bounds, lengths = _requests(request_ids, positions)
    table, keys = _joined_pages(table, CANN_PAGE_SIZE // BLOCK_SIZE // cache.shape[1], cache)
    table, lengths, weights = table[lines], lengths.to(q.device), q.new_ones(rows, heads, dtype=torch.float32)
    shared = dict(cu_seqlens_q=bounds.to(lengths), seqused_k=lengths // BLOCK_SIZE, cmp_residual_k=lengths % BLOCK_SIZE)
    options = dict(shared, layout_q="TND", layout_k="PA_BBND", mask_mode=3, cmp_ratio=BLOCK_SIZE)
    # A server makes the schedule once for all its layers, so it isn't timed.
    schedule = ops.lightning_indexer_metadata(heads, 1, dim, top_k, batch_size=len(lines), **options)
    options |= dict(block_table=table, metadata=schedule, return_value=0)
    return lambda: ops.lightning_indexer(q, keys, weights, top_k, **options)[0][:, 0]
