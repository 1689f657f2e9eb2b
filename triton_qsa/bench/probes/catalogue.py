"""The probe of each rate, and how to time it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from statistics import median
from typing import Any

import torch

from triton_qsa.bench.measure import time_us
from triton_qsa.bench.probes import kernels
from triton_qsa.kernels.common import target
from triton_qsa.kernels.common.launcher import launch

WORDS_IN_L2, WORDS_IN_HBM = 2**22, 2**28
PIECE = 2**14  # The most words that a turn moves.
HEAD_START = 16_000_000  # The least turns of arithmetic during which the host queues a probe's launches.
RUNS = 9


class Bench:
    """The memory that the probes use, and their launches."""

    def __init__(self, device: torch.device, words: int = WORDS_IN_HBM) -> None:
        self.device, self.vector_cores = device, target.cores(device) * target.VECTOR_PROGRAMS_PER_CORE
        self.zeros = torch.zeros(words, device=device)
        self.out = torch.zeros(max(64, self.vector_cores) * PIECE, device=device)
        self._unread = 0

    def _window(self, words: int, in_hbm: bool) -> dict[str, int]:
        """From HBM, each call goes on where the last ended, so L2 has long lost what it reads."""
        if not in_hbm:
            return {"first": 0, "wrap": WORDS_IN_L2 - 1}
        first, self._unread = self._unread, (self._unread + -(-words // PIECE) * PIECE) % len(self.zeros)
        return {"first": first, "wrap": len(self.zeros) - 1}

    def _launch(self, kernel: Any, programs: int = 1, **arguments: Any) -> None:
        with target.launching_on(self.device):
            launch(kernel, programs, **{"out": self.out} | target.BASE_OPTIONS | arguments)

    def scalar(self, turns: int, divides: bool = False, programs: int = 1) -> None:
        self._launch(
            kernels.scalar_kernel, programs, out=self.out.view(torch.int32), turns=turns, divisor=7, DIVIDES=divides
        )

    def launches(self, turns: int, fills_chip: bool) -> None:
        for _ in range(turns):
            self.scalar(0, programs=self.vector_cores if fills_chip else 1)

    def chase(self, turns: int, in_hbm: bool) -> None:
        out, zeros = self.out.view(torch.int32), self.zeros.view(torch.int32)
        self._launch(kernels.chase_kernel, out=out, zeros=zeros, turns=turns, **self._window(turns * 4224, in_hbm))

    def vector(self, turns: int, work: str, size: int) -> None:
        self._launch(kernels.vector_kernel, x=self.zeros, turns=turns, WORK=work, SIZE=size, **target.VECTOR_OPTIONS)

    def load(self, turns: int, shape: tuple[int, int, int], fills_chip: bool = False, in_hbm: bool = False) -> None:
        programs, sizes = (
            self.vector_cores if fills_chip else 1,
            dict(zip(("COPIES", "BURSTS", "SIZE"), shape, strict=True)),
        )
        window = self._window(turns * programs * PIECE, in_hbm)
        self._launch(
            kernels.load_kernel, programs, x=self.zeros, turns=turns, **window, **sizes, **target.VECTOR_OPTIONS
        )

    def store(self, turns: int, reloads: bool, size: int) -> None:
        self._launch(
            kernels.store_kernel, x=self.zeros, turns=turns, RELOADS=reloads, SIZE=size, **target.VECTOR_OPTIONS
        )

    def cube(self, turns: int, meets: bool, size: int) -> None:
        halves = self.zeros.view(torch.float16)
        self._launch(kernels.cube_kernel, x=halves, turns=turns, MEETS=meets, SIZE=size, **target.TILE_OPTIONS)


@dataclass(frozen=True)
class Probe:
    turn: str  # What one turn does.
    turns: int  # Enough for some milliseconds.
    method: Callable[..., None]
    options: dict[str, Any]

    def __call__(self, bench: Bench, turns: int) -> None:
        self.method(bench, turns, **self.options)

    def time_ns(self, bench: Bench, turns: int, head_start: int = HEAD_START, runs: int = RUNS) -> float:
        """Of one turn, from how much longer twice as many take. So the host's own time doesn't count."""
        head_start *= self.method is Bench.launches

        def call(count: int) -> None:
            bench.scalar(head_start)
            self(bench, count)

        call(2 * turns)  # This one compiles, and brings the memory into L2.
        if head_start:  # However slow the host is, it must have queued them all before the device needs the first.
            queuing, busy = (time_us(own, bench.device) for own in (partial(self, bench, 2 * turns), partial(call, 0)))
            head_start = int(head_start * max(1, 2 * queuing / busy))
        times = [[time_us(partial(call, count), bench.device) for count in (turns, 2 * turns)] for _ in range(runs)]
        return 1000 * median(twice - once for once, twice in times) / turns


def _probe(turn: str, turns: int, method: Callable[..., None], **options: Any) -> Probe:
    return Probe(turn, turns, method, options)


PROBES = {
    "arithmetic": _probe("12 scalar operations", 500_000, Bench.scalar),
    "division": _probe("4 scalar divisions", 100_000, Bench.scalar, divides=True),
    "ub_access": _probe("a running sum of 64 floats", 10_000, Bench.vector, work="scan", size=64),
    "issue": _probe("8 short vector operations", 100_000, Bench.vector, work="apart", size=8),
    "scalar_miss": _probe("a scalar load from L2", 20_000, Bench.chase, in_hbm=False),
    "vector_latency": _probe("4 vector operations in a chain", 50_000, Bench.vector, work="chain", size=2048),
    "flag": _probe("a comparison and a choice", 50_000, Bench.vector, work="select", size=64),
    "cross_core_flag": _probe("a meeting of the cube and the vector cores", 10_000, Bench.cube, meets=True, size=16),
    "copy": _probe("16 copies of 16 bursts", 10_000, Bench.load, shape=(16, 16, 8)),
    "burst": _probe("a copy of 512 bursts of 32 bytes", 5_000, Bench.load, shape=(1, 512, 8)),
    "copy_latency": _probe("a load and a store of 256 bytes", 10_000, Bench.store, reloads=True, size=64),
    "load_kib": _probe("a load of 64 KiB", 10_000, Bench.load, shape=(1, 1, PIECE)),
    "store_kib": _probe("a store of 64 KiB", 10_000, Bench.store, reloads=False, size=PIECE),
    "product_store_kib": _probe("a product's store of 64 KiB", 5_000, Bench.cube, meets=False, size=128),
    "l2_mib": _probe("64 KiB from L2 to each core", 5_000, Bench.load, shape=(1, 1, PIECE), fills_chip=True),
    "hbm_latency": _probe("a scalar load from HBM", 20_000, Bench.chase, in_hbm=True),
    "hbm_mib": _probe(
        "64 KiB from HBM to each core", 2_000, Bench.load, shape=(1, 1, PIECE), fills_chip=True, in_hbm=True
    ),
    "launch": _probe("a launch of one program", 200, Bench.launches, fills_chip=False),
    "program": _probe("a launch of a program for each vector core", 200, Bench.launches, fills_chip=True),
}
