"""What both inputs share of a cube or vector core: its memories, its flags, and the trace of its work."""

from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from greenlet import getcurrent

from tune.chip.memref import Memref
from tune.standin_device import Compiled

CHIP_BYTES = {"UB": 192 * 1024, "L1": 512 * 1024, "L0A": 64 * 1024, "L0B": 64 * 1024, "L0C": 128 * 1024}
CORES = "cube", "vector0", "vector1"
PIPES = "S", "V", "M", "MTE1", "MTE2", "MTE3", "FIX"  # The scalar unit, "S", issues the others' instructions.
UNIT_BYTES = 512  # L0C has a unit flag for each.

# The kinds of instruction that the scalar unit spends time on. Each has the name of its rate.
SCALAR_KINDS = "arithmetic", "division", "ub_access", "issue"
ARITHMETIC, DIVISION, UB_ACCESS, ISSUE = range(len(SCALAR_KINDS))


class ChipError(RuntimeError):
    pass


def refuse_nan(operand: np.ndarray, source: Memref) -> None:
    """Tests fill the workspace with it."""
    if np.isnan(operand).any():
        raise ChipError(f"a product reads NaN from {source}, which may cause an execution error")


class Work(NamedTuple):
    """Keeps a pipe busy, on chip."""

    name: str
    cycles: float  # At the pipe's published rate, without the time to start.
    instructions: int = 1


class Copy(NamedTuple):
    """Moves bytes to or from global memory. On the scalar unit, it is one element."""

    tensor: str
    address: int
    size: int
    bursts: int = 1  # Contiguous pieces.
    instructions: int = 1


class Release(NamedTuple):
    """Happens once the pipe has finished all that it was given."""


class Acquire(NamedTuple):
    """The pipe goes on only after a `Release`."""

    place: int  # In the trace.
    rate: str | None  # The latency, if there is one.


class Drain(NamedTuple):
    """The pipe finishes what it has begun before it goes on."""


class Access(NamedTuple):
    memref: Memref
    writes: bool


class Use(NamedTuple):
    """The memory of one operation. Only cores that check note it."""

    accesses: list[Access]


class Event(NamedTuple):
    core: str
    pipe: str
    what: Work | Copy | Release | Acquire | Drain | Use
    scalar: tuple[int, ...]  # How many of each of SCALAR_KINDS came since the core's last event.


class Program:
    """One cube core with its vector cores, or one core alone. A `Release` is in the trace before its `Acquire`."""

    def __init__(self, index: int, cores: tuple[str, ...]) -> None:
        self.index, self.cores = index, cores
        self.trace: list[Event] = []
        self.flags: dict[tuple[Any, ...], deque[int]] = defaultdict(deque)  # The sets that nothing has awaited yet.


class Core(ABC):
    def __init__(self, name: str, program: Program) -> None:
        self.name, self.program = name, program
        self.peers = [core for core in program.cores if (core == "cube") != (name == "cube")]
        self.scalar: Any = [0] * len(SCALAR_KINDS)
        spaces = (space for space in CHIP_BYTES if (space == "UB") != (name == "cube"))
        self.memories = {space: np.full(CHIP_BYTES[space], 0xFF, np.uint8) for space in spaces}
        self._units = np.zeros(CHIP_BYTES["L0C"] // UNIT_BYTES, bool)  # Set where a product waits to be stored.
        self._unit_releases = np.full(len(self._units), -1)  # For each, the place in the trace of its last change.

    @abstractmethod
    def run(self, compiled: Compiled, function: str, arguments: list[Any]) -> None:
        """Carries out one of a kernel's functions. A tensor comes as a `Memref` of its bytes."""

    def note(self, pipe: str, what: Any) -> int:
        """Returns its place in the trace."""
        trace = self.program.trace
        trace.append(Event(self.name, pipe, what, tuple(self.scalar[:])))
        self.scalar[:] = 0, 0, 0, 0
        return len(trace) - 1

    def set_event(self, source: str, target: str, number: int) -> None:
        self.program.flags[self.name, source, target, number].append(self.note(source, Release()))

    def wait_event(self, source: str, target: str, number: int) -> None:
        if not (sets := self.program.flags[self.name, source, target, number]):
            raise ChipError(f"deadlock: {self.name} {target} waits for flag {number} of {source}, which is never set")
        self.note(target, Acquire(sets.popleft(), "flag"))

    def barrier(self, pipe: str) -> None:
        """For "ALL", the scalar unit waits for every pipe."""
        if pipe != "ALL":
            self.note(pipe, Drain())
            return
        for other in PIPES[1:]:
            self.note("S", Acquire(self.note(other, Release()), None))

    def signal_peers(self, pipe: str, number: int) -> None:
        place = self.note(pipe, Release())
        for peer in self.peers:
            self.program.flags[self.name, peer, number].append(place)

    def await_peers(self, number: int) -> None:
        """On these chips, that stops the core from issuing anything. The program's other cores run meanwhile."""
        self.note("S", Drain())  # The vector cores share their native code, and with it the counts of `scalar`.
        for peer in self.peers:
            while not (sets := self.program.flags[peer, self.name, number]):
                getcurrent().parent.switch()
            self.note("S", Acquire(sets.popleft(), "cross_core_flag"))

    @contextmanager
    def unit_flags(self, pipe: str, fractals: Memref, *, enabled: bool, flips: bool) -> Iterator[None]:
        """Surrounds a product, which waits until its units' flags are clear, or a store, which waits until set."""
        if not enabled:
            yield
            return
        covered = np.zeros(CHIP_BYTES["L0C"], bool)
        fractals.shadow(covered)[...] = True
        units = covered.reshape(-1, UNIT_BYTES).any(1)
        if (self._units[units] != (pipe == "FIX")).any():
            raise ChipError(f"deadlock: cube {pipe} waits for ever for a unit flag of {fractals}")
        for place in set(self._unit_releases[units].tolist()) - {-1}:
            self.note(pipe, Acquire(place, None))
        yield
        if flips:
            self._units[units], self._unit_releases[units] = pipe == "M", self.note(pipe, Release())

    def end(self) -> None:
        self.barrier("ALL")
        if self._units.any():
            raise ChipError("a unit flag is still set at the end, and would hold up a product of the next kernel")
