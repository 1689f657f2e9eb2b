"""What a plugin does before the first request: it checks the server's functions, says so, and compiles the kernels."""

import inspect
import logging
from collections.abc import Iterable, Mapping
from functools import cache
from importlib import metadata
from pkgutil import resolve_name
from typing import Any

import torch

from triton_qsa.core import __version__, machine
from triton_qsa.core.log import log_once
from triton_qsa.dispatch import choice, lookup
from triton_qsa.integrations.serving.policy import Server
from triton_qsa.kernels.attention.warmup import USUAL_INDEX_DTYPES
from triton_qsa.ops.attention import warmup
from triton_qsa.ops.checks import FLOATS
from triton_qsa.ops.select import warmup_indexer

# For each of a server's functions: the name of our hook that wraps it, if any, and its parameters.
Targets = Mapping[str, tuple[str | None, str]]


def mismatch(package: str, targets: Targets) -> str | None:
    """How the first of these functions differs from the one that the plugin was written for."""
    for name, (_, expected) in targets.items():
        try:
            found = " ".join(inspect.signature(resolve_name(f"{package}.{name}")).parameters)
        except (AttributeError, ImportError) as error:
            return f"{package}.{name} is missing ({error})"
        if found != expected:
            return f"{package}.{name} takes ({found}), and not ({expected})"
    return None


def announce(server: Server, parts: Iterable[str], device: torch.device, *more: str) -> None:
    """`more` names calls that are swapped for another backend."""
    named = ", ".join(parts)
    swapped = [f"{named} (backend {choice.wanted('auto')})"] * bool(named) + list(more)
    folder, _ = lookup.usable_folder()
    tables = ", then ".join([*lookup.table_names(machine.stack(device), folder), lookup.DEFAULT])
    versions = f"triton-qsa {__version__} swaps {server.name} {metadata.version(server.package)}'s"
    log_once(logging.INFO, f"{versions} QSA kernels for {' and '.join(swapped) or 'nothing'}; tuning: {tables}")


def warm_attention(heads: tuple[int, int], dim: int, dtype: torch.dtype, device: torch.device) -> None:
    if dtype in FLOATS:
        _once(warmup, device, *heads, dim, dtype, index_dtypes=USUAL_INDEX_DTYPES)


def warm_indexer(heads: int, dim: int, top_k: int, device: torch.device) -> None:
    """The servers' index caches are BF16 or quantised, whatever the model is."""
    _once(warmup_indexer, device, heads, dim, top_k=top_k)


@cache  # Each layer may ask, and each step of speculative decoding.
def _once(function: Any, device: torch.device, *args: Any, **kwargs: Any) -> None:
    if machine.stack(device).device_type != "cpu":
        function(*args, device=device, **kwargs)
