"""What we ask torch-npu, and what dispatch makes of the answers."""

import subprocess
import sys

import pytest
import torch
from torch_npu._C import CUBE_CORES
from triton.backends import backends

import triton_qsa
from tests.npu.inside.calls import ATTENTION, FIRST, SECOND, batch, every_op, index_inputs
from tests.support import Runner, restart
from triton_qsa.bench.attention import AttentionInputs
from triton_qsa.core import machine
from triton_qsa.dispatch import lookup
from triton_qsa.dispatch.journal import PROOF, Journal
from triton_qsa.dispatch.table import Result


def decision(device=FIRST, **options):
    return triton_qsa.explain(*batch(device).as_slots(), **options)


def python(code):
    return subprocess.check_output([sys.executable, "-c", code], text=True)


def test_a_worker_finds_the_npu_when_torch_has_not_loaded_torch_npu(runtime):
    code = "import sys; from triton_qsa.autotune import tasks; print('torch_npu' in sys.modules, tasks.cores())"
    assert python(code) == f"False {CUBE_CORES[runtime.soc]}\n"


@pytest.mark.skipif("nvidia" not in backends, reason="the 3.2 line has one driver")
def test_the_kernels_decline_when_transfer_to_npu_gives_triton_a_second_driver():
    code = """
import torch, torch_npu, triton_qsa
torch.cuda.is_available = torch.npu.is_available
q = torch.zeros(1, 1, 64, dtype=torch.bfloat16, device="npu")
print(triton_qsa.explain(q, q, q, q[0].int()).reasons["triton"])
"""
    assert "2 active drivers" in python(code)


def test_the_stack_is_the_current_devices(runtime):
    torch.npu.set_device(1)
    runtime.soc, runtime.cann = "Ascend910_9382", "9.1.0"
    assert machine.default_device() == SECOND
    stack = machine.stack(SECOND)
    assert (stack.device, stack.cann, stack.device_type) == ("Ascend910_9382", "9.1.0", "npu")


@pytest.mark.parametrize(
    "soc",
    [f"Ascend910B{model}" for model in ("1", "2", "2C", "3", "4", "4-1")]
    + [f"Ascend910_93{model}" for model in (62, 72, 81, 82, 91, 92)],
)
def test_each_910b_and_910c_that_torch_npu_knows_has_the_kernels_and_a_table(runtime, soc):
    runtime.soc = soc
    assert decision(backend="triton").backend == "triton"
    assert lookup.shipped_path(machine.stack(FIRST)).exists()


@pytest.mark.parametrize("soc", ["Ascend910A", "Ascend910B", "Ascend910ProB", "Ascend310P3", "Ascend310B4"])
def test_the_kernels_decline_older_chips(runtime, soc):
    runtime.soc = soc
    with pytest.raises(RuntimeError, match=f"this is an {soc}"):
        decision(backend="triton")


def test_the_kernels_decline_a_strided_last_dimension():
    q, k, v, slots = batch().as_slots()
    with pytest.raises(RuntimeError, match="last dimension is strided"):
        triton_qsa.explain(q[..., :1].expand_as(q), k[..., :1].expand_as(k), v, slots, backend="triton")


def test_capture_is_that_of_the_tensors_device(runtime):
    inputs = batch(SECOND).as_slots()
    assert triton_qsa.explain(*inputs).backend == "cann"
    runtime.capturing.add(runtime.streams[1])
    assert triton_qsa.explain(*inputs).backend == "torch"
    assert (machine.capturing(FIRST), torch.npu.current_device()) == (False, 0)


def test_auto_takes_the_kernels_only_with_a_pass_on_this_cann(runtime):
    assert decision().backend == "cann"
    Journal(FIRST, lookup.user_folder()).add(ATTENTION, PROOF, Result.of(ATTENTION.default_config("npu")))
    for runtime.cann, expected in ("9.3.0", "triton"), ("9.1.0", "cann"):
        restart()
        assert decision().backend == expected


def test_cann_declines_tensors_on_the_host():
    with pytest.raises(RuntimeError, match="it needs an NPU, and the tensors are on cpu"):
        decision("cpu", backend="cann")


@pytest.mark.parametrize("backend", ["cann", "torch"])
def test_attention_uses_only_operators_that_an_npu_has(backend):
    outputs = Runner(backend).both(batch(SECOND), path=None)
    lses = [out.new_zeros(out.shape[:2], dtype=torch.float32) for out in outputs]
    assert AttentionInputs(batch(SECOND)).mismatch(triton_qsa.merge_attention(outputs, lses)[:1]) is None


@pytest.mark.parametrize("paged", [False, True])
def test_the_indexer_uses_only_operators_that_an_npu_has(paged):
    inputs = index_inputs(SECOND, paged=paged)
    assert inputs.mismatch([inputs.call("torch")()]) is None


def test_the_torch_backend_can_be_captured_and_validation_can_not(runtime):
    calls, inputs = every_op(FIRST, backend="torch"), batch().as_slots()
    triton_qsa.sparse_attention(*inputs, validate=True)
    runtime.capturing.add(runtime.streams[0])
    calls()
    with pytest.raises(RuntimeError, match="synchronizes a stream that is being captured"):
        triton_qsa.sparse_attention(*inputs, validate=True)
