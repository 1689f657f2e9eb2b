"""Joins the adapter to transformers' classes. Each wrapper passes the calls of other models on unchanged.

The text model makes a `Mask`, the indexer adds the blocks to it, and the attention function reads it. The attention
module between them stays transformers' own. No model holds any state of ours, so one can be copied or switched freely.
"""

import inspect
from collections.abc import Callable
from functools import cache, partial, wraps
from importlib import import_module
from types import ModuleType
from typing import Any

from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from triton_qsa.integrations.transformers import attention, indexer, inputs
from triton_qsa.integrations.transformers.layouts import Mask
from triton_qsa.integrations.transformers.recurrent import Unpacking
from triton_qsa.integrations.transformers.versions import FAMILIES, NAME, POOLED_CACHE

Function = Callable[..., Any]
_RECURRENT = {"GatedDeltaNet": "attention_mask", "PLELayer": "conv_mask"}  # Each class, and its name for the mask.


@cache
def install() -> None:
    for folder, prefix in FAMILIES.items():
        family: Any = import_module(f"transformers.models.{folder}.modeling_{folder}")
        model, selector = getattr(family, f"{prefix}TextModel"), getattr(family, f"{prefix}TextQSAIndexer")
        model.forward = _model_forward(model.forward)
        selector.forward = _indexer_forward(selector.forward, family)
        for name, keyword in _RECURRENT.items():
            if layer := getattr(family, f"{prefix}Text{name}", None):
                layer.forward = _recurrent_forward(layer.forward, keyword)
        if POOLED_CACHE:
            family.build_attention_mask_from_topk = _mask_from_selection(family.build_attention_mask_from_topk)
    AttentionInterface.register(NAME, attention.attend)
    AttentionMaskInterface.register(NAME, _padding_only)


def _padding_only(*, attention_mask: Tensor | None = None, **_: Any) -> Tensor | None:
    """`generate` makes the masks for a static cache before it calls the model, and they must keep the padding."""
    return attention_mask


def _model_forward(original: Function) -> Function:
    names = list(inspect.signature(original).parameters)[1:]

    @wraps(original)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.config._attn_implementation == NAME and inputs.SPARSE in self.config.layer_types:
            arguments = dict(zip(names, args, strict=False), **kwargs)
            for name in "input_ids", "inputs_embeds":
                if arguments.get(name) is not None:
                    return original(self, **inputs.with_layout(self.config, arguments[name], arguments))
        return original(self, *args, **kwargs)

    return forward


def _indexer_forward(original: Function, family: ModuleType) -> Function:
    @wraps(original)
    def forward(
        self: Any, hidden_states: Tensor, position_embeddings: Any, attention_mask: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if not isinstance(attention_mask, Mask):
            if not POOLED_CACHE and (attention_mask is None or attention_mask.ndim == 2):  # From `_padding_only`.
                raise RuntimeError(attention.BYPASSED)
            return original(self, hidden_states, position_embeddings, attention_mask, *args, **kwargs)
        layout, cache = attention_mask.layout, args[0] if args else kwargs["cache"]
        return Mask(layout, indexer.select(family, self, hidden_states, position_embeddings, layout, cache))

    return forward


def _recurrent_forward(original: Function, keyword: str) -> Function:
    @wraps(original)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        mask = kwargs.get(keyword)
        if isinstance(mask, Unpacking):
            return mask.run(partial(original, self), *args)
        return original(self, *args, **kwargs)

    return forward


def _mask_from_selection(original: Function) -> Function:
    @wraps(original)
    def build(config: Any, topk_indices: Any, *args: Any, **kwargs: Any) -> Any:
        return topk_indices if isinstance(topk_indices, Mask) else original(config, topk_indices, *args, **kwargs)

    return build
