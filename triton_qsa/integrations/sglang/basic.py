"""The one wrapper for a revision of SGLang that lacks the functions which `hooks` needs.

`_npu_sparse_attention` isn't told the forward mode. So it serves every mode alike, with the token op on SGLang's slots.
"""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.batch_invariant_ops import is_batch_invariant_mode_enabled
from torch import Tensor

from triton_qsa.core.attention.arguments import describe
from triton_qsa.integrations.serving import startup
from triton_qsa.integrations.serving.switches import PARTS, Switches
from triton_qsa.integrations.sglang import layouts
from triton_qsa.integrations.sglang.policy import SGLANG, sglang_takes
from triton_qsa.ops.attention import sparse_attention


class BasicHooks:
    def __init__(self, switches: Switches) -> None:
        self._parts = [part for part in PARTS if part != "indexer" or part in switches.parts]
        self._started: set[Any] = set()

    @torch.compiler.disable
    def attention(
        self,
        original: Callable[..., Tensor],
        q: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        token_slots: Tensor,
        softmax_scale: float | None = None,
    ) -> Tensor:
        if SGLANG.can_attend(q, k_cache):
            own_q, scale, invariant = layouts.fold(q, k_cache), softmax_scale or None, is_batch_invariant_mode_enabled()
            case = describe(own_q, k_cache, v_cache, token_slots.shape[1], None, invariant, scale=scale)
            if case.shape not in self._started and not case.capturing:  # SGLang runs a graph's calls before capture.
                self._started.add(case.shape)
                startup.announce(SGLANG, self._parts, q.device)
                startup.warm_attention((own_q.shape[1], k_cache.shape[-2]), q.shape[-1], q.dtype, q.device)
            if backend := SGLANG.backend_for(case, "attention", able=sglang_takes(q, k_cache), as_timed=q.ndim == 3):
                op: Any = sparse_attention
                out = op(own_q, k_cache, v_cache, token_slots, scale, backend=backend, batch_invariant=invariant)
                return layouts.unfold(out, q, k_cache)
        return original(q, k_cache, v_cache, token_slots, softmax_scale)
