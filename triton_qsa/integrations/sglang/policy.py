"""Which calls are ours, and which stay with SGLang."""

import logging
from typing import Any

from torch import Tensor

from triton_qsa.backends import BACKENDS, TORCH, cann
from triton_qsa.core import machine, peers
from triton_qsa.core.indexer.op import INDEXER
from triton_qsa.core.log import log_once
from triton_qsa.core.op import Case
from triton_qsa.core.sizes import BLOCK_SIZE
from triton_qsa.dispatch import choice
from triton_qsa.integrations.sglang.switches import Switches
from triton_qsa.ops.checks import FLOATS

SGLANGS_OWN = {peers.SGL_KERNEL_NPU, peers.SGLANG_PREFILL, peers.SGLANG_INDEXER}
NATIVE_BACKEND = cann.BACKEND.name  # What SGLang's own switch for native prefill asks for.


def stays(calls: str, reason: str, level: int = logging.WARNING) -> None:
    log_once(level, f"triton-qsa leaves {calls} to SGLang: {reason}")


def swapped_parts(switches: Switches) -> tuple[str, ...]:
    """Those asked for, less the indexer if the backend has none. SGLang's kernels are faster than plain torch."""
    if "indexer" in switches.parts and (scope := choice.lacking(INDEXER)):
        stays("the selection", f"{choice.VARIABLE} is {choice.wanted('auto')}, which {scope}")
        return switches.attention
    return switches.parts


def backend_for(switches: Switches, part: str, mode: Any, batch_invariant: bool) -> str | None:
    """The ops' `backend` for a forward mode, or None if that isn't swapped."""
    # A mixed batch decodes through prefill, so a row's bits are its own only if both have the same kernel.
    if part in switches.parts or (batch_invariant and switches.attention):
        return "auto"
    return NATIVE_BACKEND if switches.native_prefill and mode.name == "EXTEND" else None


def unservable(sglang: Any, layer: Any, batch: Any, q: Tensor) -> str | None:
    """Why the pool and the backend's metadata don't describe this attention, or None."""
    if getattr(batch, "attn_cp_metadata", None) is not None:
        return "it shards this batch's context over ranks"
    if q.dtype not in FLOATS:
        return f"the model is in {q.dtype}"
    if sglang._fp4_kv(layer.layer_id) is not None:
        return "the KV cache is FP4"
    if sglang._kv_shard_pool is not None:
        return "it shards the KV cache over ranks"
    if sglang.compress_ratio != BLOCK_SIZE:
        return f"the model's blocks have {sglang.compress_ratio} tokens, and the tile path's have {BLOCK_SIZE}"
    return None


def takes(case: Case, part: str, backend: str, folded: bool) -> bool:
    """Whether we serve calls of this case. It logs why not."""
    calls = f"some {part} with {case.shape}"
    if backend != "auto":
        if reason := BACKENDS[backend].decline(case):
            stays(calls, reason)
        return not reason
    named = BACKENDS.get(choice.wanted(backend))
    if case.capturing and named and named.syncs_for:
        stays(calls, f"{choice.VARIABLE} is {named.name}, which can't serve a graph")
        return False
    decision = choice.decide(case, backend)
    if named:
        return True
    if decision.backend == TORCH and machine.stack(case.device).device_type != "cpu":
        stays(calls, "; ".join(f"not {name}, as {reason}" for name, reason in decision.reasons.items()))
        return False
    if SGLANGS_OWN & set(decision.faster_peers) and not folded:  # SGLang would run each fragment on its own.
        stays(calls, "the tuning table measured its kernel as faster", logging.INFO)
        return False
    return True
