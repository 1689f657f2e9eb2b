"""What SGLang's own kernels can do, and what its pool describes."""

from typing import Any

import torch
from torch import Tensor

from triton_qsa.backends import TORCH, cann
from triton_qsa.core import machine, peers
from triton_qsa.core.sizes import BLOCK_SIZE
from triton_qsa.integrations.serving.policy import Server

SGLANG = Server("SGLang", "sglang", peers.OF_SGLANG, matches=frozenset({TORCH}))
NATIVE_BACKEND = cann.BACKEND.name  # What SGLang's own switch for native prefill asks for.

# What sgl_kernel_npu's first QSA kernels take, in BF16. They raise for anything else.
NPU_HEADS = ((24, 2), (12, 1), (6, 1), (3, 1))
NPU_DIM = 256
NPU_TOP_KS = (512, 2048)
NPU_INDEXER = (4, 128)  # Heads and their dimension.
NPU_INDEX_PAGE = 16


def _on_npu(q: Tensor) -> bool:
    return machine.stack(q.device).device_type == "npu"


def sglang_attends(q: Tensor, k_cache: Tensor, width: int, context_parallel: bool) -> bool:
    """Whether its own kernel would run. For context-parallel prefill, it has only a GPU's."""
    if not _on_npu(q):
        return True
    # A row has its blocks and a tail. In MTP's draft steps, from three slots to a block's worth follow those.
    splits = (divmod(width + 1, top_k + 1) for top_k in NPU_TOP_KS)
    return (
        not context_parallel
        and q.dtype == k_cache.dtype == torch.bfloat16
        and (q.shape[-2], k_cache.shape[-2]) in NPU_HEADS
        and q.shape[-1] == NPU_DIM
        and any(not drafted or 3 <= drafted <= block_size for block_size, drafted in splits)
    )


def sglang_selects(q: Tensor, keys: Tensor) -> bool:
    """Whether its own scoring would run, over packed keys or over pages of them."""
    return not _on_npu(q) or (
        q.dtype == keys.dtype == torch.bfloat16
        and q.shape[1:] == NPU_INDEXER
        and (keys.ndim == 3 or keys.shape[1] == NPU_INDEX_PAGE)
    )


def undescribed(sglang: Any, layer: Any) -> str | None:
    """Why the pool and the backend's metadata don't describe this attention, or None."""
    if sglang._fp4_kv(layer.layer_id) is not None:
        return "the KV cache is FP4"
    return None if sglang._kv_shard_pool is None else "it shards the KV cache over ranks"


def odd_blocks(sglang: Any) -> str | None:
    """Why the model's blocks don't suit the kernels, or None."""
    if sglang.compress_ratio == BLOCK_SIZE:
        return None
    return f"the model's blocks have {sglang.compress_ratio} tokens, and the tile path's have {BLOCK_SIZE}"
