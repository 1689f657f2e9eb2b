"""Tests run on the NPU or GPU if there is one. Otherwise the kernels run in Triton's interpreter."""

import os
import sys

import pytest
import torch
from msgspec.structs import replace

from tests import standin_torch_npu
from tests.standin_npu import InlineWorker, StandinNpu
from tests.support import DEVICE, Runner, restart
from triton_qsa import dispatch
from triton_qsa.backends import triton as triton_backend
from triton_qsa.bench.measure import poisoned_memory
from triton_qsa.kernels.config import default_config
from triton_qsa.tuning import lookup

if DEVICE.type == "cpu":
    os.environ["TRITON_INTERPRET"] = "1"
    os.environ["OMP_NUM_THREADS"] = "1"  # For the workers, whose products are small.


@pytest.fixture(autouse=True)
def clean_slate(monkeypatch, tmp_path):
    """No decision, setting or record carries over from the machine or from another test."""
    for variable in (dispatch.VARIABLE, lookup.VARIABLE):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    restart()
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def poisoned_scratch():
    with poisoned_memory():
        yield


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
def inline_workers(monkeypatch):
    monkeypatch.setattr("triton_qsa.tuning.rig.Worker", InlineWorker)


@pytest.fixture
def npu(monkeypatch, inline_workers):
    """This process stands for a machine with an NPU."""
    if DEVICE.type != "cpu":
        pytest.skip("the stand-in needs Triton's interpreter")
    return StandinNpu().install(monkeypatch)


@pytest.fixture
def configure(monkeypatch):
    """Changes fields of the Triton backend's configuration. Tests start from Ascend's, on any device."""

    real_run = triton_backend.run

    def change(**fields):
        def run(problem, _):
            group = problem.q.shape[1] // problem.k_cache.shape[2]
            return real_run(problem, replace(default_config(group, "npu"), **fields))

        monkeypatch.setattr(triton_backend, "run", run)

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
