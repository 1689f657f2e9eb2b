"""Triton kernels for Qwen Sparse Attention on Ascend NPUs."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from triton_qsa.ops.attention import block_sparse_attention, explain, sparse_attention, warmup
    from triton_qsa.ops.merge import merge_attention

__version__ = "0.1.0"
__all__ = ["block_sparse_attention", "explain", "merge_attention", "sparse_attention", "warmup"]


def __getattr__(name: str) -> Any:
    # The ops load on first use, so that the command line can start without importing torch.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = "merge" if name == "merge_attention" else "attention"
    globals()[name] = getattr(import_module(f"triton_qsa.ops.{module}"), name)
    return globals()[name]
