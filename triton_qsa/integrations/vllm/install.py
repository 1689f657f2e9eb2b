"""Wraps vLLM-Ascend's functions when it imports them, once each is known to be what its hook was written for."""

import logging
import sys
from collections.abc import Callable
from functools import cache, partial, wraps
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

from wrapt import register_post_import_hook

from triton_qsa.core.log import logger
from triton_qsa.integrations.serving.startup import Targets, mismatch
from triton_qsa.integrations.serving.switches import Switches
from triton_qsa.integrations.vllm.hooks import Hooks
from triton_qsa.integrations.vllm.policy import VLLM

SUPPORTED = "0.35.0rc1"
PACKAGE = "vllm_ascend.models.qwen4_exp"

_ATTENTION = "query key_cache value_cache compact_indices block_table token_to_req logical_positions seq_lens output"
LAYER_TARGETS: Targets = {
    "qsa.AscendQwen4ExpQSAAttention.__init__": (
        "start",
        "self vllm_config config layer_id quant_config reduce_results prefix kwargs",
    ),
    "qsa.AscendQSAImpl.forward": (
        "forward",
        "self layer query kv_cache attn_metadata output token_to_req logical_positions seq_lens current_kv dcp_topk",
    ),
}
ATTENTION_TARGETS: Targets = {
    "attention_dispatch.dispatch_qsa_attention": ("prefill", f"{_ATTENTION} request_plan"),
    "gbsa.qsa_gbsa_attention": (
        "decode",
        f"{_ATTENTION} prepared_metadata query_start_loc max_query_len saved_row_lengths q_scale k_scale v_scale "
        "p_scale used_q has_visible",
    ),
    "gbsa.resolve_qsa_kv_layout": (None, "key_cache"),
}
INDEXER_TARGETS: Targets = {
    "lightning_indexer.qsa_select_paged_tokens_lightning_v2": (
        "select",
        "query compressed_key_cache attn_metadata token_topk compress_ratio out indexer_format read_block_table "
        "out_prefilled main_key main_value main_key_cache main_value_cache main_slot_mapping main_source_row_map",
    ),
    "lightning_indexer.pack_qsa_group_indices_npu": (
        None,
        "block_indices query_positions sequence_lengths token_to_req compress_ratio token_topk out key value key_cache "
        "value_cache slot_mapping source_row_map",
    ),
    "lightning_indexer.use_qsa_hotpath": (None, ""),
}


def _unsupported(fault: str) -> RuntimeError:
    versions = f"this is vLLM-Ascend {metadata.version(VLLM.package)}, and the plugin supports {SUPPORTED}"
    return RuntimeError(f"triton-qsa can't start its vLLM-Ascend plugin: {versions}: {fault}")


@cache  # vLLM may load its plugins again.
def install(switches: Switches) -> None:
    """It leaves the import to vLLM-Ascend, whose QSA module needs the device's libraries and patches vLLM."""
    logger.parent = logging.getLogger("vllm")  # vLLM shows no other logger's INFO lines.
    top, *folders = PACKAGE.split(".")
    if not (spec := find_spec(top)):
        raise RuntimeError("triton-qsa can't start its vLLM-Ascend plugin: vllm-ascend isn't installed")
    if not any(Path(root, *folders, "qsa.py").exists() for root in spec.submodule_search_locations or ()):
        raise _unsupported(f"{PACKAGE}.qsa is missing")
    register_post_import_hook(partial(_swap, VLLM.swapped(switches)), f"{PACKAGE}.qsa")


def _swap(switches: Switches, _qsa: ModuleType) -> None:
    targets = {
        **LAYER_TARGETS,
        **(ATTENTION_TARGETS if switches.attention else {}),
        **(INDEXER_TARGETS if "indexer" in switches.parts else {}),
    }
    if fault := mismatch(PACKAGE, targets):
        raise _unsupported(fault)
    gbsa, indexer = (sys.modules[f"{PACKAGE}.{name}"] for name in ("gbsa", "lightning_indexer"))
    hooks = Hooks(switches, gbsa, indexer, resolve_name("vllm.envs").VLLM_BATCH_INVARIANT)
    for target, (hook, _) in targets.items():
        if hook:
            _wrap(f"{PACKAGE}.{target}", getattr(hooks, hook))


def _wrap(target: str, hook: Callable[..., Any]) -> None:
    """In its class or module, and in each module that has imported it by name."""
    owner, _, name = target.rpartition(".")
    original, home = resolve_name(target), resolve_name(owner)

    def method(*args: Any, **kwargs: Any) -> Any:
        return hook(original, *args, **kwargs)

    # A partial is cheaper to call, but can't be a method.
    wrapper = wraps(original)(method if isinstance(home, type) else partial(hook, original))
    modules = [module for own, module in sys.modules.copy().items() if own.startswith(f"{PACKAGE}.")]
    for holder in (home, *modules):
        if vars(holder).get(name) is original:
            setattr(holder, name, wrapper)
