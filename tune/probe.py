"""Turns the times that `triton-qsa probe` prints into the model's rates.

No Triton kernel uses one rate alone. So the same kernels are run through the model, and the rates are fitted to them.
"""

import re
from functools import partial
from pathlib import Path

import torch

from triton_qsa.bench.probes import READ_LINE, REHEARSAL
from triton_qsa.dispatch.lookup import SIBLINGS
from tune.chip.rates import CAUTIOUS, FITTED, MODELLED, SOCS, Rates, Soc, shipped
from tune.chip.run import PLAIN, best_source, execute
from tune.chip.timing import Run, Tally, Timed, weighed
from tune.estimate.call import lowered
from tune.fit import Measurement, fit
from tune.processes import in_new_processes
from tune.standin_device import standin_device

TURNS = 24  # Enough to fill the queues.
DOUBT, MISFIT = 0.01, 0.1  # The error that we expect on a probe, and one that is worth a warning.
Walked = tuple[list[Run], list[Run]]  # The launches for TURNS, and for twice as many.


def walk(soc: str) -> dict[str, Walked]:
    """It needs a process of its own."""
    with standin_device(soc) as launches:
        from triton_qsa.bench.probes.catalogue import PROBES, WORDS_IN_L2, Bench, Probe

        bench = Bench(torch.device("cpu"), WORDS_IN_L2)

        def runs(probe: Probe, turns: int) -> list[Run]:
            launches.clear()
            probe(bench, turns)
            misses = dict.fromkeys(("x", "zeros"), probe.options.get("in_hbm", 0))
            firsts = ((launch, next(execute(launch, PLAIN[best_source()]))) for launch in lowered(launches))
            return [Run({0: Timed(first, misses)}, [0] * launch.started, launch.wave) for launch, first in firsts]

        return {rate: (runs(probe, TURNS), runs(probe, 2 * TURNS)) for rate, probe in PROBES.items()}


def turn_path(walked: Walked, soc: Soc, rates: Rates) -> Tally:
    """The critical path of one turn."""
    once, twice = walked
    signed = [(-1, run) for run in once] + [(1, run) for run in twice]
    return weighed(*((sign / TURNS, run.time(rates, soc).path) for sign, run in signed))


def read(path: Path) -> tuple[str, dict[str, float]]:
    """The SoC, and each probe's nanoseconds."""
    text = path.read_text("utf-8-sig", "replace")
    if REHEARSAL in text:
        raise ValueError(f"{path} is from Triton's interpreter, whose times mean nothing")
    if not (device := re.search(r"^\s*Device:\s*(.*?)\s*$", text, re.MULTILINE | re.IGNORECASE)):
        raise ValueError(
            f"{path} has no line that starts with 'Device:'; it must be UTF-8 text from `triton-qsa probe`"
        )
    socs = {name.lower(): soc for name, soc in (SIBLINGS | {name: name for name in SOCS}).items()}
    if device[1].lower() not in socs:
        raise ValueError(f"{path} is from {device[1]!r}, and the model knows only the 910B and the 910C")
    found = {rate.lower(): ns for rate, ns in READ_LINE.findall(text)}
    if missing := [rate for rate in FITTED if rate not in found]:
        raise ValueError(f"{path} has no time for the probes of {', '.join(missing)}")
    for rate in FITTED:
        if not re.fullmatch(r"\d+(\.\d*)?", found[rate]) or not float(found[rate]):
            raise ValueError(f"{path} has {found[rate]!r} for {rate}, which is no positive time; run the probe again")
    return socs[device[1].lower()], {rate: float(found[rate]) for rate in FITTED}


def solve(walked: dict[str, Walked], soc: Soc, times: dict[str, float]) -> dict[str, Rates]:
    """The rates of the two figures, from the probes' nanoseconds. It prints them, and how well they fit."""
    measured = [Measurement(ns / 1000, DOUBT, partial(turn_path, walked[rate], soc)) for rate, ns in times.items()]
    best, slow = fit(measured, [1] * len(measured), trusted=True)
    print(f"{'rate':20}{'yours':>9}{'cautious':>9}{'shipped':>9}{'':8}the model's error on its probe")
    errors = {rate: own.modelled_us(best) / own.us - 1 for rate, own in zip(times, measured, strict=True)}
    for rate, error in errors.items():
        values = "".join(f"{own[rate]:9.4g}" for own in (best, slow, shipped()[MODELLED]))
        print(f"{rate:20}{values} {FITTED[rate].unit:7}{error:+.0%}")
    if misfits := [rate for rate, error in errors.items() if abs(error) > MISFIT]:
        print(f"No rates explain the probes of {', '.join(misfits)}, so the model is wrong for this chip in some way.")
    return {MODELLED: best, CAUTIOUS: slow}


def rates_from(path: Path) -> tuple[str, dict[str, Rates]]:
    """With the SoC that they are of."""
    soc, times = read(path)
    (walked,) = in_new_processes([partial(walk, soc)])
    return soc, solve(walked, SOCS[soc], times)
