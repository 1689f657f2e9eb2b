"""A strided view of memory, as the IR's `memref`."""

import re
from functools import cache
from math import prod
from typing import NamedTuple

import ml_dtypes
import numpy as np

DTYPES = {"i1": "?", "i8": "i1", "i16": "i2", "i32": "i4", "i64": "i8", "f16": "f2", "f32": "f4"}


class Memref(NamedTuple):
    name: str  # The kernel's argument, or the memory on chip.
    memory: np.ndarray  # Bytes.
    base: int  # In bytes. The offset and the strides count elements.
    dtype: np.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    buffer: str = ""  # On chip, the allocation that it is a view of.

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
            raise IndexError(f"{self.shape} elements at {self.offset} are outside {self.name}") from None

    def viewed(self, offset: int, shape: list[int], strides: list[int]) -> "Memref":
        return Memref(self.name, self.memory, self.base, self.dtype, offset, tuple(shape), tuple(strides), self.buffer)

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


@cache
def result_type(text: str) -> tuple[tuple[int, ...], np.dtype, str]:
    """The shape (0 where dynamic), element type and memory of the last memref in an operation's text."""
    last = text[text.rindex("memref<") :]
    match = re.match(r"memref<((?:[\d?]+x)*)(\w+)(?:.*?address_space<(\w+)>)?", last)
    assert match, text
    shape = tuple(int(size) for size in match[1].replace("?", "0").split("x")[:-1])
    return shape, np.dtype(ml_dtypes.bfloat16 if match[2] == "bf16" else DTYPES[match[2]]), match[3]
