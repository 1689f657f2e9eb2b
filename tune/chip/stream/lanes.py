"""Where a vector instruction finds its elements.

An instruction makes several *repeats*. Each works on 256 bytes of its widest operand, in eight blocks. An operand has a
stride between its blocks and one between its repeats. The mask either says which lanes of each repeat take part, or
counts the elements of all the repeats.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from tune.chip.core import CHIP_BYTES
from tune.chip.rates import VECTOR_BYTES
from tune.chip.stream.copies import aligned
from tune.chip.stream.core import BLOCK, StreamCore, fields

COUNTING = 1 << 56  # In the control register.
_cached = lru_cache(2**14)


class Operand(NamedTuple):
    address: int
    dtype: np.dtype
    block_stride: int = 1  # Both count blocks.
    repeat_stride: int = 8


class Lanes(NamedTuple):
    width: int  # Elements in a repeat.
    repeats: int
    mask: int
    total: int  # Elements in all the repeats, whether or not the mask has them.

    @classmethod
    def of(cls, repeats: int, width: int) -> "Lanes":
        return cls(max(width, 1), repeats, (1 << width) - 1, repeats * width)

    @classmethod
    def whole(cls, repeats: int, dtype: np.dtype) -> "Lanes":
        return cls.of(repeats, VECTOR_BYTES // dtype.itemsize)

    @classmethod
    def masked(cls, core: StreamCore, repeats: int, widest: np.dtype) -> "Lanes":
        registers, width = core.registers, VECTOR_BYTES // widest.itemsize
        low, every = registers["MASK", 0], (1 << width) - 1
        if registers["CTRL"] & COUNTING:
            return cls(width, -(-low // width), every, low)
        return cls(width, repeats, (low | registers["MASK", 1] << 64) & every, repeats * width)


@_cached
def active(lanes: Lanes) -> np.ndarray:
    """For each element that takes part, its place among all the repeats' lanes."""
    if lanes.total > 8 * CHIP_BYTES["UB"]:
        raise IndexError(f"{lanes.total} elements are outside UB")
    mask = np.array([lanes.mask >> lane & 1 for lane in range(lanes.width)], bool)
    return np.flatnonzero(np.tile(mask, lanes.repeats)[: lanes.total])


def as_index(places: np.ndarray, dtype: np.dtype) -> Any:
    """An index of UB's elements. A slice is faster, where one will do."""
    if not len(places):
        return places
    if places.min() < 0 or places.max() >= CHIP_BYTES["UB"] // dtype.itemsize:
        raise IndexError(f"a vector instruction reaches outside UB, from byte {places[0] * dtype.itemsize}")
    return slice(int(places[0]), int(places[-1]) + 1) if (np.diff(places) == 1).all() else places


@_cached
def places_of(x: Operand, lanes: Lanes) -> np.ndarray:
    per_block = BLOCK // x.dtype.itemsize
    repeat, lane = np.divmod(active(lanes), lanes.width)
    block = aligned(x.address) // BLOCK + repeat * x.repeat_stride + lane // per_block * x.block_stride
    return block * per_block + lane % per_block


@_cached
def index(x: Operand, lanes: Lanes) -> Any:
    return as_index(places_of(x, lanes), x.dtype)


@_cached
def steps(lanes: Lanes, target: Operand, *sources: Operand) -> list[list[Any]]:
    """The operands' indices, for all the repeats at once. If one reads what an earlier one wrote, for each in turn."""
    operands, repeat = (target, *sources), active(lanes) // lanes.width
    places = [places_of(x, lanes) for x in operands]
    written, *read = (own * x.dtype.itemsize // BLOCK for own, x in zip(places, operands, strict=True))
    together = [index(x, lanes) for x in operands]
    first_written = np.full(CHIP_BYTES["UB"] // BLOCK, lanes.repeats)
    first_written[written[::-1]] = repeat[::-1]
    if not any((first_written[blocks] < repeat).any() for blocks in read):
        return [together] if len(repeat) else []
    return [[as_index(own[repeat == turn], x.dtype) for own, x in zip(places, operands, strict=True)]
            for turn in range(lanes.repeats)]  # fmt: skip


@_cached
def unary_operands(config: int, target: int, source: int, *dtypes: np.dtype) -> tuple[int, Operand, Operand]:
    """The repeats and the operands, from the word that an instruction with one source takes."""
    target_block, source_block, low, source_repeat, high, repeats = fields(config, 16, 16, 8, 12, 4, 8)
    y = Operand(target, dtypes[0], target_block, high << 8 | low)
    return repeats, y, Operand(source, dtypes[-1], source_block, source_repeat)


@_cached
def binary_operands(config: int, dtype: np.dtype, *addresses: int) -> tuple[int, Operand, Operand, Operand]:
    """The same for two sources."""
    *strides, repeats = fields(config, 8, 8, 8, 8, 8, 8, -8, 8)
    y, a, b = (Operand(at, dtype, strides[place], strides[3 + place]) for place, at in enumerate(addresses))
    return repeats, y, a, b
