"""Checks that the IR's flags order every write to global memory against each other use of the same bytes.

Every pipe of every core runs on its own, and counts its accesses. Its clock holds, for each pipe, the last access that
flags or barriers guarantee to have ended; even its own copies may overtake each other. The walk's order proves nothing.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from tune.schedule.core import Access, Core
from tune.schedule.timing import interleave
from tune.standin_device import Launch

Clock = Counter[str]
GRAIN = 2  # Bytes. No kernel has smaller elements in global memory.


class RaceError(RuntimeError):
    pass


class _History:
    """For each grain of one allocation, and each pipe, the counts of its last read and its last write."""

    def __init__(self, start: int, size: int) -> None:
        self._start, self._grains = start, size // GRAIN
        self._counts: dict[tuple[str, bool], np.ndarray] = {}

    def _at(self, counts: np.ndarray, elements: np.ndarray) -> np.ndarray:
        grains = counts[(elements.ctypes.data - self._start) // GRAIN :]
        strides = [stride // GRAIN * counts.itemsize for stride in (*elements.strides, GRAIN)]
        return np.ndarray((*elements.shape, elements.itemsize // GRAIN), counts.dtype, grains, 0, strides)

    def add(self, access: Access, pipe: str, count: int, clock: Clock) -> None:
        elements = access.memref.array
        for (other, wrote), counts in self._counts.items():
            if (wrote or access.writes) and self._at(counts, elements).max() > clock[other]:
                raise RaceError(
                    f"race: {pipe} {'writes' if access.writes else 'reads'} {access.memref.name} at "
                    f"{access.memref.offset}, with no flag after a {'write' if wrote else 'read'} by {other}"
                )
        if (pipe, access.writes) not in self._counts:
            self._counts[pipe, access.writes] = np.zeros(self._grains, np.int32)
        self._at(self._counts[pipe, access.writes], elements)[...] = count

    def end_program(self) -> None:
        """Nothing orders a program against the next."""
        earlier: dict[tuple[str, bool], np.ndarray] = {}
        for (_, wrote), counts in self._counts.items():
            earlier["another program", wrote] = counts | earlier.get(("another program", wrote), 0)
        self._counts = earlier


def _histories(launch: Launch, programs: list[list[Core]]) -> dict[str, _History]:
    """By the name of each argument whose memory is written. Views of one allocation share theirs."""
    accesses = [access for cores in programs for core in cores for access in core.accesses]
    if all(access.writes for access in accesses if access.memref.name == "workspace"):
        # The compiler leaves a copy there of each scalar that a vector core extracts, whether or not anything reads it.
        accesses = [access for access in accesses if access.memref.name != "workspace"]
    places = {access.memref.name: access.memref.memory for access in accesses}
    spans = {name: (memory.ctypes.data, memory.nbytes) for name, memory in places.items()}
    for name, x in launch.arguments.items():
        if isinstance(x, torch.Tensor):
            spans[name] = x.untyped_storage().data_ptr(), x.untyped_storage().nbytes()
    written = {span: _History(*span) for span in {spans[access.memref.name] for access in accesses if access.writes}}
    return {name: written[span] for name, span in spans.items() if span in written}


def _check_program(cores: list[Core], histories: dict[str, _History]) -> None:
    flags: dict[Any, deque[Clock]] = defaultdict(deque)
    steps = [0]

    def walk(core: Core) -> Iterator[None]:
        clocks: dict[str, Clock] = defaultdict(Counter)  # A pipe does only what "S" has issued, so it knows as much.
        accesses, issued = deque(core.accesses), Counter[str]()

        def drained(pipe: str) -> Clock:
            return clocks[pipe] | clocks["S"] | Counter({f"{core.name} {pipe}": issued[pipe]})

        for place, (_, kind, *details) in enumerate(core.trace):
            while accesses and accesses[0].place == place:
                access = accesses.popleft()
                if history := histories.get(access.memref.name):
                    pipe = access.pipe
                    issued[pipe] += 1
                    history.add(access, f"{core.name} {pipe}", issued[pipe], clocks[pipe] | clocks["S"])
                    clocks["S"] = drained("S")  # The scalar unit waits for its own accesses.
            if kind == "product":
                clocks["M"] |= clocks["MTE1"]
            elif kind == "drain":
                clocks[details[0]] = drained(details[0])
            elif kind == "barrier":
                for pipe in list(clocks):
                    clocks["S"] |= drained(pipe)
            elif kind in ("set", "signal"):
                for flag in details[1] if kind == "signal" else [(core.name, *details)]:
                    flags[flag].append(drained(details[0]))
            elif kind in ("wait", "await"):
                pipe, awaited = ("S", details[0]) if kind == "await" else (details[1], [(core.name, *details)])
                while not all(flags[flag] for flag in awaited):
                    yield
                for flag in awaited:
                    clocks[pipe] |= flags[flag].popleft()
            steps[0] += 1

    interleave([walk(core) for core in cores], lambda: steps[0])
    if left := [flag for flag, sets in flags.items() if sets]:
        raise RaceError(f"{left[0]} is still set at the end, and would release a wait of the next kernel")


def check(launch: Launch, programs: list[list[Core]]) -> None:
    """For what `execute` returned. It also raises on a wait that is never set, and on a flag that is never awaited."""
    histories = _histories(launch, programs)
    for cores in programs:
        _check_program(cores, histories)
        for history in set(histories.values()):
            history.end_program()
