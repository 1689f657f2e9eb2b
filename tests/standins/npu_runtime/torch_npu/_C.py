"""The state of the stand-in's runtime, and the one function that triton-ascend imports from torch-npu's extension."""

import os
from dataclasses import dataclass, field
from typing import NamedTuple

CUBE_CORES = {"Ascend910B4": 20, "Ascend910_9362": 20, "Ascend950PR_9579": 28}


class Stream(NamedTuple):
    device: int
    number: int = 0

    @property
    def handle(self):
        return 1000 * (self.device + 1) + self.number


@dataclass
class State:
    soc: str = os.environ.get("STANDIN_SOC", "Ascend910B4")  # Triton's launcher has more rules there than on a 910C.
    cann: str = "9.3.0"
    device: int = 0
    streams: list = field(default_factory=lambda: [Stream(0), Stream(1)])  # Each device's current one.
    capturing: set = field(default_factory=set)  # Of streams.
    synchronized: list = field(default_factory=list)  # Of devices.
    allocated: list = field(default_factory=lambda: [0, 0])  # Bytes. Nothing is ever freed.
    compiled: list = field(default_factory=list)
    loaded: list = field(default_factory=list)
    launches: list = field(default_factory=list)


state = State()


def wait(device, cause):
    """The host waits for a device."""
    if state.streams[device] in state.capturing:
        raise RuntimeError(f"{cause} synchronizes a stream that is being captured")
    state.synchronized.append(device)


def _npu_getCurrentRawStream(device):
    return state.streams[device].handle
