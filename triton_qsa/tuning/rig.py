"""Runs candidates in worker processes, and writes every result into the journal at once."""

import os
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from triton_qsa import machine
from triton_qsa.kernels.config import SORT_SIZES, Config
from triton_qsa.key import Shape
from triton_qsa.tuning import lookup, tasks
from triton_qsa.tuning.journal import PROOF, Journal
from triton_qsa.tuning.table import Candidate, Result
from triton_qsa.tuning.tasks import Outcome
from triton_qsa.tuning.trials import Trial, proving_trials
from triton_qsa.tuning.worker import Worker, WorkerError

PREPARING = 10  # Compiling, and building inputs, may take this many times a run's time limit.
MAX_COMPILERS = 8  # Each holds a context on the device.


class Rig:
    def __init__(self, device: torch.device, timeout: float, jobs: int | None) -> None:
        self.stack, self.folder = machine.stack(device), lookup.user_folder()
        if self.stack.cann == "":
            raise ValueError("torch_npu can't tell CANN's version, so no result could be tied to it")
        self.journal = Journal(device, self.folder)
        self.journal.touch()
        self.jobs = jobs or min(len(os.sched_getaffinity(0)), MAX_COMPILERS)
        self._timeout = timeout
        self._runner, self._compilers = Worker(), [Worker() for _ in range(self.jobs)]
        self._compiled: set[tuple[Any, ...]] = set()

    def __enter__(self) -> "Rig":
        return self

    def __exit__(self, *_: object) -> None:
        for worker in (self._runner, *self._compilers):
            worker.stop()

    def _prepare(self, what: str, function: Any, *arguments: Any) -> Any:
        try:
            return self._runner.call(self._timeout * PREPARING, function, *arguments)
        except WorkerError as error:
            raise OSError(f"a worker couldn't {what}: {error}. Is the device busy, or in need of a reset?") from None

    def cores(self) -> int:
        return int(self._prepare("count the device's cores", tasks.cores))

    def compile(
        self, shape: Shape, configs: Sequence[Config], top_ks: Sequence[int], int64: bool = False
    ) -> dict[Config, str]:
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
                    faults[build[1]] = f"it doesn't compile: {error}"
        return faults

    def _run(self, trial: Trial, candidate: Candidate, hopeless_us: float | None = None) -> Outcome | None:
        self._prepare(f"build the inputs of {trial}", tasks.load, trial)
        try:
            outcome: Outcome | None = self._runner.call(self._timeout, tasks.run, trial, candidate, hopeless_us)
        except WorkerError as error:
            return Outcome(fault=str(error))
        if outcome and outcome.fault:
            self._runner.stop()  # It may have written over the inputs.
        return outcome

    def run(self, trial: Trial, candidate: Candidate, hopeless_us: float | None = None) -> Outcome | None:
        """As `tasks.run`."""
        if outcome := self._run(trial, candidate, hopeless_us):
            self.journal.add(trial.shape, str(trial), Result.of(candidate, outcome.us, outcome.fault))
        return outcome

    def prove(self, shape: Shape, configs: Sequence[Config], more: Iterable[Trial] = ()) -> None:
        """Records a pass or a fault for each configuration. `more` trials have records of their own."""
        faults = self.compile(shape, configs, SORT_SIZES, int64=True)
        for trial in proving_trials(shape, tiny=machine.interpreting()):
            for config in (config for config in configs if config not in faults):
                if (outcome := self._run(trial, config)) and outcome.fault:
                    faults[config] = f"{trial}: {outcome.fault}"
        for trial in more:
            for config in (config for config in configs if config not in faults):
                self.run(trial, config)
        for config in configs:
            self.journal.add(shape, PROOF, Result.of(config, fault=faults.get(config)))
