"""Registers the hooks whose targets are what they were written for."""

import logging
from importlib import import_module, metadata
from typing import Any

from triton_qsa.core.log import log_once
from triton_qsa.integrations.serving.startup import Targets, mismatch
from triton_qsa.integrations.serving.switches import Switches
from triton_qsa.integrations.sglang.policy import SGLANG

SUPPORTED = "1.0.1"
PACKAGE = "sglang.srt.layers.attention"
BACKEND = "qwen_sparse_attn_backend.QwenSparseAttnBackend"

_INDEXER = "self hidden_states positions forward_batch indexer_metadata"
_ATTENTION = "q k_cache v_cache token_slots softmax_scale"

# For `BasicHooks`, for `Hooks`, for `indexer.forward_npu` and for `Selector`.
BASIC_TARGETS: Targets = {"qwen_sparse_attn_backend._npu_sparse_attention": ("attention", _ATTENTION)}
TARGETS: Targets = {
    **BASIC_TARGETS,
    f"{BACKEND}.__init__": ("start", "self runner"),
    f"{BACKEND}._forward_extend": ("extend", "self q k v layer forward_batch save_kv_cache topk_indices kwargs"),
    f"{BACKEND}._logical_to_physical": (None, "logical_indices metadata row_slice"),
    f"{BACKEND}._resolve_metadata": (None, "self forward_batch"),
    f"{BACKEND}._fp4_kv": (None, "self layer_id"),
    f"{BACKEND}._forward_extend_cp": ("zigzag", "self q k v layer forward_batch topk_indices save_kv_cache"),
    "qsa.kernel.qsa_sparse_attention": ("attention", _ATTENTION),
    "qsa.sparse_attn.sparse_gqa_fwd_interface_triton": ("cuda_prefill", "q k v max_seqlen_k indices cu_seqlens scale"),
    "qsa.sparse_attn.sparse_gqa_paged_prefill_triton": (
        "cuda_prefill",
        "q k_cache v_cache slot_table indices cu_q kv_lens scale max_q",
    ),
    "qsa.sparse_attn.sparse_gqa_fwd_interface_triton_ck": (
        "cuda_prefill",
        "q k v indices cu_q cu_k kv_lens scale max_q",
    ),
}
ZIGZAG_TARGETS: Targets = {
    "qsa.qsa_indexer.QSAIndexer.forward_npu": ("forward_npu", _INDEXER),
    "qsa.qsa_indexer.QSAIndexer._forward_impl": (None, f"{_INDEXER} cp_global_rope_positions"),
}
INDEXER_TARGETS: Targets = {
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


def install(switches: Switches, native_prefill: bool) -> None:
    """It raises only if nothing that was asked for can be swapped."""
    versions = f"this is SGLang {metadata.version('sglang')}, and the plugin supports {SUPPORTED}"
    selects, switches = "indexer" in switches.parts, SGLANG.swapped(switches)
    rich, basic, selection = (mismatch(PACKAGE, targets) for targets in (TARGETS, BASIC_TARGETS, INDEXER_TARGETS))
    faults = {part: selection if part == "indexer" else rich and basic for part in switches.parts}
    if native_prefill and "prefill" not in faults:
        faults["plain EXTEND"] = rich
    if faults and all(faults.values()):
        raise RuntimeError(f"{versions}: {next(iter(faults.values()))}")
    for part, fault in faults.items():
        if fault:
            SGLANG.stays(f"the {part}" if part == "indexer" else part, f"{versions}: {fault}")
    switches = switches._replace(parts=tuple(part for part in switches.parts if not faults[part]))

    try:
        if not rich:
            _register(TARGETS, _ours("hooks").Hooks(switches, native_prefill))
            if "prefill" in switches.parts and not mismatch(PACKAGE, ZIGZAG_TARGETS):
                _register(ZIGZAG_TARGETS, _ours("indexer"))
        elif switches.attention:
            _register(BASIC_TARGETS, _ours("basic").BasicHooks(switches))
            alone = "triton-qsa wraps _npu_sparse_attention alone, so it serves every forward mode and records nothing"
            log_once(logging.WARNING, f"{alone}: {versions}: {rich}")
        if selects and not selection:  # Even a backend with no indexer must not leave SGLang what it would refuse.
            _register(INDEXER_TARGETS, _ours("indexer").Selector())
    except ImportError as error:
        raise RuntimeError(f"{versions}: {error}") from error


def _ours(module: str) -> Any:
    """Each imports only what it needs of SGLang."""
    return import_module(f"{__package__}.{module}")


def _register(targets: Targets, hooks: Any) -> None:
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    for target, (name, _) in targets.items():
        if name:
            HookRegistry.register(f"{PACKAGE}.{target}", getattr(hooks, name), HookType.AROUND)
