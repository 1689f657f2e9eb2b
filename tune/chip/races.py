"""Checks that the flags order every write against each other use of the same bytes, in global memory and on chip.

Every pipe of every core runs on its own, and counts its accesses. Its clock holds, for each pipe, the last access that
flags or barriers guarantee to have ended; even its own copies may overtake each other. The walk's order proves nothing.
"""

from collections import defaultdict
from itertools import product
from math import inf

import numpy as np
import torch

from tune.chip.core import CHIP_BYTES, CORES, PIPES, Access, Acquire, Drain, Program, Release, Use
from tune.chip.memref import Memref
from tune.standin_device import Launch

Clock = np.ndarray  # A count for each of LANES.
LANES = [*map(" ".join, product(CORES, PIPES)), "another program"]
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
        start = 0 if x.on_chip else (x.memory.ctypes.data - self._start) // self._grain
        return x.shadow(counts[start:], self._grain)

    def check(self, access: Access, lane: int, clock: Clock) -> None:
        for (other, wrote), counts in self._counts.items():
            may_run = (wrote or access.writes) and self._latest.get((other, wrote), inf) > clock[other]
            if may_run and self._at(counts, access.memref)[access.memref.lanes].max() > clock[other]:
                raise RaceError(
                    f"race: {LANES[lane]} {'writes' if access.writes else 'reads'} {access.memref}, "
                    f"with no flag after a {'write' if wrote else 'read'} by {LANES[other]}"
                )

    def add(self, access: Access, lane: int, count: int) -> None:
        kind = lane, access.writes
        if kind not in self._counts:
            self._counts[kind] = np.zeros(self._size // self._grain, np.int32)
        self._at(self._counts[kind], access.memref)[access.memref.lanes] = self._latest[kind] = count

    def end_program(self) -> None:
        """Nothing orders a program against the next."""
        earlier: dict[tuple[int, bool], np.ndarray] = {}
        for (_, wrote), counts in self._counts.items():
            earlier[-1, wrote] = counts | earlier.get((-1, wrote), 0)
        self._counts = earlier


def _histories(launch: Launch, programs: list[Program]) -> dict[str, _History]:
    """By the name of each argument whose memory is written. Views of one allocation share theirs."""
    uses = (event.what for program in programs for event in program.trace if isinstance(event.what, Use))
    accesses = [access for use in uses for access in use.accesses if not access.memref.on_chip]
    if all(access.writes for access in accesses if access.memref.name == "workspace"):
        # The compiler leaves a copy there of each scalar that a vector core extracts, whether or not anything reads it.
        accesses = [access for access in accesses if access.memref.name != "workspace"]
    # Every core adds to these atomically, in any order. A store that didn't add would show in the result.
    if all(access.writes for access in accesses if access.memref.name == "dk_dv"):
        accesses = [access for access in accesses if access.memref.name != "dk_dv"]
    places = {access.memref.name: access.memref.memory for access in accesses}
    spans = {name: (memory.ctypes.data, memory.nbytes) for name, memory in places.items()}
    for name, x in launch.arguments.items():
        if isinstance(x, torch.Tensor):
            spans[name] = x.untyped_storage().data_ptr(), x.untyped_storage().nbytes()
    written = {
        span: _History(*span, GRAIN) for span in {spans[access.memref.name] for access in accesses if access.writes}
    }
    return {name: written[span] for name, span in spans.items() if span in written}


def _check_program(program: Program, histories: dict[str, _History]) -> None:
    numbers = {lane: number for number, lane in enumerate(product(CORES, PIPES))}
    on_chip = {core: {space: _History(0, size, 1) for space, size in CHIP_BYTES.items()} for core in program.cores}
    clocks = np.zeros((len(LANES), len(LANES)), np.int64)
    issued: dict[int, int] = defaultdict(int)
    released: dict[int, Clock] = {}

    for place, (core, pipe, what, _) in enumerate(program.trace):
        lane, scalar = numbers[core, pipe], numbers[core, "S"]
        clock = np.maximum(clocks[lane], clocks[scalar], out=clocks[lane])  # A pipe does only what "S" has issued.
        if isinstance(what, Use):
            found = ((access, on_chip[core] if access.memref.on_chip else histories) for access in what.accesses)
            watched = [(access, own[access.memref.name]) for access, own in found if access.memref.name in own]
            for access, history in watched:
                history.check(access, lane, clock)
            issued[lane] += 1
            for access, history in watched:  # Only now, as an operation may write where it reads.
                history.add(access, lane, issued[lane])
            clocks[scalar, scalar] = issued[scalar]  # The scalar unit waits for its own accesses.
        elif isinstance(what, Release):
            released[place] = clock.copy()
            released[place][lane] = issued[lane]
        elif isinstance(what, Acquire):
            np.maximum(clock, released[what.place], out=clock)
        elif isinstance(what, Drain):
            clock[lane] = issued[lane]

    if left := [flag for flag, sets in program.flags.items() if sets]:
        raise RaceError(f"{left[0]} is still set at the end, and would release a wait of the next kernel")


def check(launch: Launch, programs: list[Program]) -> None:
    """For the programs of cores that note their `Use`s. It also raises on a flag that is never awaited."""
    histories = _histories(launch, programs)
    for program in programs:
        _check_program(program, histories)
        for history in set(histories.values()):
            history.end_program()
