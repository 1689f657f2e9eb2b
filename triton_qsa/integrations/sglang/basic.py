"""The one wrapper for a revision of SGLang that lacks the functions which `hooks` needs.

`_npu_sparse_attention` isn't told the forward mode. So it serves every mode alike, with the token op on SGLang's slots.
"""

from collections.abc import Callable

import torch
from sglang.srt.batch_invariant_ops import is_batch_invariant_mode_enabled
from torch import Tensor

from triton_qsa.core import machine
from triton_qsa.integrations.serving import startup
from triton_qsa.integrations.serving.switches import PARTS, Switches
from triton_qsa.integrations.sglang.attention import Attention, Terms
from triton_qsa.integrations.sglang.policy import SGLANG


class BasicHooks:
    def __init__(self, switches: Switches) -> None:
        self._parts = [part for part in PARTS if part != "indexer" or part in switches.parts]
        self._attention = Attention(on_new_call=self._start)

    def _start(self, q: Tensor, k_cache: Tensor) -> None:
        """SGLang runs a graph's calls before it captures them."""
        startup.announce(SGLANG, self._parts, q.device)
        startup.warm_attention((q.shape[1], k_cache.shape[-2]), q.shape[2], q.dtype, q.device)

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
        terms = Terms("attention", is_batch_invariant_mode_enabled(), machine.capturing(q.device))
        out = self._attention.run(terms, q, k_cache, v_cache, token_slots, softmax_scale)
        return original(q, k_cache, v_cache, token_slots, softmax_scale) if out is None else out
