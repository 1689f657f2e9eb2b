"""A core for the instruction stream that refuses what would go wrong on the chip, and notes its uses of memory.

Huawei's library often computes whole vectors of which only a part was written, and then ignores the rest. So a read of
unwritten memory is a fault only if it matters. To tell, a twin of the core runs each instruction too, on memories that
began with other rubbish. The two must agree on all that they store, multiply, gather by, or give to the scalar unit.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from tune.chip.core import CHIP_BYTES, Access, ChipError, Program, Use, refuse_nan
from tune.chip.memref import Memref
from tune.chip.stream.core import Instruction, StreamCore

_RUBBISH = np.random.default_rng(0).integers(0, 255, max(CHIP_BYTES.values()), np.uint8)


class _Twin(StreamCore):
    """It changes nothing but its own memories."""

    def __init__(self, name: str, program: Program) -> None:
        super().__init__(name, program)
        self.relied_on: list[bytes] = []
        for memory in self.memories.values():
            memory[:] = _RUBBISH[: len(memory)]

    def note(self, pipe: str, what: Any) -> int:
        return 0

    def unit_flags(self, *_: Any, **__: Any) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()

    def signal_peers(self, pipe: str, number: int) -> None:
        pass

    def write(self, x: Memref, values: Any) -> None:
        if x.on_chip:
            super().write(x, values)

    def rely_on(self, source: Any, values: Any, multiplied: bool = False) -> None:
        self.relied_on.append(np.asarray(values).tobytes())


class CheckedStreamCore(StreamCore):
    def __init__(self, name: str, program: Program) -> None:
        super().__init__(name, program)
        self._twin = _Twin(name, program)
        self._twin.tensors = self.tensors
        self._running, self._pipe = "", ""
        self._use: Use | None = None  # Of the instruction that is running.

    def handler(self, name: str, known: Instruction) -> Callable[..., int | None]:
        pipe, meaning = known
        if pipe is None:
            return super().handler(name, known)

        def checked(*operands: int) -> int | None:
            self._running, self._pipe, self._use = name, pipe, None
            meaning(self._twin, *operands)
            return meaning(self, *operands)

        return checked

    def _access(self, x: Memref, writes: bool) -> None:
        if self._use is None:
            self._use = Use([])
            self.note(self._pipe, self._use)
        self._use.accesses.append(Access(x, writes))

    def keep_order(self, pipe: str) -> None:
        self.barrier(pipe)

    def _lanes(self, dtype: np.dtype, lanes: Any) -> Memref:
        return self.on_chip("UB", 0, dtype, (CHIP_BYTES["UB"] // dtype.itemsize,))._replace(lanes=lanes)

    def read(self, x: Memref) -> np.ndarray:
        self._access(x, False)
        return super().read(x)

    def write(self, x: Memref, values: Any) -> None:
        self._access(x, True)
        super().write(x, values)

    def read_lanes(self, dtype: np.dtype, lanes: Any, needed: Any = None) -> np.ndarray:
        self._access(self._lanes(dtype, lanes if needed is None else needed), False)
        return super().read_lanes(dtype, lanes)

    def write_lanes(self, dtype: np.dtype, lanes: Any, values: Any) -> None:
        self._access(self._lanes(dtype, lanes), True)
        super().write_lanes(dtype, lanes, values)

    def rely_on(self, source: Any, values: Any, multiplied: bool = False) -> None:
        if self._twin.relied_on.pop(0) != np.asarray(values).tobytes():
            reader = f"{self.name} {self._pipe} reads {source} in {self._running}"
            raise ChipError(f"{reader}, and that depends on memory which nothing has written")
        if multiplied:
            refuse_nan(values, source)
