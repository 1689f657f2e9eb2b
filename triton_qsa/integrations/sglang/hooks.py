"""The wrappers around SGLang's QSA backend.

SGLang still stores K and V, exchanges rows between ranks and pads the result. In prefill, `extend` notes what it knows
of a layer's call, and the hooks inside that call replace only the step from logical indices to the attention's output:

    _forward_extend                         extend
      _logical_to_physical                  Prefill.blocks_for_slots, only while that call lasts
      the NPU's or the CPU's attention      attention
      _forward_extend_cp                    zigzag, which notes that the prefill is context-parallel
      a CUDA prefill kernel                 cuda_prefill. Context-parallel prefill calls one on any device

Any other call of `attention` is from decode, verify or draft. It needs no note, which keeps those layers cheap.
"""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from sglang.srt.batch_invariant_ops import is_batch_invariant_mode_enabled
from sglang.srt.runtime_context import get_parallel
from torch import Tensor
from torch.nn.functional import pad

from triton_qsa.core import machine
from triton_qsa.core.attention.op import rank_heads
from triton_qsa.integrations.serving import startup
from triton_qsa.integrations.serving.recorder import Recorder
from triton_qsa.integrations.serving.switches import Switches
from triton_qsa.integrations.sglang import layouts
from triton_qsa.integrations.sglang.attention import Attention, Terms
from triton_qsa.integrations.sglang.policy import NATIVE_BACKEND, SGLANG, odd_blocks, undescribed

Original = Callable[..., Tensor]


@dataclass(slots=True)
class Prefill:
    """One layer's call."""

    terms: Terms | None  # None if this prefill wasn't asked of us.
    sglang: Any  # Its QwenSparseAttnBackend.
    layer: Any
    batch: Any
    logical_indices: Tensor
    stores_kv: bool
    own_rows: slice | None = None  # Under tensor parallelism, a rank gets some of the rows.
    build_slots: Callable[[], Tensor] | None = None  # Set while SGLang holds blocks in their place.
    reached: bool = False

    def blocks_for_slots(self, logical_indices: Tensor, metadata: Any, row_slice: slice | None = None) -> Tensor:
        self.own_rows = row_slice
        self.build_slots = partial(type(self.sglang)._logical_to_physical, logical_indices, metadata, row_slice)
        return layouts.blocks(logical_indices)


_prefill: ContextVar[Prefill | None] = ContextVar("prefill", default=None)


def _current() -> Prefill | None:
    return None if torch.compiler.is_compiling() else _prefill.get()  # Reading it would break SGLang's graph.


