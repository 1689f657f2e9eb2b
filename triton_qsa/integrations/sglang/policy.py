"""What SGLang's own kernels can do, and what its pool describes."""

from functools import cache
from typing import Any

from torch import Tensor

from triton_qsa.backends import TORCH, cann
from triton_qsa.core import machine, peers
from triton_qsa.core.sizes import BLOCK_SIZE
from triton_qsa.integrations.serving.policy import Server

SGLANG = Server("SGLang", "sglang", peers.OF_SGLANG, matches=frozenset({TORCH}))
NATIVE_BACKEND = cann.BACKEND.name  # What SGLang's own switch for native prefill asks for.
NPU_HEADS = ((24, 2), (12, 1), (6, 1), (3, 1))  # sgl_kernel_npu's attention raises for any others.


def sglang_takes(q: Tensor, k_cache: Tensor, context_parallel: bool = False) -> bool:
    """Whether its own kernel would run. For context-parallel prefill, it has only a GPU's."""
    if machine.stack(q.device).device_type != "npu":
        return True
    return not context_parallel and (q.shape[-2], k_cache.shape[-2]) in NPU_HEADS


@cache
def unservable(sglang: Any, layer: Any) -> str | None:
    """Why the pool and the backend's metadata don't describe this attention, or None."""
    if sglang._fp4_kv(layer.layer_id) is not None:
        return "the KV cache is FP4"
    if sglang._kv_shard_pool is not None:
        return "it shards the KV cache over ranks"
    if sglang.compress_ratio != BLOCK_SIZE:
        return f"the model's blocks have {sglang.compress_ratio} tokens, and the tile path's have {BLOCK_SIZE}"
    return None
