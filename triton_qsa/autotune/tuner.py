"""Finds the fastest correct candidate for each class of calls, and keeps the user's table up to date as it goes."""

import time
from collections.abc import Callable, Iterable, Mapping
from math import inf

from triton_qsa.autotune.runner import Runner, declined
from triton_qsa.autotune.search import Search
from triton_qsa.autotune.trials import Trial
from triton_qsa.backends import BACKENDS, rivals
from triton_qsa.bench.contenders import peers
from triton_qsa.core import machine
from triton_qsa.core.config import KernelConfig
from triton_qsa.core.machine import is_3_2
from triton_qsa.core.op import Bucket
from triton_qsa.core.sizes import SORT_SIZES, sort_size
from triton_qsa.dispatch import lookup
from triton_qsa.dispatch.table import Candidate, Entry, Result

HOPELESS = 1.5  # Times the best configuration's time. A slower candidate isn't timed in full.
RUNNERS_UP = 3  # Configurations. Other backends are always listed.


class Tuner:
    """It keeps no results of its own: the journal has them all, from this run and from earlier ones."""

    def __init__(self, runner: Runner, on_step: Callable[[Trial], None]) -> None:
        self._runner, self._journal, self._on_step = runner, runner.journal, on_step
        self._device = machine.default_device()
        self._cores = runner.cores()
        self._settled: dict[Bucket, tuple[Trial, Entry]] = {}
        self.before: dict[Bucket, Result | None] = {}  # What the tables chose until now, timed in this run.
        self.unfinished: set[Bucket] = set()

    @property
    def entries(self) -> list[Entry]:
        return [entry for _, entry in self._settled.values()]

    def tune(self, trials: Mapping[Bucket, Trial], deadline: float) -> None:
        """Each trial gets an equal share of the time, and those that it wasn't enough for share what is left."""
        pending = list(trials)
        self.unfinished.update(pending)
        while pending and (now := time.monotonic()) < deadline:
            bucket = pending.pop(0)
            if bucket not in self.before:
                self._measure_rivals(bucket, trials[bucket])
            if self._descend(bucket, trials[bucket], now + (deadline - now) / (len(pending) + 1)):
                self.unfinished.remove(bucket)
            else:
                pending.append(bucket)
            self._settle(bucket, trials[bucket])

    def _search(self, bucket: Bucket) -> Search:
        stack = self._runner.stack
        shared_kib = machine.shared_memory_kib(self._device) if stack.device_type == "cuda" else 0
        line_3_2 = stack.device_type == "npu" and is_3_2(stack.triton)
        return Search(bucket, lookup.first_config(bucket, stack), stack.device_type, self._cores, shared_kib, line_3_2)

    def _times(self, trial: Trial) -> dict[Candidate, float]:
        """Of the backends and configurations that have failed nowhere."""
        return {
            candidate: result.us
            for candidate, result in self._journal.results(trial.shape, str(trial)).items()
            if result.us and result.backend in BACKENDS and not self._journal.fault(trial.shape, candidate)
        }

    def _measure(self, trial: Trial, candidates: Iterable[Candidate]) -> None:
        known = {*self._journal.results(trial.shape, str(trial)), *self._journal.faults(trial.shape)}
        new = [candidate for candidate in dict.fromkeys(candidates) if candidate not in known]
        top_ks = [sort_size(min(trial.top_k, SORT_SIZES[-1]))]
        self._on_step(trial)
        faults = self._runner.compile(trial.shape, [c for c in new if isinstance(c, KernelConfig)], top_ks)
        for config, fault in faults.items():
            self._journal.add(trial.shape, str(trial), Result.of(config, fault=fault))
        for candidate in (candidate for candidate in new if candidate not in faults):
            best = min((us for other, us in self._times(trial).items() if isinstance(other, KernelConfig)), default=inf)
            self._runner.run(trial, candidate, HOPELESS * best if isinstance(candidate, KernelConfig) else inf)
            self._on_step(trial)

    def _measure_rivals(self, bucket: Bucket, trial: Trial) -> None:
        stack = self._runner.stack
        before = next(lookup.suggestions(bucket, stack, self._runner.folder)).candidate
        op, device_type = bucket.shape.op, stack.device_type
        willing = (rival.name for rival in rivals(op, device_type) if not declined(rival.name, self._device, trial))
        self._measure(trial, [before, self._search(bucket).base, *peers(op, device_type), *willing])
        self.before[bucket] = self._journal.results(trial.shape, str(trial)).get(before)

    def _descend(self, bucket: Bucket, trial: Trial, until: float) -> bool:
        """Whether the search has ended. It takes one step even with no time, so that every run gets somewhere."""
        search = self._search(bucket)
        while untried := search.untried(self._times(trial), self._journal.faults(trial.shape)):
            self._measure(trial, untried[: self._runner.jobs])
            if time.monotonic() >= until:
                return False
        return True

    def _settle(self, bucket: Bucket, trial: Trial) -> None:
        """Writes the trial's entry, and again any other that lists something that has failed since."""
        changed = {bucket: (trial, self._entry(bucket, trial))}
        while changed:
            self._settled |= changed
            lookup.store(self._runner.stack, self._runner.folder, [entry for _, entry in changed.values()])
            changed = {
                other: (own, self._entry(other, own))
                for other, (own, entry) in self._settled.items()
                if any(self._journal.fault(other.shape, result.candidate) for result in entry.ranking)
            }

    def _entry(self, bucket: Bucket, trial: Trial) -> Entry:
        # The best configuration needs its pass even if a rival beats it, since that may not serve a graph.
        while True:
            ranked = self._search(bucket).ranked(self._times(trial))
            configs = [candidate for candidate in ranked if isinstance(candidate, KernelConfig)]
            if not configs or self._journal.passed(bucket.shape, configs[0]):
                break
            self._runner.prove(bucket.shape, configs[:1])

        for name in (name for name in ranked if isinstance(name, str) and BACKENDS[name].needs_pass):
            if not self._journal.passed(bucket.shape, name):
                self._runner.prove(bucket.shape, [name])
        ranked = self._search(bucket).ranked(self._times(trial))

        results, faults = self._journal.results(bucket.shape, str(trial)), self._journal.faults(bucket.shape)
        ranking = [results[candidate] for candidate in ranked if candidate not in configs[1 + RUNNERS_UP :]]
        return Entry.of(
            bucket,
            basis="interpreted" if self._runner.stack.device == machine.INTERPRETER else "measured",
            note=trial.name,
            winner=ranking[0] if ranking else None,
            runners_up=tuple(ranking[1:]),
            peers=tuple(r for c, r in results.items() if r.backend not in BACKENDS and c not in faults),
            failures=tuple(Result.of(c, fault=r.fault or faults[c]) for c, r in results.items() if c in faults),
        )
