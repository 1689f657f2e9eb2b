"""Runs one recorded launch on the stand-in cores, over its real CPU tensors."""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from greenlet import greenlet

from tune.chip import races
from tune.chip.core import CORES, ChipError, Copy, Core, Program
from tune.chip.memref import Memref
from tune.chip.rates import CACHE_LINE
from tune.chip.schedule.checked import CheckedScheduleCore
from tune.chip.schedule.core import ScheduleCore
from tune.chip.stream.checked import CheckedStreamCore
from tune.chip.stream.core import StreamCore
from tune.compiler import installed
from tune.inspect_ir import FAILED
from tune.standin_device import Launch, span_bytes

STREAM, SCHEDULE = "stream", "schedule"
PLAIN: dict[str, type[Core]] = {STREAM: StreamCore, SCHEDULE: ScheduleCore}
CHECKED: dict[str, type[Core]] = {STREAM: CheckedStreamCore, SCHEDULE: CheckedScheduleCore}


def best_source() -> str:
    """Only triton-ascend 3.6 goes on to the instruction stream without CANN."""
    return SCHEDULE if installed().npu_ir else STREAM


def _memref(name: str, x: torch.Tensor) -> Memref:
    """The bytes from the tensor's first element to its last, so that an access outside them raises."""
    memory = x.as_strided((span_bytes(x) // x.itemsize,), (1,)).view(torch.uint8).numpy()
    return Memref(name, memory, 0, memory.dtype, 0, memory.shape, (1,))


def _host_constant(launch: Launch, name: str) -> int:
    """What the compiler tells Triton's launcher."""
    found = re.search(rf"_infer_{name}_function\(.*\n.*arith\.constant (\d+)", launch.compiled.log)
    return int(found[1]) if found else 0


def _arguments(launch: Launch) -> list[Any]:
    """The compiler's three leading arguments, the kernel's own that weren't folded into it, and the grid."""
    workspace = torch.full([_host_constant(launch, "workspace_shape") * launch.started], 0xFF, dtype=torch.uint8)
    named = {"workspace": workspace} | launch.runtime_arguments
    return [0, 0, *(_memref(name, x) if isinstance(x, torch.Tensor) else x for name, x in named.items()), *launch.grid]


def _cores_of(launch: Launch) -> dict[str, str]:
    """The cores of one program, each with the name of the function that it runs."""
    name, log = launch.kernel.__name__, launch.compiled.log
    if f"@{name}_mix_aic" in log:
        vector_cores = _host_constant(launch, "task_type") % 10
        return {"cube": f"{name}_mix_aic"} | dict.fromkeys(CORES[1 : 1 + vector_cores], f"{name}_mix_aiv")
    return {"cube" if "func_core_type<AIC>" in log else "vector0": name}


def _take_turns(program: Program, jobs: Iterable[Callable[[], None]]) -> None:
    """A core gives way while it waits for another."""
    running = [greenlet(job) for job in jobs]
    try:
        while running:
            before = len(program.trace)
            for core in running:
                core.switch()
            running = [core for core in running if not core.dead]
            if len(program.trace) == before:
                raise ChipError("deadlock: a core waits for another's flag, which is never set")
    finally:
        for core in running:
            core.throw()


def _run_core(core: Core, launch: Launch, function: str, arguments: list[Any]) -> None:
    size = sum(8 if isinstance(argument, Memref) else 4 for argument in arguments)
    for address in range(0, size, CACHE_LINE):  # The launcher leaves the arguments in global memory.
        core.note("S", Copy("arguments", address, min(size - address, CACHE_LINE)))
    with np.errstate(all="ignore"):
        core.run(launch.compiled, function, arguments)
    core.end()


def execute(launch: Launch, kind: type[Core], indices: Iterable[int] | None = None) -> Iterator[Program]:
    """Runs these of the programs that the runtime would start, or else all, one after another."""
    if launch.compiled.binary is None or FAILED in launch.compiled.log:
        raise RuntimeError(f"{launch.kernel.__name__} doesn't lower: {launch.compiled.log[-1000:]}")
    functions, arguments = _cores_of(launch), _arguments(launch)
    for program in (Program(index, tuple(functions)) for index in indices or range(launch.started)):
        jobs = (partial(_run_core, kind(name, program), launch, own, arguments) for name, own in functions.items())
        _take_turns(program, jobs)
        yield program


def verify(launch: Launch, source: str) -> None:
    """Runs the launch's STREAM or SCHEDULE with every check on. A fault's message starts with the kernel's name."""
    try:
        races.check(launch, list(execute(launch, CHECKED[source])))
    except (IndexError, RuntimeError) as fault:
        raise type(fault)(f"{launch.kernel.__name__}: {fault}") from fault
