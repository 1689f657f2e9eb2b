"""A core that the native code of a kernel drives, one machine instruction at a time."""

import re
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple, TypeVar

import ml_dtypes
import numpy as np

from tune.chip.core import Core, Program
from tune.chip.memref import Memref
from tune.chip.stream.native import native
from tune.standin_device import Compiled

BLOCK = 32  # Bytes. Addresses on chip are multiples of it, and most strides count it.
TENSOR_BITS = 40  # The arguments lie so far apart that an address which strays from one reaches no other.
DTYPES = {name: np.dtype(kind) for name, kind in {
    "f16": "f2", "bf16": ml_dtypes.bfloat16, "f32": "f4", "s8": "i1", "s16": "i2", "s32": "i4", "s64": "i8",
    "u8": "u1", "u16": "u2", "u32": "u4", "u64": "u8", "b8": "u1", "b16": "u2", "b32": "u4",
}.items()}  # fmt: skip

_Meaning = TypeVar("_Meaning", bound=Callable[..., Any])


class Instruction(NamedTuple):
    pipe: str | None  # The one on which it uses memory or registers. None for flags and barriers.
    meaning: Callable[..., int | None]  # Of the core and the operands.


_KNOWN: dict[str, Instruction] = {}


def instruction(pattern: str, pipe: str | None) -> Callable[[_Meaning], _Meaning]:
    """Registers the meaning of each intrinsic with such a name. It gets the pattern's groups before the core."""

    def register(meaning: _Meaning) -> _Meaning:
        _KNOWN[pattern] = Instruction(pipe, meaning)
        return meaning

    return register


def refuse(what: str, *_: Any) -> None:
    raise NotImplementedError(f"the model doesn't know {what}")


@cache
def _look_up(name: str) -> Instruction:
    """An unknown one is an error only if it is reached, as the library has many branches that never run."""
    for pattern, (pipe, meaning) in _KNOWN.items():
        if match := re.fullmatch(pattern, name):
            return Instruction(pipe, partial(meaning, *match.groups()))
    return Instruction(None, partial(refuse, f"the instruction {name}"))


def fields(word: int, *widths: int) -> list[int]:
    """The operands that are packed in a word, from bit 0 up. A negative width is bits that must be zero."""
    found, rest = [], word
    for width in widths:
        if width > 0:
            found.append(rest & (1 << width) - 1)
        elif rest & (1 << -width) - 1:
            break
        rest >>= abs(width)
    if rest:
        refuse(f"the operand {word:#x}")
    return found


def scalar_of(word: int, dtype: np.dtype) -> Any:
    return np.frombuffer(word.to_bytes(8, "little"), dtype)[0]


class StreamCore(Core):
    def __init__(self, name: str, program: Program) -> None:
        super().__init__(name, program)
        self.tensors: list[Memref] = []
        self.registers: dict[Any, Any] = {"CTRL": 0, ("MASK", 0): 2**64 - 1, ("MASK", 1): 2**64 - 1}
        self._typed_ub = cache(lambda dtype: self.memories["UB"].view(dtype))

    def run(self, compiled: Compiled, function: str, arguments: list[Any]) -> None:
        code = native(compiled.lowered.streams, function)
        self.scalar = code.counts
        self.scalar[:] = 0, 0, 0, 0
        code.run(
            [self.handler(name, _look_up(name)) for name, _ in code.instructions], list(map(self._word, arguments))
        )

    def _word(self, argument: Any) -> Any:
        if not isinstance(argument, Memref):
            return argument
        self.tensors.append(argument)
        return len(self.tensors) << TENSOR_BITS

    def handler(self, name: str, known: Instruction) -> Callable[..., int | None]:
        return partial(known.meaning, self)

    def register(self, name: Any) -> Any:
        if name not in self.registers:
            refuse(f"what {name} holds before it is set")
        return self.registers[name]

    # Memory. Strides count elements.

    def on_chip(self, space: str, address: int, dtype: np.dtype, shape: tuple[int, ...], *strides: int) -> Memref:
        return Memref(space, self.memories[space], address, dtype, 0, shape, (*strides, 1), True)

    def in_global(self, address: int, dtype: np.dtype, shape: tuple[int, ...], *strides: int) -> Memref:
        number = address + (1 << TENSOR_BITS - 1) >> TENSOR_BITS
        if not 0 < number <= len(self.tensors):
            raise IndexError(f"the address {address:#x} is outside every tensor")
        name, memory, *_ = self.tensors[number - 1]
        return Memref(name, memory, address - (number << TENSOR_BITS), dtype, 0, shape, (*strides, 1))

    def read(self, x: Memref) -> np.ndarray:
        return x.array

    def write(self, x: Memref, values: Any) -> None:
        x.array[...] = values

    def read_lanes(self, dtype: np.dtype, lanes: Any, needed: Any = None) -> np.ndarray:
        """`lanes` is an index of UB's elements. `needed` is another, if the rest may be read for nothing."""
        return self._typed_ub(dtype)[lanes]

    def write_lanes(self, dtype: np.dtype, lanes: Any, values: Any) -> None:
        self._typed_ub(dtype)[lanes] = values

    # What only `CheckedStreamCore` attends to.

    def keep_order(self, pipe: str) -> None:
        """The hardware orders this instruction before the pipe's next, with no barrier and no wait."""

    def rely_on(self, source: Any, values: Any, multiplied: bool = False) -> None:
        """These values leave the core's memory, or steer it."""
