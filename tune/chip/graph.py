"""A program's trace as a graph of steps, each of which begins when those before it have ended.

Each pipe does its instructions in order, and starts the next while the last one's result is still on its way. It waits
for that result only at a flag or a barrier. The scalar unit issues them all, and stops when a pipe's queue is full.
The graph holds amounts of each rate and no times, so that one graph serves any rates.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Mapping
from typing import NamedTuple

import numba
import numpy as np

from tune.chip import rates
from tune.chip.core import SCALAR_KINDS, Acquire, Copy, Drain, Program, Release, Work

START = 0  # The step that all others follow.
_PER_KIB = {"MTE2": "load_kib", "MTE3": "store_kib", "FIX": "product_store_kib"}
Amounts = tuple[tuple[str, float], ...]  # Of rates, by name.


class Cost(NamedTuple):
    lane: str  # A core and a pipe.
    label: str  # Empty for a latency, in which the pipe is free.
    amounts: Amounts


class Graph(NamedTuple):
    before: np.ndarray  # For each step, three steps that it follows. The last step is the program's end.
    cost: np.ndarray  # For each step, its place in `costs`.
    costs: list[Cost]
    counts: Counter[str]

    def ends(self, durations: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Given each cost's duration: when each step ends, and how often each cost is on the critical path."""
        return _longest_path(self.before, self.cost, durations)


@numba.njit(cache=True)
def _longest_path(before: np.ndarray, cost: np.ndarray, durations: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    ends, latest = np.zeros(len(cost)), np.zeros(len(cost), np.int32)
    for step in range(1, len(cost)):
        for other in before[step]:
            if ends[other] > ends[latest[step]]:
                latest[step] = other
        ends[step] = ends[latest[step]] + durations[cost[step]]
    on_path, step = np.zeros(len(durations)), len(cost) - 1
    while step != START:
        on_path[cost[step]] += 1
        step = latest[step]
    return ends, on_path


class _Pipe:
    def __init__(self, lane: str) -> None:
        self.lane = lane
        self.free = START  # The step after which it can begin the next instruction.
        self.done = START  # The step after which its results have arrived, but for `latency`.
        self.latency: Amounts = ()  # Of the last instruction.
        self.last = START  # That instruction.
        self.queue = deque([START] * rates.QUEUE_DEPTH, rates.QUEUE_DEPTH)


class _Builder:
    def __init__(self, misses: Mapping[str, float]) -> None:
        self.misses = misses
        self.steps: list[int] = [START, START, START, 0]
        self.costs: dict[tuple[str, str, Amounts], int] = {("", "", ()): 0}
        self.counts: Counter[str] = Counter()
        self.cached_lines: set[tuple[str, str, int]] = set()

    def step(self, lane: str, label: str, amounts: Amounts, first: int, second: int = START, third: int = START) -> int:
        self.steps += first, second, third, self.costs.setdefault((lane, label, amounts), len(self.costs))
        return len(self.steps) // 4 - 1

    def drained(self, pipe: _Pipe) -> int:
        if pipe.latency:
            pipe.done, pipe.latency = self.step(pipe.lane, "", pipe.latency, pipe.last), ()
        return pipe.done

    def begin(self, pipe: _Pipe, issued: int, label: str, busy: Amounts, latency: Amounts) -> None:
        pipe.free = pipe.last = self.step(pipe.lane, label, busy, issued, pipe.free)
        pipe.latency = latency

    def work(self, name: str, pipe: _Pipe, issued: int, work: Work) -> None:
        if name == "V":  # An operation of the scheduled IR is several instructions, with barriers between them.
            barriers = "vector_latency", work.instructions - 1
            busy = ("vector", work.cycles + rates.VECTOR_START * work.instructions), barriers
            self.begin(pipe, issued, work.name, busy, (("vector_latency", 1),))
        else:
            cause = "product" if name == "M" else "l1"
            self.begin(pipe, issued, work.name, ((cause, work.cycles),), ((cause, rates.LATENCY[name]),))

    def copy(self, name: str, pipe: _Pipe, issued: int, copy: Copy) -> None:
        missed = self.misses.get(copy.tensor, 0)
        self.counts["l2_bytes"] += copy.size
        self.counts["hbm_bytes"] += missed * copy.size  # type: ignore[assignment]
        if name != "S":
            self.counts["copies"] += copy.instructions
            further = copy.bursts - copy.instructions
            busy = ("copy", copy.instructions), ("burst", further), (_PER_KIB[name], copy.size / 1024)
            self.begin(
                pipe, issued, copy.tensor, busy, (("copy_latency", 1), ("hbm_latency", missed * (name == "MTE2")))
            )
        elif (line := (pipe.lane, copy.tensor, copy.address // rates.CACHE_LINE)) not in self.cached_lines:
            self.cached_lines.add(line)
            pipe.free = self.step(pipe.lane, copy.tensor, (("scalar_miss", 1), ("hbm_latency", missed)), issued)


def build(program: Program, misses: Mapping[str, float]) -> Graph:
    """`misses` is, for each tensor, the share of its traffic that goes on to HBM."""
    builder, released = _Builder(misses), {}
    pipes: dict[str, dict[str, _Pipe]] = defaultdict(dict)
    scalars: Counter[tuple[int, ...]] = Counter()
    for place, (core, name, what, scalar) in enumerate(program.trace):
        own = pipes[core]
        unit, pipe = (own.get(x) or own.setdefault(x, _Pipe(f"{core} {x}")) for x in ("S", name))
        scalars[scalar] += 1
        amounts = tuple(zip(SCALAR_KINDS, scalar, strict=True))
        issued = unit.free = builder.step(unit.lane, "scalar", amounts, unit.free, pipe.queue[0])
        if isinstance(what, Work):
            builder.work(name, pipe, issued, what)
        elif isinstance(what, Copy):
            builder.copy(name, pipe, issued, what)
        elif isinstance(what, Release):
            released[place] = builder.step("", "", (), issued, pipe.free, builder.drained(pipe))
        elif isinstance(what, Acquire):
            arrived = builder.step(pipe.lane, "", ((what.rate, 1),) if what.rate else (), released[what.place])
            pipe.free = builder.step("", "", (), issued, pipe.free, arrived)
        elif isinstance(what, Drain):
            pipe.free = builder.step("", "", (), issued, pipe.free, builder.drained(pipe))
        if pipe is not unit:
            pipe.queue.append(pipe.free)

    builder.step("", "", (), *(own["S"].free for own in pipes.values()))
    builder.counts["scalar_instructions"] = sum(sum(scalar) * count for scalar, count in scalars.items())
    steps = np.array(builder.steps, np.int32).reshape(-1, 4)
    return Graph(steps[:, :3].copy(), steps[:, 3].copy(), [Cost(*cost) for cost in builder.costs], builder.counts)
