"""Which of Huawei's compilers this environment has, and how to run it as far as it goes without CANN.

A compiler has two parts. triton-ascend's front end turns Triton into linalg, and AscendNPU-IR schedules that for the
cores. triton-ascend 3.6 ships its own AscendNPU-IR. The 3.2 line uses CANN's, which PyPI has as `ascendnpu-ir`.

triton-ascend 3.2.1 and 3.2.2 aren't on PyPI. A *hybrid* stands in for them: 3.6's front end, which like theirs can
address both vector cores, with `ascendnpu-ir` in place of its own second part.
"""

import hashlib
import os
import platform
import subprocess
import tempfile
from collections.abc import Sequence
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from triton_qsa.core.files import lock, replace_file
from triton_qsa.core.machine import is_3_2
from tune.inspect_ir import FAILED

PRINT_SCHEDULE = "--mlir-print-ir-before=convert-hivm-to-std"
KEPT = Path(__file__).parents[1] / "build" / "lowered"  # A kernel can take 20 s.

# For each AscendNPU-IR, the CANN that has it and the triton-ascend that comes with that CANN.
RELEASES = {"1.1.0": ("9.0.0", "3.2.1"), "1.2.0": ("9.1.0", "3.2.2"), None: ("9.3.0", "3.6.0.post4")}

_ONLY_OF_3_6 = ("--enable-optimized-metaop", "--link-aicore-bitcode", "--enable-auto-blockify-loop")
_PLACEHOLDER_TOOL = """#!/bin/sh
[ "$1" = -print-targets ] && echo hiipu64  # Triton's driver is active if bisheng lists this target.
case "$1" in *.ll) { echo "; $*"; cat "$1"; } > "$1.kept" ;; esac  # A core's code, after the options that came with it.
while [ $# -gt 0 ]; do
    if [ "$1" = -o ]; then case "$2" in *.so) ;; *) echo placeholder > "$2" ;; esac; fi
    shift
done
"""


def kept_path(*inputs: object) -> Path:
    """The file or folder in which to keep what is made from these."""
    return KEPT / hashlib.sha256(repr(inputs).encode()).hexdigest()[:32]


def compiles(command: Sequence[Any]) -> bool:
    """Whether a command of Triton's has AscendNPU-IR compile a kernel. It is: program, source, options, -o, output."""
    return str(command[0]).endswith("bishengir-compile") and "-o" in command and PRINT_SCHEDULE not in command


class Lowered(NamedTuple):
    log: str  # All that AscendNPU-IR prints, which Triton would swallow. It includes the scheduled IR.
    streams: tuple[str, ...] = ()  # The LLVM IR that `bisheng` gets for each kind of core. The 3.2 line ends sooner.


class Compiler(NamedTuple):
    front_end: str  # The version of triton-ascend.
    npu_ir: str | None  # The version of ascendnpu-ir, or None for the front end's own.

    @property
    def hybrid(self) -> bool:
        return is_3_2(RELEASES[self.npu_ir][1]) and not is_3_2(self.front_end)

    @property
    def triton(self) -> str:
        """The triton-ascend that this is, or stands in for."""
        return RELEASES[self.npu_ir][1] if self.hybrid else self.front_end

    def __str__(self) -> str:
        parts = f"triton-ascend {self.front_end}" + (f" with ascendnpu-ir {self.npu_ir}" if self.npu_ir else "")
        return f"{parts}, standing in for triton-ascend {self.triton}" if self.hybrid else parts

    def toolkit(self, root: Path) -> dict[str, str]:
        """The environment of a CANN toolkit whose closed tools write placeholders."""
        info = root / f"{platform.machine()}-linux" / "ascend_toolkit_install.info"
        tools = root / "bin"
        for folder in (info.parent, tools):
            folder.mkdir()
        info.write_text(f"version={RELEASES[self.npu_ir][0]}\n")  # Triton chooses compiler options by it.
        for name in ("bisheng", "ld.lld", "hivmc"):
            (tools / name).write_text(_PLACEHOLDER_TOOL)
            (tools / name).chmod(0o755)
        path = os.pathsep.join([str(tools), str(self.programs), os.environ["PATH"]])
        return {"ASCEND_HOME_PATH": str(root), "BISHENG_INSTALL_PATH": str(tools), "PATH": path}

    @property
    def programs(self) -> Path:
        """The folder of AscendNPU-IR's programs."""
        package, folder = (
            ("ascendnpu-ir", "ascendnpuir/bin")
            if self.npu_ir
            else ("triton-ascend", "triton/backends/ascend/bishengir/bin")
        )
        return Path(str(metadata.distribution(package).locate_file(folder)))

    def lower(self, linalg: str, options: list[str]) -> Lowered:
        """It needs the `toolkit` in the environment."""
        options = [option for option in options if not (self.hybrid and option.startswith(_ONLY_OF_3_6))]
        kept = kept_path(self, options, linalg)
        with lock(kept), tempfile.TemporaryDirectory() as folder:  # The compiler drops files where it runs.
            if kept.exists():
                return msgspec.json.decode(kept.read_bytes(), type=Lowered)
            Path(folder, "kernel.ttadapter.mlir").write_text(linalg)
            command = [str(self.programs / "bishengir-compile"), "kernel.ttadapter.mlir", *options, PRINT_SCHEDULE]
            result = subprocess.run([*command, "-o", f"{folder}/kernel"], cwd=folder, capture_output=True, text=True)
            log = result.stdout + result.stderr
            if result.returncode:
                return Lowered(f"{log}\n{FAILED} {result.returncode}")
            lowered = Lowered(log, tuple(path.read_text() for path in Path(folder).glob("*.ll.kept")))
            replace_file(kept, msgspec.json.encode(lowered))
            return lowered


@cache
def installed() -> Compiler:
    separate = next(iter(metadata.distributions(name="ascendnpu-ir")), None)
    return Compiler(metadata.version("triton-ascend"), separate.version if separate else None)
