"""Marks on some of a vector's elements, and where the n-th of them is. Ascend can't scatter on chip.

A *word* holds the marks of WORD elements, as the lowest bit of each of its nibbles. Multiplied by ONES, each nibble
counts the marks up to its own. That product wraps.
"""

import triton
import triton.language as tl

from triton_qsa.kernels.common.indexing import take
from triton_qsa.kernels.common.target import prefix_sums
from triton_qsa.kernels.indexer.grades import clamp

WORD = tl.constexpr(8)
ONES = tl.constexpr(0x11111111)
RANKS = tl.constexpr(4096)  # Over any rank. With the number of a node, a rank fits the 24 bits of a float.


@triton.jit
def word_bits() -> tl.tensor:
    """Each element's mark. Ascend can't shift by a vector, so these are made as floats."""
    return ((tl.arange(0, WORD) * 4 + 127) << 23).to(tl.float32, bitcast=True).to(tl.int32)


@triton.jit
def mark_over(grades: tl.tensor, threshold: tl.tensor, bits: tl.tensor) -> tl.tensor:
    """The words. Ascend sums short rows of integers one element at a time, so each word's elements become a column."""
    columns = tl.trans(tl.reshape(clamp(grades, threshold), [grades.shape[0] // WORD, WORD]))
    return tl.sum(columns * bits[:, None], 0) - threshold * ONES


@triton.jit
def counts_of(words: tl.tensor) -> tl.tensor:
    """As floats. The count is the product's top nibble, where 8 is the sign."""
    return tl.abs((words * ONES >> 28).to(tl.float32))


@triton.jit
def _passed(words: tl.tensor, limits: tl.tensor) -> tl.tensor:
    """Marks on the first 7 elements of each word, where at most `limits` marks lie up to them. A limit is -1 to 7."""
    return ((limits + 8 - words) * ONES & (ONES >> 1)) >> 3


@triton.jit
def first_marks(words: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    counts = counts_of(words)
    left = tl.minimum(tl.maximum(wanted - (prefix_sums(counts) - counts).to(tl.int32), 0), WORD)
    return words & (_passed(words, left - 1) * 16 + tl.minimum(left, 1))


@triton.jit
def search_tree(starts: tl.tensor) -> tl.tensor:
    """A binary tree over the words, from the rank of each one's first mark. Node `n` has the children 2n and 2n + 1.

    A node's value plus a rank over RANKS rounds down to the child that has that rank.
    """
    right = (2 * tl.arange(0, starts.shape[0]) + 1).to(tl.float32)
    # The bits of the right child after its leading one, which are the float's fraction, start its first word's number.
    fraction = (right.to(tl.int32, bitcast=True) & ((1 << 23) - 1)).to(tl.float32) * (starts.shape[0] / (1 << 23))
    return right - tl.gather(starts, fraction.to(tl.int32), 0) * (1.0 / RANKS)


@triton.jit
def find_marks(words: tl.tensor, starts: tl.tensor, tree: tl.tensor, ranks: tl.tensor) -> tl.tensor:
    """The elements that have the marks of these ranks."""
    WORDS: tl.constexpr = words.shape[0]
    tl.static_assert((WORDS >= 256) & (WORDS <= 1024))
    node, lift = tl.full(ranks.shape, 1, tl.int32), ranks * (1.0 / RANKS)
    for _level in range(8 + (WORDS > 256) + (WORDS > 512)):
        node = (tl.gather(tree, node, 0) + lift).to(tl.int32)
    place = node - WORDS
    passed = _passed(take(words, place), (ranks - tl.gather(starts, place, 0)).to(tl.int32))
    return place * WORD + (passed * ONES >> 28)
