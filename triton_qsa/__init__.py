"""Triton kernels for Qwen Sparse Attention on Ascend NPUs."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from triton_qsa.core import __version__ as __version__

if TYPE_CHECKING:
    from triton_qsa.ops.attention import (
        block_sparse_attention,
        explain,
        packed_sparse_attention,
        sparse_attention,
        warmup,
    )
    from triton_qsa.ops.merge import merge_attention
    from triton_qsa.ops.select import explain_indexer, select_blocks, select_paged_blocks, warmup_indexer

__all__ = [
    "block_sparse_attention",
    "explain",
    "explain_indexer",
    "merge_attention",
    "packed_sparse_attention",
    "select_blocks",
    "select_paged_blocks",
    "sparse_attention",
    "warmup",
    "warmup_indexer",
]

if sys.modules.get("torch"):  # A saved program needs the ops, and calls none of our functions.
    import_module("triton_qsa.ops.library")


def __getattr__(name: str) -> Any:
    # The ops load on first use, so that the command line can start without importing torch.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    modules = (import_module(f"triton_qsa.ops.{module}") for module in ("attention", "merge", "select"))
    globals()[name] = next(getattr(module, name) for module in modules if hasattr(module, name))
    return globals()[name]
