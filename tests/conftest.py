"""Tests run on the NPU or GPU if there is one. Otherwise the kernels run in Triton's interpreter.

With `--soc`, they run as Huawei's compiler lowers them for that SoC, on a stand-in.
"""

import gc
import os
import signal
import sys

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings
from msgspec.structs import replace

from tests.standins import cann_9_3, cann_op
from tests.standins.npu_machine import InlineWorker, StandinNpu
from tests.support import DEVICE, Runner, change, restart
from triton_qsa.backends import BACKENDS
from triton_qsa.backends import triton as triton_backend
from triton_qsa.backends.torch import TorchConfig
from triton_qsa.bench.measure import poison
from triton_qsa.core.attention.config import default_config
from triton_qsa.core.backward.op import BackwardShape
from triton_qsa.core.indexer.op import IndexerShape
from triton_qsa.dispatch import choice, lookup
from tune.processes import YOUNG_OBJECTS

_SLOW_CASES = {"deadline": None, "suppress_health_check": list(HealthCheck), "phases": [Phase.generate, Phase.shrink]}
settings.register_profile("quick", max_examples=10, derandomize=True, **_SLOW_CASES)
settings.register_profile("campaign", max_examples=600, print_blob=True, **_SLOW_CASES)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--soc", help="run the kernels' linalg for this Ascend SoC, and not the interpreter")


def pytest_configure(config):
    gc.set_threshold(YOUNG_OBJECTS)
    if config.option.soc:
        from tests.standins.linalg.plugin import Lowered

        config.pluginmanager.register(Lowered(config))
    elif DEVICE.type == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"
        from tests import interpreter_cache

        interpreter_cache.install()
    if DEVICE.type == "cpu":
        os.environ["OMP_NUM_THREADS"] = "1"  # For the workers, whose products are small.


def pytest_itemcollected(item):
    """The interpreter is slow, so only the sweep has it run these. With `--soc`, CI runs random calls of both paths."""
    interpreted = DEVICE.type == "cpu" and not item.config.option.soc
    others = any(item.get_closest_marker(mark) for mark in ("not_ascend", "no_kernel"))
    if interpreted and not others and (item.path.parent.name == "properties" or "[triton rows" in item.name):
        item.add_marker("sweep")


def pytest_runtest_setup(item):
    soc = item.config.option.soc
    for mark, lacking, reason in (
        ("interpreter", soc or DEVICE.type != "cpu", "it needs Triton's interpreter"),
        ("not_ascend", soc or DEVICE.type == "npu", "Ascend never runs this kernel"),
        ("no_kernel", soc, "--soc changes nothing for it"),
    ):
        if lacking and item.get_closest_marker(mark):
            pytest.skip(reason)


@pytest.fixture(autouse=True)
def clean_slate(monkeypatch, tmp_path):
    """No decision, setting or record carries over from the machine or from another test."""
    for variable in (choice.VARIABLE, lookup.VARIABLE):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    restart()
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def poisoned_workspace(monkeypatch):
    new_empty = torch.Tensor.new_empty
    monkeypatch.setattr(torch.Tensor, "new_empty", lambda *args, **options: poison(new_empty(*args, **options)))


@pytest.fixture(autouse=True)
def memory(monkeypatch, pytestconfig):
    """In the interpreter, every test also checks each address that the kernels form."""
    if DEVICE.type != "cpu" or pytestconfig.option.soc:
        return None
    from tests.standins.memory import WatchedMemory

    return WatchedMemory(monkeypatch)


@pytest.fixture
def interruptible():
    """Ctrl-C works here and in child processes. A background job would ignore it."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.fixture
def cann_calls(monkeypatch):
    """Puts the stand-in in torch_npu's place, and lists the calls that it gets."""
    module = cann_op.make()
    monkeypatch.setitem(sys.modules, "torch_npu", module)
    return module.calls


@pytest.fixture
def gbsa_calls(monkeypatch):
    """Puts stand-ins in the place of CANN 9.3's ops, and lists the calls that they get."""
    return cann_9_3.install(monkeypatch)


@pytest.fixture
def inline_workers(monkeypatch):
    monkeypatch.setattr("triton_qsa.autotune.runner.Worker", InlineWorker)


@pytest.fixture
def npu(monkeypatch, inline_workers):
    """This process stands for a machine with an NPU."""
    if DEVICE.type != "cpu":
        pytest.skip("the stand-in needs Triton's interpreter")
    return StandinNpu().install(monkeypatch)


@pytest.fixture
def configure(monkeypatch):
    """Changes fields of the Triton backend's configuration. Tests start from Ascend's, on any device."""

    def apply(**fields):
        def run(call, _):
            group = call.q.shape[1] // call.k_cache.shape[2]
            return triton_backend.attend(call, replace(default_config(group, "npu"), **fields))

        def run_backward(call, _):
            shape = BackwardShape(call.out.shape[1], call.forward.k_cache.shape[2])
            config = shape.default_config("npu" if fields.get("staged", True) else "cuda")
            return triton_backend.differentiate(call, replace(config, **fields))

        monkeypatch.setitem(BACKENDS["triton"].ops, "attention", run)
        monkeypatch.setitem(BACKENDS["triton"].ops, "backward", run_backward)

    apply()
    return apply


@pytest.fixture
def cores(monkeypatch):
    """Sets how many cores the launchers see. That decides the size of small tiles, and whether unions are split."""
    return lambda count: monkeypatch.setattr("triton_qsa.kernels.common.target.cores", lambda _: count)


@pytest.fixture
def triton_run(configure, cores):
    cores(2)
    return Runner("triton")


def _variant(name, *marks):
    return pytest.param(name, marks=[getattr(pytest.mark, mark) for mark in marks])


@pytest.fixture(
    params=["triton", _variant("triton summed", "not_ascend"), "triton split", _variant("torch", "no_kernel")]
)
def selector(request, cores, monkeypatch):
    """Each backend of the indexer. Segments and chunks are short, so that small inputs have several."""
    cores(40 if request.param == "triton split" else 2)
    change(monkeypatch, "torch", config=TorchConfig(2**17, 1000))
    config = IndexerShape(4, 1).default_config("cuda" if request.param == "triton summed" else "npu")
    with triton_backend.forcing(replace(config, segment=2048, step=64 if DEVICE.type == "cuda" else config.step)):
        yield request.param.split()[0]


@pytest.fixture(
    params=[
        *("triton", _variant("triton fused", "not_ascend"), "triton rows"),
        *(_variant("cann", "no_kernel"), _variant("torch", "no_kernel")),
    ]
)
def run(request, triton_run, configure):
    """Each backend, and the Triton backend again with a GPU's tile kernel, and with its row path alone."""
    if request.param == "triton fused":
        configure(staged=False, segment=128)
        return Runner("triton", fused=True)
    if request.param == "triton rows":
        configure(queries=0)
        return Runner("triton", only_rows=True)
    if request.param == "cann" and DEVICE.type != "npu":
        request.getfixturevalue("cann_calls")
    return Runner(request.param)


@pytest.fixture(params=["triton", _variant("triton fused", "not_ascend"), _variant("torch", "no_kernel")])
def train(request, triton_run, configure):
    """Each backend that has a backward pass, and the Triton backend again with a GPU's kernels."""
    if request.param == "triton fused":
        configure(staged=False, segment=128, max_share=1.0)
    return Runner(request.param.split()[0], fused=request.param == "triton fused")
