"""The wrappers around SGLang's QSA backend.

SGLang still stores K and V, exchanges rows between ranks and pads the result. `forward` notes what it knows of a
layer's call, and the hooks inside that call replace only the step from logical indices to the attention's output:

    _forward_extend, _forward_decode        forward
      _logical_to_physical                  physical_slots, which in prefill gives logical blocks instead
      the NPU's or the CPU's attention      attention
      a CUDA prefill kernel                 cuda_prefill
"""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace
from sglang.srt.batch_invariant_ops import is_batch_invariant_mode_enabled
from torch import Tensor

from triton_qsa.core import machine
from triton_qsa.core.attention.arguments import describe
from triton_qsa.dispatch import choice
from triton_qsa.integrations.sglang import layouts, policy, startup
from triton_qsa.integrations.sglang.recorder import Recorder
from triton_qsa.integrations.sglang.switches import Switches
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
    backend: str
    batch_invariant: bool
    stores_kv: bool
    own_rows: slice | None = None  # Under tensor parallelism, a rank gets some of the rows.
    build_slots: Callable[[], Tensor] | None = None  # Set while SGLang holds blocks in their place.
    reached: bool = False


class Pass(NamedTuple):
    """What the layers of a forward pass share. Prefill's metadata is new for each pass, and never changes."""

    metadata: Any
    sizes: tuple[Any, ...]
    paging: layouts.Paging | None
    ours: bool


_forward: ContextVar[Forward | None] = ContextVar("forward", default=None)


def _current() -> Forward | None:
    return None if torch.compiler.is_compiling() else _forward.get()  # Reading it would break SGLang's graph.


@torch.compiler.disable  # Dynamo can't trace dispatch, whose caches it ignores.
def _swapped(call: Callable[[], Tensor], forward: Forward, q: Tensor) -> Tensor:
    if reason := policy.unservable(forward.sglang, forward.layer, forward.batch, q):
        policy.stays("attention", reason)
        return call()
    token = _forward.set(forward)
    try:
        out = call()
    finally:
        _forward.reset(token)
    if forward.build_slots:
        raise RuntimeError("this SGLang passes its slots to a kernel that triton-qsa's plugin doesn't know")
    if not forward.reached:
        policy.stays(forward.part, "it took a path that the plugin doesn't swap, as decode does on a GPU")
    return out


class Hooks:
    def __init__(self, switches: Switches) -> None:
        choice.wanted("auto")  # A bad setting stops the server now.
        self._switches = switches
        self._recorder = switches.record and Recorder(switches.record)
        self._last_pass: Pass | None = None

    def start(self, original: Callable[..., None], sglang: Any, runner: Any = None) -> None:
        original(sglang, runner)
        device = machine.default_device() if sglang.device not in (None, "cpu") else torch.device("cpu")
        startup.announce(self._switches, device)
        if sglang.qsa_profile and machine.stack(device).device_type != "cpu":
            startup.warm(self._switches, runner.model_config, sglang.qsa_profile, device)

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
        if not (backend := policy.backend_for(self._switches, part, mode, invariant)):
            return call()
        forward = Forward(sglang, layer, forward_batch, topk_indices, part, backend, invariant, save_kv_cache)
        return _swapped(call, forward, q)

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
            policy.stays("attention", "the new K and V aren't in the pool")
        elif forward:
            pool = forward.sglang.token_to_kv_pool.layer_router.read(forward.layer.layer_id)
            blocks = layouts.blocks(forward.logical_indices)
            out = self._attend(forward, q, pool.key(), pool.value(), blocks, True, forward.layer.scaling)
            if out is not None:
                return out
        return original(q, *args, **kwargs)

    def _attend(
        self, forward: Forward, q: Tensor, k: Tensor, v: Tensor, indices: Tensor, are_blocks: bool, scale: float | None
    ) -> Tensor | None:
        """Returns None to leave the call to SGLang."""
        forward.reached = True
        if k.dtype != q.dtype:
            policy.stays("attention", f"the KV cache is {k.dtype}, and the queries are {q.dtype}")
            return None
        if fragments := q.ndim == 4 and len(q):
            q = layouts.fold(q, k.shape[-2])
        if are_blocks:
            size = layouts.page_size(forward.sglang.token_to_kv_pool)
            k, v = layouts.pages(k, size), layouts.pages(v, size)

        # The first layer decides for the rest.
        metadata, invariant = forward.sglang._resolve_metadata(forward.batch), forward.batch_invariant
        sizes = q.shape, k.shape, indices.shape, invariant, machine.capturing(q.device)
        shared = self._last_pass
        if not (shared and shared.metadata is metadata and shared.sizes == sizes):
            paging = layouts.paging(metadata, forward.batch, size, forward.own_rows, len(q)) if are_blocks else None
            width, page_table = forward.logical_indices.shape[1], paging.page_table if paging else None
            case = describe(q, k, v, width, page_table, invariant, scale=scale or None)
            if metadata.is_cuda_graph:  # Whoever serves a capture must serve its warm-up too.
                case = replace(case, capturing=True)
            ours = policy.takes(case, forward.part, forward.backend, bool(fragments))
            shared = self._last_pass = Pass(metadata, sizes, paging, ours)

        if self._recorder and shared.paging and forward.batch.rids:  # A graph's dummy batch has no requests.
            self._recorder.offer(indices, shared.paging, size, forward.layer.layer_id)
        if not shared.ours:
            return None
        op: Any = block_sparse_attention if are_blocks else sparse_attention
        arguments = q, k, v, indices, *(shared.paging or ()), scale or None
        out = op(*arguments, backend=forward.backend, batch_invariant=invariant)
        return layouts.unfold(out, k.shape[-2], fragments) if fragments else out
