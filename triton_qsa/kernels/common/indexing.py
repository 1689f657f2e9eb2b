"""Integers and addresses, computed with only what Ascend's vector unit does well."""

import triton
import triton.language as tl

from triton_qsa.core import sizes

BLOCK_SIZE = tl.constexpr(sizes.BLOCK_SIZE)
LAST_TOKEN = tl.constexpr(sizes.BLOCK_SIZE - 1)  # Within a block.
SPAN = tl.constexpr(1024)  # Rows whose indices are narrowed at a time.
HUGE_INDEX = tl.constexpr(sizes.MAX_INDEX)  # Past every pool and table that the backend accepts.


@triton.jit
def below(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """`a < b` for int32. Ascend orders integers one by one on its scalar unit; a float keeps the sign exactly."""
    return (a - b).to(tl.float32) < 0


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
    return (x & -(1 << bits)) >> bits


@triton.jit
def take(values: tl.tensor, index: tl.tensor) -> tl.tensor:
    """`values[index]` for a vector of int32, on chip. Ascend gathers floats only."""
    return tl.gather(values.to(tl.float32, bitcast=True), index, 0).to(tl.int32, bitcast=True)


@triton.jit
def strided(COUNT: tl.constexpr, stride: tl.tensor) -> tl.tensor:
    """Offsets along an axis of a user's tensor, whose stride may be as large as the tensor."""
    return tl.arange(0, COUNT).to(tl.int64) * stride


@triton.jit
def slot_offsets(slots: tl.tensor, page_size: tl.tensor, page_gap: tl.tensor, slot_stride: tl.tensor) -> tl.tensor:
    """Where each slot starts in a cache whose pages lie `page_gap` elements apart. A large pool needs all 64 bits."""
    return slots.to(tl.int64) * slot_stride + (slots // page_size).to(tl.int64) * page_gap
