"""Finds the fastest correct candidate for each class of calls, and keeps the user's table up to date as it goes."""

import time
from collections.abc import Callable, Iterable, Mapping
from math import inf

import torch

from triton_qsa.autotune.runner import Rig
from triton_qsa.autotune.search import Search
from triton_qsa.autotune.trials import Trial
from triton_qsa.bench.contenders import peers
from triton_qsa.core import machine
from triton_qsa.core.attention.config import SORT_SIZES, Config, is_3_2, sort_size
from triton_qsa.core.op import Key
from triton_qsa.dispatch import choice as dispatch
from triton_qsa.dispatch import lookup
from triton_qsa.dispatch.table import BACKENDS, Candidate, Entry, Result

HOPELESS = 1.5  # Times the best configuration's time. A slower candidate isn't timed in full.
RUNNERS_UP = 3  # Configurations. Other backends are always listed.


def declined(backend: str, device: torch.device, trial: Trial) -> str | None:
    """Why a backend doesn't take a trial. Running it there would count as a failure."""
    width = trial.top_k if trial.shape.indexer else 4 * trial.top_k + 3
    return dispatch.BACKENDS[backend].decline(dispatch.typical(device, trial.key)._replace(width=width))


class Tuner:
    """It keeps no results of its own: the journal has them all, from this run and from earlier ones."""

    def __init__(self, rig: Rig, on_step: Callable[[Trial], None]) -> None:
        self._rig, self._journal, self._on_step = rig, rig.journal, on_step
        self._device = machine.default_device()
        self._cores = rig.cores()
        self._settled: dict[Key, tuple[Trial, Entry]] = {}
        self.before: dict[Key, Result | None] = {}  # What the tables chose until now, timed in this run.
        self.unfinished: set[Key] = set()

    @property
    def entries(self) -> list[Entry]:
        return [entry for _, entry in self._settled.values()]

    def tune(self, trials: Mapping[Key, Trial], deadline: float) -> None:
        """Each trial gets an equal share of the time, and those that it wasn't enough for share what is left."""
        pending = list(trials)
        self.unfinished.update(pending)
        while pending and (now := time.monotonic()) < deadline:
            key = pending.pop(0)
            if key not in self.before:
                self._measure_rivals(key, trials[key])
            if self._descend(key, trials[key], now + (deadline - now) / (len(pending) + 1)):
                self.unfinished.remove(key)
            else:
                pending.append(key)
            self._settle(key, trials[key])

    def _search(self, key: Key) -> Search:
        stack = self._rig.stack
        shared_kib = machine.shared_memory_kib(self._device) if stack.device_type == "cuda" else 0
        line_3_2 = stack.device_type == "npu" and is_3_2(stack.triton)
        return Search(key, lookup.first_config(key, stack), stack.device_type, self._cores, shared_kib, line_3_2)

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
        faults = self._rig.compile(trial.shape, [c for c in new if isinstance(c, Config)], top_ks)
        for config, fault in faults.items():
            self._journal.add(trial.shape, str(trial), Result.of(config, fault=fault))
        for candidate in (candidate for candidate in new if candidate not in faults):
            best = min((us for other, us in self._times(trial).items() if isinstance(other, Config)), default=inf)
            self._rig.run(trial, candidate, HOPELESS * best if isinstance(candidate, Config) else inf)
            self._on_step(trial)

    def _measure_rivals(self, key: Key, trial: Trial) -> None:
        stack = self._rig.stack
        before = next(lookup.suggestions(key, stack, self._rig.folder)).candidate
        rivals: list[Candidate] = [before, self._search(key).base, *peers(stack.device_type, key.shape.indexer)]
        if stack.device_type == "npu" and not declined("cann", self._device, trial):
            rivals.append("cann")
        self._measure(trial, rivals)
        self.before[key] = self._journal.results(trial.shape, str(trial)).get(before)

    def _descend(self, key: Key, trial: Trial, until: float) -> bool:
        """Whether the search has ended. It takes one step even with no time, so that every run gets somewhere."""
        search = self._search(key)
        while untried := search.untried(self._times(trial), self._journal.faults(trial.shape)):
            self._measure(trial, untried[: self._rig.jobs])
            if time.monotonic() >= until:
                return False
        return True

    def _settle(self, key: Key, trial: Trial) -> None:
        """Writes the trial's entry, and again any other that lists something that has failed since."""
        changed = {key: (trial, self._entry(key, trial))}
        while changed:
            self._settled |= changed
            lookup.store(self._rig.stack, self._rig.folder, [entry for _, entry in changed.values()])
            changed = {
                other: (own, self._entry(other, own))
                for other, (own, entry) in self._settled.items()
                if any(self._journal.fault(other.shape, result.candidate) for result in entry.ranking)
            }

    def _entry(self, key: Key, trial: Trial) -> Entry:
        # The best configuration needs its pass even if CANN beats it, since CANN can't serve a graph.
        while True:
            ranked = self._search(key).ranked(self._times(trial))
            configs = [candidate for candidate in ranked if isinstance(candidate, Config)]
            if not configs or self._journal.passed(key.shape, configs[0]):
                break
            self._rig.prove(key.shape, configs[:1])

        results, faults = self._journal.results(key.shape, str(trial)), self._journal.faults(key.shape)
        ranking = [results[candidate] for candidate in ranked if candidate not in configs[1 + RUNNERS_UP :]]
        return Entry.of(
            key,
            basis="interpreted" if self._rig.stack.device == machine.INTERPRETER else "measured",
            note=trial.name,
            winner=ranking[0] if ranking else None,
            runners_up=tuple(ranking[1:]),
            peers=tuple(r for c, r in results.items() if r.backend not in BACKENDS and c not in faults),
            failures=tuple(Result.of(c, fault=r.fault or faults[c]) for c, r in results.items() if c in faults),
        )
