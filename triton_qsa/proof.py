"""The record that the kernels have passed `triton-qsa check` on a device and software stack.

A kernel that hangs or faults inside a server can't be caught, so on an NPU "auto" waits for this record.
"""

import hashlib
import json
from functools import cache
from pathlib import Path

import torch
from platformdirs import user_cache_path

from triton_qsa import machine


@cache
def _stack(device: torch.device) -> str:
    sources = sorted((Path(__file__).parent / "kernels").glob("*.py"))
    kernels = hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()
    return json.dumps({"device": machine.device_name(device), **machine.versions(device), "kernels": kernels})


def path(device: torch.device) -> Path:
    return (
        user_cache_path("triton_qsa") / "checked" / f"{hashlib.sha256(_stack(device).encode()).hexdigest()[:16]}.json"
    )


def exists(device: torch.device) -> bool:
    return path(device).exists()


def record(device: torch.device, passed: bool) -> None:
    """Records a pass, or withdraws an earlier one."""
    if passed:
        path(device).parent.mkdir(parents=True, exist_ok=True)
        path(device).write_text(_stack(device))
    else:
        path(device).unlink(missing_ok=True)
