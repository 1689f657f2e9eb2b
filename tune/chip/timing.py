"""The time of a program and of a launch, with the critical path that makes it up."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from tune.chip import graph
from tune.chip.core import Copy, Program
from tune.chip.rates import Rates, Soc, microseconds
from tune.standin_device import Launch, span_bytes

Tally = dict[Any, float]  # Amounts, by what they are of.
CHIP = "chip"  # In place of a lane, for what belongs to no core.


def weighed(*parts: tuple[float, Mapping[Any, float]]) -> Tally:
    """The sum of some tallies, each times its weight."""
    total: Tally = defaultdict(float)
    for weight, tally in parts:
        for key, amount in tally.items():
            total[key] += weight * amount
    return dict(total)


class Timed:
    """One program's graph, ready for any rates."""

    def __init__(self, program: Program, misses: Mapping[str, float]) -> None:
        self.graph = graph.build(program, misses)
        self._keys = sorted({(lane, cause) for lane, _, amounts in self.graph.costs for cause, _ in amounts})
        self._amounts = np.zeros((len(self.graph.costs), len(self._keys)))
        for row, (lane, _, amounts) in zip(self._amounts, self.graph.costs, strict=True):
            for cause, amount in amounts:
                row[self._keys.index((lane, cause))] += amount
        self._busy_steps = np.bincount(self.graph.cost) * [bool(cost.label) for cost in self.graph.costs]

    def _times(self, rates: Rates, soc: Soc) -> np.ndarray:
        return self._amounts * [microseconds(rates, cause, soc) for _, cause in self._keys]

    def path(self, rates: Rates, soc: Soc) -> Tally:
        """The critical path's microseconds, by lane and cause."""
        times = self._times(rates, soc)
        return dict(zip(self._keys, (self.graph.ends(times.sum(1))[1] @ times).tolist(), strict=True))

    def busy(self, rates: Rates, soc: Soc) -> Tally:
        """Microseconds, by lane."""
        totals = (self._busy_steps @ self._times(rates, soc)).tolist()
        return weighed(*((us, {lane: 1}) for us, (lane, _) in zip(totals, self._keys, strict=True)))

    def spans(self, rates: Rates, soc: Soc) -> Iterable[tuple[graph.Cost, float, float]]:
        """Each step that keeps a pipe busy, with its start and its duration."""
        durations = self._times(rates, soc).sum(1)
        for end, place in zip(self.graph.ends(durations)[0].tolist(), self.graph.cost.tolist(), strict=True):
            if (cost := self.graph.costs[place]).label and (duration := float(durations[place])):
                yield cost, end - duration, duration


def traffic(program: Program) -> Tally:
    """The bytes that it moves, by tensor."""
    moved: Tally = defaultdict(float)
    for copy in (event.what for event in program.trace if isinstance(event.what, Copy)):
        moved[copy.tensor] += copy.size
    return moved


def first_touches(launch: Launch, moved: Tally, **sizes: float) -> Tally:
    """For each tensor, the share of the launch's traffic that touches bytes for the first time, and so goes to HBM.

    `sizes` replaces the sizes of some tensors, in bytes.
    """
    sizes = {name: span_bytes(x) for name, x in launch.arguments.items() if isinstance(x, Tensor)} | sizes
    return {name: min(1, sizes.get(name, 0) / size) for name, size in moved.items() if size > 0}


class LaunchTime(NamedTuple):
    path: Tally  # Microseconds, by lane and cause.
    busy: Tally  # Microseconds, by lane, on the cores that end last.
    counts: Tally  # Over all cores.

    @property
    def us(self) -> float:
        return sum(self.path.values())


def launched(cores: LaunchTime, rates: Rates, soc: Soc) -> LaunchTime:
    """Adds to the cores' own time the launch itself, and what they wait for L2 and HBM.

    The programs' traffic is taken to interleave perfectly. So they wait only if, together, they would pass a limit.
    """
    limits = {f"{kind}_mib": cores.counts.get(f"{kind}_bytes", 0) / 2**20 for kind in ("l2", "hbm")}
    floor, limit = max((mib * microseconds(rates, name, soc), name) for name, mib in limits.items())
    path = cores.path if cores.us >= floor else {(CHIP, limit): floor}
    return LaunchTime(path | on_chip(rates, soc, launch=1), cores.busy, cores.counts | {"launches": 1})


def on_chip(rates: Rates, soc: Soc, **amounts: float) -> Tally:
    """The part of a path that these amounts of some rates are."""
    return {(CHIP, name): amount * microseconds(rates, name, soc) for name, amount in amounts.items()}


class Run(NamedTuple):
    """A launch of which some programs were run, or all."""

    timed: dict[int, Timed]  # By the program's index.
    like: list[int]  # For each program, the one that was run and stands for it.
    wave: int

    def time(self, rates: Rates, soc: Soc) -> LaunchTime:
        """The chip starts one program at a time, on the core that is free first."""
        paths = {index: timed.path(rates, soc) for index, timed in self.timed.items()}
        times = {index: sum(path.values()) for index, path in paths.items()}
        start_us = microseconds(rates, "program", soc)
        # For each core: when it is free, and the path to then, as a chain of programs and of starts, which are None.
        cores: list[tuple[float, int, Any]] = [(0, core, None) for core in range(-self.wave, 0)]
        started: tuple[float, Any] = 0, None
        for number, index in enumerate(self.like, 1):
            free, _, chain = cores[0]
            ready, chain = max(started, (free, chain), key=itemgetter(0))
            started = ready + start_us, (None, chain)
            heapq.heapreplace(cores, (started[0] + times[index], number, (index, started[1])))
        links, chain = Counter[int | None](), max(cores)[2]
        while chain:
            links[chain[0]] += 1
            chain = chain[1]
        chip = on_chip(rates, soc, program=links.pop(None))
        last: Any = links.items()
        own_time = LaunchTime(
            weighed((1, chip), *((count, paths[index]) for index, count in last)),
            weighed(*((count, self.timed[index].busy(rates, soc)) for index, count in last)),
            weighed(*((count, self.timed[index].graph.counts) for index, count in Counter(self.like).items())),
        )
        return launched(own_time, rates, soc)
