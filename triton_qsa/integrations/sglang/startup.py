"""What happens when SGLang creates its attention backend, which is before any graph capture or request."""

import logging
from functools import cache
from importlib import metadata
from typing import Any

import torch
from sglang.srt.runtime_context import get_parallel

from triton_qsa import __version__, dispatch, machine
from triton_qsa.integrations.sglang.switches import Switches
from triton_qsa.kernels.warmup import USUAL_INDEX_DTYPES
from triton_qsa.key import rank_heads
from triton_qsa.log import log_once
from triton_qsa.ops.attention import warmup
from triton_qsa.ops.checks import FLOATS
from triton_qsa.tuning import lookup


def announce(switches: Switches, device: torch.device) -> None:
    swapped = [f"{' and '.join(switches.parts)} (backend {dispatch.wanted('auto')})"] if switches.parts else []
    if switches.native_prefill and "prefill" not in switches.parts:
        swapped.append("plain EXTEND (backend cann)")
    tables = ", then ".join([*lookup.table_names(machine.stack(device), lookup.user_folder()), lookup.DEFAULT])
    versions = f"triton-qsa {__version__} swaps SGLang {metadata.version('sglang')}'s"
    log_once(logging.INFO, f"{versions} QSA attention for {' and '.join(swapped)}; tuning: {tables}")


def warm(model: Any, device: torch.device) -> None:
    """For the shapes that this rank sees of a `ModelConfig`."""
    if model.dtype in FLOATS:
        for heads in rank_heads(model.num_attention_heads, model.get_total_num_kv_heads(), get_parallel().attn_tp_size):
            _warm_once(*heads, model.head_dim, model.dtype, index_dtypes=USUAL_INDEX_DTYPES, device=device)


_warm_once = cache(warmup)  # Speculative decoding makes a backend for each step.
