"""Small calls that reach every specialisation of the attention kernels for a head shape."""

from collections.abc import Iterator, Sequence

import torch
from msgspec.structs import astuple

from triton_qsa.core.attention.arguments import AttentionCall, Blocks, TokenSlots
from triton_qsa.core.attention.config import MAX_QUERIES
from triton_qsa.core.op import Shape
from triton_qsa.core.sizes import BLOCK_SIZE, row_width

USUAL_INDEX_DTYPES = torch.int32, torch.int32, torch.int32, torch.int64  # SGLang's: only its positions are wide.


def calls(
    shape: Shape, index_dtypes: Sequence[torch.dtype], device: torch.device, cores: int, top_ks: Sequence[int]
) -> Iterator[AttentionCall]:
    """Every row has one token, so the calls take no time beyond compiling."""
    q_heads, kv_heads, dim, dtype = astuple(shape)
    cache = torch.zeros(1, 64, kv_heads, dim, dtype=getattr(torch, dtype), device=device)
    for top_k in top_ks:
        for rows in (1, (cores // 2 + 1) * MAX_QUERIES):  # With and without splits.
            q = cache.new_zeros(1, q_heads, dim).expand(rows, -1, -1)
            sizes = (rows, top_k), (1, 1), (rows,), (rows,)
            indices, table, requests, positions = (
                cache.new_zeros(size, dtype=kind) for size, kind in zip(sizes, index_dtypes, strict=True)
            )
            slots = torch.nn.functional.pad(indices[:1, :1], (0, row_width(top_k) - 1), value=-1).expand(rows, -1)
            for selection in (Blocks(indices, table, requests, positions, BLOCK_SIZE), TokenSlots(slots)):
                yield AttentionCall(q, cache, cache, selection, dim**-0.5, False)
