"""Scores as integers, and the search for a threshold that a given number of them are over.

A *grade* is a score's bits plus ZERO. Scores are never negative, so their grades order as they do. The sum wraps for
NaN, which puts it under every threshold. Ascend compares a vector in three passes and stops its scalar unit to choose
by the result, so the kernels clamp grades instead.
"""

import triton
import triton.language as tl

OCTAVE = tl.constexpr(1 << 23)  # In a float's bits.
ZERO = tl.constexpr(OCTAVE.value - 2)
INFINITY = tl.constexpr(0x7F800000 + ZERO.value)
NO_FLOOR = tl.constexpr(ZERO.value - 1)  # The lowest threshold. As a grade, it stands for padding.
LANES = tl.constexpr(64)  # Of Ascend's vector unit.
GUESSES = tl.constexpr(8)  # Later probes halve the bracket, which has 31 bits.
UNCOUNTED = tl.constexpr(1 << 30)
SLOPE = tl.constexpr(450)  # Of a threshold's bits against `_log`: a count usually doubles each 0.22 octaves.


@triton.jit
def grade(scores: tl.tensor) -> tl.tensor:
    return tl.abs(scores).to(tl.int32, bitcast=True) + ZERO  # A ReLU may return -0.0.


@triton.jit
def clamp(grades: tl.tensor, threshold: tl.tensor) -> tl.tensor:
    """The threshold, plus one where a grade is over it. Callers take it off after their sums, which may wrap."""
    return tl.minimum(tl.maximum(grades, threshold), threshold + 1)


@triton.jit
def _fold(x: tl.tensor) -> tl.tensor:
    return tl.sum(tl.reshape(x, [x.shape[0] // LANES, LANES]), 0)


@triton.jit
def count_over(grades: tl.tensor, threshold: tl.tensor) -> tl.tensor:
    counts = _fold(clamp(grades, threshold)) - threshold * (grades.shape[0] // LANES)
    return tl.sum(counts.to(tl.float32)).to(tl.int32)


@triton.jit
def _log(count: tl.tensor) -> tl.tensor:
    """About 4,096 log2(count + 1), plus a constant: a float's bits, with a parabola between the powers of two."""
    rough = tl.cast(count + 1, tl.float32).to(tl.int32, bitcast=True) >> 11
    fraction = rough & 4095
    return rough + (fraction * (4096 - fraction) * 11 >> 17)


@triton.jit
def _first_guess(grades: tl.tensor, aim: tl.tensor) -> tl.tensor:
    """It starts from the mean of the maxima of 1,024 groups. For most kinds of tail, about 620 scores are over that."""
    maxima = tl.max(tl.reshape(grades, [grades.shape[0] // 1024, 1024]), 0)
    # Read as a float, a grade is about twice its score, and that of NaN is about zero.
    mean = tl.sum(maxima.to(tl.float32, bitcast=True)).to(tl.int32, bitcast=True) - 10 * OCTAVE
    return mean + (_log(620) - aim) * SLOPE


@triton.jit
def _next_guess(
    low: tl.tensor, high: tl.tensor, excess: tl.tensor, lack: tl.tensor, probe: tl.tensor
) -> tl.tensor:
    """`excess` and `lack` are how far the logarithms of the counts at `low` and `high` are off.

    It steps from the better end by the slope between the two, or by the usual slope while the other is still far away.
    """
    slope = tl.minimum(SLOPE * (1 << tl.maximum(2 * tl.minimum(probe, GUESSES) - 4, 0)), (high - low) // tl.maximum(excess + lack, 1))
    guess = tl.where(excess < lack, low + excess * slope, high - lack * slope)
    return tl.where(probe < GUESSES, guess, low + (high - low) // 2)


@triton.jit
def raise_floor(
    grades: tl.tensor, floor: tl.tensor, most: tl.tensor, wanted: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Finds a threshold that `wanted` grades are over, or stays at `floor` if fewer are over that.

    No more than `most` are over `floor`. Returns the threshold, and how many are over it. Where equal grades leave no
    such threshold, it is one under theirs and the count is higher. The third result is then the count without them.
    """
    first, aim = floor, _log(wanted)
    if (floor == NO_FLOOR) & (most > wanted):
        first = _first_guess(grades, aim)
    low, high, count, above = floor - 1, INFINITY, UNCOUNTED, 0
    for probe in range(GUESSES + 31):  # A `while` crashes the compilers of the 3.2 line.
        if (count > wanted) & (high - low > 1):
            guess = first
            if probe > 0:
                guess = _next_guess(low, high, _log(count) - aim, aim - _log(above), probe)
            guess = tl.maximum(tl.minimum(guess, high - 1), low + 1)
            found = count_over(grades, guess)
            if (found >= wanted) | (guess == floor):
                low, count = guess, found
            else:
                high, above = guess, found
    return low, count, above
