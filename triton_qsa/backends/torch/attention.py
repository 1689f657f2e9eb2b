"""Attention in plain torch."""

from collections.abc import Sequence
from itertools import product
from math import ceil

import torch
from torch import Tensor

from triton_qsa.backends.torch.chunks import TorchConfig, cuts
from triton_qsa.core.attention.arguments import AttentionCall, new_result


def chunking(call: AttentionCall, room: int) -> tuple[int, list[tuple[slice, slice]], int]:
    """The rows in a chunk, its parts as (KV heads, their query heads), and the columns in a piece of its slots.

    The heads and the slots are cut only where one row is too much.
    """
    kv_heads, dim = call.k_cache.shape[2:]
    group = call.q.shape[1] // kv_heads
    heads = min(group, ceil(room / dim))
    columns = min(call.selection.width, ceil(room / (dim + heads)))
    pairs = room // (columns * (dim + heads) + heads * dim)  # Of a row and a KV head.
    return max(pairs // kv_heads, 1), list(product(cuts(kv_heads, pairs), cuts(group, heads))), columns


def attend(call: AttentionCall, config: TorchConfig) -> tuple[Tensor, Tensor]:
    out, lse = new_result(call.q)
    q, grouped_out, grouped_lse = (x.unflatten(1, (call.k_cache.shape[2], -1)) for x in (call.q, out, lse))
    step, parts, columns = chunking(call, config.chunk_elements)
    for rows in cuts(len(q), 1 if call.batch_invariant else step):  # A product's order of sums varies with its size.
        slots = call.slots(rows)
        for kv, own in parts:
            with torch.autocast(q.device.type, enabled=False):
                result, row_max, row_sum = online_softmax(call, kv, q[rows, kv, own].float(), slots.split(columns, 1))
            grouped_out[rows, kv, own], grouped_lse[rows, kv, own] = result, (row_max + row_sum.log()).squeeze(-1)
        call.settle_edge_rows(out[rows], lse[rows], slots)
    return out, lse


def score(call: AttentionCall, kv: slice, q: Tensor, slots: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The scaled scores of [rows, kv_heads, heads, dim], and K and V as [rows, kv_heads, slots, dim]."""
    part, padding = call._replace(k_cache=call.k_cache[:, :, kv], v_cache=call.v_cache[:, :, kv]), slots < 0
    k, v = (x.transpose(1, 2) for x in part.gather(slots.clamp(0, call.pool_slots - 1)))
    v.masked_fill_(padding[:, None, :, None], 0)  # A weight of zero would not silence a NaN.
    scores = (q @ dense_float(k).mT).mul_(call.scale).masked_fill_(padding[:, None, None], -torch.inf)
    return scores, k, v


def online_softmax(call: AttentionCall, kv: slice, q: Tensor, pieces: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """The output over pieces of the rows' slots, with each head's highest score and its sum of weights."""
    acc, row_sum = torch.zeros_like(q), torch.zeros_like(q[..., :1])
    row_max = torch.full_like(row_sum, torch.finfo(q.dtype).min)
    for slots in pieces:
        scores, _, v = score(call, kv, q, slots)
        new_max = torch.maximum(row_max, scores.amax(-1, keepdim=True))
        weights, decay = scores.sub_(new_max).exp_(), (row_max - new_max).exp_()
        row_max, row_sum = new_max, row_sum * decay + weights.sum(-1, keepdim=True)
        acc.mul_(decay).add_(weights @ dense_float(v))
    return acc.div_(row_sum), row_max, row_sum


def dense_float(x: Tensor) -> Tensor:
    """Casts and reorders in one pass; the product would otherwise copy again."""
    return x.to(torch.float32, memory_format=torch.contiguous_format)
