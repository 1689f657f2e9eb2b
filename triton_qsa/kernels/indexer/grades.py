"""Scores as integers, and the search for a threshold that a given number of them are over.

A *grade* is a score's bits plus ZERO. Scores are never negative, so their grades order as they do. The sum wraps for
NaN, which puts it under every threshold. To compare a vector and choose by the result, Ascend takes three passes and
stops its scalar unit. So the kernels clamp grades instead.
"""

import triton
import triton.language as tl

from triton_qsa.kernels.common.indexing import total

OCTAVE = tl.constexpr(1 << 23)  # In a float's bits.
ZERO = tl.constexpr(OCTAVE.value - 2)
INFINITY = tl.constexpr(0x7F800000 + ZERO.value)
NO_FLOOR = tl.constexpr(ZERO.value - 1)  # The lowest threshold. As a grade, it stands for padding.
LANES = tl.constexpr(64)  # Of Ascend's vector unit.
UNCOUNTED = tl.constexpr(1 << 30)  # In place of a count.

# Only the search's speed depends on these.
GUESSES = tl.constexpr(8)  # Later probes halve the bracket, which has 31 bits.
SLOPE = tl.constexpr(450)  # Of a threshold against `_log` of its count, which usually doubles each 0.22 octaves.
OVER_MEAN = tl.constexpr(590)  # For most kinds of tail, about so many scores are over the mean of 1,024 groups' maxima.


@triton.jit
def grade(scores: tl.tensor) -> tl.tensor:
    return tl.abs(scores).to(tl.int32, bitcast=True) + ZERO  # A ReLU may return -0.0.


@triton.jit
def clamp(grades: tl.tensor, threshold: tl.tensor) -> tl.tensor:
    """The threshold, plus one where a grade is over it. Callers take it off after their sums, which may wrap."""
    return tl.minimum(tl.maximum(grades, threshold), threshold + 1)


@triton.jit
def count_over(grades: tl.tensor, threshold: tl.tensor) -> tl.tensor:
    ROWS: tl.constexpr = grades.shape[0] // LANES
    counts = tl.sum(tl.reshape(clamp(grades, threshold), [ROWS, LANES]), 0) - threshold * ROWS
    return total(counts)


@triton.jit
def _log(count: tl.tensor) -> tl.tensor:
    """About 4,096 log2(count + 1), plus a constant: a float's bits, with a parabola between the powers of two."""
    rough = tl.cast(count + 1, tl.float32).to(tl.int32, bitcast=True) >> 11
    fraction = rough & 4095
    return rough + (fraction * (4096 - fraction) * 11 >> 17)


@triton.jit
def _first_guess(grades: tl.tensor, aim: tl.tensor, needed: tl.tensor) -> tl.tensor:
    """A threshold whose count has about the logarithm `aim`, or NO_FLOOR if none is needed."""
    maxima = tl.zeros([1024], tl.int32)
    if needed:  # An `if` keeps these shapes from spreading, as in `mark_over`.
        maxima = tl.max(tl.reshape(grades, [grades.shape[0] // 1024, 1024]), 0)
    # Read as a float, a grade is about twice its score, and that of NaN is about zero.
    mean = tl.sum(maxima.to(tl.float32, bitcast=True)).to(tl.int32, bitcast=True) - 10 * OCTAVE
    guess = tl.minimum(tl.maximum(mean + (_log(OVER_MEAN) - aim) * SLOPE, NO_FLOOR), INFINITY - 1)
    return tl.where(needed, guess, NO_FLOOR)


@triton.jit
def _next_guess(low: tl.tensor, high: tl.tensor, excess: tl.tensor, lack: tl.tensor, probe: tl.tensor) -> tl.tensor:
    """A threshold strictly between two others. `excess` and `lack` are how far the logarithms of their counts are off.

    It steps from the better one by the slope between the two. While the other is far away, the usual slope is the
    limit, and that limit grows with the probes.
    """
    steepest = SLOPE * (1 << tl.maximum(2 * tl.minimum(probe, GUESSES) - 6, 0))
    slope = tl.minimum((high - low) // tl.maximum(excess + lack, 1), steepest)
    guess = tl.where(excess < lack, low + excess * slope, high - lack * slope)
    guess = tl.where(probe < GUESSES, guess, low + (high - low) // 2)
    return tl.maximum(tl.minimum(guess, high - 1), low + 1)


@triton.jit
def raise_floor(
    grades: tl.tensor, floor: tl.tensor, most: tl.tensor, wanted: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Finds a threshold that `wanted` grades are over, or stays at `floor` if fewer are over that.

    No more than `most` are over `floor`. Returns the threshold, and how many are over it. Where equal grades leave no
    such threshold, it is one under theirs and the count is higher. The third result is then the count without them.
    """
    guess, aim = floor, _log(wanted)
    if floor == NO_FLOOR:
        guess = _first_guess(grades, aim, most > wanted)
    low, high, count, above = floor - 1, INFINITY, UNCOUNTED, 0
    for probe in range(1, GUESSES + 32):  # A `while` crashes the compilers of the 3.2 line.
        if guess != 0:  # Zero ends the search.
            found = count_over(grades, guess)
            if (found >= wanted) | (guess == floor):
                low, count = guess, found
            else:
                high, above = guess, found
            guess = 0
            if (count > wanted) & (high - low > 1):
                guess = _next_guess(low, high, _log(count) - aim, aim - _log(above), probe)
    return low, count, above
