"""Stand-ins for what triton-ascend builds from C++, and for Huawei's compiler, on the 3.6 and 3.2 lines.

Triton's front end, its JIT, and triton-ascend's driver and launcher in Python are the real ones.
"""

import json
import subprocess
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

from triton.backends import backends
from triton.backends.ascend import driver

from torch_npu._C import CUBE_CORES, state
from tune.compiler import compiles

_run = subprocess.run


class Binary(NamedTuple):
    name: str
    device: int  # Where it was loaded.
    mode: str  # "aiv" for the vector cores alone, or "mix".
    flags: list
    source: str  # What the compiler was given.


class Launch(NamedTuple):
    binary: Binary
    programs: int
    device: int  # The current one, whose task queue and allocator the real launcher uses.
    stream: int
    arguments: tuple
    spec: dict | None  # What the 3.6 line tells its launcher of the kernel.


def _compile(command, **options):
    if not compiles(command):
        return _run(command, **options)
    state.compiled.append(command)
    Path(command[-1]).with_suffix(".o").write_text(json.dumps([command[2:-2], Path(command[1]).read_text()]))
    return subprocess.CompletedProcess(command, 0, b"", b"")


def _load(name, binary, shared, device, mode):
    state.loaded.append(Binary(name, device, mode, *json.loads(binary)))
    handle = len(state.loaded)
    return handle, handle, 0, 0


def launch(x, y, z, stream, function, _packed, _metadata, _enter, _exit, *arguments, spec=None):
    state.launches.append(Launch(state.loaded[function - 1], x * y * z, state.device, stream, arguments, spec))


def _create_launcher(spec, types):
    def checked(*arguments):
        if len(arguments) != 9 + len(types):
            raise TypeError(f"launch expects {9 + len(types)} arguments, got {len(arguments)}")
        launch(*arguments, spec=spec)

    return checked


def install():
    subprocess.run = _compile
    utils = SimpleNamespace(get_arch=lambda: state.soc, get_aicore_num=lambda: CUBE_CORES[state.soc])
    active = backends["ascend"].driver.__init__.__globals__  # The 3.2 line loads the driver's module twice.
    for kind in (driver.NPUUtils, active["NPUUtils"]):
        kind.__init__, kind.npu_utils_mod = lambda self: None, utils
    if "get_runtime" in active:
        utils.load_kernel_binary = lambda *arguments: (*_load(*arguments), 0)
        driver.NPUUtils.get_so_path = lambda self: __file__
        active["get_runtime"] = lambda *_: (SimpleNamespace(create_launcher=_create_launcher), __file__)
    else:  # The 3.2 line generates a launcher's C++, and imports `launch` from what that builds.
        utils.load_kernel_binary = _load
        active["make_npu_launcher_stub"] = lambda *_: __file__
