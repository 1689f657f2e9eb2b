"""Our Triton kernels: the plan, the tile path and the row path."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from triton_qsa import machine
from triton_qsa.kernels.config import DIMS, MAX_INDEX, TileConfig, default_config
from triton_qsa.kernels.warmup import warmup_problems
from triton_qsa.problem import Case, Problem

SOCS = ("Ascend910B", "Ascend910_93")
GPU_SHARED_KIB = 160

_recording: ContextVar[list[Tensor] | None] = ContextVar("recording", default=None)


def decline(case: Case) -> str | None:
    if case.dim not in DIMS:
        return f"the head dimension is {case.dim}, and the kernels take {DIMS}"
    if max(case.pool_slots, case.width) >= MAX_INDEX:
        return f"the pool has {case.pool_slots} slots and the width is {case.width}; both must be under {MAX_INDEX}"
    if case.device.type == "npu" and not (name := machine.device_name(case.device)).startswith(SOCS):
        return f"the kernels order their cores as the 910B and the 910C do, and this is an {name}"
    if case.device.type == "cuda" and (kib := machine.shared_memory_kib(case.device)) < GPU_SHARED_KIB:
        return f"the kernels need {GPU_SHARED_KIB} KiB of shared memory, and this GPU has {kib}"
    if case.device.type == "npu" and not case.dense_dim:
        return "the caches' last dimension is strided, which an NPU would read one element at a time"
    if case.device.type not in ("npu", "cuda") and not machine.interpreting():
        return f"the tensors are on {case.device}; set TRITON_INTERPRET=1 before Python starts to use the interpreter"
    return machine.import_problem("triton")


def configure(case: Case) -> TileConfig:
    return default_config(case.group, case.device.type)


def run(problem: Problem) -> tuple[Tensor, Tensor]:
    config = default_config(problem.q.shape[1] // problem.k_cache.shape[2], problem.q.device.type)
    out, lse, tiled = _launchers().attend(problem, config)
    if (calls := _recording.get()) is not None:
        calls.append(tiled)
    return out, lse


def warmup(case: Case, dtype: torch.dtype, index_dtypes: Sequence[torch.dtype]) -> None:
    cores = _launchers().target.cores(case.device)
    for problem in warmup_problems((case.q_heads, case.kv_heads), case.dim, dtype, index_dtypes, case.device, cores):
        run(problem)


@contextmanager
def record_paths() -> Iterator[list[Tensor]]:
    """Collects for each call an int32 [rows, kv_heads] tensor: 1 where the tile path served, 0 for the row path."""
    calls: list[Tensor] = []
    token = _recording.set(calls)
    try:
        yield calls
    finally:
        _recording.reset(token)


@cache
def _launchers() -> Any:
    return import_module("triton_qsa.kernels.launch")
