"""What happens when SGLang creates its attention backend, which is before any graph capture or request."""

import logging
from functools import cache
from importlib import metadata
from typing import Any

import torch
from sglang.srt.runtime_context import get_parallel

from triton_qsa.core import __version__, machine
from triton_qsa.core.attention.op import rank_heads
from triton_qsa.core.log import log_once
from triton_qsa.dispatch import choice, lookup
from triton_qsa.integrations.sglang.policy import NATIVE_BACKEND
from triton_qsa.integrations.sglang.switches import Switches
from triton_qsa.kernels.attention.warmup import USUAL_INDEX_DTYPES
from triton_qsa.ops.attention import warmup
from triton_qsa.ops.checks import FLOATS
from triton_qsa.ops.select import warmup_indexer


def announce(switches: Switches, device: torch.device) -> None:
    swapped = [f"{', '.join(switches.parts)} (backend {choice.wanted('auto')})"] if switches.parts else []
    if switches.native_prefill and "prefill" not in switches.parts:
        swapped.append(f"plain EXTEND (backend {NATIVE_BACKEND})")
    folder, _ = lookup.usable_folder()
    tables = ", then ".join([*lookup.table_names(machine.stack(device), folder), lookup.DEFAULT])
    versions = f"triton-qsa {__version__} swaps SGLang {metadata.version('sglang')}'s"
    log_once(logging.INFO, f"{versions} QSA kernels for {' and '.join(swapped) or 'nothing'}; tuning: {tables}")


def warm(switches: Switches, model: Any, profile: Any, device: torch.device) -> None:
    """For the shapes that this rank sees of a `ModelConfig` and a `QSAProfile`."""
    if switches.attention and model.dtype in FLOATS:
        for heads in rank_heads(model.num_attention_heads, model.get_total_num_kv_heads(), get_parallel().attn_tp_size):
            _once(warmup, *heads, model.head_dim, model.dtype, index_dtypes=USUAL_INDEX_DTYPES, device=device)
    if "indexer" in switches.parts:  # SGLang's index cache is BF16 or FP8, whatever the model is.
        _once(warmup_indexer, profile.n_heads, profile.head_dim, top_k=profile.block_topk, device=device)


@cache  # Speculative decoding makes a backend for each step.
def _once(function: Any, *args: Any, **kwargs: Any) -> None:
    function(*args, **kwargs)
