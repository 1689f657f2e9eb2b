"""The wrappers around vLLM-Ascend's QSA layer. It still projects, stores K and V, and packs the selection.

    AscendQwen4ExpQSAAttention.__init__     start
    qsa_select_paged_tokens_lightning_v2    select
    AscendQSAImpl.forward                   forward, which notes the layer for the next two
      dispatch_qsa_attention                prefill, for any batch that has some
      qsa_gbsa_attention                    decode, for verify and draft too. A quantised cache's prefill may come here

Each names its parameters as the function that it wraps does, as callers may pass any of them by keyword.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor

from triton_qsa.backends import gbsa
from triton_qsa.core import machine
from triton_qsa.core.attention.arguments import describe
from triton_qsa.core.sizes import BLOCK_SIZE, row_width
from triton_qsa.integrations.serving import startup
from triton_qsa.integrations.serving.recorder import Recorder
from triton_qsa.integrations.serving.switches import Switches
from triton_qsa.integrations.vllm.indexer import Selector
from triton_qsa.integrations.vllm.policy import VLLM
from triton_qsa.ops.attention import block_sparse_attention

TAIL = BLOCK_SIZE - 1  # A row of the compact indices has its blocks, and then so many tokens. Both are padded with -1.

Original = Callable[..., Tensor]

_layer: ContextVar[Any] = ContextVar("layer", default=None)


def _selected_positions(compact: Tensor, positions: Tensor) -> Tensor:
    """The last token that each row attends to. In MTP's draft steps, the selection stays while positions advance.

    That token ends the selection's tail. With no tail, it ends the last complete block.
    """
    last = compact[:, -TAIL:].amax(1)
    return torch.where(last < 0, (positions - TAIL) | TAIL, last).minimum(positions).long()


class Hooks:
    def __init__(self, switches: Switches, their_gbsa: Any, their_indexer: Any, batch_invariant: bool) -> None:
        self._switches, self._gbsa, self._indexer = switches, their_gbsa, their_indexer
        self._invariant, self._selector = batch_invariant, Selector()
        self._decided: tuple[Any, Any] = None, None  # The last call's sizes, and its backend.
        self._recorder = switches.record and Recorder(switches.record)

    def start(self, original: Callable[..., None], layer: Any, *, vllm_config: Any, **options: Any) -> None:
        original(layer, vllm_config=vllm_config, **options)
        device, indexer = machine.default_device(), layer.indexer
        startup.announce(VLLM, self._switches.parts, device)
        if self._switches.attention:
            heads = layer.num_heads, layer.num_kv_heads
            startup.warm_attention(heads, layer.head_dim, vllm_config.model_config.dtype, device)
        if "indexer" in self._switches.parts:
            top_k = indexer.token_topk // indexer.compress_ratio
            startup.warm_indexer(indexer.index_n_heads, indexer.index_head_dim, top_k, device)

    def forward(self, original: Original, impl: Any, layer: Any, *args: Any, **kwargs: Any) -> Tensor:
        token = _layer.set(layer)
        try:
            return original(impl, layer, *args, **kwargs)
        finally:
            _layer.reset(token)

    def prefill(
        self, original: Original, query: Tensor, key_cache: Tensor, value_cache: Tensor, compact_indices: Tensor,
        block_table: Tensor, token_to_req: Tensor, logical_positions: Tensor, seq_lens: Tensor, output: Tensor,
        request_plan: Any,
    ) -> Tensor:  # fmt: skip
        pool, by_row = (key_cache, value_cache, block_table), (token_to_req, logical_positions)
        if request_plan:
            rows = slice(request_plan[0].query_start, request_plan[-1].query_end)  # Any others are padding.
            q, compact, requests, positions, out = (x[rows] for x in (query, compact_indices, *by_row, output))
            if self._recorder and "prefill" in self._switches.parts and (layer := _layer.get()):
                longest = max(int(batch.seq_lens_cpu.max()) for batch in request_plan.prepared_union_batches)
                self._recorder.offer(compact[:, :-TAIL], requests, positions, longest, layer.indexer.layer_id)
            if self._attend("prefill", *pool, q, compact, requests, positions, out):
                return output
        arguments = query, key_cache, value_cache, compact_indices, block_table, *by_row, seq_lens, output
        return original(*arguments, request_plan)

    def decode(
        self, original: Original, query: Tensor, key_cache: Tensor, value_cache: Tensor, compact_indices: Tensor,
        block_table: Tensor, token_to_req: Tensor, logical_positions: Tensor, seq_lens: Tensor, output: Tensor,
        *args: Any, **kwargs: Any,
    ) -> Tensor:  # fmt: skip
        pool, by_row = (key_cache, value_cache, block_table), (token_to_req, logical_positions)
        # Only HiSparse calls from outside the layer. In its decode, each row has a line of the table.
        part = "prefill" if _layer.get() is None and query.shape[0] > block_table.shape[0] else "decode"
        if self._attend(part, *pool, query, compact_indices, *by_row, output):
            return output
        arguments = query, key_cache, value_cache, compact_indices, block_table, *by_row, seq_lens, output
        return original(*arguments, *args, **kwargs)

    def _attend(
        self, part: str, k: Tensor, v: Tensor, table: Tensor,
        q: Tensor, compact: Tensor, requests: Tensor, positions: Tensor, output: Tensor,
    ) -> bool:  # fmt: skip
        """Returns whether it has written the output."""
        if not (VLLM.can_attend(q, k) and self._switches.swaps(part, self._invariant)):
            return False
        if self._gbsa.resolve_qsa_kv_layout(k)[1] == gbsa.HEADS_FIRST:
            k, v = k.transpose(1, 2), v.transpose(1, 2)
        sizes = part, q.shape, k.shape, q.dtype, compact.shape, table.shape
        if sizes != self._decided[0]:  # The first layer decides for the rest.
            case = describe(q, k, v, row_width(compact.shape[1] - TAIL), table, self._invariant)
            case = replace(case, capturing=part == "decode")  # Whoever serves a capture must serve its warm-up too.
            # vLLM-Ascend uses the union op, which `tune` times, for prefill only.
            self._decided = sizes, VLLM.backend_for(case, part, as_timed=part == "prefill")
        if not (backend := self._decided[1]):
            return False
        if (layer := _layer.get()) is None or layer.indexer.skip_topk:
            positions = _selected_positions(compact, positions)
        selection = compact[:, :-TAIL], table, requests, positions
        op: Any = block_sparse_attention
        output.copy_(op(q, k, v, *selection, backend=backend, batch_invariant=self._invariant))
        return True

    def select(
        self, original: Original, query: Tensor, compressed_key_cache: Any, attn_metadata: Any, token_topk: int,
        compress_ratio: int, out: Tensor | None = None, **options: Any,
    ) -> Tensor:  # fmt: skip
        keys = compressed_key_cache[0] if isinstance(compressed_key_cache, tuple) else compressed_key_cache
        rows, batch = query.shape[0], None
        if not self._indexer.use_qsa_hotpath():
            VLLM.stays("the selection", "on this device it keeps the selection in another layout")
        elif rows and VLLM.can_select(query, keys, self._invariant):
            batch = self._selector.batch(query, keys, attn_metadata, token_topk // compress_ratio, compress_ratio)
        if not (batch and batch.backend):
            return original(query, compressed_key_cache, attn_metadata, token_topk, compress_ratio, out, **options)

        # vLLM-Ascend adds each row's tail. In the same kernel, it stores the layer's new K and V.
        stores = {name.removeprefix("main_"): x for name, x in options.items() if name.startswith("main_")}
        by_row = batch.positions, attn_metadata.seq_lens, batch.requests
        own = out if out is None or out.shape[0] == rows else out[:rows]
        pack = self._indexer.pack_qsa_group_indices_npu
        packed: Tensor = pack(batch.select(query, keys), *by_row, compress_ratio, token_topk, own, **stores)
        return packed if out is None else out
