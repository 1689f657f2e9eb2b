"""Seeded block selections that overlap between neighbouring rows no more than a real indexer's do.

A block's importance follows Zipf's law, and each row keeps the best blocks by importance plus its own noise. The
law's exponent is fitted, for each stretch of rows, to the least sharing that has been published for real weights.
"""

from functools import cache

import torch
from torch import Tensor

from triton_qsa.core.sizes import BLOCK_SIZE

# Rows in a tile: the blocks in their union, over one row's. Qwen3.8-Flash-Next at 64K tokens, from BFinn/flashrt.
UNION_RATIOS = {2: 1.30, 4: 1.72, 8: 2.28, 16: 3.08}
MARGIN = 1.01  # Keeps a sample's unions above those ratios, and not just their mean.
STRETCH = 128  # Rows that share one ranking of the blocks.


def _zipf(blocks: int) -> Tensor:
    return -torch.log((torch.arange(blocks) + 0.5) / blocks)


@cache
def _exponent(blocks: int, top_k: int) -> float:
    """The steepest law whose expected unions reach UNION_RATIOS, or 0 where the context is too short for that."""
    importance = _zipf(min(blocks, 8192))
    share = top_k / blocks
    flat, steep = 0.0, 8.0
    for _ in range(12):
        exponent = (flat + steep) / 2
        low, high = -20.0, 100.0
        for _ in range(20):
            threshold = (low + high) / 2
            chance = torch.sigmoid(exponent * importance - threshold)
            low, high = (threshold, high) if chance.mean() > share else (low, threshold)
        reached = all((1 - (1 - chance) ** n).mean() >= MARGIN * ratio * share for n, ratio in UNION_RATIOS.items())
        flat, steep = (exponent, steep) if reached else (flat, exponent)
    return flat


def select(positions: Tensor, top_k: int, generator: torch.Generator, *, shared: bool = True) -> Tensor:
    """int32 [rows, top_k] for one request: complete blocks in no order, then -1. Unless `shared`, they are uniform."""
    selections = []
    for stretch in positions.split(STRETCH):
        complete = (stretch[:, None] + 1) // BLOCK_SIZE
        blocks = max(int(complete.max()), top_k)
        scores = torch.rand(len(stretch), blocks, generator=generator).logit_(eps=1e-7)
        if shared:
            fitted = max(int(complete.min()) // 64 * 64, top_k)
            scores += _exponent(fitted, top_k) * _zipf(blocks)[torch.randperm(blocks, generator=generator)]
        best = scores.masked_fill_(torch.arange(blocks) >= complete, -torch.inf).topk(top_k)
        selections.append(best.indices.masked_fill_(best.values == -torch.inf, -1))
    return torch.cat(selections).int()
