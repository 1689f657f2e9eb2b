"""A stand-in for `torch.npu`, with the real functions' parameters."""

from contextlib import contextmanager
from types import SimpleNamespace

import torch

from torch_npu._C import CUBE_CORES, state, wait


def index_of(device):
    if isinstance(device, int):
        return device
    device = torch.device(device or "npu")
    if device.type != "npu":
        raise ValueError(f"Expected a npu device, but got: {device}")
    return state.device if device.index is None else device.index


def is_available():
    return True


def device_count():
    return len(state.streams)


def current_device():
    return state.device


def set_device(device):
    state.device = index_of(device)


@contextmanager
def device(device):
    before, state.device = state.device, index_of(device)
    try:
        yield
    finally:
        state.device = before


def get_device_name(device_name=None):
    index_of(device_name)
    return state.soc


def get_device_properties(device_name=None):
    cubes = CUBE_CORES[get_device_name(device_name)]
    return SimpleNamespace(cube_core_num=cubes, vector_core_num=2 * cubes, multi_processor_count=2 * cubes)


def is_current_stream_capturing():
    """It asks the current device only."""
    return state.streams[state.device] in state.capturing


def synchronize(device=None):
    wait(index_of(device), "synchronize")


def memory_allocated(device=None):
    return state.allocated[index_of(device)]


max_memory_allocated = memory_allocated


def reset_peak_memory_stats(device=None):
    index_of(device)


def get_amp_supported_dtype():
    return [torch.float16, torch.bfloat16]


def manual_seed_all(seed):
    pass


def _is_in_bad_fork():
    return False
