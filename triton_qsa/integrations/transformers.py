"""`attn_implementation="triton_qsa"` for transformers' Qwen4 models."""

import logging
from math import ceil
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from triton_qsa.core.log import log_once
from triton_qsa.core.sizes import BLOCK_SIZE
from triton_qsa.ops import compute
from triton_qsa.ops.attention import sparse_attention

NAME = "triton_qsa"


def register() -> None:
    """Call it before loading a model with `attn_implementation="triton_qsa"`."""
    AttentionInterface.register(NAME, _attention)


def _attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    indices: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """The tensors are [batch, heads, length, dim]. `indices` already accounts for causality and padding."""
    name = type(module).__name__
    if not name.startswith("Qwen4") or (indices is None and "Vision" not in name):
        raise ValueError(f'attn_implementation="{NAME}" is for the Qwen4 models\' sparse attention, and this is {name}')
    if indices is None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, dropout, scaling, **kwargs)
    if dropout:
        raise ValueError(f'attn_implementation="{NAME}" has no dropout, but it is {dropout}; call model.eval()')

    batch, _, rows, _ = query.shape
    # Autocast leaves Q and K in the rotation's FP32.
    q, k, v = (x.transpose(1, 2).to(value.dtype) for x in (query, key, value))
    if rows * indices.shape[2] > k.shape[1]:  # Otherwise the copy would cost more than the attention.
        k, v, indices = _align_blocks(k, v, indices)
    first_slots = torch.arange(batch, device=q.device)[:, None, None] * k.shape[1]  # A sequence is one page.
    slots = torch.where(indices < 0, indices, indices + first_slots.to(indices.dtype))
    arguments = q.flatten(0, 1), k, v, slots.flatten(0, 1), scaling
    if q.dtype == torch.float32:
        log_once(logging.WARNING, "An FP32 model's attention runs in plain torch. The kernels need BF16 or FP16.")
        out: Any = compute.sparse_attention(*arguments, "torch", False, False, False)[0]
    else:
        out = sparse_attention(*arguments)
    return out.unflatten(0, (batch, rows)), None


def _align_blocks(k: Tensor, v: Tensor, indices: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Left padding starts a sequence's blocks at any token. The tile path needs whole ones, at multiples of four."""
    batch, length = k.shape[:2]
    starts = torch.maximum(indices[:, :, :1], indices[:, :, 1 - BLOCK_SIZE, None])  # Of a first block, or a tail.
    shift = (-starts % BLOCK_SIZE).masked_fill(starts < 0, 0).amax(1, keepdim=True)
    room = (ceil((length - 1) / BLOCK_SIZE) + 1) * BLOCK_SIZE  # Whole blocks, after any shift.
    tokens = (torch.arange(room, device=k.device) - shift[:, 0]).clamp(0, length - 1)
    sequences = torch.arange(batch, device=k.device)[:, None]
    return k[sequences, tokens], v[sequences, tokens], torch.where(indices < 0, indices, indices + shift)
