"""Sets the model beside Triton kernels that other people have timed on real chips, and fits its rates to them."""

import argparse
import json
import re
import runpy
import sys
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from inspect import signature
from itertools import cycle
from pathlib import Path
from statistics import median
from typing import Annotated, Any, Literal
from unittest.mock import patch

import msgspec

from triton_qsa.core.files import replace_file
from tune.chip import rates
from tune.chip.core import Program
from tune.chip.rates import CAUTIOUS, FITTED, MODELLED, SOCS, Rates
from tune.chip.run import SCHEDULE, best_source, execute
from tune.chip.stream.core import StreamCore
from tune.chip.timing import Run, Tally, Timed, first_touches, traffic, weighed
from tune.compiler import Compiler, Lowered
from tune.fit import Measurement, fit
from tune.processes import in_new_processes
from tune.standin_device import Launch, standin_device

CASES = sorted(Path(__file__).with_name("cases").glob("*.toml"))
DOUBT = 0.2  # The error that we expect of the model on any kernel.
# No limit of L2 is known. These are the most that any case moves, 4.1 TB/s, and what packed CANN does, 3.15 TB/s.
L2_NS_PER_MIB = {MODELLED: 2**20 / 4100, CAUTIOUS: 2**20 / 3150}
LONG_US, TARGET = 100, 0.3
MOST_PROGRAMS, MOST_EVENTS = 64, 200_000  # Of each launch, programs are run until one of these is passed.


class CaseError(Exception):
    pass


