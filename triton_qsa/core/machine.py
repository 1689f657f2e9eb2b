"""What this machine has: devices, libraries and their versions."""

import os
from contextlib import suppress
from functools import cache
from importlib import import_module, metadata
from typing import NamedTuple

import torch

from triton_qsa.core import __version__

CPU = "CPU"
INTERPRETER = "interpreter"  # Stands for the device, whichever it is, when Triton's interpreter runs the kernels.

# How their names start. A bare "Ascend910B" is of the first generation, whose cores are of one kind.
SOCS_910 = ("Ascend910B1", "Ascend910B2", "Ascend910B3", "Ascend910B4", "Ascend910_93")
SOCS_950 = ("Ascend950",)


class Stack(NamedTuple):
    """What a tuning table is made for."""

    device: str
    cann: str | None  # None off Ascend.
    triton: str

    @property
    def device_type(self) -> str:
        return "npu" if self.device.startswith("Ascend") else "cpu" if self.device in (CPU, INTERPRETER) else "cuda"

    def __str__(self) -> str:
        return f"{self.device} with {'' if self.cann is None else f'CANN {self.cann} and '}Triton {self.triton}"


def is_3_2(triton: str) -> bool:
    """Whether a version of triton-ascend is of the line that uses CANN's own AscendNPU-IR, 1.1 or 1.2."""
    return triton.startswith("3.2.")


@cache
def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def interpreting() -> bool:
    """Whether Triton runs kernels in its interpreter."""
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def import_problem(module: str) -> str | None:
    """Why a module can't be imported, or None if it can."""
    try:
        import_module(module)
    except Exception as error:  # torch_npu loads CANN's libraries, and triton-ascend's driver runs a C++ compiler.
        return f"{module} can't be imported: {error}"
    return None


def default_device() -> torch.device:
    """The current NPU or GPU, or else the CPU."""
    # Torch leaves it out under TORCH_DEVICE_BACKEND_AUTOLOAD=0, which a parent that imported it before torch passes on.
    import_problem("torch_npu")
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or accelerator.type not in ("npu", "cuda"):
        return torch.device("cpu")
    return torch.device(accelerator.type, torch.accelerator.current_device_index())


def device_name(device: torch.device) -> str:
    return CPU if device.type not in ("npu", "cuda") else str(torch.get_device_module(device).get_device_name(device))


def shared_memory_kib(gpu: torch.device) -> int:
    return int(torch.get_device_module(gpu).get_device_properties(gpu).shared_memory_per_block_optin) // 1024


def capturing(device: torch.device) -> bool:
    """Whether a graph is being captured, which rules out a sync with the host."""
    if (kind := device.type) not in ("npu", "cuda"):
        return False
    module = torch.get_device_module(kind)
    if module.current_device() == device.index:
        return bool(module.is_current_stream_capturing())
    with module.device(device):  # It answers for the current device.
        return bool(module.is_current_stream_capturing())


def versions(device: torch.device) -> dict[str, str]:
    """The versions that decide what code runs on a device, for those that are installed."""
    found = {"triton-qsa": __version__}
    for name in ("torch", "torch-npu", "triton", "triton-ascend"):
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    if device.type == "npu":
        found["CANN"] = import_module("torch_npu.npu.utils").get_cann_version()
    return found


@cache
def stack(device: torch.device) -> Stack:
    found = versions(device)
    triton = found.get("triton-ascend") or found.get("triton", "unknown")
    return Stack(INTERPRETER, None, triton) if interpreting() else Stack(device_name(device), found.get("CANN"), triton)
