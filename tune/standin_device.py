"""A stand-in for a device: the real launchers run and the real compilers compile, but nothing is executed.

For Ascend, Huawei's pipeline runs up to its last step, CANN's closed `bisheng`, so no binary is produced.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, redirect_stdout
from dataclasses import dataclass
from functools import cached_property
from io import StringIO
from math import prod
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from triton_qsa.core import machine
from tune.chip.rates import SOCS
from tune.compiler import Lowered, compiles, installed, kept_path

GPU = "sm_90"
A5 = "Ascend950PR_9579"  # It lowers, but the model doesn't know its cores.
CORES = {GPU: 132, A5: 28} | {name: soc.cube_cores for name, soc in SOCS.items()}


@dataclass
class Compiled:
    """One specialisation of a kernel."""

    binary: Any  # Triton's CompiledKernel, or None after an error.
    error: str = ""
    lower: Callable[[], Lowered] = lambda: Lowered("")  # The slow part, which not every caller needs.

    @cached_property
    def lowered(self) -> Lowered:
        return Lowered(self.error) if self.error else self.lower()

    @property
    def log(self) -> str:
        """What the compiler printed. On Ascend, this includes the scheduled IR."""
        return self.lowered.log


@dataclass
class Launch:
    kernel: Any
    grid: tuple[int, ...]  # Of three axes.
    arguments: dict[str, Any]
    compiled: Compiled
    cube_cores: int

    @property
    def programs(self) -> int:
        return prod(self.grid)

    @property
    def wave(self) -> int:
        """How many programs the chip runs at a time."""
        return self.cube_cores * (2 if self.compiled.binary.metadata.mix_mode == "aiv" else 1)

    @property
    def started(self) -> int:
        """How many programs the runtime starts. triton-ascend 3.6 has each of one wave loop over the grid."""
        metadata = self.compiled.binary.metadata
        if getattr(metadata, "program_grid_mapping_applied", False) or getattr(
            metadata, "row_coalescing_applied", False
        ):
            raise NotImplementedError(f"the model doesn't know the grid that the compiler gave {self.kernel.__name__}")
        loops = getattr(metadata, "auto_blockify_enabled", False) and not installed().hybrid
        return min(self.programs, self.wave) if loops else self.programs

    @property
    def runtime_arguments(self) -> dict[str, Any]:
        """Those that weren't folded into the code."""
        source = self.compiled.binary.src
        names = (name for name, kind in source.signature.items() if kind != "constexpr")
        return {name: self.arguments[name] for name in names if name not in source.constants}


def span_bytes(x: torch.Tensor) -> int:
    """From the first element's start to the last one's end."""
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return (last + 1) * x.itemsize if x.numel() else 0


class _Driver:
    def __init__(self, soc: str) -> None:
        self.soc = soc
        self.utils = self

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_current_target(self) -> Any:
        from triton.backends.compiler import GPUTarget

        return GPUTarget("cuda", 90, 32) if self.soc == GPU else GPUTarget("npu", self.soc, 0)

    def get_device_properties(self, device: int) -> dict[str, int]:
        return dict.fromkeys(("num_aicore", "multiprocessor_count"), CORES[self.soc])


def standin_stack(soc: str) -> machine.Stack:
    """The stack whose shipped table suits a target, with the compiler that is installed."""
    stack = machine.stack(torch.device("cpu"))
    return stack._replace(device="H100") if soc == GPU else stack._replace(device=soc, triton=installed().triton)


@contextmanager
def standin_device(soc: str) -> Iterator[list[Launch]]:
    """Collects the launches made inside. It fixes the kernels' target, so use it once, in a process of its own."""
    if "triton" in sys.modules:
        raise RuntimeError("standin_device needs a process that has not imported Triton")
    launches: list[Launch] = []
    with ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        # It is never the user's cache: a real run would load the placeholders from it.
        cache = root / "cache" if soc == GPU else kept_path(installed(), soc)
        toolkit = {} if soc == GPU else installed().toolkit(root)
        environment = {**toolkit, "TRITON_CACHE_DIR": str(cache), "TRITON_INTERPRET": "0"}
        stack.enter_context(patch.dict(os.environ, environment))

        import triton

        triton.runtime.driver.set_active(_Driver(soc))
        if soc != GPU:
            answers: dict[str, Any] = {
                "__init__": lambda _: None,
                "get_arch": lambda _: soc,
                "get_aicore_num": lambda _: CORES[soc],
                "get_device_limit": lambda _: (False, CORES[soc], 2 * CORES[soc]),
            }
            stack.enter_context(patch.multiple("triton.backends.ascend.driver.NPUUtils", create=True, **answers))
            if installed().hybrid:  # As 3.2.1 and 3.2.2 report it. The kernels then take their 3.2 branches.
                stack.enter_context(patch.object(triton, "__version__", "3.2.0"))
        stack.enter_context(patch("triton_qsa.kernels.common.target.launching_on", lambda _: nullcontext()))
        # The stand-in cores need each buffer as a tensor of its own, and the model changes sizes between like calls.
        stack.enter_context(patch("triton_qsa.kernels.common.replay.run", lambda function, *own: function(*own)))

        real_launch, real_run = triton.JITFunction.run, subprocess.run
        known: dict[int, Compiled] = {}

        def run(command: Any, **options: Any) -> Any:
            if not compiles(command):
                return real_run(command, **options)
            _program, source, *flags, _, output = command
            # In place of the binary, Triton gets and caches what AscendNPU-IR would be given.
            Path(output).with_suffix(".o").write_text(json.dumps([Path(source).read_text(), flags]))
            return subprocess.CompletedProcess(command, 0, b"", b"")

        def launch(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
            try:
                with redirect_stdout(StringIO()):  # The 3.2 line prints a warning for every compiler option.
                    binary = real_launch(kernel, *args, grid=grid, warmup=True, **kwargs)
                lower = [] if soc == GPU else [lambda: installed().lower(*json.loads(binary.kernel))]
                compiled = known.setdefault(id(binary), Compiled(binary, "", *lower))
            except Exception as error:
                compiled = Compiled(None, f"error: {error.__cause__ or error}")
            defaults = {parameter.name: parameter.default for parameter in kernel.params if parameter.has_default}
            arguments = defaults | dict(zip(kernel.arg_names, args, strict=False)) | kwargs
            axes = (*(grid(arguments) if callable(grid) else grid), 1, 1)[:3]
            launches.append(Launch(kernel, axes, arguments, compiled, CORES[soc]))

        stack.enter_context(patch("subprocess.run", run))
        stack.enter_context(patch.object(triton.JITFunction, "run", launch))
        yield launches
