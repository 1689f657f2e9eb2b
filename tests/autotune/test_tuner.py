"""`triton-qsa tune` on the stand-in for an NPU, in one process. test_processes.py has the real workers."""

import importlib
import json
import re
from types import SimpleNamespace

import pytest
import torch

from tests.support import DEVICE, ON_CPU, batch, restart
from triton_qsa import explain
from triton_qsa.autotune import search, trials
from triton_qsa.autotune.attention import Attention
from triton_qsa.autotune.indexer import Indexer
from triton_qsa.bench.indexer import SUITE
from triton_qsa.cli import main
from triton_qsa.core import machine
from triton_qsa.core.attention.config import default_config
from triton_qsa.core.indexer.arguments import IndexerCall
from triton_qsa.dispatch import choice, lookup, table

TUNE = ["tune", "--heads", "2,1", "--dim", "64", "--jobs", "1", "--minutes", "30"]
DEFAULT = default_config(2, "npu")


@pytest.fixture(autouse=True)
def small_space(monkeypatch):
    monkeypatch.setattr(Attention, "axes", lambda *_: {"segment": (256, 512), "unit_flag": (None, True)})


@pytest.fixture
def one_workload(monkeypatch):
    monkeypatch.delitem(trials.TINY_WORKLOADS, "tiny chunk")


def path():
    return lookup.user_path(machine.stack(DEVICE), lookup.user_folder())


def winners():
    found = [entry.winner for entry in table.read(path()).entries]
    return [
        winner and (search.describe(winner.config, DEFAULT) if winner.config else winner.backend) for winner in found
    ]


def decision(**options):
    restart()
    return explain(*batch((70, 2), heads=(2, 1), top_k=16).as_slots(), **options)


def test_gains_add_up_and_noise_is_ignored(npu, one_workload):
    npu.factors = {"segment=256": 0.8, "unit_flag=True": 0.9}
    assert main(TUNE) == 0
    assert winners() == ["segment=256 unit_flag=True"] * 2
    entry = table.read(path()).entries[0]
    assert [(result.backend, round(result.us)) for result in entry.ranking] == [
        *[("triton", us) for us in (72, 80, 90, 100)],
        ("cann", 300),
    ]
    assert (entry.basis, entry.peers) == ("measured", ())

    npu.factors = {"segment=256": 0.99}
    assert main([*TUNE, "--fresh"]) == 0
    assert winners() == ["default"] * 2


def test_cann_serves_where_it_wins_but_a_graph_gets_triton(npu, one_workload, monkeypatch, caplog):
    npu.cann_us, npu.peer_us = 30, 10
    main(TUNE)
    assert winners() == ["cann"] * 2
    assert decision().reasons["triton"] == "the table has 100 us for it, and 30 us for cann"
    assert [peer.backend for peer in table.read(path()).entries[0].peers] == ["sgl_kernel_npu attention"]
    monkeypatch.setattr(machine, "capturing", lambda _: True)
    assert decision().config == DEFAULT
    assert not caplog.messages


@pytest.mark.parametrize(
    ("fault", "reason"),
    [("unwritten", "the output is outside"), ("racy", "other bits"), ("wrong_in_the_proof", "proof: prefill, blocks")],
)
def test_a_subtly_wrong_candidate_never_wins(npu, one_workload, capsys, fault, reason):
    npu.factors, npu.faults = {"segment=256": 0.1}, {"segment=256": fault}
    assert main(TUNE) == 0
    assert winners() == ["default"] * 2
    assert re.search(f"Failed: .* segment=256: .*{reason}", capsys.readouterr().out)


def test_a_winner_that_fails_later_loses_its_earlier_wins(npu, monkeypatch):
    monkeypatch.setattr(Attention, "axes", lambda *_: {"segment": (256, 512)})
    npu.factors, npu.faults = {"segment=256": 0.1}, {"segment=256": "wrong_for_blocks_in_prefill"}
    assert main(TUNE) == 0
    assert winners() == ["default"] * 4


def test_a_wrong_cann_op_neither_wins_nor_serves(npu, one_workload, capsys):
    npu.cann_us, npu.faults = 1, {"cann": "wrong", "staged=True": "raises"}
    assert main(TUNE) == 1
    assert winners() == [None, None]
    assert re.search("failed +- +- +failed +- +nothing passed", capsys.readouterr().out)
    assert decision().backend == "torch"


def test_the_indexer_is_tuned_proved_and_dispatched_alike(npu, monkeypatch, capsys, caplog):
    def chosen():
        restart()
        q, bounds = torch.zeros(12, 4, 64, dtype=torch.bfloat16), torch.zeros(12, dtype=torch.int32)
        return choice.decide(IndexerCall(q, q[:, 0], None, bounds, bounds, 16).case(), "auto")

    assert chosen().backend == "torch"
    assert "Run `triton-qsa check --indexer 4,64 --dtype bfloat16`" in caplog.text
    monkeypatch.setattr(Indexer, "axes", lambda *_: {"segment": (2048, 4096, 8192)})
    monkeypatch.setattr("triton_qsa.autotune.tasks.TIMED_RUNS", 3)
    monkeypatch.setitem(SUITE.peers["npu"], "einsum and topk", lambda _: importlib.import_module("none"))
    npu.factors, npu.faults = {"segment=2048": 0.1, "segment=4096": 0.5}, {"segment=2048": "wrong"}
    assert main(["tune", "--indexer", "4,64", "--jobs", "1"]) == 0
    assert "Failed: 4x64 segment=2048: the selection isn't the reference's" in capsys.readouterr().out
    entries = table.read(path()).entries
    assert [(e.op, e.winner.selector.segment) for e in entries] == [
        ("select_blocks", 4096),
        ("select_paged_blocks", 4096),
    ]
    assert (chosen().config.segment, "user's table" in chosen().source) == (4096, True)


