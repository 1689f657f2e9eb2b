"""Small calls that reach every specialisation of the kernels for a head shape."""

from collections.abc import Iterator, Sequence
from itertools import product

import torch

from triton_qsa.core.attention.arguments import Blocks, Problem, Scoring, TokenSlots
from triton_qsa.core.attention.config import MAX_QUERIES
from triton_qsa.core.op import Shape

USUAL_INDEX_DTYPES = torch.int32, torch.int32, torch.int32, torch.int64  # SGLang's: only its positions are wide.


def warmup_problems(
    shape: Shape, index_dtypes: Sequence[torch.dtype], device: torch.device, cores: int, top_ks: Sequence[int]
) -> Iterator[Problem]:
    """Every row has one token, so the calls take no time beyond compiling."""
    q_heads, kv_heads, dim, dtype, _ = shape
    cache = torch.zeros(1, 64, kv_heads, dim, dtype=getattr(torch, dtype), device=device)
    for top_k in top_ks:
        for rows in (1, (cores // 2 + 1) * MAX_QUERIES):  # With and without splits.
            q = cache.new_zeros(1, q_heads, dim).expand(rows, -1, -1)
            sizes = (rows, top_k), (1, 1), (rows,), (rows,)
            indices, table, requests, positions = (
                cache.new_zeros(size, dtype=kind) for size, kind in zip(sizes, index_dtypes, strict=True)
            )
            slots = torch.nn.functional.pad(indices[:1, :1], (0, 4 * top_k + 2), value=-1).expand(rows, -1)
            for selection in (Blocks(indices, table, requests, positions, 4), TokenSlots(slots)):
                yield Problem(q, cache, cache, selection, dim**-0.5, False)


def warmup_scorings(
    shape: Shape, index_dtype: torch.dtype, device: torch.device, top_ks: Sequence[int]
) -> Iterator[Scoring]:
    """Every range is empty."""
    q = torch.zeros(1, shape.q_heads, shape.dim, dtype=getattr(torch, shape.dtype), device=device)
    zero = q.new_zeros(1, dtype=index_dtype)
    for top_k, keys in product(top_ks, (16, 16_384)):  # With and without splits.
        cache = q.new_zeros(keys, shape.dim)
        yield Scoring(q, cache, None, zero, zero, top_k)
        yield Scoring(q, cache.unflatten(0, (-1, 16)), zero.new_zeros(1, keys // 16), zero, zero, top_k)
