"""Our Triton kernels: the plan, the tile path, the row path and the indexer."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from triton_qsa.backends import triton_cache
from triton_qsa.core import machine
from triton_qsa.core.attention.arguments import MAX_INDEX, Case, Problem, Scoring
from triton_qsa.core.attention.config import (
    DIMS,
    MAX_INDEX_HEADS,
    PAGE_STEP,
    SOCS_910,
    SOCS_950,
    SORT_SIZES,
    Config,
    SelectConfig,
    TileConfig,
    is_3_2,
)
from triton_qsa.core.op import Shape
from triton_qsa.kernels.attention.warmup import warmup_problems, warmup_scorings

GPU_SHARED_KIB = 160

_forced: ContextVar[Config | None] = ContextVar("forced", default=None)
_recording: ContextVar[list[Tensor] | None] = ContextVar("recording", default=None)


def decline(case: Case) -> str | None:
    if case.key.shape.dim not in DIMS:
        return f"the head dimension is {case.key.shape.dim}, and the kernels take {DIMS}"
    if case.key.shape.indexer and (case.width > SORT_SIZES[-1] or case.key.shape.q_heads > MAX_INDEX_HEADS):
        return f"the indexer's kernels take a top_k of up to {SORT_SIZES[-1]}, and up to {MAX_INDEX_HEADS} heads"
    if case.key_page % PAGE_STEP:
        return f"a page has {case.key_page} index keys, and the kernels need a multiple of {PAGE_STEP}"
    if case.key_room >= MAX_INDEX:
        return f"there is room for {case.key_room} index keys or more, and the kernels take under {MAX_INDEX}"
    if case.device.type == "npu" and (reason := _unknown_soc(case.device)):
        return reason
    if case.device.type == "cuda" and (kib := machine.shared_memory_kib(case.device)) < GPU_SHARED_KIB:
        return f"the kernels need {GPU_SHARED_KIB} KiB of shared memory, and this GPU has {kib}"
    if (case.device.type == "npu" or case.key.shape.indexer) and not case.dense_dim:
        return "the caches' last dimension is strided, which would be read one element at a time"
    if case.device.type not in ("npu", "cuda") and not machine.interpreting():
        advice = "set TRITON_INTERPRET=1 before Python starts to use the interpreter"
        return machine.import_problem("triton") or f"the tensors are on {case.device}; {advice}"
    if not machine.interpreting():
        triton_cache.ensure()
    # On an NPU, Triton may have no driver, or with torch-npu's `transfer_to_npu` two.
    return machine.import_problem("triton_qsa.kernels.common.target" if case.device.type == "npu" else "triton")


def _unknown_soc(npu: torch.device) -> str | None:
    name, compiler = machine.device_name(npu), machine.stack(npu).triton
    if not name.startswith(SOCS_910 + SOCS_950):
        return f"the kernels order their cores as the 910B, the 910C and the 950 do, and this is an {name}"
    if name.startswith(SOCS_950) and is_3_2(compiler):
        return f"on an {name} the kernels need triton-ascend 3.6, and this is {compiler}"
    return None


def run(problem: Problem, config: TileConfig) -> tuple[Tensor, Tensor]:
    out, lse, tiled = _launchers("attention.launch").attend(problem, _forced.get() or config)
    if (calls := _recording.get()) is not None:
        calls.append(tiled)
    return out, lse


def select(scoring: Scoring, config: SelectConfig) -> Any:
    return _launchers("indexer.launch").select(scoring, _forced.get() or config)


def warmup(
    shape: Shape, device: torch.device, config: Config, index_dtypes: Sequence[torch.dtype], top_ks: Sequence[int]
) -> None:
    """The indexer's index tensors all get the first dtype."""
    if isinstance(config, SelectConfig):
        for scoring in warmup_scorings(shape, index_dtypes[0], device, top_ks):
            select(scoring, config)
        return
    for problem in warmup_problems(shape, index_dtypes, device, _launchers("common.target").cores(device), top_ks):
        run(problem, config)


@contextmanager
def forcing(config: Config | None) -> Iterator[None]:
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
def _launchers(module: str) -> Any:
    return import_module(f"triton_qsa.kernels.{module}")
