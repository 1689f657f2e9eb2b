"""Attention written plainly, row by row, in float64 on the CPU. It shares no code with the backends."""

import math
import sys
from collections.abc import Sequence

import torch
from torch import Tensor

ATOL = RTOL = 0.025  # The absolute part is for a V of standard normal values, and scales with V.
MAX_RELATIVE_L2 = 0.008
LSE_ATOL = 0.005


def expand_blocks(
    block_indices: Tensor,
    page_table: Tensor,
    request_ids: Tensor,
    positions: Tensor,
    page_size: int,
    block_size: int = 4,
) -> list[list[int]]:
    """Each row's slots in the block op. A token past the page table, or a position from 2^30, is past any cache."""
    table = page_table.tolist()

    def slot(request: int, token: int) -> int:
        if request >= len(table) or token // page_size >= len(table[request]):
            return sys.maxsize
        return int(table[request][token // page_size] * page_size + token % page_size)

    rows = []
    for blocks, request, position in zip(block_indices.tolist(), request_ids.tolist(), positions.tolist(), strict=True):
        length = max(position + 1, 0) if request >= 0 else 0
        complete = length // block_size
        tokens = [block * block_size + i for block in blocks if 0 <= block < complete for i in range(block_size)]
        tokens += range(complete * block_size, length)
        rows.append([slot(request, token) for token in tokens] if length <= 2**30 else [sys.maxsize])
    return rows


def attention(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, slots: list[list[int]], scale: float | None = None
) -> tuple[Tensor, Tensor]:
    """The output and the LSE of each row over its list of slots."""
    q = q.cpu().double()
    k_cache, v_cache = k_cache.flatten(0, -3), v_cache.flatten(0, -3)
    scale = q.shape[2] ** -0.5 if scale is None else scale
    group = q.shape[1] // k_cache.shape[1]
    out = torch.zeros_like(q)
    lse = torch.full(q.shape[:2], -math.inf, dtype=torch.float64)
    for row, listed in enumerate(slots):
        valid = [slot for slot in listed if slot >= 0]
        if any(slot >= len(k_cache) for slot in valid):
            out[row] = lse[row] = math.nan
        elif valid:
            k, v = k_cache[valid].cpu().double(), v_cache[valid].cpu().double()
            for kv_head in range(k.shape[1]):
                heads = slice(kv_head * group, (kv_head + 1) * group)
                scores = q[row, heads] @ k[:, kv_head].T * scale
                out[row, heads] = scores.softmax(1) @ v[:, kv_head]
                lse[row, heads] = scores.logsumexp(1).nan_to_num(math.nan, math.nan, math.nan)
    return out, lse


def relative_l2(out: Tensor, expected: Tensor) -> float:
    """Over the rows that are expected to be finite."""
    finite = expected.isfinite()
    return float((out.cpu().double() - expected)[finite].norm() / expected[finite].norm().clamp(min=1e-30))


def mismatch(result: Sequence[Tensor], expected: tuple[Tensor, Tensor]) -> str | None:
    """Which of the accuracy gates an output and its LSE, if there is one, miss. None if they pass."""
    out, *lse = (x.cpu().double() for x in result)
    if not torch.allclose(out, expected[0], atol=ATOL, rtol=RTOL, equal_nan=True):
        return f"the output is outside atol = rtol = {RTOL}"
    if not relative_l2(out, expected[0]) < MAX_RELATIVE_L2:
        return f"the output's relative L2 error is over {MAX_RELATIVE_L2}"
    if lse and not torch.allclose(lse[0], expected[1], atol=LSE_ATOL, rtol=1e-5, equal_nan=True):
        return f"the LSE is off by more than {LSE_ATOL}"
    return None
