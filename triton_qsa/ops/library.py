"""Registers the custom ops with torch. It imports nothing else of ours until one of them is called."""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any, NoReturn

import torch

_library = torch.library.Library("triton_qsa", "DEF")


def _lazy(name: str) -> Callable[..., Any]:
    load = cache(lambda: getattr(import_module("triton_qsa.ops.compute"), name))
    return lambda *arguments: load()(*arguments)


def _no_backward(*_: Any) -> NoReturn:
    raise RuntimeError("triton_qsa's attention has first derivatives only, and its indexer has none")


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, ...]) -> None:
    ctx.save_for_backward(*output, *(x for x in inputs if isinstance(x, torch.Tensor)))
    block_size = None if isinstance(inputs[-6], torch.Tensor) else inputs[-6]
    ctx.options, ctx.others = (block_size, *inputs[-5:-3]), len(inputs) - 3


def _backward(ctx: Any, *upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    out, lse, q, k, v, *selected = ctx.saved_tensors
    return *attention_backward(q, k, v, [out, lse, *upstream], selected, *ctx.options), *[None] * ctx.others


def _define(name: str, schema: str, kernel: str, fake: str, syncs: bool = False) -> Any:
    """`kernel` and `fake` name functions of `compute`."""
    tags = ["pt2_compliant_tag", *["cudagraph_unsafe"] * syncs]  # Torch 2.7 lacks the second.
    _library.define(name + schema, tags=[getattr(torch.Tag, tag) for tag in tags if hasattr(torch.Tag, tag)])
    _library.impl(name, _lazy(kernel), "CompositeExplicitAutograd")
    torch.library.register_fake(f"triton_qsa::{name}", _lazy(fake), lib=_library)
    if name.endswith("attention"):
        torch.library.register_autograd(f"triton_qsa::{name}", _backward, setup_context=_save, lib=_library)
    else:
        torch.library.register_autograd(f"triton_qsa::{name}", _no_backward, lib=_library)
    return getattr(torch.ops.triton_qsa, name).default


# Saved programs hold these names. A `Scalar` or a `SymInt` may come from a dynamic shape; a `float` or an `int` can't.
_ATTENTION = (
    "(Tensor q, Tensor k_cache, Tensor v_cache, {}, "
    "Scalar? softmax_scale, str backend, bool return_lse, bool validate, bool batch_invariant) -> (Tensor, Tensor)"
)
_SLOTS = "Tensor token_slots"
_BLOCKS = "Tensor block_indices, Tensor page_table, Tensor request_ids, Tensor positions, SymInt block_size"
_PACK = "Tensor block_indices, Tensor cu_seqlens"
_BACKWARD = (
    "(Tensor q, Tensor k_cache, Tensor v_cache, Tensor[] results, Tensor[] selected, SymInt? block_size, "
    "Scalar? softmax_scale, str backend) -> (Tensor, Tensor, Tensor)"
)
_SELECTION = (
    "(Tensor q, Tensor keys, Tensor? page_table, Tensor firsts, Tensor lasts, SymInt top_k, str backend) -> Tensor"
)

sparse_attention = _define("sparse_attention", _ATTENTION.format(_SLOTS), "attend_slots", "fake_attention")
block_sparse_attention = _define(
    "block_sparse_attention", _ATTENTION.format(_BLOCKS), "attend_blocks", "fake_attention"
)
packed_sparse_attention = _define(
    "packed_sparse_attention", _ATTENTION.format(_PACK), "attend_pack", "fake_attention", syncs=True
)
attention_backward = _define("attention_backward", _BACKWARD, "differentiate", "fake_gradients", syncs=True)
select_blocks = _define("select_blocks", _SELECTION, "select", "fake_selection")
