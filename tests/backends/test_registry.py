"""A backend that is only in the registry is called, checked, tuned, timed and explained like the others."""

import re

import pytest
import torch

from tests.support import DEVICE, batch, change, restart
from triton_qsa import explain, select_blocks, sparse_attention
from triton_qsa.autotune.attention import Attention
from triton_qsa.autotune.trials import TINY_WORKLOADS, Trial
from triton_qsa.backends import BACKENDS
from triton_qsa.backends.backend import Backend
from triton_qsa.backends.torch import TorchConfig, attend
from triton_qsa.bench.catalogue import Request
from triton_qsa.bench.contenders import contenders, is_ours
from triton_qsa.cli import check, main
from triton_qsa.core.attention.op import ATTENTION, AttentionShape

SHAPE = "--heads", "2,1", "--dim", "64"


@pytest.fixture(autouse=True)
def new_backend(npu, monkeypatch):
    def run(call, config):
        npu.now_us += 7
        return attend(call, config)

    def limits(case):
        return "it is too wide" if case.width > 1000 else None

    backend = Backend("new", {ATTENTION: run}, TorchConfig(), limits, device_types=("npu",))
    monkeypatch.setitem(BACKENDS, backend.name, backend)


def test_it_serves_by_name_or_says_why_not():
    inputs = batch((70, 2)).as_slots()
    assert torch.equal(sparse_attention(*inputs, backend="new"), sparse_attention(*inputs, backend="torch"))
    assert explain(*batch((70, 2), top_k=512).as_slots()).reasons["new"] == "it is too wide"
    rows = torch.zeros(2, dtype=torch.int32, device=DEVICE)
    with pytest.raises(RuntimeError, match="it has attention only"):
        select_blocks(inputs[0], inputs[1][0], rows, rows, backend="new")


def test_what_it_declares_decides_on_graphs_and_batch_invariance(monkeypatch):
    inputs = batch((70, 2)).as_slots()
    assert "doesn't promise" in explain(*inputs, batch_invariant=True).reasons["new"]
    change(monkeypatch, "new", batch_invariant=True, syncs_for={"attention": "sorting"})
    assert explain(*inputs, backend="new", batch_invariant=True).backend == "new"
    monkeypatch.setattr("triton_qsa.core.machine.capturing", lambda _: True)
    assert "sorting needs a sync with the host" in explain(*inputs).reasons["new"]


def test_check_and_bench_cover_it(monkeypatch, capsys):
    trials = [Trial("small", AttentionShape(2, 1, 64), (Request(20, 4),), top_k) for top_k in (4, 512)]
    monkeypatch.setattr(check, "check_trials", lambda *_, **__: trials)
    monkeypatch.setattr(check, "_config_rows", lambda *_: [])
    assert main(["check", *SHAPE]) == 0
    assert re.findall(r"4 x (\d+) +new +- +0\.00\d\d +ok", capsys.readouterr().out) == ["19"]
    assert ("new" in contenders(ATTENTION, "npu"), is_ours("new")) == (True, True)


def test_it_serves_where_tune_finds_it_fastest(monkeypatch, capsys):
    monkeypatch.setattr(Attention, "axes", lambda *_: {})
    monkeypatch.delitem(TINY_WORKLOADS, "tiny chunk")
    assert main(["tune", *SHAPE]) == 0
    assert "NEW us" in capsys.readouterr().out
    restart()
    assert explain(*batch((70, 2), heads=(2, 1), top_k=16).as_slots()).backend == "new"
