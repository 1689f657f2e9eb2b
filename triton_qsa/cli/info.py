"""`triton-qsa info`: the device, the versions, and which backends are available or why not."""

import os
import platform
from argparse import Namespace
from pathlib import Path

import numpy as np
import torch

from triton_qsa.backends import BACKENDS, TRITON, triton_cache
from triton_qsa.backends.triton import interpreter_problem
from triton_qsa.bench.catalogue import TOP_K
from triton_qsa.cli.shapes import chosen_shapes
from triton_qsa.core import machine
from triton_qsa.core.op import Case, Shape, bucket_of
from triton_qsa.dispatch import choice, lookup


def typical_case(device: torch.device, shape: Shape, top_k: int = TOP_K) -> Case:
    """A chunk of 8,192 rows at 65,536 tokens, in the op's first form."""
    form, *_ = shape.forms.values()
    return shape.typical_case(device, bucket_of(form, shape, 8192, top_k, 65_536), top_k)


def unavailable(device: torch.device, shape: Shape) -> dict[str, str | None]:
    """For each backend, why this machine can't run it, or None."""
    return {name: backend.decline(typical_case(device, shape)) for name, backend in BACKENDS.items()}


def device_or_interpreter() -> torch.device:
    """The accelerator. With none, this process and its workers use Triton's interpreter."""
    device = machine.default_device()
    if device.type == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"
        if problem := interpreter_problem():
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
        why = interpreter_problem()
        states[TRITON] = f"not available: {why}" if why else "available in its interpreter only (TRITON_INTERPRET=1)"
    print("Backends:")
    for name, state in states.items():
        print(f"  {name:7}{state}")
    try:
        for shape in shapes:
            decision = choice.decide(typical_case(device, shape, top_k), "auto")
            print(f'"auto" for prefill with {shape}, at a top_k of {top_k}: {decision}')
    except RuntimeError as error:
        raise SystemExit(f"triton-qsa: {error}") from None
    return 0