def test_a_slow_candidate_is_dropped_early(npu, one_workload):
    npu.factors = {"segment=256": 2, "unit_flag=True": 1.2}
    main(TUNE)
    runs = [config for action, config in npu.calls if action == "run"]
    slow, close = sum(config.segment == 256 for config in runs), sum(bool(config.unit_flag) for config in runs)
    assert (slow, close) == (2 * (2 + 2), 2 * (2 + 15))  # Two ops; two checks, and the timed runs.


def test_the_budget_ends_a_run_and_the_next_goes_on(npu, monkeypatch, capsys):
    clock = SimpleNamespace(monotonic=lambda: npu.now_us)  # A microsecond of the device's is a second.
    for module in ("cli.tune", "autotune.tuner"):
        monkeypatch.setattr(f"triton_qsa.{module}.time", clock)
    assert main([*TUNE, "--minutes", "1"]) == 0
    assert "Time ran out with 4 of 4 searches unfinished" in capsys.readouterr().out
    assert len(winners()) == 1
    assert main([*TUNE, "--minutes", "9000"]) == 0
    assert "Time ran out" not in capsys.readouterr().out
    assert len(winners()) == 4

    npu.calls.clear()
    assert main(TUNE) == 0
    assert not npu.calls


def test_after_an_upgrade_nothing_carries_over_but_the_comparison(npu, one_workload, capsys, caplog):
    npu.factors = {"segment=256": 0.5}
    main(TUNE)
    old, before = path(), path().read_bytes()
    npu.cann, npu.factors = "9.1.0", {"unit_flag=True": 0.6}
    assert (decision().backend, decision(backend="triton").source) == ("cann", "built-in default")
    assert f"tables for other versions aren't used ({old.name})" in caplog.text

    main(TUNE)
    assert "was segment=256; time +20% (CANN 9.0.0)" in capsys.readouterr().out
    assert decision().config.unit_flag
    npu.cann = "9.0.0"
    assert (decision().config.segment, old.read_bytes()) == (256, before)


def test_new_kernels_keep_the_table_and_need_a_new_check(npu, one_workload, monkeypatch):
    npu.factors = {"segment=256": 0.5}
    main(TUNE)
    monkeypatch.setattr("triton_qsa.dispatch.journal._fingerprint", lambda _: "new")
    assert decision().backend == "cann"
    monkeypatch.setattr("triton_qsa.cli.check.check_trials", lambda *_, **__: [])
    assert main(["check", *TUNE[1:5]]) == 0
    assert decision().config.segment == 256


@pytest.mark.parametrize("content", [b'{"format": 1, "dev', b'{"format": 2}'])
def test_a_table_that_cannot_be_read_is_left_alone(npu, content):
    path().parent.mkdir()
    path().write_bytes(content)
    with pytest.raises(SystemExit, match=f"{path()} is not a usable tuning table: .* it hasn't been changed"):
        main(TUNE)
    assert (path().read_bytes(), npu.calls) == (content, [])


def test_other_entries_and_notes_survive(npu, one_workload):
    main(TUNE)
    edited = json.loads(path().read_text()) | {"note": "für Halle 3"}
    edited["entries"][0] |= {"rows": 512, "note": "by hand"}
    path().write_text(json.dumps(edited))
    main(TUNE)
    now = json.loads(path().read_bytes())
    assert (now["note"], now["entries"][1], len(now["entries"])) == ("für Halle 3", edited["entries"][0], 3)


def test_a_failure_to_build_inputs_blames_no_candidate(npu, monkeypatch):
    monkeypatch.setattr("triton_qsa.autotune.attention.random_batch", lambda *_, **__: [][0])
    with pytest.raises(SystemExit, match="a worker couldn't build the inputs of tiny decode"):
        main(TUNE)
    assert not next(lookup.user_folder().glob("journals/*.jsonl")).read_bytes()


def test_an_unknown_cann_version_is_refused(npu):
    npu.cann = ""
    with pytest.raises(SystemExit, match="can't tell CANN's version"):
        main(TUNE)


@pytest.mark.skipif(not ON_CPU, reason="about a machine with no accelerator")
def test_the_interpreters_times_stay_in_its_own_table(inline_workers, one_workload, monkeypatch, capsys):
    assert main(TUNE) == 0
    assert "This is a rehearsal" in capsys.readouterr().out
    (written,) = lookup.user_folder().glob("*.json")
    assert written.name.startswith("interpreter-")
    assert "interpreted at 2 rows" in decision(backend="triton").source

    written.write_text(written.read_text().replace('"interpreter"', '"Ascend910B4"'))
    with pytest.raises(table.TableError, match="its times are those of Triton's interpreter"):
        table.read(written)


@pytest.mark.skipif(ON_CPU, reason="needs an NPU or a GPU")
def test_tunes_this_device_for_real(monkeypatch):
    assert main(["tune", "--heads", "12,1", "--minutes", "1"]) == 0
    entry = table.read(path()).entries[0]
    assert (entry.basis, entry.winner.us > 0) == ("measured", True)
