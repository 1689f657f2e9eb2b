"""What this machine has: devices, libraries and their versions."""

import os
from contextlib import suppress
from importlib import import_module, metadata

import torch

from triton_qsa import __version__


def interpreting() -> bool:
    """Whether Triton runs kernels in its interpreter."""
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def import_problem(module: str) -> str | None:
    """Why a module can't be imported, or None if it can."""
    try:
        import_module(module)
    except (ImportError, OSError, RuntimeError) as error:  # torch_npu without CANN fails to load its libraries.
        return f"{module} can't be imported: {error}"
    return None


def default_device() -> torch.device:
    """The current NPU or GPU, or else the CPU. Importing torch registers an installed torch_npu."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or accelerator.type not in ("npu", "cuda"):
        return torch.device("cpu")
    return torch.device(accelerator.type, torch.accelerator.current_device_index())


def device_name(device: torch.device) -> str:
    return "CPU" if device.type == "cpu" else str(torch.get_device_module(device).get_device_name(device))


def shared_memory_kib(gpu: torch.device) -> int:
    return int(torch.get_device_module(gpu).get_device_properties(gpu).shared_memory_per_block_optin) // 1024


def capturing(device: torch.device) -> bool:
    """Whether an NPU graph is being captured, which rules out a sync with the host."""
    return device.type == "npu" and bool(torch.get_device_module("npu").is_current_stream_capturing())


def versions(device: torch.device) -> dict[str, str]:
    """The versions that decide what code runs on a device, for those that are installed."""
    found = {"triton-qsa": __version__}
    for name in ("torch", "torch-npu", "triton", "triton-ascend"):
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    if device.type == "npu":
        found["CANN"] = import_module("torch_npu.npu.utils").get_cann_version()
    return found