class Case(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    shape: dict[str, Any]  # The keywords of its kernel's `run`.
    measured_us: Annotated[float, msgspec.Meta(gt=0)]


class Kernel(msgspec.Struct, forbid_unknown_fields=True):
    """One source file, with its measurements."""

    file: str
    source: str
    timing: str
    cases: Annotated[list[Case], msgspec.Meta(min_length=1)]
    soc: str = "Ascend910_9382"
    mhz: int | None = None  # If the chip didn't run at its usual clock.
    cold: bool = False  # Whether L2 was cleared before each run.
    line: Literal["3.2", "3.6"] = "3.2"  # Of the triton-ascend that it was timed with.
    note: str = ""

    @property
    def chip(self) -> rates.Soc:
        return SOCS[self.soc]._replace(mhz=self.mhz or SOCS[self.soc].mhz)


def _sampled(launch: Launch) -> tuple[list[Program], list[int]]:
    """Some programs, and which stands for each. The last often has other work, so it stands only for itself."""
    last = launch.started - 1
    spread = list(dict.fromkeys(int(last * (turn * 0.618034 % 1)) for turn in range(1, MOST_PROGRAMS)))
    programs: dict[int, Program] = {}
    for program in execute(launch, StreamCore, dict.fromkeys([spread[0], last, *spread])):
        programs[program.index] = program
        if sum(len(own.trace) for own in programs.values()) > MOST_EVENTS:
            break
    others = cycle([index for index in programs if index != last])
    return list(programs.values()), [index if index in programs else next(others) for index in range(launch.started)]


def _runs(launches: list[Launch], kernel: Kernel) -> list[Run]:
    """A benchmark repeats its call, so what fits in L2 is there already."""
    sampled = [(launch, *_sampled(launch)) for launch in launches]
    misses, touched = [], 0.0
    for launch, programs, like in sampled:
        shares = Counter(like)
        moved = weighed(*((shares[program.index], traffic(program)) for program in programs))
        misses.append(first_touches(launch, moved))
        touched += sum(share * moved[name] for name, share in misses[-1].items())
    is_warm = not kernel.cold and touched < kernel.chip.l2_room
    return [
        Run({program.index: Timed(program, {} if is_warm else missed) for program in programs}, like, launch.wave)
        for (launch, programs, like), missed in zip(sampled, misses, strict=True)
    ]


@contextmanager
def _like_3_2() -> Iterator[None]:
    """Takes out of triton-ascend 3.6 four large changes that the 3.2 line lacks.

    It has one wave of programs loop over the grid, it may merge programs, it overlaps the cube's and the vector cores'
    parts of many more loops, and it gives the scalar unit every copy within UB that it can't prove to be aligned.
    """
    from triton import JITFunction

    record, lower = JITFunction.run, Compiler.lower
    defaults = {"enable_graph_optimize": False, "set_workspace_multibuffer": 1, "tile_mix_vector_loop": 1}

    def without_scalar_copies(compiler: Compiler, linalg: str, options: list[str]) -> Lowered:
        log, streams = lower(compiler, linalg, options)
        streams = tuple(re.sub(r"(@_mlir_ciface_copy_ubuf\w+)_by_scalar", r"\1", stream) for stream in streams)
        twice = re.compile(r"^(declare .*)\n(?=(?s:.*)^\1$)", re.MULTILINE)
        return Lowered(log, tuple(twice.sub("", stream) for stream in streams))

    with (
        patch("triton.backends.ascend.compiler._is_auto_map_parallel_blocks_enabled", return_value=False),
        patch.object(JITFunction, "run", lambda *args, **own: record(*args, **defaults | own)),
        patch.object(Compiler, "lower", without_scalar_copies),
    ):
        yield


def walk(folder: Path, kernel: Kernel) -> dict[str, list[Run]]:
    """Each case's launches. It needs a process of its own."""
    runs = {}
    warnings.simplefilter("ignore")  # They are about other people's code.
    with standin_device(kernel.soc) as launches, _like_3_2() if kernel.line == "3.2" else nullcontext():
        path = folder / f"{kernel.file}.py"
        if not (run := runpy.run_path(str(path)).get("run")):
            raise CaseError(f"{path} has no function `run`")
        for case in kernel.cases:
            try:
                signature(run).bind(**case.shape)
            except TypeError as error:
                raise CaseError(f"the shape of {case.name!r} does not fit `run` in {path}: {error}") from None
            launches.clear()
            run(**case.shape)
            if not launches:
                raise CaseError(f"`run` in {path} launches no kernel for {case.name!r}")
            runs[case.name] = _runs(launches, kernel)
    return runs


def _path(runs: list[Run], soc: rates.Soc, own: Rates) -> Tally:
    return weighed(*((1, run.time(own, soc).path) for run in runs))


Measured = dict[str, dict[str, Measurement]]  # By file and case.


def _fit(measured: Measured, start: Rates | None = None, without: str | None = None) -> tuple[Rates, Rates]:
    """Each kernel counts once, however many sizes it was timed at."""
    kept = [(own, 1 / len(cases)) for file, cases in measured.items() if file != without for own in cases.values()]
    measurements, weights = zip(*kept, strict=True)
    best, slow = fit(measurements, weights, {"l2_mib": L2_NS_PER_MIB[MODELLED]}, start)
    return best, slow | {"l2_mib": max(slow["l2_mib"], L2_NS_PER_MIB[CAUTIOUS])}


def _left_out(measured: Measured, best: Rates) -> Iterator[tuple[str, float]]:
    """Each case's time at the rates that are fitted without any case of its kernel."""
    for file, cases in measured.items():
        others, _ = _fit(measured, best, file)
        yield from ((name, own.modelled_us(others)) for name, own in cases.items())


def _report(cases: dict[str, Measurement], figures: dict[str, Rates], left_out: dict[str, float]) -> None:
    print(f"{'case':28}{'measured us':>12}{'modelled us':>12}{'error':>8}{'left out':>9}{'cautious':>9}  critical path")
    errors = []
    for name, own in cases.items():
        path = weighed(*((us, {cause: 1}) for (_, cause), us in own.path(figures[MODELLED]).items()))
        us, cautious = sum(path.values()), sum(own.path(figures[CAUTIOUS]).values())
        causes = ", ".join(f"{cause} {part / us:.0%}" for cause, part in Counter(path).most_common(3))
        apart = f"{left_out[name] / own.us - 1:+.0%}" if left_out else "-"
        print(
            f"{name:28}{own.us:12.1f}{us:12.1f}{us / own.us - 1:+8.0%}{apart:>9}{cautious / own.us - 1:+9.0%}  {causes}"
        )
        errors += [abs(left_out.get(name, us) / own.us - 1)] * (own.us > LONG_US)
    if errors:
        within = f"{sum(error <= TARGET for error in errors)} of the {len(errors)} cases of over {LONG_US} us"
        print(
            f"{within} are within {TARGET:.0%}{' when left out' * bool(left_out)}. The median is {median(errors):.0%}."
        )


def _kernels(files: list[Path], folder: Path) -> list[Kernel]:
    kernels = []
    for path in files:
        try:
            kernels += msgspec.toml.decode(path.read_text("utf-8-sig"), type=dict[str, list[Kernel]])["kernel"]
        except (OSError, ValueError, KeyError, msgspec.DecodeError) as error:
            raise CaseError(f"{path} is not a list of [[kernel]] tables: {error}") from None
    names = Counter(case.name for kernel in kernels for case in kernel.cases)
    if twice := [name for name, count in names.items() if count > 1]:
        raise CaseError(f"more than one case is named {twice[0]!r}")
    for kernel in kernels:
        if not (path := folder / f"{kernel.file}.py").exists():
            raise CaseError(f"there is no {path}, which should hold {kernel.source}")
        if kernel.soc not in SOCS:
            raise CaseError(f"{kernel.file} names {kernel.soc}, which is none of {', '.join(SOCS)}")
    return kernels


def _measured(kernels: list[Kernel], folder: Path) -> Measured:
    if best_source() == SCHEDULE:
        raise CaseError("this compiler gives no instruction stream; install triton-ascend 3.6")
    measured: Measured = defaultdict(dict)
    for kernel, runs in zip(kernels, in_new_processes(partial(walk, folder, own) for own in kernels), strict=True):
        for case in kernel.cases:
            path_at = partial(_path, runs[case.name], kernel.chip)
            measured[kernel.file][case.name] = Measurement(case.measured_us, DOUBT, path_at)
    return measured


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tune.calibrate", description=__doc__)
    parser.add_argument("folder", type=Path, help="has each kernel's file, whose run(**shape) launches it")
    parser.add_argument("--cases", type=Path, nargs="+", default=CASES, metavar="FILE", help="in place of tune/cases/*")
    parser.add_argument("--fit", action="store_true", help="fit the rates again, and rewrite tune/chip/rates.json")
    args = parser.parse_args()
    try:
        kernels = _kernels(args.cases, args.folder)
        if args.fit and len({kernel.file for kernel in kernels}) < 2:
            raise CaseError("--fit leaves each kernel out in turn, so it needs at least two")
        measured = _measured(kernels, args.folder)
    except CaseError as error:
        parser.error(str(error))
    left_out = {}
    if args.fit:
        best, slow = _fit(measured)
        left_out = dict(_left_out(measured, best))
        rounded = [{name: float(f"{value:.3g}") for name, value in own.items()} for own in (best, slow)]
        replace_file(rates.FILE, json.dumps(dict(zip((MODELLED, CAUTIOUS), rounded, strict=True)), indent=1).encode())
        for name, rate in FITTED.items():
            print(f"{name:20}{rounded[0][name]:8g}{rounded[1][name]:8g} {rate.unit}")
    _report({name: own for cases in measured.values() for name, own in cases.items()}, rates.shipped(), left_out)
    return 0


if __name__ == "__main__":
    sys.exit(main())
