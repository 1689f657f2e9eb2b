"""Runs candidates in worker processes, and writes every result into the journal at once.

A failure of the machine or the workload is no result. It stops the command, and nothing is recorded of it.
"""

import os
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from triton_qsa.autotune import tasks
from triton_qsa.autotune.ops import TUNABLE
from triton_qsa.autotune.tasks import Outcome
from triton_qsa.autotune.trials import Trial, Window
from triton_qsa.autotune.worker import MachineError, NoAnswerError, Worker, WorkerError
from triton_qsa.backends import BACKENDS, TRITON
from triton_qsa.core import machine
from triton_qsa.core.config import KernelConfig
from triton_qsa.core.log import logger
from triton_qsa.core.op import Shape
from triton_qsa.core.sizes import SORT_SIZES
from triton_qsa.dispatch import lookup
from triton_qsa.dispatch.journal import PROOF, Journal
from triton_qsa.dispatch.table import Candidate, Result

PREPARING = 10  # Compiling, and building inputs, may take this many times a run's time limit.
MAX_COMPILERS = 8  # Each holds a context on the device.
HANG_SECONDS = 60  # No built-in trial takes this long, unless it hangs.
HANG_FACTOR = 100  # Nor does any run take this many times another candidate's call.
RUN_FACTOR = 10  # Or this many times a whole run of the same backend, which also checks the result.
REMEDIES = {
    MachineError: "free some memory or supply what else the machine lacks",
    NoAnswerError: "raise --timeout",
    WorkerError: "see that the device is idle and needs no reset",
}


def _stop(what: str, error: WorkerError, trial: Trial | None = None) -> OSError:
    remedies = [REMEDIES[type(error)]]
    if trial and isinstance(trial.source, Window) and trial.source.copies > 1:
        remedies.insert(0, "lower --repeat")
    remedy = ", or ".join(remedies).capitalize()
    return OSError(f"a worker couldn't {what}: {error}. No candidate is blamed. {remedy}, and run the command again")


def declined(backend: str, device: torch.device, trial: Trial) -> str | None:
    """Why a backend doesn't take a trial. Running it there would count as a failure."""
    return BACKENDS[backend].decline(trial.shape.typical_case(device, trial.bucket, trial.top_k))


class Runner:
    def __init__(self, device: torch.device, timeout: float, jobs: int | None) -> None:
        self._device, self.stack, self.folder = device, machine.stack(device), lookup.user_folder()
        if self.stack.cann == "":
            raise ValueError("torch_npu can't tell CANN's version, so no result could be tied to it")
        self.journal = Journal(device, self.folder)
        self.journal.touch()
        self.jobs = jobs or min(len(os.sched_getaffinity(0)), MAX_COMPILERS)
        self._timeout = timeout
        self._worker, self._compilers = Worker(), [Worker() for _ in range(self.jobs)]
        self._compiled: set[tuple[Any, ...]] = set()
        self._run_seconds: dict[tuple[Trial, str], list[float]] = defaultdict(list)  # By backend.

    def __enter__(self) -> "Runner":
        return self

    def __exit__(self, *_: object) -> None:
        for worker in (self._worker, *self._compilers):
            worker.close()

    def _prepare(self, what: str, function: Any, *trial: Trial) -> Any:
        try:
            return self._worker.call(self._timeout * PREPARING, function, *trial)
        except WorkerError as error:
            raise _stop(what, error, *trial) from None

    def _blames_candidate(self, error: WorkerError, trial: Trial | None = None, backend: str = TRITON) -> bool:
        """Running out of time counts as a hang only if the limit is known to be ample."""
        if not isinstance(error, NoAnswerError):
            return not isinstance(error, MachineError)
        if trial and min(self._run_seconds[trial, backend], default=0) * RUN_FACTOR > self._timeout:
            return False
        others = self.journal.results(trial.shape, str(trial)).values() if trial else ()
        if any(other.us and other.us * HANG_FACTOR < self._timeout * 1e6 for other in others):
            return True
        return self._timeout >= HANG_SECONDS and not (trial and isinstance(trial.source, Window))

    def cores(self) -> int:
        return int(self._prepare("count the device's cores", tasks.cores))

    def compile(
        self, shape: Shape, configs: Sequence[KernelConfig], top_ks: Sequence[int], int64: bool = False
    ) -> dict[KernelConfig, str]:
        """`jobs` at a time, and never beside a timed run. Returns the faults."""
        faults = {}
        builds = [(shape, config, top_k, int64) for config in configs for top_k in top_ks]
        builds = [build for build in builds if build not in self._compiled]
        for start in range(0, len(builds), self.jobs):
            wave = list(zip(self._compilers, builds[start:], strict=False))
            for worker, build in wave:
                worker.submit(self._timeout * PREPARING, tasks.build, *build)
            for worker, build in wave:
                try:
                    worker.result()
                    self._compiled.add(build)
                except WorkerError as error:
                    if not self._blames_candidate(error):
                        raise _stop(f"compile the kernels for {shape}", error) from None
                    faults[build[1]] = f"it doesn't compile: {error}"
        return faults

    def _run(self, trial: Trial, candidate: Candidate, hopeless_us: float | None = None) -> Outcome | None:
        self._prepare(f"build the inputs of {trial}", tasks.load, trial)
        name, start = Result.of(candidate).backend, time.monotonic()
        try:
            outcome: Outcome | None = self._worker.call(self._timeout, tasks.run, trial, candidate, hopeless_us)
        except WorkerError as error:
            if self._blames_candidate(error, trial, name):
                return Outcome(fault=str(error))
            if name in BACKENDS:
                raise _stop(f"run {name} on {trial}", error, trial) from None
            logger.warning(
                "%s is left out of %s: %s", name, trial, error
            )  # A peer may need far more memory than we do.
            return None
        self._run_seconds[trial, name].append(time.monotonic() - start)
        if outcome and outcome.fault:
            self._worker.close()  # It may have written over the inputs.
        return outcome

    def run(self, trial: Trial, candidate: Candidate, hopeless_us: float | None = None) -> Outcome | None:
        """As `tasks.run`."""
        if outcome := self._run(trial, candidate, hopeless_us):
            self.journal.add(trial.shape, str(trial), Result.of(candidate, outcome.us, outcome.fault))
        return outcome

    def prove(self, shape: Shape, candidates: Sequence[Candidate], more: Iterable[Trial] = ()) -> None:
        """Records a pass or a fault for each candidate. `more` trials have records of their own."""
        left = list(candidates)

        def record(candidate: Candidate, fault: str | None) -> None:
            left.remove(candidate)
            self.journal.add(shape, PROOF, Result.of(candidate, fault=fault))

        def taking(trial: Trial) -> list[Candidate]:
            return [own for own in left if not (isinstance(own, str) and declined(own, self._device, trial))]

        configs = [candidate for candidate in candidates if isinstance(candidate, KernelConfig)]
        for config, fault in self.compile(shape, configs, SORT_SIZES, int64=True).items():
            record(config, fault)
        for trial in TUNABLE[shape.op].proving_trials(shape, tiny=machine.interpreting()):
            for candidate in taking(trial):
                if (outcome := self._run(trial, candidate)) and outcome.fault:
                    record(candidate, f"{trial}: {outcome.fault}")
        for trial in more:
            for candidate in taking(trial):
                self.run(trial, candidate)
        for candidate in tuple(left):
            record(candidate, None)
