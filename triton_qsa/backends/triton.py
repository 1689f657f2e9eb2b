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
from triton_qsa.kernels.config import DIMS, MAX_INDEX, SORT_SIZES, TileConfig
from triton_qsa.kernels.warmup import warmup_problems
from triton_qsa.key import Shape
from triton_qsa.problem import Case, Problem

SOCS = ("Ascend910B", "Ascend910_93")
GPU_SHARED_KIB = 160

_forced: ContextVar[TileConfig | None] = ContextVar("forced", default=None)
_recording: ContextVar[list[Tensor] | None] = ContextVar("recording", default=None)


def decline(case: Case) -> str | None:
    if case.key.shape.dim not in DIMS:
        return f"the head dimension is {case.key.shape.dim}, and the kernels take {DIMS}"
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


def run(problem: Problem, config: TileConfig) -> tuple[Tensor, Tensor]:
    out, lse, tiled = _launchers().attend(problem, _forced.get() or config)
    if (calls := _recording.get()) is not None:
        calls.append(tiled)
    return out, lse


def warmup(
    shape: Shape,
    device: torch.device,
    config: TileConfig,
    index_dtypes: Sequence[torch.dtype],
    top_ks: Sequence[int] = SORT_SIZES,
) -> None:
    for problem in warmup_problems(shape, index_dtypes, device, _launchers().target.cores(device), top_ks):
        run(problem, config)


@contextmanager
def forcing(config: TileConfig | None) -> Iterator[None]:
    """Calls inside run with this configuration, whatever the tables say."""
    token = _forced.set(config)
    try:
        yield
    finally:
        _forced.reset(token)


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
