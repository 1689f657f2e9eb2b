import logging
from types import SimpleNamespace

import pytest
import torch

from tests.support import ON_CPU, batch, indices, tensors
from triton_qsa import dispatch, explain, machine, proof, sparse_attention
from triton_qsa.backends.triton import record_paths
from triton_qsa.cli import main
from triton_qsa.problem import Case

on_cpu = pytest.mark.skipif(not ON_CPU, reason="about a machine with no accelerator")


def case(device, **changes):
    return Case(device, 24, 2, 256, 2051, 65_536, True, False)._replace(**changes)


@pytest.fixture
def npu(monkeypatch, cann_calls):
    """A stand-in for an NPU's `torch.device`, which torch can't make without torch_npu."""
    stack = {"CANN": "9.0.0"}
    monkeypatch.setattr(machine, "device_name", lambda _: "Ascend910_9362")
    monkeypatch.setattr(machine, "versions", lambda _: stack)
    return type("StandinNpu", (SimpleNamespace,), {"__hash__": object.__hash__})(type="npu", stack=stack)


@on_cpu
def test_a_cpu_gets_torch_and_the_reasons():
    decision = explain(*batch((20, 2)).as_slots())
    assert (decision.backend, decision.source) == ("torch", "built-in default")
    assert "interpreter" in decision.reasons["triton"]
    assert "needs an NPU" in decision.reasons["cann"]
    assert str(decision).startswith("torch, with TorchConfig(")


def test_a_gpu_gets_triton_where_it_can_run(monkeypatch):
    monkeypatch.setattr(machine, "shared_memory_kib", lambda gpu: [227, 99][gpu.index])
    assert "this GPU has 99" in dispatch.decide(case(torch.device("cuda", 1)), "auto").reasons["triton"]
    decision = dispatch.decide(case(torch.device("cuda", 0)), "auto")
    assert (decision.backend, decision.config.queries, decision.reasons["torch"]) == (
        "triton",
        10,
        "triton comes first",
    )
    decision = dispatch.decide(case(torch.device("cuda", 0), dim=96), "auto")
    assert decision.backend == "torch"
    assert "the head dimension is 96" in decision.reasons["triton"]


def test_an_unchecked_npu_gets_cann_and_one_warning(npu, caplog):
    assert dispatch.decide(case(npu), "auto").backend == "cann"
    assert dispatch.decide(case(npu, capturing=True), "auto").backend == "torch"
    assert dispatch.decide(case(npu), "triton").backend == "triton"
    (warning,) = caplog.messages
    assert "triton-qsa check" in warning


def test_a_checked_npu_gets_triton(npu):
    proof.record(npu, passed=True)
    assert dispatch.decide(case(npu, capturing=True), "auto").backend == "triton"
    assert dispatch.decide(case(npu, dense_dim=False), "auto").backend == "cann"


def test_another_generation_of_npu_is_declined(npu, monkeypatch):
    monkeypatch.setattr(machine, "device_name", lambda _: "Ascend950PR_9579")
    with pytest.raises(RuntimeError, match="this is an Ascend950PR_9579"):
        dispatch.decide(case(npu), "triton")


def test_check_records_a_pass_on_an_npu_and_withdraws_it(npu, monkeypatch):
    monkeypatch.setattr(machine, "default_device", lambda: npu)
    monkeypatch.setattr(machine, "interpreting", lambda: False)
    for faulty, status, recorded in ("cann", 1, True), ("triton", 1, False), (None, 0, True):
        verdicts = [(name, "-", "-", "wrong" if name == faulty else None) for name in dispatch.BACKENDS]
        monkeypatch.setattr("triton_qsa.cli.check._run_trial", lambda *_, verdicts=verdicts: verdicts)
        assert (main(["check", "--full"]), proof.exists(npu)) == (status, recorded)


def test_a_pass_holds_for_one_stack_until_a_check_fails(npu):
    proof.record(npu, passed=True)
    for version, holds in ("9.1.0", False), ("9.0.0", True):
        npu.stack["CANN"] = version
        proof._stack.cache_clear()
        assert proof.exists(npu) == holds
    proof.record(npu, passed=False)
    assert not proof.exists(npu)


@pytest.mark.parametrize("value", ["triton", " Triton\r"])
def test_the_variable_sets_what_auto_means(monkeypatch, value):
    inputs = batch((20, 2)).as_slots()
    explain(*inputs)
    monkeypatch.setenv("TRITON_QSA_BACKEND", value)
    with record_paths() as paths:
        sparse_attention(*inputs)
        sparse_attention(*inputs, backend="torch")
    assert len(paths) == 1
    assert explain(*inputs).reasons["torch"] == "TRITON_QSA_BACKEND='triton' was asked for"


def test_a_bad_variable_is_named(monkeypatch):
    monkeypatch.setenv("TRITON_QSA_BACKEND", "fast")
    with pytest.raises(ValueError, match=r"TRITON_QSA_BACKEND must be one of .*, but is 'fast'"):
        explain(*batch((20, 2)).as_slots())


def test_a_named_backend_never_falls_back():
    with pytest.raises(RuntimeError, match="backend='triton' can't serve this call: the head dimension is 96"):
        sparse_attention(*tensors(1, 4, dim=96), indices([[0]]), backend="triton")


@on_cpu
def test_triton_on_a_cpu_names_the_interpreter(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET")
    with pytest.raises(RuntimeError, match="TRITON_INTERPRET=1"):
        sparse_attention(*batch((20, 2)).as_slots(), backend="triton")


def test_each_distinct_decision_is_logged_once(caplog):
    caplog.set_level(logging.INFO, "triton_qsa")
    for heads, rows, top_k in ((6, 1), 2, 4), ((6, 1), 3, 5), ((4, 2), 2, 4), ((6, 1), 2, 4):
        explain(*batch((20, rows), heads=heads, top_k=top_k).as_slots())
    assert [record.message[:5] for record in caplog.records if record.levelname == "INFO"] == ["(6,1)", "(4,2)"]


def test_a_decision_is_cached_across_row_counts():
    assert explain(*batch((20, 2)).as_slots()) is explain(*batch((20, 7)).as_slots())
