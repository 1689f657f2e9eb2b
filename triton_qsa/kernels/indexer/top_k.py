"""Keeps the best of a vector of scores, in order, with only what Ascend's vector unit does well.

It neither sorts nor scatters. Counting finds the threshold, and each place in the result then looks up its score.
Scores are never negative, so their bits order as they do. NaN is over no threshold, and so stands for padding.
Thresholds are held as bits, since Ascend's compiler sends each scalar float that it computes through global memory.

    words  For each WORD scores, a bit for each that is marked, plus ONE_MARK for each.
"""

import triton
import triton.language as tl

from triton_qsa.kernels.common.indexing import take
from triton_qsa.kernels.common.target import fence, max_of_rows, prefix_sums

NO_FLOOR = tl.constexpr(-0x40800000)  # The bits of -1.0.
WORD = tl.constexpr(16)  # With their count, as many marks as a sum in fp32 holds exactly.
ONE_MARK = tl.constexpr(1 << 16)
PIECE = tl.constexpr(512)  # Places of the result that are filled at a time.
OCTAVE = tl.constexpr(1 << 23)  # In a float's bits.
ROUND = tl.constexpr(8)  # Probes. After the first round, every other one halves the bracket, which has 31 bits.


@triton.jit
def _over(scores: tl.tensor, threshold: tl.tensor) -> tl.tensor:
    return scores > threshold.to(tl.float32, bitcast=True)


