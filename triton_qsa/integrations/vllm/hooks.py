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
from typing import Any, NamedTuple

from msgspec.structs import replace
from torch import Tensor

from triton_qsa.backends import gbsa
from triton_qsa.core import machine
from triton_qsa.core.attention.arguments import describe
from triton_qsa.core.sizes import row_width
from triton_qsa.integrations.serving import startup
from triton_qsa.integrations.serving.decisions import Decisions
from triton_qsa.integrations.serving.recorder import Recorder
from triton_qsa.integrations.serving.switches import Switches
from triton_qsa.integrations.vllm.draft import TAIL, SelectedPositions
from triton_qsa.integrations.vllm.indexer import Selector
from triton_qsa.integrations.vllm.policy import VLLM
from triton_qsa.ops.attention import block_sparse_attention

Original = Callable[..., Tensor]


class Plan(NamedTuple):
    """How we serve attention of some sizes."""

    backend: str
    heads_first: bool  # The layout of the caches.
    selected_positions: SelectedPositions
    views: dict[int, tuple[Tensor, Tensor]]  # The blocks and the tails of each layer's selection, by its address.


_layer: ContextVar[Any] = ContextVar("layer", default=None)


class Hooks:
    def __init__(self, switches: Switches, their_gbsa: Any, their_indexer: Any, batch_invariant: bool) -> None:
        self._switches, self._gbsa, self._indexer = switches, their_gbsa, their_indexer
        self._invariant, self._selector = batch_invariant, Selector()
        self._plans = Decisions[Plan | None]()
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
            if self._attend("prefill", _layer.get(), *pool, q, compact, requests, positions, out):
                return output
        arguments = query, key_cache, value_cache, compact_indices, block_table, *by_row, seq_lens, output
        return original(*arguments, request_plan)

    def decode(
        self, original: Original, query: Tensor, key_cache: Tensor, value_cache: Tensor, compact_indices: Tensor,
        block_table: Tensor, token_to_req: Tensor, logical_positions: Tensor, seq_lens: Tensor, output: Tensor,
        *args: Any, **kwargs: Any,
    ) -> Tensor:  # fmt: skip
        # Only HiSparse calls from outside the layer. In its decode, each row has a line of the table.
        part = "prefill" if (layer := _layer.get()) is None and query.shape[0] > block_table.shape[0] else "decode"
        if self._attend(
            part, layer, key_cache, value_cache, block_table, query, compact_indices, token_to_req, logical_positions,
            output,
        ):  # fmt: skip
            return output
        by_row = token_to_req, logical_positions
        arguments = query, key_cache, value_cache, compact_indices, block_table, *by_row, seq_lens, output
        return original(*arguments, *args, **kwargs)

    def _attend(
        self, part: str, layer: Any, k: Tensor, v: Tensor, table: Tensor,
        q: Tensor, compact: Tensor, requests: Tensor, positions: Tensor, output: Tensor,
    ) -> bool:  # fmt: skip
        """Returns whether it has written the output."""
        key = part, q.shape, q.dtype, k.shape, k.dtype, compact.shape, table.shape
        try:
            plan = self._plans[key]
        except KeyError:
            plan = self._plan(part, q, k, v, table, compact.shape[1] - TAIL)
            if not machine.capturing(q.device):  # Its tensors would belong to that graph.
                self._plans.keep(key, plan)
        if not plan:
            return False
        backend, heads_first, selected_positions, views = plan
        if heads_first:
            k, v = k.transpose(1, 2), v.transpose(1, 2)
        # A view keeps its memory, so no other tensor can come to this address. Only a layer's buffer is worth keeping.
        if not (split := views.get(address := compact.data_ptr())):
            split = compact[:, :-TAIL], compact[:, -TAIL:]
            if layer is not None and part == "decode":
                views[address] = split
        blocks, tails = split
        if layer is None or layer.indexer.skip_topk:
            positions = selected_positions.of(tails, positions)
        op: Any = block_sparse_attention
        output.copy_(op(q, k, v, blocks, table, requests, positions, backend=backend, batch_invariant=self._invariant))
        return True

    def _plan(self, part: str, q: Tensor, k: Tensor, v: Tensor, table: Tensor, top_k: int) -> Plan | None:
        if not (VLLM.can_attend(q, k) and self._switches.swaps(part, self._invariant)):
            return None
        if heads_first := self._gbsa.resolve_qsa_kv_layout(k)[1] == gbsa.HEADS_FIRST:
            k, v = k.transpose(1, 2), v.transpose(1, 2)
        case = describe(q, k, v, row_width(top_k), table, self._invariant)
        case = replace(case, capturing=part == "decode")  # Whoever serves a capture must serve its warm-up too.
        # vLLM-Ascend uses the union op, which `tune` times, for prefill only.
        backend = VLLM.backend_for(case, part, as_timed=part == "prefill")
        return Plan(backend, heads_first, SelectedPositions(len(q), q.device), {}) if backend else None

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
