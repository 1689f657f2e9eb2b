"""Runs Python on a stand-in for a machine with NPUs: `python -m tests.npu.run -m pytest tests/npu/inside`."""

import os
import platform
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent


def run(*arguments, **options):
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        info = root / f"{platform.machine()}-linux" / "ascend_toolkit_install.info"
        info.parent.mkdir()
        info.write_text("version=9.0.0\n")
        for tool in ("bisheng", "bishengir-compile"):  # The driver is active if the first lists this target.
            (root / tool).write_text("#!/bin/sh\necho hiipu64 limit-auto-multi-buffer-buffer\n")
            (root / tool).chmod(0o755)
        environment = {
            "STANDIN_TOOLKIT": folder,
            "ASCEND_HOME_PATH": folder,
            "PATH": os.pathsep.join([folder, os.environ["PATH"]]),
            "PYTHONPATH": os.pathsep.join([str(HERE.parent / "standins" / "npu_runtime"), str(HERE.parents[1])]),
            "TRITON_CACHE_DIR": str(root / "cache"),  # A real run must never find the placeholders.
            "XDG_CACHE_HOME": folder,  # Nor a pass.
            "TRITON_INTERPRET": "0",
        }
        return subprocess.run([sys.executable, *arguments], env=os.environ | environment, **options)


if __name__ == "__main__":
    sys.exit(run(*sys.argv[1:]).returncode)