@triton.jit
def _root(count: tl.tensor) -> tl.tensor:
    """About 256 times the square root: half a float's exponent, then one of Newton's steps."""
    square = count * 65536 + 1
    halved = (square.to(tl.float32).to(tl.int32, bitcast=True) >> 1) + 127 * (OCTAVE // 2)
    rough = halved.to(tl.float32, bitcast=True).to(tl.int32)
    return (rough + square // rough) // 2


@triton.jit
def _guess(low: tl.tensor, high: tl.tensor, excess: tl.tensor, lack: tl.tensor, probe: tl.tensor) -> tl.tensor:
    """A threshold strictly between two others, given how far the roots of their counts are off. About six guesses hit.

    In a tail of scores, the count's root falls about evenly with the bits. A wide bracket shrinks from the top.
    """
    line = (high - low).to(tl.int64) * excess // tl.maximum(excess + lack, 1)
    interpolates = (high - low <= 4 * OCTAVE) & ((probe < ROUND) | (probe % 2 == 1))
    middle = low + tl.where(interpolates, tl.maximum(line.to(tl.int32), 1), (high - low) // 2)
    return tl.maximum(tl.minimum(middle, high - 1), high - OCTAVE * (1 << tl.minimum(probe, 7)))


@triton.jit
def _raise_floor(
    scores: tl.tensor, floor: tl.tensor, count: tl.tensor, wanted: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """From a floor that `count` scores are over, finds one that `wanted` are over. Returns it, a ceiling and the count.

    Where equal scores leave no such floor, the count stays higher, and the ceiling is their value.
    """
    candidates = tl.where(_over(scores, floor), scores, 0.0)
    highest = tl.max(max_of_rows(tl.reshape(candidates, [scores.shape[0] // 64, 64])))
    bits = tl.maximum(candidates.to(tl.int32, bitcast=True), 0)  # Those of -0.0 would wrap.
    low, high = tl.maximum(floor, -1), tl.maximum(highest.to(tl.int32, bitcast=True), 0)
    aim = _root(wanted)
    excess, lack = _root(count) - aim, aim
    for first in range(0, ROUND + 64, ROUND):  # A `while` crashes the compilers of the 3.2 line.
        if count > wanted:
            for probe in range(first, first + ROUND):
                if (count > wanted) & (high - low > 1):
                    middle = _guess(low, high, excess, lack, probe)
                    found = tl.sum(tl.minimum(tl.maximum(bits - middle, 0), 1))
                    off = _root(found) - aim
                    if found >= wanted:
                        low, count, excess = middle, found, off
                    else:
                        high, lack = middle, -off
    return tl.where(low < 0, NO_FLOOR, low), high, count


@triton.jit
def _words(marked: tl.tensor) -> tl.tensor:
    weights = ((1 << tl.arange(0, WORD)) + ONE_MARK).to(tl.float32)
    marks = tl.where(tl.reshape(marked, [marked.shape[0] // WORD, WORD]), 1.0, 0.0)
    return tl.sum(marks * weights[None, :], 1).to(tl.int32)


@triton.jit
def _counts(words: tl.tensor) -> tl.tensor:
    return (words & -ONE_MARK).to(tl.float32) * (1.0 / ONE_MARK)


@triton.jit
def _count_marks(words: tl.tensor) -> tl.tensor:
    return tl.sum(_counts(words)).to(tl.int32)


@triton.jit
def _drop_lowest(words: tl.tensor, counts: tl.tensor) -> tl.tensor:
    for dropped in range(tl.max(counts).to(tl.int32)):
        words = tl.where(counts > dropped, words & (words - 1), words)
    return words


@triton.jit
def _first_marks(words: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    counts = _counts(words)
    kept = tl.maximum(tl.minimum(counts - prefix_sums(counts) + wanted, counts), 0.0)
    return words - _drop_lowest(words, kept) + kept.to(tl.int32) * ONE_MARK


@triton.jit
def _find_marks(words: tl.tensor, ends: tl.tensor, ranks: tl.tensor) -> tl.tensor:
    """Where the marks of these ranks are, by a binary search. `ends` counts the marks up to each word's end."""
    before = tl.full([PIECE], -1, tl.int32)
    tl.static_assert((words.shape[0] >= 128) & (words.shape[0] <= 512))
    for halving in range(1, 8 + (words.shape[0] > 128) + (words.shape[0] > 256)):
        ahead = before + (words.shape[0] >> halving)
        before = tl.where(tl.gather(ends, ahead, 0) <= ranks, ahead, before)
    place = before + 1
    word = take(words, place)
    word = _drop_lowest(word, ranks - tl.gather(ends, place, 0) + _counts(word))
    exponent = (word & -word).to(tl.float32).to(tl.int32, bitcast=True) >> 23
    return place * WORD + (exponent - 127)


@triton.jit
def keep_best(
    kept_scores: tl.tensor, kept_indices: tl.tensor, scores: tl.tensor, indices: tl.tensor, first_index: tl.tensor,
    count: tl.tensor, floor: tl.tensor, top_k: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """Stores the best `top_k` of `count` scores, if over `floor`, with their indices. Of equals, the earlier wins.

    `indices` points at one for each score, and may be `kept_indices`. If None, they count from `first_index`.
    Returns how many it stored, and a floor that a later score must be over to be among the best.
    """
    words = tl.zeros([scores.shape[0] // WORD], tl.int32)
    if (floor != NO_FLOOR) | (count <= top_k):
        words = _words(_over(scores, floor))
        count = _count_marks(words)
    if count > top_k:
        floor, ceiling, count = _raise_floor(scores, floor, count, top_k)
        words = _words(_over(scores, floor))
        if count > top_k:
            better = _words(_over(scores, ceiling))
            words = better + _first_marks(words - better, top_k - _count_marks(better))
            count = _count_marks(words)
            floor = tl.where(count == top_k, ceiling, floor)  # NaN may have left fewer.

    if count > 0:
        ends, place = prefix_sums(_counts(words)), tl.arange(0, PIECE)
        if indices is not None:
            known = tl.load(indices + tl.arange(0, scores.shape[0]))
            fence()
        for start in range(0, count, PIECE):
            found = _find_marks(words, ends, tl.minimum(start + place, count - 1).to(tl.float32))
            if kept_scores is not None:
                tl.store(kept_scores + start + place, tl.gather(scores, found, 0), place < count - start)
            found = first_index + found if indices is None else take(known, found)
            tl.store(kept_indices + start + place, found, place < count - start)
    return count, floor
