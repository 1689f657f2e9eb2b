"""Where the blocks of one forward pass lie among its tokens. It is worked out once, and all the layers share it.

A block is a run of real tokens, counted from the start of its document, so padding may lie inside one. In both layouts,
`x[sequences, columns]` turns `[batch, tokens, ...]` into `[lines, blocks, block_size, ...]`. A row may select the
blocks from `firsts` up to `ends` in the line that `lines` names.
"""

from math import ceil
from typing import NamedTuple

import torch
from torch import Tensor

from triton_qsa.core.sizes import BLOCK_SIZE


class Batch(NamedTuple):
    """Each sequence is one document, and has a line of its own. Its earlier tokens may be in a cache."""

    sequences: Tensor
    columns: Tensor
    lines: Tensor
    firsts: int
    ends: Tensor
    positions: Tensor  # [rows], among the sequence's real tokens. A row of padding repeats its neighbour's.
    blind: Tensor | None  # [rows, 1, 1], true for the padding before a sequence's first real token.
    counts: Tensor

    @classmethod
    def of(cls, counts: Tensor, seen: Tensor, padded: bool, block_size: int) -> "Batch":
        """It needs no sync.

        Args:
            counts: [batch, columns + 1], the number of real tokens before each column. If it starts at -n, its first
                n entries stand for no column.
            seen: [batch, new tokens], the number of real tokens up to and with each row.
        """
        batch, length = len(counts), counts.shape[1] - 1
        ranks = torch.arange(1, ceil(length / block_size) * block_size + 1, device=counts.device)
        columns = torch.searchsorted(counts, ranks.repeat(batch, 1)) + (counts[:, :1] - 1)
        columns = columns.clamp(max=length - 1).view(batch, -1, block_size)
        sequences = torch.arange(batch, dtype=torch.int32, device=counts.device)[:, None]
        lines, seen = sequences.expand_as(seen).flatten(), seen.flatten().int()
        blind = (seen == 0)[:, None, None] if padded else None
        return cls(sequences[..., None], columns, lines, 0, seen // block_size, (seen - 1).clamp(min=0), blind, counts)


class Pack(NamedTuple):
    """Some sequence has several documents. The rows are the batch's real tokens, and all their blocks form one line."""

    sequences: Tensor
    columns: Tensor
    lines: int
    firsts: Tensor
    ends: Tensor
    real: Tensor | None  # The rows' places in the flattened batch, if it has padding.
    bounds: Tensor  # The documents' bounds among the rows, on the host.

    @classmethod
    def of(cls, real: Tensor, bounds: Tensor, shape: torch.Size, device: torch.device) -> "Pack":
        """`real` and `bounds` are on the host. `shape` is that of the batch."""
        lengths = torch.arange(1, len(real) + 1) - bounds[:-1].repeat_interleave(bounds.diff())
        closes = lengths % BLOCK_SIZE == 0
        members = real[closes.nonzero() + torch.arange(1 - BLOCK_SIZE, 1)][None].to(device)
        ends = closes.cumsum(0)
        firsts, ends = torch.stack([ends - lengths // BLOCK_SIZE, ends]).to(device, torch.int32)
        places = real.to(device) if len(real) < shape.numel() else None
        return cls(members // shape[1], members % shape[1], 0, firsts, ends, places, bounds)


class Mask(NamedTuple):
    """What the layers get in the place of an attention mask. The indexer returns it with the rows' `blocks`."""

    layout: Batch | Pack
    blocks: Tensor | None = None

    # Before transformers 5.26, an attention module asks for its mask's type, and joins that mask with the indexer's.
    @property
    def dtype(self) -> torch.dtype:
        return torch.bool

    def is_floating_point(self) -> bool:
        return False

    def __and__(self, selected: "Mask") -> "Mask":
        return selected


def real_rows(layout: Batch | Pack, x: Tensor) -> Tensor:
    """[batch, tokens, ...] becomes [rows, ...]."""
    x = x.flatten(0, 1)
    return x if isinstance(layout, Batch) or layout.real is None else x.index_select(0, layout.real)
