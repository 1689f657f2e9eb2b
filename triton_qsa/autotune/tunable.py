"""What each op tells the tuner: the trials that it runs, and the configurations that are worth trying."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from triton_qsa.autotune.trials import LONG, TINY_TOP_K, TINY_WORKLOADS, Trial
from triton_qsa.bench.catalogue import Request
from triton_qsa.bench.inputs import Call, Inputs
from triton_qsa.core.op import Bucket, Shape
from triton_qsa.core.sizes import BLOCK_SIZE, SORT_SIZES

Axes = dict[str, tuple[Any, ...]]

COMPILER_AXES: dict[str, Axes] = {
    "npu": {"multibuffer": (None, False), "unit_flag": (None, True), "sync_solver": (None, False)},
    "cuda": {"num_warps": (None, 4, 8), "num_stages": (None, 1, 3)},
}


def compiler_axes(device_type: str) -> Axes:
    """The interpreter gets Ascend's."""
    return COMPILER_AXES.get(device_type, COMPILER_AXES["npu"])


def in_every_form(trial: Trial) -> list[Trial]:
    return [replace(trial, selection=name) for name in trial.shape.forms]


class Tunable(ABC):
    """With `tiny`, the trials are small enough for Triton's interpreter."""

    workloads: dict[str, tuple[Request, ...]]  # What `tune` times.

    # The trials.

    def tuning_trials(self, shape: Shape, top_k: int, tiny: bool) -> dict[Bucket, Trial]:
        workloads, top_k = (TINY_WORKLOADS, TINY_TOP_K) if tiny else (self.workloads, top_k)
        trials = (Trial(name, shape, requests, top_k) for name, requests in workloads.items())
        return {timed.bucket: timed for trial in trials for timed in self.timed_forms(trial)}

    def timed_forms(self, trial: Trial) -> list[Trial]:
        """The forms in which `tune` times a workload."""
        return in_every_form(trial)

    def window_trials(self, shape: Shape, path: Path, copies: int) -> dict[Bucket, Trial]:
        """On a user's recorded selections. There are none if the op can't use them."""
        return {}

    def proving_trials(self, shape: Shape, tiny: bool) -> Iterator[Trial]:
        """They reach every kernel that a configuration launches, at every width, and each way through them."""
        if tiny:
            yield from in_every_form(Trial("prefill", shape, (Request(99, 5), Request(5, 3)), TINY_TOP_K))
            return
        for top_k in SORT_SIZES:
            budget = BLOCK_SIZE * top_k
            requests = Request(5, 257), Request(budget - 100, 300), Request(9 * budget, 900), Request(3 * budget, 1)
            yield from in_every_form(Trial("prefill", shape, requests, top_k))
            yield from in_every_form(Trial("decode", shape, (Request(3 * budget, 2),), top_k, int64=True))
        yield from self.own_proving_trials(shape)

    @abstractmethod
    def own_proving_trials(self, shape: Shape) -> list[Trial]:
        """For what only this op's kernels do."""

    @abstractmethod
    def check_trials(self, shapes: Sequence[Shape], tiny: bool) -> Iterator[Trial]:
        """What `check` runs on every backend."""

    def full_trials(self, shape: Shape) -> list[Trial]:
        """What `check --full` adds."""
        return self.timed_forms(Trial("full", shape, (LONG,)))

    # Running one.

    @abstractmethod
    def inputs(self, trial: Trial, device: torch.device) -> Inputs: ...

    @abstractmethod
    def call(self, trial: Trial, inputs: Any, backend: str, return_lse: bool) -> Call: ...

    @abstractmethod
    def width(self, trial: Trial) -> int:
        """The slots or the keys that a row reads at most."""

    # The search.

    @abstractmethod
    def axes(self, bucket: Bucket, device_type: str) -> Axes:
        """The values to try for each field, with the fields that matter most first."""

    def fits_gpu(self, config: Any, shape: Shape, shared_kib: int) -> bool:
        return True

    @abstractmethod
    def effect(self, config: Any, bucket: Bucket, cores: int) -> Hashable:
        """Equal for configurations that make the same launches for these calls."""
