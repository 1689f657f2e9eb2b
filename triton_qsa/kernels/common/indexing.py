"""Integers and addresses, computed with only what Ascend's vector unit does well."""

import triton
import triton.language as tl

from triton_qsa.core import sizes
from triton_qsa.kernels.common.target import max_of_rows

BLOCK_SIZE = tl.constexpr(sizes.BLOCK_SIZE)
LAST_TOKEN = tl.constexpr(sizes.BLOCK_SIZE - 1)  # Within a block.
BLOCK_BITS = tl.constexpr(sizes.BLOCK_SIZE.bit_length() - 1)
ORDERED = tl.constexpr(2**24)
HUGE_INDEX = tl.constexpr(sizes.MAX_INDEX)  # Past every pool and table that the backend accepts.


@triton.jit
def below(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """`a < b` for int32. Ascend orders integers one by one on its scalar unit; a float keeps the sign exactly."""
    return (a - b).to(tl.float32) < 0


@triton.jit
def is_under(x: tl.tensor, limit: tl.tensor) -> tl.tensor:
    """The same as 1 or 0. A `tl.where` would stop Ascend's scalar unit until the vector unit has done all its work."""
    return tl.maximum(tl.minimum(limit - x, 1), 0)


@triton.jit
def narrow(index: tl.tensor) -> tl.tensor:
    """A user's int32 or int64 indices as int32, with no int64 arithmetic.

    A negative one becomes -1. One under HUGE_INDEX stays as it is, and any other ends at or just above that.
    """
    size = index.to(tl.float32)
    return tl.where(size < 0, -1, tl.where(size <= HUGE_INDEX, index.to(tl.int32), HUGE_INDEX))


@triton.jit
def shift_right(x: tl.tensor, bits: tl.tensor) -> tl.tensor:
    """`x >> bits`. The 3.2 line marks a vector shift as rounding, so the bits that fall off are cleared first."""
    return (x & -(tl.full([], 1, tl.int32) << bits)) >> bits


@triton.jit
def take(values: tl.tensor, index: tl.tensor) -> tl.tensor:
    """`values[index]` for a vector of int32, on chip. Ascend gathers floats only."""
    return tl.gather(values.to(tl.float32, bitcast=True), index, 0).to(tl.int32, bitcast=True)


@triton.jit
def divide(x: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    """`x // divisor` for a vector of 0 to 2^30 or just over, and a scalar. Ascend would divide them one by one.

    A shift is right for a power of two. Otherwise two divisions of floats mend it, and the last is off by at most one.
    """
    size = tl.full([], divisor, tl.int32).to(tl.float32)
    inexact = tl.minimum(divisor & (divisor - 1), 1)
    quotient = shift_right(x, tl.minimum((size.to(tl.int32, bitcast=True) >> 23) - 127 + inexact, 30))
    for _ in range(2 * inexact):
        quotient += ((x - quotient * divisor).to(tl.float32) / size).to(tl.int32)
        rest = x - quotient * divisor
        quotient += tl.maximum(tl.minimum(rest, 0), -1) + tl.minimum(tl.maximum(rest + (1 - divisor), 0), 1)
    return quotient


@triton.jit
def pages_of(slots: tl.tensor, page_size: tl.tensor, page_gap: tl.tensor) -> tl.tensor:
    """The slots' pages. With no gap between the pages they don't matter, and it returns the slots."""
    return divide(slots, tl.where(page_gap == 0, 1, page_size))


@triton.jit
def total(x: tl.tensor) -> tl.tensor:
    """The sum of a vector, if that is under 2^24. Ascend reduces floats several times faster than integers."""
    return tl.sum(x.to(tl.float32)).to(tl.int32)


@triton.jit
def largest(x: tl.tensor) -> tl.tensor:
    """Of a vector of -2^23 to 2^30 or just over. With ORDERED added, those are the bits of normal floats."""
    return max_of_rows((x + ORDERED).to(tl.float32, bitcast=True)).to(tl.int32, bitcast=True) - ORDERED


@triton.jit
def least(x: tl.tensor) -> tl.tensor:
    return -largest(-x + HUGE_INDEX) + HUGE_INDEX


@triton.jit
def look_up(table: tl.tensor, index: tl.tensor, first: tl.tensor, last: tl.tensor, most: tl.tensor) -> tl.tensor:
    """A user's `table[index]`, as int32 from -1 to `most`. Every index is from `first` to `last`.

    For a long vector, the table comes on chip in windows, as a load for each index is a scalar loop on Ascend.
    """
    WINDOW: tl.constexpr = 2048 if table.dtype.element_ty == tl.int32 else 512
    if index.shape[0] <= 64:
        found = tl.minimum(narrow(tl.load(table + index)), most)
    else:
        column = tl.arange(0, WINDOW)
        found = tl.zeros_like(index)
        for start in range(first, last + 1, WINDOW):
            window = tl.load(table + start + column, column < last + 1 - start, -1)
            if window.dtype != tl.int32:
                window = narrow(window)
            own = take(window, tl.minimum(tl.maximum(index - start, 0), WINDOW - 1))
            own = tl.minimum(tl.maximum(own, -1), most)
            found += (own - found) * tl.minimum(tl.maximum(index + (1 - start), 0), 1)
    return found


@triton.jit
def grid(ROWS: tl.constexpr, COLUMNS: tl.constexpr, stride: tl.tensor) -> tl.tensor:
    return tl.arange(0, ROWS)[:, None] * stride + tl.arange(0, COLUMNS)[None, :]


@triton.jit
def strided(COUNT: tl.constexpr, stride: tl.tensor) -> tl.tensor:
    """Offsets along an axis of a user's tensor, whose stride may be as large as the tensor."""
    return tl.arange(0, COUNT).to(tl.int64) * stride


@triton.jit
def slot_offsets(slots: tl.tensor, page_size: tl.tensor, page_gap: tl.tensor, slot_stride: tl.tensor) -> tl.tensor:
    """Where each slot starts in a cache whose pages lie `page_gap` elements apart. A large pool needs all 64 bits."""
    return slots.to(tl.int64) * slot_stride + (slots // page_size).to(tl.int64) * page_gap
