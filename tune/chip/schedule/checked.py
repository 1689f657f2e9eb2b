"""A core for the scheduled IR that refuses what would go wrong on the chip, and notes its uses of memory."""

import re
from typing import Any

import numpy as np

from tune.chip.core import Access, ChipError, Program, Use, refuse_nan
from tune.chip.memref import Memref
from tune.chip.schedule.core import L0_HALF, ScheduleCore


class CheckedScheduleCore(ScheduleCore):
    def __init__(self, name: str, program: Program) -> None:
        super().__init__(name, program)
        self._temporaries: list[Memref] = []
        # Buffers share addresses, so each byte remembers which of them wrote it last.
        self._buffers = 0
        self._writers = {space: np.zeros(len(memory), np.int32) for space, memory in self.memories.items()}

    def pointer_cast(self, address: int, text: str) -> Memref:
        """Each time, it is a new buffer, even in a loop."""
        self._buffers += 1
        name, kind = re.findall(r"^(\S+) .*memref<(\w+)", text)[0]
        buffer = f"%{name} ({kind}, at byte {address})", self._buffers
        return super().pointer_cast(address, text)._replace(buffer=buffer)

    def use(self, pipe: str, written: Memref | None, *read: Any) -> None:
        uses = [(x, False) for x in read] + [(x, True) for x in (*self._temporaries, written)]
        self._temporaries = []
        uses = [(x, writes) for x, writes in uses if isinstance(x, Memref) and 0 not in x.shape and x.name != "stack"]
        for x, writes in (use for use in uses if use[0].buffer):
            number, writers = x.buffer[1], x.shadow(self._writers[x.name])
            if writes:
                writers[...] = number
            elif (writers != number).any():
                raise ChipError(f"{self.name} {pipe} reads {x} where nothing has written it")
        self.note(pipe, Use([Access(*use) for use in uses]))

    def temp_buffer(self, x: Memref) -> None:
        self._temporaries.append(x)

    def by_scalar_unit(self, accesses: int) -> None:
        """Another release of the library may not wait there, so no order may rest on it."""

    def operands(self, a: Memref, b: Memref, m: int, k: int, n: int, text: str) -> tuple[np.ndarray, np.ndarray]:
        strips, full = b.shape[0], b.shape[1] * b.shape[2]
        # To move part of a transposed operand, AscendNPU-IR 1.1 and 1.2 loop over all of its strips, and not only over
        # those that half of L0B has room for. They do so if it has no more strips than fractals in a strip.
        if "b_transpose" in text and 16 * strips <= n < full and n * k * b.dtype.itemsize > L0_HALF:
            raise ChipError(f"the library writes past its half of L0B, for {n} of the {full} rows of {b}")
        matrices = super().operands(a, b, m, k, n, text)
        for x, matrix in zip((a, b), matrices, strict=True):
            refuse_nan(matrix, x)
        return matrices
