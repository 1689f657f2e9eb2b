"""A stand-in for a device: the real launchers run and the real compilers compile, but nothing is executed.

For Ascend, Huawei's pipeline runs up to its last step, CANN's closed `bisheng`, so no binary is produced.
"""

import os
import platform
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, redirect_stdout
from dataclasses import dataclass
from importlib.util import find_spec
from io import StringIO
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from triton_qsa import machine
from tune.schedule.rates import SOCS

GPU = "sm_90"
CORES = {GPU: 132} | {name: soc.cube_cores for name, soc in SOCS.items()}

_PLACEHOLDER_TOOL = """#!/bin/sh
while [ $# -gt 0 ]; do
    if [ "$1" = -o ]; then case "$2" in *.so) ;; *) echo placeholder > "$2" ;; esac; fi
    shift
done
"""


@dataclass
class Compiled:
    """One specialisation of a kernel."""

    binary: Any  # Triton's CompiledKernel, or None after an error.
    log: str  # What the compiler printed. On Ascend, this includes the scheduled IR.


@dataclass
class Launch:
    kernel: Any
    programs: int
    arguments: dict[str, Any]
    compiled: Compiled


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
    """The stack whose shipped table suits a target, with the Triton that is installed."""
    return machine.stack(torch.device("cpu"))._replace(device="H100" if soc == GPU else soc)


def _toolkit(root: Path) -> dict[str, str]:
    """The environment of a CANN toolkit whose closed tools write placeholders."""
    info = root / f"{platform.machine()}-linux" / "ascend_toolkit_install.info"
    tools = root / "bin"
    for folder in (info.parent, tools):
        folder.mkdir()
    info.write_text("version=9.0.0\n")
    for name in ("bisheng", "ld.lld", "hivmc"):
        (tools / name).write_text(_PLACEHOLDER_TOOL)
        (tools / name).chmod(0o755)
    path = [str(tools), os.environ["PATH"]]
    if (separate_compiler := find_spec("ascendnpuir")) and separate_compiler.origin:  # The 3.2 line's.
        path.insert(1, str(Path(separate_compiler.origin).parent / "bin"))
    return {"ASCEND_HOME_PATH": str(root), "BISHENG_INSTALL_PATH": str(tools), "PATH": os.pathsep.join(path)}


@contextmanager
def standin_device(soc: str) -> Iterator[list[Launch]]:
    """Collects the launches made inside. It fixes the kernels' target, so use it once, in a process of its own."""
    if "triton" in sys.modules:
        raise RuntimeError("standin_device needs a process that has not imported Triton")
    launches: list[Launch] = []
    with ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        # The cache is always a throwaway: a real run would load the placeholders from it.
        environment = {**_toolkit(root), "TRITON_CACHE_DIR": str(root / "cache"), "TRITON_INTERPRET": "0"}
        stack.enter_context(patch.dict(os.environ, environment))

        import triton

        triton.runtime.driver.set_active(_Driver(soc))
        if soc != GPU:
            answers: dict[str, Any] = {
                "__init__": lambda _: None,
                "get_arch": lambda _: soc,
                "get_aicore_num": lambda _: CORES[soc],
            }
            stack.enter_context(patch.multiple("triton.backends.ascend.driver.NPUUtils", **answers))
        stack.enter_context(patch("triton_qsa.kernels.target.launching_on", lambda _: nullcontext()))

        real_launch, real_run = triton.JITFunction.run, subprocess.run
        logs: list[str] = []
        known: dict[int, Compiled] = {}

        def run(command: Any, **options: Any) -> Any:
            if not (str(command[0]).endswith("bishengir-compile") and "-o" in command):
                return real_run(command, **options)
            # Triton swallows the compiler's output, and the compiler drops files into its working directory.
            options.update(check=False, cwd=root)
            result = real_run([*command, "--mlir-print-ir-before=convert-hivm-to-std"], **options)
            logs.append((result.stdout + result.stderr).decode())
            result.check_returncode()
            Path(command[-1]).with_suffix(".o").touch()  # The 3.2 line ends before any tool has written it.
            return result

        def launch(kernel: Any, *args: Any, grid: tuple[int], warmup: bool, **kwargs: Any) -> None:
            logs.clear()
            try:
                with redirect_stdout(StringIO()):  # The 3.2 line prints a warning for every compiler option.
                    binary = real_launch(kernel, *args, grid=grid, warmup=True, **kwargs)
                compiled = known.setdefault(id(binary), Compiled(binary, "".join(logs)))
            except Exception as error:
                compiled = Compiled(None, "".join(logs) + f"\nerror: {error.__cause__ or error}")
            launches.append(Launch(kernel, grid[0], dict(zip(kernel.arg_names, args, strict=False)) | kwargs, compiled))

        stack.enter_context(patch("subprocess.run", run))
        stack.enter_context(patch.object(triton.JITFunction, "run", launch))
        yield launches
