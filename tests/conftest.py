"""Tests run on the NPU or GPU if there is one. Otherwise the kernels run in Triton's interpreter."""

import os
import sys
from dataclasses import replace

import pytest
import torch

from tests import standin_torch_npu
from tests.support import DEVICE, Runner
from triton_qsa.kernels.config import default_config

if DEVICE.type == "cpu":
    os.environ["TRITON_INTERPRET"] = "1"
    os.environ["OMP_NUM_THREADS"] = "1"  # For the workers, whose products are small.


@pytest.fixture(autouse=True)
def clean_slate(monkeypatch, tmp_path):
    """No decision, setting or record carries over from the machine or from another test."""
    from triton_qsa import dispatch, proof

    monkeypatch.delenv(dispatch.VARIABLE, raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for cached in (dispatch._decide, dispatch._log_once, proof._stack):
        cached.cache_clear()
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def poisoned_scratch(monkeypatch):
    """Unwritten memory holds NaN, or an index far outside anything."""
    new_empty = torch.Tensor.new_empty

    def poisoned(self, *args, **kwargs):
        x = new_empty(self, *args, **kwargs)
        return x.fill_(torch.nan if x.is_floating_point() else 2**31 - 9) if type(x) is torch.Tensor else x

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)


@pytest.fixture(autouse=True)
def memory(monkeypatch):
    """In the interpreter, every test also checks each address that the kernels form."""
    if DEVICE.type != "cpu":
        return None
    from tests.standin_memory import WatchedMemory

    return WatchedMemory(monkeypatch)


@pytest.fixture
def cann_calls(monkeypatch):
    """Puts the stand-in in torch_npu's place, and lists the calls that it gets."""
    module = standin_torch_npu.make()
    monkeypatch.setitem(sys.modules, "torch_npu", module)
    return module.calls


@pytest.fixture
def configure(monkeypatch):
    """Changes fields of the Triton backend's configuration. Tests start from Ascend's, on any device."""

    def change(**fields):
        config = lambda group, _: replace(default_config(group, "npu"), **fields)  # noqa: E731
        monkeypatch.setattr("triton_qsa.backends.triton.default_config", config)

    change()
    return change


@pytest.fixture
def cores(monkeypatch):
    """Sets how many cores the launchers see. That decides the size of small tiles, and whether unions are split."""
    return lambda count: monkeypatch.setattr("triton_qsa.kernels.target.cores", lambda _: count)


@pytest.fixture
def triton_run(configure, cores):
    cores(2)
    return Runner("triton")


@pytest.fixture(params=["triton", "triton fused", "triton rows", "cann", "torch"])
def run(request, triton_run, configure):
    """Each backend, and the Triton backend again with a GPU's tile kernel, and with its row path alone."""
    if request.param == "triton fused":
        if DEVICE.type == "npu":
            pytest.skip("the fused kernel doesn't fit Ascend's memories")
        configure(staged=False, segment=128)
        return Runner("triton", fused=True)
    if request.param == "triton rows":
        configure(queries=0)
        return Runner("triton", only_rows=True)
    if request.param == "cann" and DEVICE.type != "npu":
        request.getfixturevalue("cann_calls")
    return Runner(request.param)
