"""Checks and times one call, by the host's clock, so that planning, packing, launches and syncs all count."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from triton_qsa.backends import BACKENDS, TORCH, TRITON
from triton_qsa.backends.triton import record_paths
from triton_qsa.bench.attention import AttentionInputs
from triton_qsa.bench.catalogue import Request
from triton_qsa.bench.inputs import Inputs
from triton_qsa.bench.workloads import make_batch
from triton_qsa.core.attention.op import ATTENTION
from triton_qsa.kernels.attention.plan import PLAN_KERNELS
from triton_qsa.kernels.common import launcher
from triton_qsa.ops.attention import block_sparse_attention
from triton_qsa.ops.checks import INTEGERS

GRAPH_CALLS = 10  # In one graph, so that its own launch and the sync count for little.


class WrongResultError(Exception):
    pass


def poison(x: Tensor) -> Tensor:
    """Fills unwritten memory with NaN, or with an index far outside anything."""
    if type(x) is not Tensor or not (x.is_floating_point() or x.dtype in INTEGERS):
        return x
    return x.fill_(torch.nan if x.is_floating_point() else 2**31 - 9)


class _PoisonedMemory(TorchFunctionMode):
    """Our ops allocate their results and their workspace with `new_empty`."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        return poison(result) if getattr(function, "__name__", None) == "new_empty" else result


def first_call(call: Callable[[], Any]) -> tuple[Sequence[Tensor], float | None]:
    """The output, with the LSE if there is one, and the share of rows on the tile path.

    An allocator hands out the memory of the last call's result, so without poison a call that wrote nothing could pass.
    """
    with _PoisonedMemory(), record_paths() as paths:
        result = call()
    return [result] if isinstance(result, Tensor) else result, float(paths[0].float().mean()) if paths else None


def time_us(call: Callable[[], Any], device: torch.device) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize(device)
    start = time.perf_counter()
    call()
    synchronize(device)
    return (time.perf_counter() - start) * 1e6


def times_us(call: Callable[[], Any], device: torch.device, runs: int, graph: bool) -> list[float]:
    """With `graph`, they are those of a CUDA graph's replay, which leaves out the host's work."""
    if not graph:
        return [time_us(call, device) for _ in range(runs)]
    captured = torch.cuda.CUDAGraph()
    with torch.cuda.graph(captured):
        for _ in range(GRAPH_CALLS):
            call()
    captured.replay()  # The first one uploads it.
    return [time_us(captured.replay, device) / GRAPH_CALLS for _ in range(runs)]


def measure(call: Callable[[], Any], inputs: Inputs, runs: int, graph: bool = False) -> dict[str, float | None]:
    device = inputs.device
    module = torch.get_device_module(device)
    result, tile_share = first_call(call)  # This one compiles.
    if fault := inputs.mismatch(result):
        raise WrongResultError(fault)
    del result

    peak = None
    if device.type != "cpu":
        before = module.memory_allocated(device)
        module.reset_peak_memory_stats(device)
        call()
        peak = (module.max_memory_allocated(device) - before) / 2**20

    p20, p50, p80 = np.percentile(times_us(call, device, runs, graph), [20, 50, 80]).tolist()
    return {"p20_us": p20, "p50_us": p50, "p80_us": p80, "tflops": inputs.useful_flops / p50 / 1e6, "peak_mib": peak,
            "tile_share": tile_share}  # fmt: skip


def planning_us(inputs: AttentionInputs, runs: int, graph: bool = False) -> float:
    """The block op's median time when none of its attention kernels is launched."""

    def plan_only(kernel: Any, programs: int, arguments: dict[str, Any]) -> None:
        if kernel.fn.__name__ in PLAN_KERNELS:
            launcher.run(kernel, programs, arguments)

    with launcher.launching_with(plan_only):
        call = partial(block_sparse_attention, *inputs.batch, backend=TRITON)
        return float(np.median(times_us(call, inputs.device, runs, graph)))


def dispatch_overhead_us(device: torch.device, calls: int = 5000) -> float:
    """The median time of a repeated call whose backend does nothing: the checks, the custom op and the decision."""
    batch = make_batch([Request(100, 4)], device=device)
    result = batch.q.clone(), batch.q.new_empty(batch.q.shape[:2], dtype=torch.float32)
    real, times = BACKENDS[TORCH], []
    BACKENDS[TORCH] = replace(real, ops={ATTENTION: lambda *_: result})
    try:
        for _ in range(calls):
            start = time.perf_counter()
            block_sparse_attention(*batch, backend=TORCH, return_lse=True)
            times.append(time.perf_counter() - start)
    finally:
        BACKENDS[TORCH] = real
    return float(np.median(times)) * 1e6
