"""A core that refuses what would go wrong on the chip, and lists its uses of memory for `races`."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from tune.inspect_ir import SPACES
from tune.schedule import rates
from tune.schedule.core import CHIP_BYTES, Core
from tune.schedule.memref import Memref

UNIT_BYTES = 512  # L0C has a unit flag for each.


class ChipError(RuntimeError):
    pass


class Access(NamedTuple):
    memref: Memref
    writes: bool


def describe(x: Memref) -> str:
    if not x.buffer:
        return f"{x.name} at {x.offset}"
    name, kind = re.findall(r"^(\S+) .*memref<(\w+)", x.buffer)[0]
    return f"the {SPACES[x.name]} buffer %{name} ({kind}, at byte {x.base // (8 if x.dtype.kind == 'b' else 1)})"


class CheckedCore(Core):
    def __init__(self, name: str, program: int, flags: Counter[tuple[str, str, int]]) -> None:
        super().__init__(name, program, flags)
        self._temporaries: list[Memref] = []
        # Buffers share addresses, so each byte remembers which of them wrote it last.
        self._numbers: dict[str, int] = {}
        self._writers = {space: np.zeros(len(memory), np.int32) for space, memory in self.memories.items()}
        self._units = np.zeros(CHIP_BYTES["cc"] // UNIT_BYTES, bool)  # Set where a product waits to be stored.
        self._releases = np.full(len(self._units), -1)  # For each, the place in the trace of its last change.

    @property
    def accesses(self) -> list[Access]:
        return [access for _, kind, *details in self.trace if kind == "use" for access in details[1]]

    def pointer_cast(self, address: int, text: str) -> Memref:
        """Each time, it is a new buffer, even in a loop."""
        number = len(self._numbers) + 1
        self._numbers[buffer := f"{text} {number}"] = number
        return super().pointer_cast(address, text)._replace(buffer=buffer)

    def use(self, pipe: str, written: Memref | None, *read: Any) -> None:
        uses = [(x, False) for x in read] + [(x, True) for x in (*self._temporaries, written)]
        self._temporaries = []
        uses = [(x, writes) for x, writes in uses if isinstance(x, Memref) and 0 not in x.shape and x.name != "stack"]
        for x, writes in (use for use in uses if use[0].buffer):
            number, writers = self._numbers[x.buffer], x.shadow(self._writers[x.name])
            if writes:
                writers[...] = number
            elif (writers != number).any():
                raise ChipError(f"{self.name} {pipe} reads {describe(x)} where nothing has written it")
        self.note("use", pipe, [Access(*use) for use in uses])

    def use_element(self, x: Memref, index: list[int], writes: bool) -> None:
        element = x.viewed(x.offset + sum(at * stride for at, stride in zip(index, x.strides, strict=True)), [1], [1])
        self.use("S", *([element] if writes else [None, element]))

    def temp_buffer(self, x: Memref) -> None:
        self._temporaries.append(x)

    def drain(self, pipe: str) -> None:
        self.note("drain", pipe)

    def operands(self, a: Memref, b: Memref, m: int, k: int, n: int, text: str) -> tuple[np.ndarray, np.ndarray]:
        strips, full = b.shape[0], b.shape[1] * b.shape[2]
        # To move part of a transposed operand, AscendNPU-IR 1.1 and 1.2 loop over all of its strips, and not only over
        # those that half of L0B has room for. They do so if it has no more strips than fractals in a strip.
        if "b_transpose" in text and 16 * strips <= n < full and n * k * b.dtype.itemsize > rates.L0_HALF:
            raise ChipError(f"the library writes past its half of L0B, for {n} of the {full} rows of {describe(b)}")
        matrices = super().operands(a, b, m, k, n, text)
        for x, matrix in zip((a, b), matrices, strict=True):
            if np.isnan(matrix).any():  # Tests fill the workspace with it.
                raise ChipError(f"a product reads NaN from {describe(x)}, which may cause an execution error")
        return matrices

    @contextmanager
    def unit_flags(self, pipe: str, fractals: Memref, conditions: list[bool], text: str) -> Iterator[None]:
        """A product waits until its units' flags are clear, and a store until they are set. Either may flip them."""
        modes = re.findall(r"unit_flag<(\w+)>", text)
        mode = next((mode for mode, holds in zip(modes, conditions or [True], strict=False) if holds), "DISABLED")
        if mode == "DISABLED":
            yield
            return
        covered = np.zeros(CHIP_BYTES["cc"], bool)
        fractals.shadow(covered)[...] = True
        units = covered.reshape(-1, UNIT_BYTES).any(1)
        if (self._units[units] != (pipe == "FIX")).any():
            raise ChipError(f"deadlock: cube {pipe} waits for ever for a unit flag of {describe(fractals)}")
        for place in set(self._releases[units].tolist()) - {-1}:
            self.note("acquire", pipe, place)
        yield
        if mode == "ENABLED_WITH_UPDATE":
            self._units[units], self._releases[units] = pipe == "M", len(self.trace)
            self.note("release", pipe)

    def check_end(self) -> None:
        if self._units.any():
            raise ChipError("a unit flag is still set at the end, and would hold up a product of the next kernel")
