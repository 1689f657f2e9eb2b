"""Runs Python on a stand-in for a machine with NPUs: `python -m tests.npu.run -m pytest tests/npu/inside`."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tune.compiler import installed

HERE = Path(__file__).parent


def run(*arguments, **options):
    with tempfile.TemporaryDirectory() as folder:
        environment = installed().toolkit(Path(folder)) | {
            "STANDIN_TOOLKIT": folder,
            "PYTHONPATH": os.pathsep.join([str(HERE.parent / "standins" / "npu_runtime"), str(HERE.parents[1])]),
            "TRITON_CACHE_DIR": str(Path(folder, "cache")),  # A real run must never find the placeholders.
            "XDG_CACHE_HOME": folder,  # Nor a pass.
            "TRITON_INTERPRET": "0",
        }
        return subprocess.run([sys.executable, *arguments], env=os.environ | environment, **options)


if __name__ == "__main__":
    sys.exit(run(*sys.argv[1:]).returncode)
