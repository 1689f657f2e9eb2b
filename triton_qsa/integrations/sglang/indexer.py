"""The wrappers around SGLang's indexer. They replace its scores and top-k together, and it expands the result."""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.batch_invariant_ops import is_batch_invariant_mode_enabled
from sglang.srt.layers.attention.qsa.kernel import expand_qsa_block_indices
from torch import Tensor

from triton_qsa.core.indexer.arguments import IndexerCall
from triton_qsa.integrations.sglang.policy import SGLANG
from triton_qsa.ops.select import select_blocks, select_paged_blocks


def _backend(q: Tensor, keys: Tensor, table: Tensor | None, per_row: Tensor, top_k: int) -> str | None:
    if not (q.shape[0] and SGLANG.can_select(q, keys, is_batch_invariant_mode_enabled())):
        return None
    return SGLANG.backend_for(IndexerCall(q, keys.squeeze(-2), table, per_row, per_row, top_k).case(), "selection")


def _expanded(indexer: Any, blocks: Tensor, positions: Tensor, lengths: Tensor) -> Any:
    return expand_qsa_block_indices(blocks, positions, lengths, indexer.compress_ratio, indexer.token_topk)


@torch.compiler.disable
def select_prefill(
    original: Callable[..., Tensor],
    indexer: Any,
    q: Tensor,
    compressed_keys: Tensor,
    row_starts: Tensor,
    row_ends: Tensor,
    query_positions: Tensor,
    sequence_lengths_for_rows: Tensor,
    max_row_keys: int | None = None,
    *,
    defer_expansion: bool = False,
) -> Any:
    scoring, rows = (q, compressed_keys, row_starts, row_ends), (query_positions, sequence_lengths_for_rows)
    if not (backend := _backend(q, compressed_keys, None, row_starts, indexer.block_topk)):
        return original(indexer, *scoring, *rows, max_row_keys, defer_expansion=defer_expansion)
    blocks = select_blocks(q, compressed_keys, row_starts.int(), row_ends.int(), indexer.block_topk, backend=backend)
    return blocks if defer_expansion else _expanded(indexer, blocks, *rows)


@torch.compiler.disable
def select_decode(
    original: Callable[..., Tensor],
    indexer: Any,
    q: Tensor,
    compressed_cache: Tensor,
    compressed_page_table: Tensor,
    compressed_lengths: Tensor,
    max_model_len: int,
    query_positions: Tensor,
    sequence_lengths: Tensor,
    defer_expansion: bool = False,
    rows_per_request: int = 1,
) -> Any:
    paged, rows = (compressed_cache, compressed_page_table, compressed_lengths), (query_positions, sequence_lengths)
    # SGLang pads the heads for its own kernel, and gives each draft row a line of the table. The last one's is whole.
    heads = q if q.shape[1] == indexer.index_n_heads else q[:, : indexer.index_n_heads]
    table = compressed_page_table
    table = table[rows_per_request - 1 :: rows_per_request] if rows_per_request > 1 else table
    if not (backend := _backend(heads, compressed_cache, table, compressed_lengths, indexer.block_topk)):
        return original(indexer, q, *paged, max_model_len, *rows, defer_expansion, rows_per_request)
    requests = torch.arange(q.shape[0], dtype=torch.int32, device=q.device)
    requests = requests // rows_per_request if rows_per_request > 1 else requests
    blocks = select_paged_blocks(
        heads, compressed_cache, table.int(), requests, compressed_lengths.int(), indexer.block_topk, backend=backend
    )
    return blocks if defer_expansion else _expanded(indexer, blocks, *rows)


def forward_npu(original: Callable[..., Tensor], indexer: Any, *args: Any, **kwargs: Any) -> Any:
    """In context-parallel prefill, the model passes a keyword that SGLang's method for an NPU doesn't take."""
    if "cp_global_rope_positions" in kwargs:
        return indexer._forward_impl(*args, **kwargs)
    return original(indexer, *args, **kwargs)