class Hooks:
    def __init__(self, switches: Switches, native_prefill: bool) -> None:
        self._switches, self._native_prefill = switches, native_prefill and "prefill" not in switches.parts
        self._recorder = switches.record and Recorder(switches.record)
        self._attention = Attention()
        self._decode: dict[bool, Terms] = {}  # Outside batch-invariant mode and in it, where decode is ours.
        self._last_paging: tuple[Any, int, layouts.Paging] | None = None  # With its metadata and its rows.

    def start(self, original: Callable[..., None], sglang: Any, runner: Any = None) -> None:
        """SGLang creates its attention backend before any graph capture or request."""
        original(sglang, runner)
        device = machine.default_device() if sglang.device not in (None, "cpu") else torch.device("cpu")
        native = [f"plain EXTEND (backend {NATIVE_BACKEND})"] * self._native_prefill
        startup.announce(SGLANG, self._switches.parts, device, *native)
        for invariant in False, True:
            if self._switches.swaps("decode", invariant):  # Whoever serves a capture must serve its warm-up too.
                self._decode[invariant] = Terms("decode", invariant, in_graph=True, misfit=odd_blocks(sglang))
        if device.type == "cuda" and is_batch_invariant_mode_enabled() in self._decode:
            SGLANG.stays("decode", "it has its own kernels for each GPU, which the plugin doesn't swap")
        if not (profile := sglang.qsa_profile):
            return
        if self._switches.attention:
            model, ranks = runner.model_config, get_parallel().attn_tp_size
            for heads in rank_heads(model.num_attention_heads, model.get_total_num_kv_heads(), ranks):
                startup.warm_attention(heads, model.head_dim, model.dtype, device)
        if "indexer" in self._switches.parts:
            startup.warm_indexer(profile.n_heads, profile.head_dim, profile.block_topk, device)

    def extend(
        self,
        original: Original,
        sglang: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        layer: Any,
        forward_batch: Any,
        save_kv_cache: bool = True,
        topk_indices: Any = None,
        **kwargs: Any,
    ) -> Tensor:
        arguments = sglang, q, k, v, layer, forward_batch, save_kv_cache, topk_indices
        if not forward_batch.forward_mode.is_extend_or_draft_extend_or_mixed():  # Verify and draft come this way too.
            return original(*arguments, **kwargs)
        prefill = Prefill(None, sglang, layer, forward_batch, topk_indices, save_kv_cache)
        return self._run_prefill(prefill, partial(original, *arguments, **kwargs))

    @torch.compiler.disable  # Dynamo can't trace dispatch, whose caches it ignores.
    def _run_prefill(self, prefill: Prefill, call: Callable[[], Tensor]) -> Tensor:
        sglang, terms = prefill.sglang, self._terms(prefill)
        # The two ops put a short row's tail in different steps, so batch invariance needs one op for every mode.
        if terms and not (terms.batch_invariant or terms.misfit):
            sglang._logical_to_physical = prefill.blocks_for_slots
        prefill.terms, token = terms, _prefill.set(prefill)
        try:
            out = call()
        finally:
            _prefill.reset(token)
            vars(sglang).pop("_logical_to_physical", None)
        if prefill.build_slots:
            raise RuntimeError("this SGLang passes its slots to a kernel that triton-qsa's plugin doesn't know")
        if terms and not prefill.reached:
            SGLANG.stays("prefill", "it took a path that the plugin doesn't swap")
        return out

    def _terms(self, prefill: Prefill) -> Terms | None:
        sglang, invariant = prefill.sglang, is_batch_invariant_mode_enabled()
        ours = self._switches.swaps("prefill", invariant)
        if not (ours or (self._native_prefill and prefill.batch.forward_mode.name == "EXTEND")):
            return None
        metadata = sglang._resolve_metadata(prefill.batch)
        in_graph = metadata.is_cuda_graph or machine.capturing(metadata.sequence_lengths.device)
        return Terms("prefill", invariant, in_graph, not ours, undescribed(sglang, prefill.layer) or odd_blocks(sglang))

    def zigzag(self, original: Original, *args: Any, **kwargs: Any) -> Tensor:
        if (prefill := _current()) and prefill.terms:
            prefill.terms = prefill.terms._replace(zigzag=True)
        return original(*args, **kwargs)

    def attention(
        self,
        original: Original,
        q: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        token_slots: Tensor,
        softmax_scale: float | None = None,
    ) -> Tensor:
        if (decode := self._decode.get(is_batch_invariant_mode_enabled())) or _current():
            return self._attend(original, decode, q, k_cache, v_cache, token_slots, softmax_scale)
        return original(q, k_cache, v_cache, token_slots, softmax_scale)

    @torch.compiler.disable
    def _attend(
        self, original: Original, terms: Terms | None, q: Tensor, k: Tensor, v: Tensor, indices: Tensor,
        scale: float | None,
    ) -> Tensor:  # fmt: skip
        """`terms` are decode's."""
        if prefill := _prefill.get():
            terms, prefill.reached, build_slots, prefill.build_slots = prefill.terms, True, prefill.build_slots, None
            if terms and build_slots:
                if (out := self._attend_blocks(prefill, terms, q, k, v, indices, scale)) is not None:
                    return out
                slots = build_slots()
                return original(q, k, v, pad(slots, (0, 0, 0, len(indices) - len(slots)), value=-1), scale)
        out = self._attention.run(terms, q, k, v, indices, scale) if terms else None
        return original(q, k, v, indices, scale) if out is None else out

    def cuda_prefill(self, original: Original, q: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if (prefill := _current()) and (terms := prefill.terms):
            prefill.reached, sglang, layer = True, prefill.sglang, prefill.layer
            # Unlike SGLang's other kernels, these may take K and V from the layer.
            if reason := undescribed(sglang, layer) if prefill.stores_kv else "the new K and V aren't in the pool":
                SGLANG.stays("attention", reason)
            else:
                pool, tokens = sglang.token_to_kv_pool.layer_router.read(layer.layer_id), prefill.logical_indices
                blocks = tokens[: len(q)] if terms.misfit else layouts.blocks(tokens[: len(q)])
                out = self._attend_blocks(prefill, terms, q, pool.key(), pool.value(), blocks, layer.scaling)
                if out is not None:
                    return out
        return original(q, *args, **kwargs)

    def _attend_blocks(
        self, prefill: Prefill, terms: Terms, q: Tensor, k: Tensor, v: Tensor, blocks: Tensor, scale: float | None
    ) -> Tensor | None:
        """Returns None to leave the call to SGLang."""
        size = layouts.page_size(prefill.sglang.token_to_kv_pool)
        paging = self._paging(prefill, terms.zigzag, size, q.shape[-3])
        if self._recorder and prefill.batch.rids and not terms.misfit:  # A graph's dummy batch has no requests.
            table, requests, positions = paging
            self._recorder.offer(blocks, requests, positions, table.shape[1] * size, prefill.layer.layer_id)
        return self._attention.run(terms, q, layouts.pages(k, size), layouts.pages(v, size), blocks, scale, paging)

    def _paging(self, prefill: Prefill, zigzag: bool, size: int, rows: int) -> layouts.Paging:
        """The first layer makes it for the rest. Prefill's metadata is new for each pass, and never changes."""
        metadata, last = prefill.sglang._resolve_metadata(prefill.batch), self._last_paging
        if last and last[0] is metadata and last[1] == rows:
            return last[2]
        if zigzag:
            paging = layouts.zigzag_paging(metadata, prefill.batch, size, rows)
        else:
            paging = layouts.paging(metadata, prefill.batch, size, prefill.own_rows, rows)
        self._last_paging = metadata, rows, paging
        return paging
