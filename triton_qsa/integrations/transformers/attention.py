"""The attention function that transformers calls, and which of our ops it uses."""

import logging
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from triton_qsa.core.attention.arguments import Blocks
from triton_qsa.core.log import log_once
from triton_qsa.integrations.transformers.layouts import Batch, Mask, Pack, real_rows
from triton_qsa.integrations.transformers.versions import NAME
from triton_qsa.ops import attention as ops
from triton_qsa.ops import compute

BYPASSED = (
    "triton_qsa did not see this forward pass begin. Call register() before you load the model, and run its layers "
    "through transformers' own text model"
)


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """The tensors are [batch, heads, tokens, dim], and the result is [batch, tokens, heads, dim]."""
    name = type(module).__name__
    if not isinstance(attention_mask, Mask) or attention_mask.blocks is None:
        if not name.startswith("Qwen4"):
            purpose = "is for the Qwen4 models' sparse attention"
            raise ValueError(f'attn_implementation="{NAME}" {purpose}, and this is {name}')
        if "Vision" not in name:
            raise RuntimeError(BYPASSED)
        return sdpa_attention_forward(module, query, key, value, attention_mask, dropout, scaling, **kwargs)
    if dropout:
        raise ValueError(
            f'attn_implementation="{NAME}" has no dropout, but it is {dropout}; '
            "call model.eval(), or set attention_dropout to 0"
        )

    layout, blocks = attention_mask.layout, attention_mask.blocks
    # Autocast leaves Q and K in the rotation's FP32.
    q, k, v = (x.transpose(1, 2).to(value.dtype) for x in (query, key, value))
    if isinstance(layout, Pack):
        out = _in_pack(q, k, v, layout, blocks, scaling)
    else:
        out = _in_batch(q.flatten(0, 1), k, v, layout, blocks, scaling)
    return out.unflatten(0, q.shape[:2]), None


def _in_pack(q: Tensor, k: Tensor, v: Tensor, pack: Pack, blocks: Tensor, scale: float | None) -> Tensor:
    out = _run("packed_sparse_attention", *(real_rows(pack, x) for x in (q, k, v)), blocks, pack.bounds, scale=scale)
    if pack.real is None:
        return out
    return out.new_zeros(q.shape).flatten(0, 1).index_copy(0, pack.real, out)


def _in_batch(q: Tensor, k: Tensor, v: Tensor, batch: Batch, blocks: Tensor, scale: float | None) -> Tensor:
    """A sequence is one page."""
    (pages, length), size = k.shape[:2], batch.columns.shape[2]
    sequences, columns = batch.sequences[:, 0], batch.columns.flatten(1)
    if len(q) * (blocks.shape[1] + 1) * size > pages * length:
        # The tile path needs whole blocks, at multiples of four. The copy costs less than the attention's reads.
        k, v = k[sequences, columns], v[sequences, columns]
        selection = blocks, sequences, batch.lines, batch.positions
        out = _run("block_sparse_attention", q, k, v, *selection, scale=scale, block_size=size)
    else:
        slot_table = sequences * length + columns
        slots = Blocks(blocks, slot_table, batch.lines, batch.positions, size).slots(slice(None), 1, pages * length)
        out = _run("sparse_attention", q, k, v, slots.int(), scale=scale)
    # These rows were given a token to attend to, because an empty row would take the slow row path.
    return out if batch.blind is None else out.masked_fill(batch.blind, 0)


def _run(op: str, q: Tensor, *tensors: Tensor, scale: float | None, **sizes: int) -> Tensor:
    if q.dtype != torch.float32:
        return getattr(ops, op)(q, *tensors, scale, **sizes)
    log_once(logging.WARNING, "An FP32 model's attention runs in plain torch. The kernels need BF16 or FP16.")
    return getattr(compute, op)(q, *tensors, *sizes.values(), scale, "torch", False, False, False)[0]
