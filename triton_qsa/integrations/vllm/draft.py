"""The positions of MTP's draft steps, whose selection stays while their own positions advance."""

from functools import cache

import torch
from torch import Tensor

from triton_qsa.core import machine
from triton_qsa.core.sizes import BLOCK_SIZE, power_of_two

TAIL = BLOCK_SIZE - 1  # A row of the compact indices has its blocks, and then so many tokens. Both are padded with -1.


def _new_scratch(rows: int, device: torch.device) -> Tensor:
    scratch = torch.zeros(3, rows, dtype=torch.int64, device=device)
    scratch[0] = TAIL
    return scratch


_lasting_scratch = cache(_new_scratch)  # A graph may hold one, so none is dropped.


class SelectedPositions:
    """Where each row attends from: the end of its selection's tail, or with no tail the end of its own block.

    The op adds no tail at the end of a block. Each call reads its arguments anew, and overwrites the last result.
    A torch op costs the host more than all else here, so there are only three, and none allocates or converts.
    """

    @torch.inference_mode(False)
    def __init__(self, rows: int, device: torch.device) -> None:
        """One that is made in a capture has its constants only inside that graph."""
        make = _new_scratch if machine.capturing(device) else _lasting_scratch
        self._tail, self._last, self._result = make(power_of_two(rows, 256), device)[:, :rows]
        # An int32 that is written here reads as unsigned in `_last`. So the -1 of no tail exceeds every position.
        self._low_words = self._last.view(torch.int32)[::2]

    def of(self, tails: Tensor, positions: Tensor) -> Tensor:
        torch.amax(tails, 1, out=self._low_words)
        ends = torch.bitwise_or(positions, self._tail, out=self._result)  # Padding stays at -1.
        return torch.minimum(ends, self._last, out=ends)
