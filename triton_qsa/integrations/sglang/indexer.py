"""The wrappers around SGLang's indexer. They replace its scores and top-k together, and it expands the result."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from sglang.srt.batch_invariant_ops import is_batch_invariant_mode_enabled
from sglang.srt.layers.attention.qsa.kernel import expand_qsa_block_indices
from torch import Tensor

from triton_qsa.backends import TORCH
from triton_qsa.core import machine
from triton_qsa.core.indexer.arguments import IndexerCall
from triton_qsa.core.indexer.op import INDEXER
from triton_qsa.dispatch import choice
from triton_qsa.integrations.serving.decisions import Decisions
from triton_qsa.integrations.serving.policy import ops_take
from triton_qsa.integrations.sglang.policy import SGLANG, sglang_selects
from triton_qsa.ops import compute
from triton_qsa.ops.select import select_blocks, select_paged_blocks

Op = Callable[..., Tensor]  # It takes the op's tensors, and then `top_k`.


def _choose(q: Tensor, keys: Tensor, table: Tensor | None, per_row: Tensor, top_k: int, invariant: bool) -> Op | None:
    able = sglang_selects(q, keys)
    if not (able or ops_take(q, keys)):
        SGLANG.resorts("the selection", f"the index keys are {keys.dtype}, and the queries are {q.dtype}")
        return _in_any_dtype
    if not q.shape[0] or (able and (choice.lacking(INDEXER) or not SGLANG.can_select(q, keys, invariant))):
        return None
    backend: str | None
    if invariant:
        backend = SGLANG.resorts("the selection", "batch-invariant mode needs one backend for batches of every size")
    else:
        case = IndexerCall(q, keys.squeeze(-2), table, per_row, per_row, top_k).case()
        backend = SGLANG.backend_for(case, "selection", able=able)
    op: Op = select_blocks if table is None else select_paged_blocks
    return partial(op, backend=backend) if backend else None


def _in_any_dtype(q: Tensor, keys: Tensor, *rest: Any) -> Tensor:
    """The torch backend computes in fp32, so it takes dtypes that the public ops refuse."""
    *table, firsts, lasts, top_k = rest
    return compute.select(q, keys, table[0] if table else None, firsts, lasts, top_k, TORCH)


def _expanded(indexer: Any, blocks: Tensor, positions: Tensor, lengths: Tensor) -> Any:
    return expand_qsa_block_indices(blocks, positions, lengths, indexer.compress_ratio, indexer.token_topk)


class Selector:
    def __init__(self) -> None:
        self._ops = Decisions[Op | None]()
        self._requests: dict[tuple[int, int, torch.device], Tensor] = {}  # A graph may hold one, so none is dropped.

    def _op(self, q: Tensor, keys: Tensor, table: Tensor | None, per_row: Tensor, top_k: int) -> Op | None:
        invariant = is_batch_invariant_mode_enabled()
        key = q.shape, q.dtype, keys.shape, keys.dtype, table is None or table.shape, top_k, invariant
        try:
            return self._ops[key]
        except KeyError:
            return self._ops.keep(key, _choose(q, keys, table, per_row, top_k, invariant))

    def _new_requests(self, rows: int, rows_per_request: int, device: torch.device) -> Tensor:
        """Each row's line of the page table. A tensor that a capture makes has no values outside that graph."""
        requests = torch.arange(rows, dtype=torch.int32, device=device) // rows_per_request
        if not machine.capturing(device):
            self._requests[rows, rows_per_request, device] = requests
        return requests

    @torch.compiler.disable
    def select_prefill(
        self,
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
        if not (op := self._op(q, compressed_keys, None, row_starts, indexer.block_topk)):
            return original(indexer, *scoring, *rows, max_row_keys, defer_expansion=defer_expansion)
        blocks = op(q, compressed_keys, row_starts.int(), row_ends.int(), indexer.block_topk)
        return blocks if defer_expansion else _expanded(indexer, blocks, *rows)

    @torch.compiler.disable
    def select_decode(
        self,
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
        # SGLang pads the heads for its own kernel, and gives each draft row a line of the table. The last is whole.
        (rows, padded, dim), heads, table = q.shape, indexer.index_n_heads, compressed_page_table
        own_q = q if padded == heads else q.as_strided((rows, heads, dim), q.stride())  # Slicing is far slower.
        table = table[rows_per_request - 1 :: rows_per_request] if rows_per_request > 1 else table
        if not (op := self._op(own_q, compressed_cache, table, compressed_lengths, indexer.block_topk)):
            paged = compressed_cache, compressed_page_table, compressed_lengths, max_model_len
            return original(indexer, q, *paged, query_positions, sequence_lengths, defer_expansion, rows_per_request)
        if (requests := self._requests.get(sizes := (rows, rows_per_request, q.device))) is None:
            requests = self._new_requests(*sizes)
        blocks = op(own_q, compressed_cache, table.int(), requests, compressed_lengths.int(), indexer.block_topk)
        return blocks if defer_expansion else _expanded(indexer, blocks, query_positions, sequence_lengths)


def forward_npu(original: Callable[..., Tensor], indexer: Any, *args: Any, **kwargs: Any) -> Any:
    """In context-parallel prefill, the model passes a keyword that SGLang's method for an NPU doesn't take."""
    if "cp_global_rope_positions" in kwargs:
        return indexer._forward_impl(*args, **kwargs)
    return original(indexer, *args, **kwargs)
