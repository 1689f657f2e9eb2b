"""Runs one recorded launch on the stand-in cores, over its real CPU tensors."""

import re
from collections import Counter
from typing import Any

import numpy as np
import torch

from tune.inspect_ir import FAILED
from tune.schedule.core import Core
from tune.schedule.memref import Memref, result_type
from tune.schedule.timing import interleave
from tune.schedule.translate import translate
from tune.standin_device import Launch, span_bytes

WORKSPACE_BYTES = 2**24


def _memref(name: str, x: torch.Tensor, ir_type: str) -> Memref:
    """The bytes from the tensor's first element to its last, so that an access outside them raises."""
    span = span_bytes(x) // x.itemsize
    memory = x.as_strided((span,), (1,)).view(torch.uint8).numpy()
    return Memref(name, memory, 0, result_type(ir_type)[1], 0, (span,), (1,))


def _arguments(launch: Launch) -> list[Any]:
    """The compiler's three leading arguments, the kernel's own that weren't folded into it, and the grid."""
    header = re.search(r"func\.func @\w+\(%arg0.*", launch.compiled.log)
    assert header
    types = re.split(r"%arg\d+: ", header[0])[4:-3]
    own = [
        _memref(name, value, ir_type) if isinstance(value, torch.Tensor) else value
        for (name, value), ir_type in zip(launch.runtime_arguments.items(), types, strict=True)
    ]
    workspace = _memref("workspace", torch.full([WORKSPACE_BYTES], 0xFF, dtype=torch.uint8), "memref<?xi8>")
    return [0, None, workspace, *own, launch.programs, 1, 1]


def execute(launch: Launch, kind: type[Core] = Core) -> list[list[Any]]:
    """Returns each program's cores, with the work that they noted."""
    if launch.compiled.binary is None or FAILED in launch.compiled.log:
        raise RuntimeError(f"{launch.kernel.__name__} doesn't lower: {launch.compiled.log[-1000:]}")
    functions, name = translate(launch.compiled.log), launch.kernel.__name__
    if name in functions:
        roles = {"cube" if "func_core_type<AIC>" in launch.compiled.log else "vector0": functions[name]}
    else:
        cube, vector = functions[f"{name}_mix_aic"], functions[f"{name}_mix_aiv"]
        roles = {"cube": cube, "vector0": vector, "vector1": vector}

    arguments = _arguments(launch)
    programs = []
    for program in range(launch.programs):
        flags: Counter[tuple[str, str, int]] = Counter()
        cores = [kind(role, program, flags) for role in roles]
        with np.errstate(all="ignore"):
            running = [roles[core.name](core, *arguments) for core in cores]
            interleave(running, lambda cores=cores: sum(len(core.trace) for core in cores))
        for core in cores:
            core.note("barrier")
        programs.append(cores)
    return programs
