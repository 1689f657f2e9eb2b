"""Small calls that reach every specialisation of the indexer's kernels for a head shape."""

from collections.abc import Iterator, Sequence
from itertools import product

import torch

from triton_qsa.core.indexer.arguments import IndexerCall
from triton_qsa.core.indexer.config import PAGE_STEP
from triton_qsa.core.op import Shape


def calls(
    shape: Shape, index_dtypes: Sequence[torch.dtype], device: torch.device, cores: int, top_ks: Sequence[int]
) -> Iterator[IndexerCall]:
    """Every range is empty, and all the index tensors get the first dtype."""
    q = torch.zeros(1, shape.q_heads, shape.dim, dtype=getattr(torch, shape.dtype), device=device)
    zero = q.new_zeros(1, dtype=index_dtypes[0])
    for top_k, keys in product(top_ks, (PAGE_STEP, 16_384)):  # With and without splits.
        cache, table = q.new_zeros(keys, shape.dim), zero.new_zeros(1, keys // PAGE_STEP)
        yield IndexerCall(q, cache, None, zero, zero, top_k)
        yield IndexerCall(q, cache.unflatten(0, (-1, PAGE_STEP)), table, zero, zero, top_k)
