"""The instructions that move bytes between global memory and UB, and within UB."""

from typing import Any

import numpy as np

from tune.chip import rates
from tune.chip.core import ChipError, Copy, Work
from tune.chip.memref import Memref
from tune.chip.stream.core import BLOCK, DTYPES, StreamCore, fields, instruction, refuse, scalar_of

# By their numbers in the control register.
ATOMIC_TYPES = dict(enumerate(("f32", "f16", "s16", "s32", "s8", "bf16"), 1))
ATOMIC_OPS = dict(enumerate((np.add, np.maximum, np.minimum)))


def aligned(address: int) -> int:
    if address % BLOCK:
        raise ChipError(f"byte {address} on chip is not at the start of a block")
    return address


def note_copy(core: StreamCore, pipe: str, x: Memref, bursts: int) -> None:
    core.note(pipe, Copy(x.name, x.base, x.shape[0] * x.shape[1] * x.dtype.itemsize, bursts))


def store_global(core: StreamCore, target: Memref, source: Memref, values: Any) -> None:
    """The control register can make any store atomic."""
    core.rely_on(source, values)
    kind, op = core.registers["CTRL"] >> 6 & 7, core.registers["CTRL"] >> 9 & 3
    if kind:
        if kind not in ATOMIC_TYPES or op not in ATOMIC_OPS or DTYPES[ATOMIC_TYPES[kind]].itemsize != values.itemsize:
            refuse(f"the atomic mode {kind}, {op}")
        dtype = DTYPES[ATOMIC_TYPES[kind]]
        values = ATOMIC_OPS[op](target.array.view(dtype), values.view(dtype)).view(target.dtype)
    core.write(target, values)


def _elements(dtype: np.dtype, *sizes: int) -> list[int]:
    if any(size % dtype.itemsize for size in sizes):
        refuse("a copy of part of an element")
    return [size // dtype.itemsize for size in sizes]


@instruction(r"MOV\.OUT\.TO\.UB\.ALIGN\.(b\d+)\.V220", "MTE2")
def load(kind: str, core: StreamCore, target: int, source: int, config: int, gaps: int) -> None:
    """Each burst fills whole blocks. With no padding, its first element fills the rest of the last."""
    dtype, (bursts, size, left, right) = DTYPES[kind], fields(config, -4, 12, 21, -11, 6, 6)
    source_gap, target_gap = fields(gaps, 32, 32)
    length, source_gap, target_gap, block = _elements(dtype, size, source_gap, target_gap * BLOCK, BLOCK)
    if not bursts * length:
        return
    x = core.in_global(source, dtype, (bursts, length), length + source_gap)
    values, width = core.read(x), -(-(left + length + right) // block) * block
    if width > length:
        padded = np.empty((bursts, width), dtype)
        padded[...] = scalar_of(core.register("MOV.PAD.VAL"), dtype) if left or right else values[:, :1]
        padded[:, left : left + length] = values
        values = padded
    core.write(core.on_chip("UB", aligned(target), dtype, (bursts, width), width + target_gap), values)
    note_copy(core, "MTE2", x, bursts if source_gap or width > length else 1)


@instruction(r"MOV\.UB\.TO\.OUT\.ALIGN\.(b\d+)\.V220", "MTE3")
def store(kind: str, core: StreamCore, target: int, source: int, config: int, gaps: int) -> None:
    dtype, (bursts, size), (source_gap, target_gap) = DTYPES[kind], fields(config, -4, 12, 21), fields(gaps, 32, 32)
    length, source_gap, target_gap, block = _elements(dtype, size, source_gap * BLOCK, target_gap, BLOCK)
    if not bursts * length:
        return
    width = -(-length // block) * block
    x = core.on_chip("UB", aligned(source), dtype, (bursts, length), width + source_gap)
    y = core.in_global(target, dtype, (bursts, length), length + target_gap)
    store_global(core, y, x, core.read(x))
    note_copy(core, "MTE3", y, bursts if target_gap or width > length else 1)


@instruction(r"MOV\.UB\.TO\.UB\.v220", "V")
def move(core: StreamCore, target: int, source: int, config: int) -> None:
    bursts, blocks, *gaps = fields(config, -4, 12, 16, 16, 16)
    if bursts * blocks:
        x, y = (
            core.on_chip("UB", aligned(address), DTYPES["b8"], (bursts, blocks * BLOCK), (blocks + gap) * BLOCK)
            for address, gap in zip((source, target), gaps, strict=True)
        )
        core.write(y, core.read(x))
        core.note("V", Work("MOV", bursts * -(-blocks * BLOCK // rates.VECTOR_BYTES)))
