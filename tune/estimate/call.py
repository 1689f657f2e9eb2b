"""A call's launches, each ready to be timed at any rates, and what they add up to."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from tune import inspect_ir
from tune.chip.core import Copy, Program
from tune.chip.rates import CACHE_LINE, CAUTIOUS, MODELLED, Rates, Soc
from tune.chip.timing import LaunchTime, Run, Tally, Timed, first_touches, launched, on_chip, traffic, weighed
from tune.standin_device import Launch

COUNTS = "l2_bytes", "copies", "scalar_instructions", "launches"


class LoweringError(Exception):
    pass


def lowered(launches: list[Launch]) -> list[Launch]:
    """A copy of the list. It raises if one of them is unfit to ship."""
    for launch in launches:
        if faults := inspect_ir.faults(launch.compiled.log):
            raise LoweringError(f"{launch.kernel.__name__}: {faults[0]}")
    return list(launches)


class Load(NamedTuple):
    """What one program is given. Each further sample separates the cost of one more of these fields."""

    work: float
    programs: int = 1
    jobs: int = 1


def _weights(samples: Sequence[Load], loads: Sequence[Load]) -> list[float]:
    """How many of each sample add up to these loads."""
    known = slice(len(samples))
    return list(np.linalg.solve(np.transpose(samples)[known], np.sum(loads, 0)[known]).tolist())


def _positive(path: Tally) -> Tally:
    """With the same sum. Two samples may have different paths, and then extrapolating makes a small part negative."""
    kept = {key: us for key, us in path.items() if us > 0}
    return weighed((sum(path.values()) / sum(kept.values()), kept))


class Scaled(NamedTuple):
    """A launch whose time is drawn from up to three samples, each of one program."""

    timed: dict[Load, Timed]
    loads: Sequence[Load]  # Of the real programs.

    def time(self, rates: Rates, soc: Soc) -> LaunchTime:
        works, samples = list(self.timed), self.timed.values()
        slowest = list(zip(_weights(works, [max(self.loads)]), samples, strict=True))
        every = zip(_weights(works, self.loads), samples, strict=True)
        starts = on_chip(rates, soc, program=len(self.loads))
        cores = LaunchTime(
            _positive(weighed((1, starts), *((weight, sample.path(rates, soc)) for weight, sample in slowest))),
            weighed(*((weight, sample.busy(rates, soc)) for weight, sample in slowest)),
            weighed(*((weight, sample.graph.counts) for weight, sample in every)),
        )
        return launched(cores, rates, soc)


def _among(program: Program, launch: Launch, programs: int, job_rows: int) -> Program:
    """Programs take their jobs in turn, so one program's jobs share no cache line of a short-rowed tensor."""
    tensors = ((name, x) for name, x in launch.arguments.items() if isinstance(x, Tensor))
    spans = {name: job_rows * row for name, x in tensors if 0 < (row := x.stride(0) * x.itemsize) < CACHE_LINE}

    def moved(copy: Copy) -> Copy:
        job, within = divmod(copy.address, spans[copy.tensor])
        return copy._replace(address=job * programs * spans[copy.tensor] + within)

    spread = Program(program.index, program.cores)
    spread.trace = [
        event._replace(what=moved(event.what)) if isinstance(event.what, Copy) and event.what.tensor in spans else event
        for event in program.trace
    ]
    return spread


def scaled(
    launch: Launch, samples: dict[Load, Program], loads: Sequence[Load], job_rows: int = 1, /, **sizes: float
) -> Scaled:
    """`launch` is the real one. `sizes` has the bytes that come from HBM, for tensors where that isn't all of them."""
    moved = weighed(*zip(_weights(list(samples), loads), map(traffic, samples.values()), strict=True))
    misses = first_touches(launch, moved, **sizes)
    timed = {work: Timed(_among(own, launch, len(loads), job_rows), misses) for work, own in samples.items()}
    return Scaled(timed, loads)


def whole(launch: Launch, programs: list[Program], **sizes: float) -> Run:
    """The same where every program was run."""
    misses = first_touches(launch, weighed(*((1, traffic(program)) for program in programs)), **sizes)
    return Run({program.index: Timed(program, misses) for program in programs}, list(range(len(programs))), launch.wave)


class Estimate(NamedTuple):
    launches: list[tuple[str, Run | Scaled]]  # Each with its kernel's name.
    soc: Soc

    def us(self, rates: Rates) -> float:
        return sum(launch.time(rates, self.soc).us for _, launch in self.launches)

    def record(self, figures: dict[str, Rates]) -> dict[str, Any]:
        """All but `cautious_us` are at the modelled rates. Times are in microseconds."""
        times = [(name.removesuffix("_kernel"), own.time(figures[MODELLED], self.soc)) for name, own in self.launches]
        counts = weighed(*((1, time.counts) for _, time in times))
        path = weighed(*((us, {(name, *key): 1}) for name, time in times for key, us in time.path.items() if us))
        return {
            "modelled_us": sum(time.us for _, time in times),
            "cautious_us": self.us(figures[CAUTIOUS]),
            **{name: round(counts.get(name, 0)) for name in COUNTS},
            "kernels": weighed(*((time.us, {name: 1}) for name, time in times)),
            "pipes": weighed(*((us, {f"{name} {lane}": 1}) for name, time in times for lane, us in time.busy.items())),
            "critical_path": [
                dict(zip(("kernel", "pipe", "cause", "us"), (*key, path[key]), strict=True))
                for key in sorted(path, key=path.__getitem__, reverse=True)
            ],
        }
