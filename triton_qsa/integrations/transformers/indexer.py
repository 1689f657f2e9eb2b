"""Our indexer on the weights of transformers' indexer. The cache is left just as transformers would leave it."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from triton_qsa.integrations.transformers.layouts import Batch, Pack, real_rows
from triton_qsa.integrations.transformers.versions import POOLED_CACHE
from triton_qsa.ops import compute
from triton_qsa.ops.select import select_blocks


@torch.no_grad()
def select(
    family: ModuleType, indexer: Any, hidden: Tensor, rotation: tuple[Tensor, Tensor], layout: Batch | Pack, cache: Any
) -> Tensor:
    """Each row's blocks, counted from the start of its document. `family` is the module that defines the model."""
    batch, rows, _ = hidden.shape
    heads = indexer.index_qk_proj(hidden).unflatten(2, (-1, indexer.index_head_dim))
    q, token_keys = heads[:, :, :-1], heads[:, :, -1]
    cos, sin = (x.expand(batch, -1, -1) for x in rotation)  # Without a pooled cache, they cover the past too.

    def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return family.apply_rotary_pos_emb(x, cos=cos, sin=sin, unsqueeze_dim=2)

    def pool(members: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """A block's key is its members' mean, and has the rotation of the first."""
        return rotate(indexer.k_layernorm(members.float().mean(2, keepdim=True).to(heads.dtype)), cos, sin)[:, :, 0]

    if POOLED_CACHE and cache is not None and isinstance(layout, Batch):
        parts, layer, size = (token_keys, cos, sin), indexer.layer_idx, indexer.compress_ratio
        groups, tail = family.prepare_compression_groups(
            torch.cat(parts, 2), layout.counts, group_size=size, tail=cache.get_compression_tail(layer)
        )
        members, *rotations = groups.split([x.shape[2] for x in parts], 3)
        keys = pool(members, *(x[:, :, 0] for x in rotations))
        keys = cache.update_compressed_states(keys, layer, layout.counts, rows, size, tail=tail, groups=groups)
    else:
        if cache is not None:
            token_keys = cache.update_indexer(token_keys, indexer.layer_idx)
        leaders = layout.sequences[..., 0], layout.columns[..., 0].clamp(max=cos.shape[1] - 1)
        keys = pool(token_keys[layout.sequences, layout.columns], cos[leaders], sin[leaders])

    q = real_rows(layout, rotate(indexer.q_layernorm(q), cos[:, -rows:], sin[:, -rows:]))
    offsets = layout.lines * keys.shape[1]
    # Autocast leaves the queries and the keys in the rotation's FP32.
    q, keys = q.to(heads.dtype), keys.flatten(0, 1)[:, None].to(heads.dtype)
    ranges: tuple[Any, Any] = offsets + layout.firsts, offsets + layout.ends
    top_k = indexer.token_budget // indexer.compress_ratio
    if q.dtype == torch.float32:
        return compute.select_blocks(q, keys, None, *ranges, top_k, "torch")
    return select_blocks(q, keys, *ranges, top_k)
