"""`check`, `tune` and `bench` for the backward pass, on the stand-in for an NPU."""

import json

import pytest

from tests.support import DEVICE, Runner, batch, restart, wrap
from triton_qsa.autotune import trials
from triton_qsa.autotune.backward import Backward
from triton_qsa.backends import triton
from triton_qsa.bench.backward import BackwardInputs
from triton_qsa.cli import main
from triton_qsa.core import machine
from triton_qsa.dispatch import lookup, table

SHAPE = "--heads", "2,1", "--dim", "64", "--jobs", "1"


@pytest.fixture
def segments(npu, monkeypatch):
    """Lists the segment of each backward pass on our kernels. The shorter one is the faster."""
    seen = []

    def timed(real, call, config):
        seen.append((triton._forced.get() or config).segment)
        npu.now_us += seen[-1]
        return real(call, config)

    wrap(monkeypatch, "triton", "backward", timed)
    return seen


def test_only_those_who_ask_pay_for_it_and_auto_waits_for_its_pass(segments, monkeypatch, caplog):
    assert main(["check", *SHAPE]) == 0
    restart()
    Runner("auto").pack([5], heads=(2, 1))
    assert not segments
    assert "Run `triton-qsa check --backward --heads 2,1 --dim 64 --dtype bfloat16`" in caplog.text

    monkeypatch.delitem(trials.TINY_WORKLOADS, "tiny decode")
    monkeypatch.setattr("triton_qsa.autotune.tasks.TIMED_RUNS", 3)
    monkeypatch.setattr("triton_qsa.autotune.attention.Attention.axes", lambda *_: {})
    monkeypatch.setattr(Backward, "axes", lambda *_: {"segment": (256, 512)})
    assert main(["tune", "--backward", *SHAPE]) == 0
    entries = table.read(lookup.user_path(machine.stack(DEVICE), lookup.user_folder())).entries
    assert [e.winner.config.segment for e in entries if e.op == "block_sparse_attention_backward"] == [256]
    restart()
    segments.clear()
    Runner("auto").pack([5, 7], heads=(2, 1), top_k=16)
    assert segments == [256]


@pytest.mark.parametrize("rows", [10, 100])
@pytest.mark.parametrize("which", ["dq", "dk", "dv"])
def test_one_wrong_token_is_found(rows, which):
    inputs = BackwardInputs(batch((0, rows)))
    result = dict(zip(("dq", "dk", "dv"), inputs.call("torch", blocks=True)(), strict=True))
    assert inputs.mismatch(list(result.values())) is None
    result[which][4] *= 1.5
    assert inputs.mismatch(list(result.values()))


@pytest.mark.skipif(DEVICE.type != "cpu", reason="on a device, our kernels are timed")
def test_bench_times_both_forms(tmp_path):
    options = "--heads", "2,1", "--workload", "decode-1x4", "--runs", "1", "--json", str(tmp_path / "out.json")
    assert main(["bench", "--backward", *options]) == 0
    records = json.loads((tmp_path / "out.json").read_text())["records"]
    flops = {record["contender"]: record["tflops"] * record["p50_us"] for record in records}
    assert flops["torch block backward op"] == pytest.approx(2.5 * flops["torch block op"])
    assert flops["torch token backward op"] == pytest.approx(2.5 * flops["torch token op"])
