"""A strided view of memory, as the scheduled IR's `memref`."""

from functools import cache
from math import prod
from typing import Any, NamedTuple

import numpy as np


class Memref(NamedTuple):
    name: str  # The kernel's argument, or the memory on chip.
    memory: np.ndarray  # Bytes.
    base: int  # In bytes. The offset and the strides count elements.
    dtype: np.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    on_chip: bool = False
    buffer: tuple[str, int] | None = None  # In the scheduled IR, the name and number of the allocation.
    lanes: Any = ...  # The elements that a vector instruction uses, as an index.

    def __str__(self) -> str:
        if self.buffer:
            return f"the {self.name} buffer {self.buffer[0]}"
        first = self.offset if self.lanes is ... else int(np.arange(self.shape[0])[self.lanes].min())
        return f"{self.name} at byte {self.base + first * self.dtype.itemsize}"

    @property
    def array(self) -> np.ndarray:
        """The elements. This raises if any lies outside the memory, as the device would fault."""
        size = self.dtype.itemsize
        if 0 in self.shape:
            return np.empty(self.shape, self.dtype)
        strides = [stride * size for stride in self.strides]
        try:
            return np.ndarray(self.shape, self.dtype, self.memory, self.base + self.offset * size, strides)
        except (TypeError, ValueError):
            start = self.base + self.offset * size
            raise IndexError(f"{self.shape} elements at byte {start} are outside {self.name}") from None

    def viewed(self, offset: int, shape: list[int], strides: list[int]) -> "Memref":
        return Memref(*self[:4], offset, tuple(shape), tuple(strides), self.on_chip, self.buffer)

    def fractals(self, rows: int, columns: int) -> "Memref":
        """The first rows and columns of a matrix in L1 or L0C, which lies in strips: [strips, rows, strip width]."""
        width = self.shape[3]
        return self.viewed(self.offset, [-(-columns // width), rows, width], [self.strides[0], width, 1])

    def shadow(self, notes: np.ndarray, grain: int = 1) -> np.ndarray:
        """Of an array with an entry for each `grain` bytes of the memory, the entries that the elements cover."""
        if self.dtype.kind == "b":  # The chip packs them, and `memory` has a byte for each.
            start, strides = (self.base + self.offset) // 8, [stride // 8 for stride in self.strides[:-1]]
            shape = (*self.shape[:-1], -(-self.shape[-1] * self.strides[-1] // 8))
        else:
            size = self.dtype.itemsize // grain
            start, strides = self.base // grain + self.offset * size, [stride * size for stride in self.strides]
            shape = (*self.shape, size)
        step = notes.itemsize
        return np.ndarray(shape, notes.dtype, notes, start * step, [stride * step for stride in (*strides, 1)])


@cache
def dense(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(prod(shape[axis + 1 :]) for axis in range(len(shape)))


def from_strips(strips: np.ndarray) -> np.ndarray:
    """The matrix that lies in [strips, rows, strip width]."""
    return strips.swapaxes(0, 1).reshape(strips.shape[1], -1)


def to_strips(matrix: np.ndarray, width: int) -> np.ndarray:
    """Zeros fill the last strip."""
    if missing := -matrix.shape[1] % width:
        matrix = np.pad(matrix, [(0, 0), (0, missing)])
    return matrix.reshape(len(matrix), matrix.shape[1] // width, width).swapaxes(0, 1)
