"""Checks that the IR's flags order every write against each other use of the same bytes, in global memory and on chip.

Every pipe of every core runs on its own, and counts its accesses. Its clock holds, for each pipe, the last access that
flags or barriers guarantee to have ended; even its own copies may overtake each other. The walk's order proves nothing.
"""

from collections import defaultdict, deque
from collections.abc import Iterator
from math import inf
from typing import Any

import numpy as np
import torch

from tune.schedule.checked import Access, CheckedCore, describe
from tune.schedule.core import PEERS
from tune.schedule.memref import Memref
from tune.schedule.timing import interleave
from tune.standin_device import Launch

Clock = np.ndarray  # A count for each of PIPES.
PIPES = [f"{core} {pipe}" for core in PEERS for pipe in ("S", "V", "M", "MTE1", "MTE2", "MTE3", "FIX")]
PIPES.append("another program")
GRAIN = 2  # Bytes, in global memory. No kernel has smaller elements there.


class RaceError(RuntimeError):
    pass


class _History:
    """For each grain of one allocation, and each pipe, the counts of its last read and its last write."""

    def __init__(self, start: int, size: int, grain: int) -> None:
        self._start, self._size, self._grain = start, size, grain
        self._counts: dict[tuple[int, bool], np.ndarray] = {}
        self._latest: dict[tuple[int, bool], int] = {}

    def _at(self, counts: np.ndarray, x: Memref) -> np.ndarray:
        start = 0 if x.buffer else (x.memory.ctypes.data - self._start) // self._grain
        return x.shadow(counts[start:], self._grain)

    def check(self, access: Access, pipe: int, clock: Clock) -> None:
        for (other, wrote), counts in self._counts.items():
            may_run = (wrote or access.writes) and self._latest.get((other, wrote), inf) > clock[other]
            if may_run and self._at(counts, access.memref).max() > clock[other]:
                raise RaceError(
                    f"race: {PIPES[pipe]} {'writes' if access.writes else 'reads'} {describe(access.memref)}, "
                    f"with no flag after a {'write' if wrote else 'read'} by {PIPES[other]}"
                )

    def add(self, access: Access, pipe: int, count: int) -> None:
        kind = pipe, access.writes
        if kind not in self._counts:
            self._counts[kind] = np.zeros(self._size // self._grain, np.int32)
        self._at(self._counts[kind], access.memref)[...] = self._latest[kind] = count

    def end_program(self) -> None:
        """Nothing orders a program against the next."""
        earlier: dict[tuple[int, bool], np.ndarray] = {}
        for (_, wrote), counts in self._counts.items():
            earlier[-1, wrote] = counts | earlier.get((-1, wrote), 0)
        self._counts = earlier


def _histories(launch: Launch, programs: list[list[CheckedCore]]) -> dict[str, _History]:
    """By the name of each argument whose memory is written. Views of one allocation share theirs."""
    accesses = [access for cores in programs for core in cores for access in core.accesses]
    accesses = [access for access in accesses if not access.memref.buffer]
    if all(access.writes for access in accesses if access.memref.name == "workspace"):
        # The compiler leaves a copy there of each scalar that a vector core extracts, whether or not anything reads it.
        accesses = [access for access in accesses if access.memref.name != "workspace"]
    places = {access.memref.name: access.memref.memory for access in accesses}
    spans = {name: (memory.ctypes.data, memory.nbytes) for name, memory in places.items()}
    for name, x in launch.arguments.items():
        if isinstance(x, torch.Tensor):
            spans[name] = x.untyped_storage().data_ptr(), x.untyped_storage().nbytes()
    written = {
        span: _History(*span, GRAIN) for span in {spans[access.memref.name] for access in accesses if access.writes}
    }
    return {name: written[span] for name, span in spans.items() if span in written}


def _check_program(cores: list[CheckedCore], histories: dict[str, _History]) -> None:
    flags: dict[Any, deque[Clock]] = defaultdict(deque)
    steps = [0]

    def walk(core: CheckedCore) -> Iterator[None]:
        numbers = {name.split()[1]: number for number, name in enumerate(PIPES) if name.startswith(core.name)}
        clocks = {pipe: np.zeros(len(PIPES), np.int64) for pipe in numbers}
        issued = dict.fromkeys(numbers, 0)
        on_chip = {space: _History(memory.ctypes.data, len(memory), 1) for space, memory in core.memories.items()}
        released: dict[int, Clock] = {}  # By the place in the trace of what changed some unit flags.

        def learn(pipe: str, clock: Clock) -> None:
            np.maximum(clocks[pipe], clock, out=clocks[pipe])

        def drained(pipe: str) -> Clock:
            clock = np.maximum(clocks[pipe], clocks["S"])
            clock[numbers[pipe]] = issued[pipe]
            return clock

        def use(pipe: str, accesses: list[Access]) -> None:
            learn(pipe, clocks["S"])  # A pipe does only what "S" has issued, so it knows as much.
            found = ((access, on_chip if access.memref.buffer else histories) for access in accesses)
            watched = [(access, own[access.memref.name]) for access, own in found if access.memref.name in own]
            for access, history in watched:
                history.check(access, numbers[pipe], clocks[pipe])
            issued[pipe] += 1
            for access, history in watched:  # Only now, as an operation may write where it reads.
                history.add(access, numbers[pipe], issued[pipe])
            clocks["S"][numbers["S"]] = issued["S"]  # The scalar unit waits for its own accesses.

        for place, (_, kind, *details) in enumerate(core.trace):
            if kind == "use":
                use(*details)
            elif kind == "product":
                learn("M", drained("MTE1"))
            elif kind == "release":
                released[place] = drained(details[0])
            elif kind == "acquire":
                learn(details[0], released[details[1]])
            elif kind == "drain":
                learn(details[0], drained(details[0]))
            elif kind == "barrier":
                for pipe in clocks:
                    learn("S", drained(pipe))
            elif kind in ("set", "signal"):
                for flag in details[1] if kind == "signal" else [(core.name, *details)]:
                    flags[flag].append(drained(details[0]))
            elif kind in ("wait", "await"):
                pipe, awaited = ("S", details[0]) if kind == "await" else (details[1], [(core.name, *details)])
                while not all(flags[flag] for flag in awaited):
                    yield
                for flag in awaited:
                    learn(pipe, flags[flag].popleft())
            steps[0] += 1

    interleave([walk(core) for core in cores], lambda: steps[0])
    if left := [flag for flag, sets in flags.items() if sets]:
        raise RaceError(f"{left[0]} is still set at the end, and would release a wait of the next kernel")


def check(launch: Launch, programs: list[list[CheckedCore]]) -> None:
    """For what `execute` returned of `CheckedCore`s. It also raises on a flag that is never set, or never awaited."""
    histories = _histories(launch, programs)
    for cores in programs:
        _check_program(cores, histories)
        for history in set(histories.values()):
            history.end_program()
