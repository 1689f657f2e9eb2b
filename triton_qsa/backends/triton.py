"""Our Triton kernels: the plan, the tile path, the row path and the indexer."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from importlib import import_module
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor
from torch.torch_version import TorchVersion

from triton_qsa.backends import triton_backward, triton_cache
from triton_qsa.backends.backend import Backend
from triton_qsa.core import machine
from triton_qsa.core.attention.arguments import AttentionCall
from triton_qsa.core.attention.config import TileConfig
from triton_qsa.core.attention.op import ATTENTION
from triton_qsa.core.backward.arguments import BackwardCall, Gradients
from triton_qsa.core.backward.op import BACKWARD
from triton_qsa.core.config import KernelConfig
from triton_qsa.core.indexer.arguments import IndexerCall
from triton_qsa.core.indexer.config import MAX_INDEX_HEADS, PAGE_STEP, SelectConfig
from triton_qsa.core.indexer.op import INDEXER, IndexerCase
from triton_qsa.core.machine import SOCS_910, SOCS_950, is_3_2
from triton_qsa.core.op import Case, Shape
from triton_qsa.core.sizes import DIMS, MAX_INDEX, SORT_SIZES

GPU_SHARED_KIB = 160
STRIDED = "the caches' last dimension is strided, which would be read one element at a time"

_forced: ContextVar[KernelConfig | None] = ContextVar("forced", default=None)
_recording: ContextVar[list[Tensor] | None] = ContextVar("recording", default=None)


def _limits(case: Case) -> str | None:
    if case.shape.dim not in DIMS:
        return f"the head dimension is {case.shape.dim}, and the kernels take {DIMS}"
    if isinstance(case, IndexerCase) and (reason := _indexer_limits(case)):
        return reason
    if case.device.type == "npu" and (reason := _unknown_soc(case.device)):
        return reason
    if case.device.type == "cuda" and (kib := machine.shared_memory_kib(case.device)) < GPU_SHARED_KIB:
        return f"the kernels need {GPU_SHARED_KIB} KiB of shared memory, and this GPU has {kib}"
    if case.device.type == "npu" and not case.dense_dim:
        return STRIDED
    if machine.interpreting():
        return interpreter_problem()
    if case.device.type not in ("npu", "cuda"):
        advice = "set TRITON_INTERPRET=1 before Python starts to use the interpreter"
        return machine.import_problem("triton") or f"the tensors are on {case.device}; {advice}"
    triton_cache.ensure()
    # On an NPU, Triton may have no driver, or with torch-npu's `transfer_to_npu` two.
    problem = machine.import_problem("triton_qsa.kernels.common.target" if case.device.type == "npu" else "triton")
    return problem or (_kernels("backward.launch").PROBLEM if case.shape.op == BACKWARD else None)


def _indexer_limits(case: IndexerCase) -> str | None:
    if case.width > SORT_SIZES[-1] or case.shape.q_heads > MAX_INDEX_HEADS:
        return f"the indexer's kernels take a top_k of up to {SORT_SIZES[-1]}, and up to {MAX_INDEX_HEADS} heads"
    if case.page_size % PAGE_STEP:
        return f"a page has {case.page_size} index keys, and the kernels need a multiple of {PAGE_STEP}"
    if case.room >= MAX_INDEX:
        return f"there is room for {case.room} index keys or more, and the kernels take under {MAX_INDEX}"
    return None if case.dense_dim else STRIDED


def interpreter_problem() -> str | None:
    """Why Triton's interpreter can't run the kernels here, and the cure."""
    install = "Unless this is an NPU image, whose Triton it would replace, run `pip install '.[ascend]'` in a clone"
    if problem := machine.import_problem("triton"):
        return f"{problem}. {install}"
    version = TorchVersion(import_module("triton").__version__)
    if not hasattr(import_module("triton.runtime.interpreter").InterpreterBuilder, "create_gather"):
        return f"the interpreter of Triton {version} has no tl.gather. {install}"
    if version < "3.7" and TorchVersion(np.__version__) >= "2.4":
        return (
            f"NumPy {np.__version__} breaks loops in the interpreter of Triton {version}. Run `pip install 'numpy<2.4'`"
        )
    return None


def _unknown_soc(npu: torch.device) -> str | None:
    name, compiler = machine.device_name(npu), machine.stack(npu).triton
    if not name.startswith(SOCS_910 + SOCS_950):
        return f"the kernels order their cores as the 910B, the 910C and the 950 do, and this is an {name}"
    if name.startswith(SOCS_950) and is_3_2(compiler):
        return f"on an {name} the kernels need triton-ascend 3.6, and this is {compiler}"
    return None


def attend(call: AttentionCall, config: TileConfig) -> tuple[Tensor, Tensor]:
    out, lse, tiled = _kernels("attention.launch").attend(call, _forced.get() or config)
    if (calls := _recording.get()) is not None:
        calls.append(torch.zeros(len(out), call.k_cache.shape[2], dtype=torch.int32) if tiled is None else tiled)
    return out, lse


def differentiate(call: BackwardCall, config: TileConfig) -> Gradients:
    kernels = partial(_kernels("backward.launch").differentiate, call, _forced.get() or config)
    gradients, tiled = triton_backward.differentiate(call, kernels)
    if (calls := _recording.get()) is not None:
        calls.append(tiled[:, None].int().expand(-1, call.forward.k_cache.shape[2]))
    return gradients


def select(call: IndexerCall, config: SelectConfig) -> Any:
    return _kernels("indexer.launch").select(call, _forced.get() or config)


def warmup(
    shape: Shape, device: torch.device, config: KernelConfig, index_dtypes: Sequence[torch.dtype], top_ks: Sequence[int]
) -> None:
    for call in _kernels(f"{shape.op}.warmup").calls(shape, index_dtypes, device, cores(device), top_ks):
        BACKEND.ops[shape.op](call, config)
        if shape.op == ATTENTION and isinstance(config, TileConfig) and not config.staged:
            attend(call, replace(config, queries=0))  # On a GPU, a call with no tile path has kernels of its own.


def cores(device: torch.device) -> int:
    return int(_kernels("common.target").cores(device))


@contextmanager
def forcing(config: KernelConfig | None) -> Iterator[None]:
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
def _kernels(module: str) -> Any:
    """Importing a kernel fixes the target for the process, so it waits for the first call."""
    return import_module(f"triton_qsa.kernels.{module}")


BACKEND = Backend(
    name="triton",
    ops={ATTENTION: attend, BACKWARD: differentiate, INDEXER: select},
    config=None,
    limits=_limits,
    device_types=("npu", "cuda"),
    elsewhere="here it only runs in Triton's interpreter, which is slow",
    syncs_for={BACKWARD: "judging the kernels' gradients"},
    needs_pass=True,
    batch_invariant=True,
)
