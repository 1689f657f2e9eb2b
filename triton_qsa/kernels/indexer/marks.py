"""Marks on some of a vector's elements, and where the n-th of them is. Ascend can't scatter on chip.

A *word* holds the marks of WORD elements, as the lowest bit of each of its nibbles. Multiplied by ONES, each nibble
counts the marks up to its own. A mark's *rank* is the number of marks before it in the whole vector.
"""

import triton
import triton.language as tl

from triton_qsa.kernels.common.indexing import take
from triton_qsa.kernels.common.target import prefix_sums
from triton_qsa.kernels.indexer.grades import OCTAVE, clamp

WORD = tl.constexpr(8)
ONES = tl.constexpr(0x11111111)
RANKS = tl.constexpr(4096)  # Over any rank. With the number of a node, a rank fits the 24 bits of a float.


@triton.jit
def word_bits() -> tl.tensor:
    """Each element's mark. Ascend can't shift by a vector, so these are made as floats."""
    return ((tl.arange(0, WORD) * 4 + 127) << 23).to(tl.float32, bitcast=True).to(tl.int32)


@triton.jit
def mark_over(grades: tl.tensor, threshold: tl.tensor, count: tl.tensor, bits: tl.tensor) -> tl.tensor:
    """The words for the `count` grades that are over a threshold. `bits` is `word_bits()`."""
    WORDS: tl.constexpr = grades.shape[0] // WORD
    words = tl.zeros([WORDS], tl.int32)
    # The `if` also stops Ascend's compiler from giving the transpose the shapes that the words take later.
    if count > 0:
        # Ascend sums short rows of integers one element at a time, so each word's elements become a column.
        columns = tl.trans(tl.reshape(clamp(grades, threshold), [WORDS, WORD]))
        words = tl.sum(columns * bits[:, None], 0) - threshold * ONES
    return words


@triton.jit
def counts_of(words: tl.tensor) -> tl.tensor:
    """As floats. The count is the product's top nibble, where 8 is the sign.

    The 3.2 line marks a vector shift as rounding. In this file, what falls off is always under a half.
    """
    return tl.abs((words * ONES >> 28).to(tl.float32))


@triton.jit
def _passed(limits: tl.tensor) -> tl.tensor:
    """Given `limit + 8 - word`, marks each of the first 7 elements up to which at most `limit` marks lie.

    A limit is -1 to 7. In the product, each nibble holds 8 plus the limit, less the marks up to it.
    """
    return (limits * ONES & (ONES >> 1)) >> 3


@triton.jit
def first_marks(words: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """Clears the marks from rank `wanted` on."""
    counts = counts_of(words)
    left = tl.minimum(tl.maximum(wanted - (prefix_sums(counts) - counts).to(tl.int32), 0), WORD)
    return words & (_passed(left + 7 - words) * 16 + tl.minimum(left, 1))


@triton.jit
def search_tree(words: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A binary tree over the words, and its leaves. Node `n` has the children 2n and 2n + 1.

    A node's value plus a rank over RANKS rounds down to the child that has that rank. A leaf is its word, plus the
    number of marks before that word.
    """
    counts = counts_of(words)
    starts = prefix_sums(counts) - counts
    right = (2 * tl.arange(0, words.shape[0]) + 1).to(tl.float32)
    # As a float, the right child's number has a fraction that says how far along the words its first one lies.
    first = (right.to(tl.int32, bitcast=True) & (OCTAVE - 1)).to(tl.float32) * (words.shape[0] / OCTAVE)
    return right - tl.gather(starts, first.to(tl.int32), 0) * (1.0 / RANKS), words + starts.to(tl.int32)


@triton.jit
def find_marks(tree: tl.tensor, leaves: tl.tensor, ranks: tl.tensor) -> tl.tensor:
    """The elements that have the marks of these ranks. A rank past the last mark gets any element."""
    WORDS: tl.constexpr = tree.shape[0]
    tl.static_assert((WORDS >= 256) & (WORDS <= 1024))
    node, lift = tl.full(ranks.shape, 1, tl.int32), ranks.to(tl.float32) * (1.0 / RANKS)
    for _level in range(8 + (WORDS > 256) + (WORDS > 512)):
        node = (tl.gather(tree, node, 0) + lift).to(tl.int32)
    place = node - WORDS
    return place * WORD + (_passed(ranks + 8 - take(leaves, place)) * ONES >> 28)
