"""Small calls that reach every specialisation of the kernels for a head shape."""

from collections.abc import Iterator, Sequence

import torch

from triton_qsa.kernels.config import MAX_QUERIES, SORT_SIZES
from triton_qsa.problem import Blocks, Problem, TokenSlots


def warmup_problems(
    heads: tuple[int, int], dim: int, dtype: torch.dtype, index_dtypes: Sequence[torch.dtype], device: torch.device,
    cores: int, top_ks: Sequence[int] = SORT_SIZES,
) -> Iterator[Problem]:
    """Every row has one token, so the calls take no time beyond compiling."""
    cache = torch.zeros(1, 64, heads[1], dim, dtype=dtype, device=device)
    for top_k in top_ks:
        for rows in (1, (cores // 2 + 1) * MAX_QUERIES):  # With and without splits.
            q = cache.new_zeros(1, heads[0], dim).expand(rows, -1, -1)
            shapes = (rows, top_k), (1, 1), (rows,), (rows,)
            indices, table, requests, positions = (
                cache.new_zeros(shape, dtype=kind) for shape, kind in zip(shapes, index_dtypes, strict=True)
            )
            slots = torch.nn.functional.pad(indices[:1, :1], (0, 4 * top_k + 2), value=-1).expand(rows, -1)
            for selection in (Blocks(indices, table, requests, positions, 4), TokenSlots(slots)):
                yield Problem(q, cache, cache, selection, dim**-0.5, False)
