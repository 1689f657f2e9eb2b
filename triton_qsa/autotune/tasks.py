"""What a worker process does with the device: it builds inputs, compiles, and checks and times one candidate."""

from dataclasses import replace
from functools import lru_cache
from statistics import median
from typing import NamedTuple

import torch

from triton_qsa.autotune.ops import TUNABLE
from triton_qsa.autotune.trials import Trial
from triton_qsa.backends import BACKENDS, TRITON, triton
from triton_qsa.bench import measure
from triton_qsa.bench.contenders import peers
from triton_qsa.bench.inputs import Call, Inputs
from triton_qsa.core import machine
from triton_qsa.core.config import KernelConfig
from triton_qsa.core.op import Shape
from triton_qsa.dispatch.table import Candidate
from triton_qsa.kernels.attention.warmup import USUAL_INDEX_DTYPES
from triton_qsa.kernels.common.launcher import compiling_only

TIMED_RUNS = 15
ENOUGH_US = 300_000  # After three runs.


class Outcome(NamedTuple):
    fault: str | None = None
    us: float | None = None
    tile_share: float | None = None
    error: float | None = None  # Relative L2.


def cores() -> int:
    return triton.cores(machine.default_device())  # That loads torch_npu, which Triton's driver links against.


def build(shape: Shape, config: KernelConfig, top_k: int, int64: bool) -> None:
    """Fills Triton's cache on disk, and launches nothing."""
    device = machine.default_device()
    try:
        cores()
        torch.zeros(1, device=device)
    except Exception as error:  # No configuration is to blame for it.
        raise OSError(f"the device can't be used: {error}") from None
    with compiling_only():
        for index_dtypes in [USUAL_INDEX_DTYPES] + [(torch.int64,) * 4] * int64:
            triton.warmup(shape, device, config, index_dtypes, [top_k])


@lru_cache(maxsize=1)
def _shared_inputs(trial: Trial) -> Inputs:
    return TUNABLE[trial.shape.op].inputs(trial, machine.default_device())


def _inputs(trial: Trial) -> Inputs:
    """Both forms of attention take the same."""
    return _shared_inputs(replace(trial, selection="blocks") if trial.selection == "slots" else trial)


def load(trial: Trial) -> None:
    """A step of its own, so that no candidate is blamed for its time or its failure."""
    _inputs(trial)


def _call(trial: Trial, name: str, inputs: Inputs, return_lse: bool) -> Call | None:
    if name in BACKENDS:
        return TUNABLE[trial.shape.op].call(trial, inputs, name, return_lse)
    try:
        return peers(trial.shape.op, machine.stack(inputs.device).device_type)[name](inputs)
    except (ImportError, ValueError):
        return None


def run(trial: Trial, candidate: Candidate, hopeless_us: float | None) -> Outcome | None:
    """Checks a candidate. Given `hopeless_us`, it is then timed, and only twice if it takes longer than that.

    Returns None for a peer that isn't installed or doesn't take these inputs.
    """
    inputs = _inputs(trial)
    name, config = (candidate, None) if isinstance(candidate, str) else (TRITON, candidate)
    if not (call := _call(trial, name, inputs, return_lse=hopeless_us is None)):
        return None
    with triton.forcing(config):
        result, tile_share = measure.first_call(call)
        outcome = Outcome(inputs.mismatch(result), None, tile_share, inputs.error(result))
        if outcome.fault or hopeless_us is None:
            return outcome

        times = [measure.time_us(call, inputs.device) for _ in range(2)]
        while min(times) < hopeless_us and len(times) < TIMED_RUNS and (len(times) < 3 or sum(times) < ENOUGH_US):
            times.append(measure.time_us(call, inputs.device))
        if config and not torch.equal(measure.first_call(call)[0][0], result[0]):  # A race needn't show the first time.
            return outcome._replace(fault="the same call gave other bits")
    return outcome._replace(us=median(times) if len(times) > 2 else min(times))
