"""Each kernel repeats one kind of work for `turns` turns. It stores a result, so that the compiler must keep it all."""

import triton
import triton.language as tl

from triton_qsa.kernels.common.target import rendezvous, vector_core

looping = triton.jit(do_not_specialize=["turns", "first", "wrap", "divisor"])


@looping
def scalar_kernel(out: tl.tensor, turns: tl.tensor, divisor: tl.tensor, DIVIDES: tl.constexpr) -> None:
    x = divisor
    for turn in range(turns):
        for _ in tl.static_range(4):
            x = (x + 2**30) // divisor if DIVIDES else ((x ^ turn) >> 1) + divisor
    tl.store(out + tl.program_id(0), x)


@looping
def chase_kernel(out: tl.tensor, zeros: tl.tensor, turns: tl.tensor, first: tl.tensor, wrap: tl.tensor) -> None:
    """Each load is from a new cache line, and its address depends on the last one's value."""
    at = first
    for _ in range(turns):
        at = (at + 4224 + tl.load(zeros + at)) & wrap
    tl.store(out, at)


@looping
def vector_kernel(out: tl.tensor, x: tl.tensor, turns: tl.tensor, WORK: tl.constexpr, SIZE: tl.constexpr) -> None:
    lane = tl.arange(0, SIZE)
    start = tl.load(x + lane)
    value, b, c, d, e, f, g, h = start, start + 1, start + 2, start + 3, start + 4, start + 5, start + 6, start + 7
    for _ in range(turns):
        if WORK == "scan":
            value = tl.cumsum(value, 0)
        elif WORK == "select":
            value = tl.where(value < b, c, d)
        elif WORK == "chain":
            value = ((value + 1) * 0.5 + 1) * 0.5
        else:
            value, b, c, d, e, f, g, h = value * 0.5, b * 0.5, c * 0.5, d * 0.5, e * 0.5, f * 0.5, g * 0.5, h * 0.5
    tl.store(out + lane, value + b + c + d + e + f + g + h)


@looping
def load_kernel(
    out: tl.tensor, x: tl.tensor, turns: tl.tensor, first: tl.tensor, wrap: tl.tensor,
    COPIES: tl.constexpr, BURSTS: tl.constexpr, SIZE: tl.constexpr,
) -> None:  # fmt: skip
    """A turn loads [COPIES, BURSTS, SIZE] with gaps between the pieces, and stores it only if it is the last."""
    copy, burst = tl.arange(0, COPIES)[:, None, None], tl.arange(0, BURSTS)[None, :, None]
    lane = tl.arange(0, SIZE)[None, None, :]
    SPAN: tl.constexpr = (4 if COPIES > 1 else 2 if BURSTS > 1 else 1) * BURSTS * SIZE
    for turn in range(turns):
        at = (first + (turn * tl.num_programs(0) + tl.program_id(0)) * COPIES * SPAN) & wrap
        values = tl.load(x + at + copy * SPAN + burst * 2 * SIZE + lane)
        if turn == turns - 1:
            tl.store(out + ((tl.program_id(0) * COPIES + copy) * BURSTS + burst) * SIZE + lane, values)


@looping
def store_kernel(out: tl.tensor, x: tl.tensor, turns: tl.tensor, RELOADS: tl.constexpr, SIZE: tl.constexpr) -> None:
    lane = tl.arange(0, SIZE)
    values = tl.load(x + lane)
    for turn in range(turns):
        at = turn % 64 * SIZE + lane
        tl.store(out + at, tl.load(x + at) if RELOADS else values)


@looping
def cube_kernel(out: tl.tensor, x: tl.tensor, turns: tl.tensor, MEETS: tl.constexpr, SIZE: tl.constexpr) -> None:
    """A turn stores a [SIZE, SIZE] product of short rows. Or else the cube and the vector cores only meet."""
    row, short = tl.arange(0, SIZE), tl.arange(0, 16)
    square = row[:, None] * SIZE + row[None, :]
    for turn in range(turns):
        if turn == 0 or not MEETS:  # AscendNPU-IR 1.2 drops flags from a loop that has no branch with both cores' work.
            left = tl.load(x + row[:, None] * 16 + short[None, :])
            right = tl.load(x + turn % 8 * SIZE * 16 + short[:, None] * SIZE + row[None, :])
            tl.store(out + turn % 8 * SIZE * SIZE + square, tl.dot(left, right))
            if MEETS:
                for _ in range(vector_core(), 1):
                    tl.store(out + 8 * SIZE * SIZE + row, tl.load(x + row).to(tl.float32) * 2)
        if MEETS:
            rendezvous()
