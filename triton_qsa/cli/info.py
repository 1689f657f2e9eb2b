"""`triton-qsa info`: the device, the versions, and which backends are available or why not."""

from argparse import Namespace

import torch

from triton_qsa import dispatch, machine
from triton_qsa.problem import Case


def typical_case(device: torch.device) -> Case:
    return Case(device, 24, 2, 256, 2051, 65_536, True, False)


def unavailable(device: torch.device) -> dict[str, str | None]:
    """For each backend, why this machine can't run it, or None."""
    return {name: backend.decline(typical_case(device)) for name, backend in dispatch.BACKENDS.items()}


def print_stack(device: torch.device) -> None:
    print(f"Device:   {machine.device_name(device)}")
    print("Versions:", ", ".join(f"{name} {version}" for name, version in machine.versions(device).items()))


def run(options: Namespace) -> int:
    device = machine.default_device()
    print_stack(device)
    states = {name: f"not available: {why}" if why else "available" for name, why in unavailable(device).items()}
    if device.type == "cpu" and not machine.import_problem("triton"):
        states["triton"] = "available in Triton's interpreter only (TRITON_INTERPRET=1)"
    print("Backends:")
    for name, state in states.items():
        print(f"  {name:7}{state}")
    try:
        print('"auto" at (24,2) heads:', dispatch.decide(typical_case(device), "auto"))
    except RuntimeError as error:
        raise SystemExit(f"triton-qsa: {error}") from None
    return 0
