"""`triton-qsa info`: the device, the versions, and which backends are available or why not."""

import os
import platform
from argparse import Namespace
from importlib import import_module
from pathlib import Path

import numpy as np
import torch
from torch.torch_version import TorchVersion

from triton_qsa.backends import triton_cache
from triton_qsa.bench.catalogue import PAGE_SIZE, TOP_K
from triton_qsa.cli.shapes import chosen_shapes
from triton_qsa.core import machine
from triton_qsa.core.attention.arguments import Case
from triton_qsa.core.op import Shape, selection_key
from triton_qsa.dispatch import choice as dispatch
from triton_qsa.dispatch import lookup


def typical_case(device: torch.device, shape: Shape, top_k: int = TOP_K) -> Case:
    if shape.indexer:  # A key holds only the width's bucket.
        return dispatch.typical(device, selection_key(shape, 8192, top_k, 16_384, paged=False))._replace(width=top_k)
    sizes = (8192, shape.q_heads, shape.dim), (1, PAGE_SIZE, shape.kv_heads, shape.dim), (1, 65_536 // PAGE_SIZE)
    q, cache, table = (torch.empty(size, dtype=getattr(torch, shape.dtype), device="meta") for size in sizes)
    return dispatch.describe(q, cache, cache, 4 * top_k + 3, table, False)._replace(device=device)


def unavailable(device: torch.device, shape: Shape) -> dict[str, str | None]:
    """For each backend, why this machine can't run it, or None."""
    return {name: backend.decline(typical_case(device, shape)) for name, backend in dispatch.BACKENDS.items()}


def _interpreter_problem() -> str | None:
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


def device_or_interpreter() -> torch.device:
    """The accelerator. With none, this process and its workers use Triton's interpreter."""
    device = machine.default_device()
    if device.type == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"
        if problem := _interpreter_problem():
            raise ImportError(f"torch sees no NPU or GPU, and Triton's interpreter can't stand in: {problem}")
    else:
        triton_cache.ensure()
    return device


def print_stack(device: torch.device) -> None:
    print(f"Device:   {machine.device_name(device)}")
    print("Versions:", ", ".join(f"{name} {version}" for name, version in machine.versions(device).items()))


def _if_present(path: Path) -> str:
    return str(path) if path.exists() else f"none (no {path})"


def run(options: Namespace) -> int:
    shapes, top_k = chosen_shapes(options, heads=[(24, 2)], indexers=[(4, 128)])
    device = machine.default_device()
    print_stack(device)
    print(f"Host:     {platform.machine()}, Python {platform.python_version()}, NumPy {np.__version__}")
    shape, stack = shapes[0], machine.stack(device)
    folder, problem = lookup.usable_folder()
    print("Table:   ", _if_present(lookup.user_path(stack, folder)) if folder else f"none: {problem}")
    print("Shipped: ", _if_present(lookup.shipped_path(stack)))
    states = {name: f"not available: {why}" if why else "available" for name, why in unavailable(device, shape).items()}
    if device.type == "cpu":
        why = _interpreter_problem()
        states["triton"] = f"not available: {why}" if why else "available in its interpreter only (TRITON_INTERPRET=1)"
    print("Backends:")
    for name, state in states.items():
        print(f"  {name:7}{state}")
    try:
        for shape in shapes:
            decision = dispatch.decide(typical_case(device, shape, top_k), "auto")
            print(f'"auto" for prefill with {shape}, at a top_k of {top_k}: {decision}')
    except RuntimeError as error:
        raise SystemExit(f"triton-qsa: {error}") from None
    return 0
