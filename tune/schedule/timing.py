"""Replays the work that a program's cores noted: each pipe in order, waiting only where the IR's flags say so."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from tune.schedule import rates
from tune.schedule.core import Core


class Timing(NamedTuple):
    cycles: float
    busy: Counter[str]  # Cycles by core and pipe, such as "vector0 MTE2".


def interleave(cores: list[Iterator[None]], progress: Any) -> None:
    """Advances cores in turn until all have ended. `progress()` changes whenever one of them gets anywhere."""
    idle_turns = 0
    while cores:
        before = progress(), len(cores)
        cores = [core for core in cores if next(core, "ended") != "ended"]
        idle_turns = idle_turns + 1 if (progress(), len(cores)) == before else 0
        if idle_turns > 1:
            raise RuntimeError("deadlock: a core waits for a flag that is never set")


def replay(cores: list[Core], copy_cycles: float, misses: Mapping[str, float]) -> Timing:
    """`misses` is, for each tensor, the share of its traffic that goes to HBM and not to L2."""
    busy: Counter[str] = Counter()
    flags: dict[Any, deque[float]] = defaultdict(deque)
    ends: list[float] = []

    def walk(core: Core) -> Iterator[None]:
        free: dict[str, float] = defaultdict(float)  # When each pipe ends what it was given. "S" issues to the others.
        spent: Counter[str] = Counter()
        hbm = rates.HBM if core.name == "cube" else rates.HBM / 2

        def occupy(pipe: str, cycles: float) -> None:
            free[pipe] = max(free[pipe], free["S"]) + cycles
            spent[pipe] += cycles  # type: ignore[assignment]

        for scalar_ops, kind, *details in core.trace:
            occupy("S", scalar_ops * rates.SCALAR)
            if kind == "work":
                occupy(*details)
            elif kind == "copy":
                pipe, tensor, copies, size, rate = details
                floor, miss = copies * copy_cycles, misses.get(tensor, 0)
                missed[0] += miss * size
                occupy(pipe, (1 - miss) * max(floor, size / rate) + miss * max(floor, size / min(rate, hbm)))
            elif kind == "product":  # L1 feeds L0 at most two pieces ahead of the cube.
                feed, cycles, pieces = details
                occupy("MTE1", feed)
                free["M"] = max(free["M"], free["MTE1"] - feed + feed / pieces)
                occupy("M", cycles)
                free["M"] = max(free["M"], free["MTE1"] + cycles / pieces)
                free["MTE1"] = max(free["MTE1"], free["M"] - 2 * cycles / pieces + feed / pieces)
            elif kind == "set":
                flags[core.name, tuple(details)].append(max(free[details[0]], free["S"]))
            elif kind == "wait":
                if not (sets := flags[core.name, tuple(details)]):
                    raise RuntimeError(f"deadlock: {core.name} waits for {details}, which is never set")
                free[details[1]] = max(free[details[1]], sets.popleft())
            elif kind == "barrier":
                free["S"] = max(free.values())
            elif kind == "signal":
                for flag in details[1]:
                    flags[flag].append(max(free[details[0]], free["S"]))
            elif kind == "await":  # On these chips, it stops the core from issuing anything.
                while not all(flags[flag] for flag in details[0]):
                    yield
                free["S"] = max(free["S"], *(flags[flag].popleft() for flag in details[0]))
            steps[0] += 1
        ends.append(max(free.values(), default=0))
        busy.update({f"{core.name} {pipe}": cycles for pipe, cycles in spent.items()})

    steps, missed = [0], [0.0]
    interleave([walk(core) for core in cores], lambda: steps[0])
    return Timing(max(*ends, missed[0] / rates.HBM), busy)  # All of a program's pipes share its HBM.
