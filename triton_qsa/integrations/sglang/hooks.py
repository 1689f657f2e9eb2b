"""The wrappers around SGLang's QSA backend.

SGLang still stores K and V, exchanges rows between ranks and pads the result. `forward` notes what it knows of a
layer's call, and the hooks inside that call replace only the step from logical indices to the attention's output:

    _forward_extend, _forward_decode        forward
      _logical_to_physical                  physical_slots, which in prefill gives logical blocks instead
      the NPU's or the CPU's attention      attention
      _forward_extend_cp                    zigzag, which notes that the prefill is context-parallel
      a CUDA prefill kernel                 cuda_prefill. Context-parallel prefill calls one on any device
"""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace
from sglang.srt.batch_invariant_ops import is_batch_invariant_mode_enabled
from sglang.srt.runtime_context import get_parallel
from torch import Tensor

from triton_qsa.backends import BACKENDS
from triton_qsa.core import machine
from triton_qsa.core.attention.arguments import describe
from triton_qsa.core.attention.op import rank_heads
from triton_qsa.core.op import Case
from triton_qsa.integrations.serving import startup
from triton_qsa.integrations.serving.recorder import Recorder
from triton_qsa.integrations.serving.switches import Switches
from triton_qsa.integrations.sglang import layouts
from triton_qsa.integrations.sglang.policy import NATIVE_BACKEND, SGLANG, sglang_takes, unservable
from triton_qsa.ops.attention import block_sparse_attention, sparse_attention

Original = Callable[..., Tensor]


@dataclass(slots=True)
class Forward:
    """One layer's call."""

    sglang: Any  # Its QwenSparseAttnBackend.
    layer: Any
    batch: Any
    logical_indices: Tensor
    part: str
    native: bool  # Whether only SGLang's switch for native prefill asks for it.
    batch_invariant: bool
    stores_kv: bool
    own_rows: slice | None = None  # Under tensor parallelism, a rank gets some of the rows.
    build_slots: Callable[[], Tensor] | None = None  # Set while SGLang holds blocks in their place.
    zigzag: bool = False
    reached: bool = False


class Pass(NamedTuple):
    """What the layers of a forward pass share. Prefill's metadata is new for each pass, and never changes."""

    metadata: Any
    sizes: tuple[Any, ...]
    paging: layouts.Paging | None
    backend: str | None


_forward: ContextVar[Forward | None] = ContextVar("forward", default=None)


def _current() -> Forward | None:
    return None if torch.compiler.is_compiling() else _forward.get()  # Reading it would break SGLang's graph.


@torch.compiler.disable  # Dynamo can't trace dispatch, whose caches it ignores.
def _swapped(call: Callable[[], Tensor], forward: Forward) -> Tensor:
    if reason := unservable(forward.sglang, forward.layer):
        SGLANG.stays("attention", reason)
        return call()
    token = _forward.set(forward)
    try:
        out = call()
    finally:
        _forward.reset(token)
    if forward.build_slots:
        raise RuntimeError("this SGLang passes its slots to a kernel that triton-qsa's plugin doesn't know")
    if not forward.reached:
        SGLANG.stays(forward.part, "it took a path that the plugin doesn't swap, as decode does on a GPU")
    return out


def _backend_for(forward: Forward, case: Case, q: Tensor, k_cache: Tensor) -> str | None:
    if not forward.native:  # SGLang would run each of q's fragments on its own.
        return SGLANG.backend_for(
            case, forward.part, able=sglang_takes(q, k_cache, forward.zigzag), as_timed=q.ndim == 3
        )
    if reason := BACKENDS[NATIVE_BACKEND].decline(case):
        SGLANG.stays(f"some prefill with {case.shape}", reason)
    return None if reason else NATIVE_BACKEND


