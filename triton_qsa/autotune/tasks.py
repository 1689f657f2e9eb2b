"""What a worker process does with the device: it builds inputs, compiles, and checks and times one candidate."""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from importlib import import_module
from statistics import median
from typing import Any, NamedTuple

import torch

from triton_qsa.autotune.trials import Trial
from triton_qsa.backends import triton
from triton_qsa.bench import measure
from triton_qsa.bench.contenders import peers
from triton_qsa.bench.indexer import IndexInputs
from triton_qsa.bench.workloads import Batch, Inputs, fill_batch, request_rows
from triton_qsa.core import machine
from triton_qsa.core.attention import reference
from triton_qsa.core.attention.config import Config
from triton_qsa.core.op import Shape
from triton_qsa.dispatch import choice as dispatch
from triton_qsa.dispatch.table import Candidate
from triton_qsa.kernels.attention.warmup import USUAL_INDEX_DTYPES
from triton_qsa.ops.attention import block_sparse_attention, sparse_attention

TIMED_RUNS = 15
ENOUGH_US = 300_000  # After three runs.


class Outcome(NamedTuple):
    fault: str | None = None
    us: float | None = None
    tile_share: float | None = None
    error: float | None = None  # Relative L2.


def cores() -> int:
    device = machine.default_device()  # It loads torch_npu, which Triton's driver links against.
    return int(import_module("triton_qsa.kernels.common.target").cores(device))


def build(shape: Shape, config: Config, top_k: int, int64: bool) -> None:
    """Fills Triton's cache on disk, and launches nothing."""
    device = machine.default_device()
    try:
        cores()
        torch.zeros(1, device=device)
    except Exception as error:  # No configuration is to blame for it.
        raise OSError(f"the device can't be used: {error}") from None
    with import_module("triton_qsa.kernels.common.target").compiling_only():
        for index_dtypes in [USUAL_INDEX_DTYPES] + [(torch.int64,) * 4] * int64:
            triton.warmup(shape, device, config, index_dtypes, [top_k])


@lru_cache(maxsize=1)
def _shared_inputs(trial: Trial) -> Inputs | IndexInputs:
    (q_heads, kv_heads, dim, dtype, indexer), device = trial.shape, machine.default_device()
    if indexer:
        assert isinstance(trial.source, tuple)
        requests, positions = request_rows(trial.source)
        requests, paged = requests.long() if trial.int64 else requests, trial.selection == "paged"
        return IndexInputs(requests, positions, trial.shape, trial.top_k, device, paged)
    batch = fill_batch(trial.blocks(), (q_heads, kv_heads), dim, dtype=getattr(torch, dtype), device=device)
    if trial.int64:
        batch = Batch(*batch[:3], *(indices.long() for indices in batch[3:]))
    return Inputs(batch, scattered=trial.selection == "scattered")


def _inputs(trial: Trial) -> Inputs | IndexInputs:
    """Both ops take the same."""
    return _shared_inputs(replace(trial, selection="blocks") if trial.selection == "slots" else trial)


def load(trial: Trial) -> None:
    """A step of its own, so that no candidate is blamed for its time or its failure."""
    _inputs(trial)


def _call(trial: Trial, name: str, inputs: Inputs | IndexInputs, return_lse: bool) -> Callable[[], Any] | None:
    if name not in dispatch.BACKENDS:
        try:
            return peers(machine.stack(inputs.device).device_type, trial.shape.indexer)[name](inputs)
        except (ImportError, ValueError):
            return None
    if isinstance(inputs, IndexInputs):
        return inputs.call(name)
    op, arguments = (
        (block_sparse_attention, inputs.batch) if trial.selection == "blocks" else (sparse_attention, inputs.slots)
    )
    return partial(op, *arguments, backend=name, return_lse=return_lse)


def run(trial: Trial, candidate: Candidate, hopeless_us: float | None) -> Outcome | None:
    """Checks a candidate. Given `hopeless_us`, it is then timed, and only twice if it takes longer than that.

    Returns None for a peer that isn't installed or doesn't take these inputs.
    """
    inputs = _inputs(trial)
    name, config = (candidate, None) if isinstance(candidate, str) else ("triton", candidate)
    if not (call := _call(trial, name, inputs, return_lse=hopeless_us is None)):
        return None
    with triton.forcing(config):
        result, tile_share = measure.first_call(call)
        outcome = Outcome(inputs.mismatch(result), None, tile_share)
        if isinstance(inputs, Inputs):
            outcome = outcome._replace(error=reference.relative_l2(result[0][inputs.sampled_rows], inputs.expected[0]))
        if outcome.fault or hopeless_us is None:
            return outcome

        times = [measure.time_us(call, inputs.device) for _ in range(2)]
        while min(times) < hopeless_us and len(times) < TIMED_RUNS and (len(times) < 3 or sum(times) < ENOUGH_US):
            times.append(measure.time_us(call, inputs.device))
        if config and not torch.equal(call(), result[0]):  # A race needn't show the first time.
            return outcome._replace(fault="the same call gave other bits")
    return outcome._replace(us=median(times) if len(times) > 2 else min(times))
