"""Registers the hooks, once each target is known to be what they were written for."""

import inspect
from importlib import metadata
from pkgutil import resolve_name

from triton_qsa.integrations.sglang import policy
from triton_qsa.integrations.sglang.switches import Switches

SUPPORTED = "1.0.1"
PACKAGE = "sglang.srt.layers.attention"
BACKEND = "qwen_sparse_attn_backend.QwenSparseAttnBackend"

_FORWARD = "self q k v layer forward_batch save_kv_cache topk_indices kwargs"
_ATTENTION = "q k_cache v_cache token_slots softmax_scale"

# Target: the method of `Hooks` that wraps it, if any, and its parameters.
TARGETS = {
    f"{BACKEND}.__init__": ("start", "self runner"),
    f"{BACKEND}._forward_extend": ("forward", _FORWARD),
    f"{BACKEND}._forward_decode": ("forward", _FORWARD),
    f"{BACKEND}._logical_to_physical": ("physical_slots", "logical_indices metadata row_slice"),
    f"{BACKEND}._resolve_metadata": (None, "self forward_batch"),
    f"{BACKEND}._fp4_kv": (None, "self layer_id"),
    "qwen_sparse_attn_backend._npu_sparse_attention": ("attention", _ATTENTION),
    "qsa.kernel.qsa_sparse_attention": ("attention", _ATTENTION),
    "qsa.sparse_attn.sparse_gqa_fwd_interface_triton": ("cuda_prefill", "q k v max_seqlen_k indices cu_seqlens scale"),
    "qsa.sparse_attn.sparse_gqa_paged_prefill_triton": (
        "cuda_prefill",
        "q k_cache v_cache slot_table indices cu_q kv_lens scale max_q",
    ),
}
# Likewise, for the functions of `indexer`.
INDEXER_TARGETS = {
    "qsa.qsa_indexer.QSAIndexer.select_prefill_tokens": (
        "select_prefill",
        "self q compressed_keys row_starts row_ends query_positions sequence_lengths_for_rows max_row_keys "
        "defer_expansion",
    ),
    "qsa.qsa_indexer.QSAIndexer.select_decode_tokens": (
        "select_decode",
        "self q compressed_cache compressed_page_table compressed_lengths max_model_len query_positions "
        "sequence_lengths defer_expansion rows_per_request",
    ),
    "qsa.kernel.expand_qsa_block_indices": (
        None,
        "block_indices query_positions sequence_lengths compress_ratio token_topk",
    ),
}


def _mismatch(target: str, expected: str) -> str | None:
    try:
        found = " ".join(inspect.signature(resolve_name(target)).parameters)
    except (AttributeError, ImportError) as error:
        return f"{target} is missing ({error})"
    return None if found == expected else f"{target} takes ({found}), and not ({expected})"


def install(switches: Switches) -> None:
    versions = f"this is SGLang {metadata.version('sglang')}, and the plugin supports {SUPPORTED}"
    switches = switches._replace(parts=policy.swapped_parts(switches))
    indexer_targets = INDEXER_TARGETS if "indexer" in switches.parts else {}
    for target, (_, parameters) in (TARGETS | indexer_targets).items():
        if fault := _mismatch(f"{PACKAGE}.{target}", parameters):
            raise RuntimeError(f"{versions}: {fault}")
    try:
        from sglang.srt.plugins.hook_registry import HookRegistry, HookType

        from triton_qsa.integrations.sglang import indexer
        from triton_qsa.integrations.sglang.hooks import Hooks
    except ImportError as error:
        raise RuntimeError(f"{versions}: {error}") from error

    for hooks, targets in (Hooks(switches), TARGETS), (indexer, indexer_targets):
        for target, (name, _) in targets.items():
            if name:
                HookRegistry.register(f"{PACKAGE}.{target}", getattr(hooks, name), HookType.AROUND)
