"""`triton-qsa check`: every backend against the reference, then each configuration that dispatch may choose."""

from argparse import Namespace
from collections.abc import Iterator, Sequence
from typing import TypeVar

import torch
from rich.console import Console
from rich.progress import track
from rich.table import Table
from rich.text import Text

from triton_qsa.autotune.ops import TUNABLE, check_trials
from triton_qsa.autotune.runner import Runner, declined
from triton_qsa.autotune.search import describe
from triton_qsa.autotune.tasks import Outcome
from triton_qsa.autotune.trials import Trial
from triton_qsa.backends import BACKENDS, TRITON, is_rival, rivals
from triton_qsa.cli.info import device_or_interpreter, print_stack, unavailable
from triton_qsa.cli.shapes import chosen_shapes
from triton_qsa.core import machine
from triton_qsa.core.config import KernelConfig
from triton_qsa.core.op import Shape
from triton_qsa.core.sizes import SORT_SIZES
from triton_qsa.dispatch import lookup

T = TypeVar("T")
Row = tuple[list[str], str | None]  # A table's cells, and the fault.


def _progress(items: Sequence[T], title: str) -> Iterator[T]:
    console = Console(stderr=True)
    yield from track(items, title, console=console, transient=True, disable=not console.is_terminal)


def _label(shape: Shape) -> list[str]:
    return [shape.label, "bf16" if shape.dtype == "bfloat16" else "fp16"]


def _unchecked(backend: str, reason: str | None, device: torch.device) -> str | None:
    """Why a rival is left out here, given why it declines. That is no failure."""
    if is_rival(backend) and machine.stack(device).device_type not in BACKENDS[backend].device_types:
        return reason or BACKENDS[backend].elsewhere.format(device=device)
    return reason if is_rival(backend) else None


def _backend_rows(runner: Runner, trial: Trial, device: torch.device) -> Iterator[Row]:
    width = TUNABLE[trial.shape.op].width(trial)
    label = [trial.selection, *_label(trial.shape), f"{trial.size[0]} x {width}"]
    config = trial.shape.default_config(runner.stack.device_type)
    for backend in BACKENDS:
        reason = declined(backend, device, trial)
        if _unchecked(backend, reason, device):
            continue
        if backend == TRITON and not reason and not machine.interpreting():
            reason = runner.compile(trial.shape, [config], SORT_SIZES[:1]).get(config)
        outcome = Outcome(reason) if reason else runner.run(trial, config if backend == TRITON else backend)
        assert outcome
        path, fault, share = "-", outcome.fault, outcome.tile_share
        if share is not None:
            path = "tile" if share == 1 else "row" if share == 0 else f"{share:.1%} tile"
            if trial.path and (share > 0.9) != (trial.path == "tile"):
                fault = fault or f"it should have taken the {trial.path} path"
        yield [*label, backend, path, "-" if outcome.error is None else f"{outcome.error:.4f}"], fault


def _config_rows(runner: Runner, shape: Shape, full: bool) -> Iterator[Row]:
    """For each class of calls, the tables' configurations are tried in turn until one passes."""
    default = shape.default_config(runner.stack.device_type)
    buckets = lookup.distinct_buckets(shape, runner.stack, runner.folder)
    offers = [list(lookup.suggestions(bucket, runner.stack, runner.folder)) for bucket in buckets]
    offers.append(lookup.batch_invariant_suggestions(shape, runner.stack))
    orders = dict.fromkeys(
        tuple(s.candidate for s in offer if isinstance(s.candidate, KernelConfig)) for offer in offers
    )
    faults: dict[KernelConfig, str | None] = {}
    while True:
        firsts = (next((config for config in order if not faults.get(config)), default) for order in orders if order)
        if not (configs := [config for config in dict.fromkeys(firsts) if config not in faults]):
            break
        runner.prove(shape, configs, TUNABLE[shape.op].full_trials(shape) if full else ())
        faults |= {config: runner.journal.fault(shape, config) for config in configs}
    for config, fault in faults.items():
        yield [*_label(shape), describe(config, default)], fault


def _rival_rows(runner: Runner, shape: Shape, device: torch.device, full: bool) -> Iterator[Row]:
    """For those that "auto" doesn't choose until they have passed."""
    reasons = unavailable(device, shape)
    for name in (r.name for r in rivals(shape.op, runner.stack.device_type) if r.needs_pass and not reasons[r.name]):
        runner.prove(shape, [name], TUNABLE[shape.op].full_trials(shape) if full else ())
        yield [*_label(shape), f"backend {name}"], runner.journal.fault(shape, name)


def _print(titles: list[str], rows: list[Row]) -> None:
    table = Table(*titles, "verdict", box=None)
    for cells, fault in rows:
        table.add_row(*cells, Text("FAIL", "red") if fault else Text("ok", "green"))
    Console().print(table)


def run(options: Namespace) -> int:
    shapes, _ = chosen_shapes(options)
    device = device_or_interpreter()
    if options.full and machine.stack(device).device == machine.INTERPRETER:
        raise SystemExit("triton-qsa: --full needs an NPU or a GPU; Triton's interpreter would take hours over it")
    print_stack(device)
    if machine.interpreting():
        print("The Triton kernels run in Triton's interpreter, on the CPU.")
    reasons = unavailable(device, shapes[0])

    with Runner(device, options.timeout, options.jobs) as runner:
        trials = list(check_trials(shapes, tiny=machine.interpreting()))
        trials += TUNABLE[shapes[0].op].full_trials(shapes[0]) if options.full else ()
        rows = [row for trial in _progress(trials, "Backends") for row in _backend_rows(runner, trial, device)]
        _print(["selection", "heads", "dtype", "rows x width", "backend", "path", "rel. L2"], rows)
        more: list[Row] = []
        for shape in _progress(shapes, "Configurations") if runner.stack.device_type != "cpu" else ():
            more += () if reasons[TRITON] else _config_rows(runner, shape, options.full)
            more += _rival_rows(runner, shape, device, options.full)
        if more:
            _print(["heads", "dtype", "configuration"], more)
            print(f'backend="auto" may use those that are ok, by the record in {runner.journal.path}.')
            rows += more

    for backend, reason in reasons.items():
        if shapes[0].op in BACKENDS[backend].ops and (why := _unchecked(backend, reason, device)):
            print(f"Not checked: {backend} ({why})")
    faults = [f"FAIL {' '.join(cells[:5])}: {fault}" for cells, fault in rows if fault]
    print(*faults, f"{len(faults)} of the checks failed." if faults else f"All {len(rows)} checks passed.", sep="\n")
    return int(bool(faults))
