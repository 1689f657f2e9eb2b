"""The commands, the benchmark's peers and a worker's tasks."""

import json
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from tests.npu.inside.calls import ATTENTION, INDEXER, SECOND, batch
from triton_qsa import sparse_attention
from triton_qsa.autotune import tasks
from triton_qsa.autotune.trials import Trial
from triton_qsa.bench.attention import AttentionInputs
from triton_qsa.bench.catalogue import Request
from triton_qsa.bench.contenders import contenders
from triton_qsa.bench.measure import measure
from triton_qsa.cli import main
from triton_qsa.core import peers


@pytest.fixture
def sgl_kernel_npu(monkeypatch):
    """A stand-in. The real functions take dimension 256 only, and say so when they are called."""

    def qsa_sparse_attention(q, k, v, slots, softmax_scale=None):
        if q.shape[2] != 256:
            raise ValueError("q must have dimension 256")
        return sparse_attention(q, k, v, slots, softmax_scale, backend="torch")

    def qsa_prefill(q, k, v, blocks, request_table, request_row, length, base, scale=1 / 16):
        raise ValueError("blocks must be [R, 512]")

    module = SimpleNamespace(qsa_sparse_attention=qsa_sparse_attention, qsa_prefill=qsa_prefill)
    monkeypatch.setitem(sys.modules, "sgl_kernel_npu.operators.attention", module)


def test_info_names_the_chip_and_cann(runtime, capsys):
    assert main(["info"]) == 0
    printed = capsys.readouterr().out
    assert all(text in printed for text in (runtime.soc, "CANN 9.3.0", "triton available", "cann   available"))


def test_check_stops_if_canns_version_is_unknown(runtime):
    runtime.cann = ""
    with pytest.raises(SystemExit, match="can't tell CANN's version"):
        main(["check"])


def test_bench_times_each_contender_and_the_plan(results, sgl_kernel_npu, tmp_path, monkeypatch):
    monkeypatch.setattr("triton_qsa.cli.bench.dispatch_overhead_us", lambda _: 1)
    np.savez(tmp_path / "own.npz", ctx64_blocks=[[3, 1], [0, 3]], ctx64_positions=[62, 63])
    files = "--selections", str(tmp_path / "own.npz"), "--json", str(tmp_path / "out.json")
    assert main(["bench", "--heads", "6,1", "--indexer", "4,64", "--runs", "1", *files]) == 0
    records = {record["contender"]: record for record in json.loads((tmp_path / "out.json").read_text())["records"]}
    skipped = {name for name, record in records.items() if "skipped" in record}
    absent = {"SGLang indexer", "CANN GBSA", peers.SGL_FLASH_NEXT, *peers.OF_VLLM}
    assert skipped == {"sgl_kernel_npu qsa_prefill", *absent}
    assert {*records} == {*contenders("attention", "npu"), *contenders("indexer", "npu")}
    assert "planning_us" in records["triton block op"]


def test_a_measurement_waits_for_its_inputs_device_and_counts_its_memory(runtime):
    inputs = AttentionInputs(batch(SECOND))
    runtime.synchronized.clear()
    record = measure(contenders("attention", "npu")["packed CANN"](inputs), inputs, runs=1)
    assert (set(runtime.synchronized), record["peak_mib"] > 0) == ({1}, True)


def test_a_peer_that_refuses_the_inputs_when_called_is_absent_and_not_at_fault(sgl_kernel_npu):
    """A fault would count against it for every workload of the shape."""
    for dim, takes in (64, False), (256, True):
        trial = Trial("small", replace(ATTENTION, dim=dim), (Request(100, 4),), 8, "slots")
        assert (tasks.run(trial, "sgl_kernel_npu attention", None) is not None) == takes


def test_qsa_prefill_is_skipped_on_a_950(runtime, sgl_kernel_npu):
    """There it would raise an AttributeError, and be listed as a failure."""
    runtime.soc = "Ascend950PR_9579"
    with pytest.raises(ValueError, match="isn't built for the Ascend 950"):
        contenders("attention", "npu")["sgl_kernel_npu qsa_prefill"](AttentionInputs(batch()))


@pytest.mark.parametrize(("shape", "selection"), [(ATTENTION, "blocks"), (ATTENTION, "scattered"), (INDEXER, "paged")])
def test_a_worker_checks_and_times_a_candidate_on_the_current_device(runtime, results, shape, selection):
    torch.npu.set_device(1)
    outcome = tasks.run(Trial("small", shape, (Request(2500, 70),), 512, selection), shape.default_config("npu"), 0)
    assert (outcome.fault, outcome.us > 0) == (None, True)
    assert {launch.device for launch in runtime.launches} == {1}
