"""`triton-qsa tune`: measures the candidates on this device, writes the table, and says what changed."""

import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from triton_qsa.autotune import summary
from triton_qsa.autotune.ops import TUNABLE
from triton_qsa.autotune.runner import Runner
from triton_qsa.autotune.trials import Trial
from triton_qsa.autotune.tuner import Tuner, declined
from triton_qsa.backends import TRITON
from triton_qsa.cli.info import device_or_interpreter, print_stack, unavailable
from triton_qsa.cli.shapes import chosen_shapes
from triton_qsa.core import machine
from triton_qsa.core.op import Bucket
from triton_qsa.dispatch import lookup, table

MINUTES_PER_SHAPE = 5


def _last_tables(runner: Runner) -> list[table.Table]:
    """This stack's, which must be readable as it is about to be rewritten, then the device's others, newest first."""
    try:
        own = lookup.read_user_table(runner.stack, runner.folder)
    except table.TableError as error:
        raise ValueError(f"{error}. Mend it or move it away; it hasn't been changed.") from None
    tables = [own] if own else []
    for path in sorted(lookup.other_stacks_paths(runner.stack, runner.folder), key=lambda path: -path.lstat().st_mtime):
        with suppress(table.TableError):
            tables.append(table.read(path))
    return tables


@contextmanager
def _progress(trials: list[Trial], deadline: float) -> Iterator[Callable[[Trial], None]]:
    """Yields what to call at each step. A terminal gets a bar, and a log a line for each trial."""
    console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    columns = BarColumn(), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        bar, last = progress.add_task("", total=len(trials)), None

        def step(trial: Trial) -> None:
            nonlocal last
            place, left = trials.index(trial), timedelta(seconds=max(round(deadline - time.monotonic()), 0))
            text = f"{place + 1}/{len(trials)} {trial.shape}: {trial}; at most {left} left"
            progress.update(bar, completed=place, description=text)
            if trial != last and not console.is_terminal:
                console.print(text)
            last = trial

        yield step


def run(options: Namespace) -> int:
    shapes, top_k = chosen_shapes(options)
    deadline = time.monotonic() + 60 * (options.minutes or MINUTES_PER_SHAPE * len(shapes))
    device = device_or_interpreter()
    plans: list[dict[Bucket, Trial]] = []
    for shape in shapes:
        if reason := unavailable(device, shape)[TRITON]:
            raise ValueError(f"the Triton kernels can't serve {shape} here: {reason}")
        tunable = TUNABLE[shape.op]
        recorded = options.selections and tunable.window_trials(shape, options.selections, options.repeat)
        plan = recorded or tunable.tuning_trials(shape, top_k, tiny=machine.interpreting())
        if reason := next(filter(None, (declined(TRITON, device, trial) for trial in plan.values())), None):
            print(f"Not tuned: {shape}, as {reason}.")
        else:
            plans.append(plan)
    print_stack(device)
    if machine.stack(device).device == machine.INTERPRETER:
        print("This is a rehearsal in Triton's interpreter. Its times mean nothing, and no device reads its table.")

    with Runner(device, options.timeout, options.jobs) as runner:
        last_tables = _last_tables(runner)
        trials = [trial for plan in plans for trial in plan.values()]
        if options.fresh:
            runner.journal.forget({(trial.shape, str(trial)) for trial in trials})
        if known := sum(len(runner.journal.results(trial.shape, str(trial))) for trial in trials):
            print(f"Resuming with {known} results from {runner.journal.path}; --fresh measures them again.")
        with _progress(trials, deadline) as step:
            tuner = Tuner(runner, step)
            for done, plan in enumerate(plans):
                now = time.monotonic()
                tuner.tune(plan, now + (deadline - now) / (len(plans) - done))

    if tuner.entries:
        summary.show(tuner.entries, tuner.before, last_tables, runner.stack)
        print("The table is", lookup.user_path(runner.stack, runner.folder))
    if tuner.unfinished:
        print(
            f"Time ran out with {len(tuner.unfinished)} of {len(trials)} searches unfinished. Run it again to resume."
        )
    return int(not tuner.entries or not all(entry.winner for entry in tuner.entries))