class Hooks:
    def __init__(self, switches: Switches, native_prefill: bool) -> None:
        self._switches, self._native_prefill = switches, native_prefill and "prefill" not in switches.parts
        self._recorder = switches.record and Recorder(switches.record)
        self._last_pass: Pass | None = None

    def start(self, original: Callable[..., None], sglang: Any, runner: Any = None) -> None:
        """SGLang creates its attention backend before any graph capture or request."""
        original(sglang, runner)
        device = machine.default_device() if sglang.device not in (None, "cpu") else torch.device("cpu")
        native = [f"plain EXTEND (backend {NATIVE_BACKEND})"] * self._native_prefill
        startup.announce(SGLANG, self._switches.parts, device, *native)
        if not (profile := sglang.qsa_profile) or machine.stack(device).device_type == "cpu":
            return
        if self._switches.attention:
            model, ranks = runner.model_config, get_parallel().attn_tp_size
            for heads in rank_heads(model.num_attention_heads, model.get_total_num_kv_heads(), ranks):
                startup.warm_attention(heads, model.head_dim, model.dtype, device)
        if "indexer" in self._switches.parts:
            startup.warm_indexer(profile.n_heads, profile.head_dim, profile.block_topk, device)

    def forward(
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
        mode, invariant = forward_batch.forward_mode, is_batch_invariant_mode_enabled()
        part = "prefill" if mode.is_extend_or_draft_extend_or_mixed() else "decode"
        call = partial(original, sglang, q, k, v, layer, forward_batch, save_kv_cache, topk_indices, **kwargs)
        ours = self._switches.swaps(part, invariant)
        if not (ours or (self._native_prefill and mode.name == "EXTEND")):
            return call()
        forward = Forward(sglang, layer, forward_batch, topk_indices, part, not ours, invariant, save_kv_cache)
        return _swapped(call, forward)

    def zigzag(self, original: Original, *args: Any, **kwargs: Any) -> Tensor:
        if forward := _current():
            forward.zigzag = True
        return original(*args, **kwargs)

    def physical_slots(
        self, original: Original, logical_indices: Tensor, metadata: Any, row_slice: slice | None = None
    ) -> Tensor:
        forward = _current()
        # The two ops put a short row's tail in different steps, so batch invariance needs one op for every mode.
        if not forward or forward.part != "prefill" or forward.batch_invariant:
            return original(logical_indices, metadata, row_slice)
        forward.own_rows, forward.build_slots = row_slice, partial(original, logical_indices, metadata, row_slice)
        return layouts.blocks(logical_indices)

    def attention(
        self,
        original: Original,
        q: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        token_slots: Tensor,
        softmax_scale: float | None = None,
    ) -> Tensor:
        if forward := _current():
            build_slots, forward.build_slots = forward.build_slots, None
            out = self._attend(forward, q, k_cache, v_cache, token_slots, bool(build_slots), softmax_scale)
            if out is not None:
                return out
            if build_slots:
                slots = build_slots()
                token_slots = torch.nn.functional.pad(slots, (0, 0, 0, len(token_slots) - len(slots)), value=-1)
        return original(q, k_cache, v_cache, token_slots, softmax_scale)

    def cuda_prefill(self, original: Original, q: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if (forward := _current()) and not forward.stores_kv:  # Elsewhere SGLang reads the pool all the same.
            forward.reached = True
            SGLANG.stays("attention", "the new K and V aren't in the pool")
        elif forward:
            pool = forward.sglang.token_to_kv_pool.layer_router.read(forward.layer.layer_id)
            blocks = layouts.blocks(forward.logical_indices[: len(q)])
            out = self._attend(forward, q, pool.key(), pool.value(), blocks, True, forward.layer.scaling)
            if out is not None:
                return out
        return original(q, *args, **kwargs)

    def _attend(
        self, forward: Forward, q: Tensor, k: Tensor, v: Tensor, indices: Tensor, are_blocks: bool, scale: float | None
    ) -> Tensor | None:
        """Returns None to leave the call to SGLang."""
        forward.reached = True
        if not SGLANG.can_attend(q, k):
            return None
        own_q = layouts.fold(q, k)
        if are_blocks:
            size = layouts.page_size(forward.sglang.token_to_kv_pool)
            k, v = layouts.pages(k, size), layouts.pages(v, size)

        # The first layer decides for the rest.
        metadata, invariant = forward.sglang._resolve_metadata(forward.batch), forward.batch_invariant
        sizes = q.shape, k.shape, indices.shape, invariant, machine.capturing(q.device)
        shared = self._last_pass
        if not (shared and shared.metadata is metadata and shared.sizes == sizes):
            paging = None
            if forward.zigzag:
                paging = layouts.zigzag_paging(metadata, forward.batch, size, len(q))
            elif are_blocks:
                paging = layouts.paging(metadata, forward.batch, size, forward.own_rows, len(own_q))
            width, page_table = forward.logical_indices.shape[1], paging.page_table if paging else None
            case = describe(own_q, k, v, width, page_table, invariant, scale=scale or None)
            if metadata.is_cuda_graph:  # Whoever serves a capture must serve its warm-up too.
                case = replace(case, capturing=True)
            shared = self._last_pass = Pass(metadata, sizes, paging, _backend_for(forward, case, q, k))

        if self._recorder and shared.paging and forward.batch.rids:  # A graph's dummy batch has no requests.
            table, requests, positions = shared.paging
            self._recorder.offer(indices, requests, positions, table.shape[1] * size, forward.layer.layer_id)
        if not shared.backend:
            return None
        op: Any = block_sparse_attention if are_blocks else sparse_attention
        arguments = own_q, k, v, indices, *(shared.paging or ()), scale or None
        return layouts.unfold(op(*arguments, backend=shared.backend, batch_invariant=invariant), q, k)
