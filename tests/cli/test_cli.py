import os
import re
import subprocess
import sys

import pytest
import triton
from triton.runtime.interpreter import InterpreterBuilder

from tests.cli.models import save_model
from tests.support import ON_CPU, batch, wrap
from triton_qsa import sparse_attention
from triton_qsa.autotune import trials
from triton_qsa.autotune.attention import Attention
from triton_qsa.bench.catalogue import Request
from triton_qsa.bench.probes import READ_LINE
from triton_qsa.cli import check, main
from triton_qsa.core.attention.op import AttentionShape
from tune.chip.rates import FITTED


@pytest.fixture
def one_trial(monkeypatch, inline_workers):
    trial = trials.Trial("small", AttentionShape(4, 1), (Request(20, 4),), top_k=4, path="tile")
    monkeypatch.setattr(check, "check_trials", lambda *_, **__: [trial])
    monkeypatch.setattr(check, "_config_rows", lambda *_: [])


def test_check_shows_the_tile_path_with_no_variable_set():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    report = subprocess.check_output([sys.executable, "-m", "triton_qsa", "check"], env=environment, text=True)
    for selection in ("blocks", "slots"):
        assert re.search(rf"{selection} +\(24,2\) +bf16 +\d+ x 2051 +triton +tile +0.00[12]\d +ok", report)
    assert re.search(r"All \d+ checks passed", report)


def test_check_fails_on_a_wrong_result(one_trial, monkeypatch, capsys):
    wrap(monkeypatch, "torch", "attention", lambda right, call, config: right(call._replace(scale=1.0), config))
    assert main(["check"]) == 1
    assert "FAIL blocks (4,1) bf16 4 x 19 torch: the output is outside" in capsys.readouterr().out


def test_check_reports_a_crash_and_goes_on(one_trial, monkeypatch, capsys):
    wrap(monkeypatch, "triton", "attention", lambda *_: [][0])
    assert main(["check"]) == 1
    report = capsys.readouterr().out
    assert "IndexError: list index out of range" in report
    assert re.search(r"torch +- +0.00\d\d +ok", report)


def test_check_fails_if_the_tile_path_is_not_taken(one_trial, monkeypatch, capsys):
    monkeypatch.setattr("triton_qsa.kernels.attention.launch.may_tile", lambda *_: False)
    assert main(["check"]) == 1
    assert "it should have taken the tile path" in capsys.readouterr().out


@pytest.mark.skipif(not ON_CPU, reason="about a machine with no accelerator")
def test_full_needs_an_accelerator():
    with pytest.raises(SystemExit, match="--full needs an NPU or a GPU"):
        main(["check", "--full"])


def test_full_adds_the_long_case():
    assert [(trial.size, trial.top_k) for trial in Attention().full_trials(AttentionShape(16, 2))] == [
        ((7810, 65_536), 512)
    ] * 2


def test_info_names_versions_and_reasons(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "torch_npu", None)
    assert main(["info"]) == 0
    report = capsys.readouterr().out
    assert re.search(r"Versions: triton-qsa \d.*, torch \d", report)
    assert "cann   not available: torch_npu can't be imported" in report
    assert "torch  available" in report
    assert re.findall(r'"auto" for (.*?):', report) == [
        "prefill with (24,2) heads of 256 in bfloat16, at a top_k of 512",
        "prefill with the 4x128 indexer in bfloat16, at a top_k of 512",
    ]


def test_info_decides_for_a_models_own_shapes_and_top_k(npu, tmp_path, capsys):
    model = save_model(tmp_path, head_dim=96, dtype="float16", indexer_n_heads=16, indexer_budget=16_384)
    assert main(["info", "--model", model, "--tp", "4"]) == 0
    _, *decisions = capsys.readouterr().out.split('"auto" for prefill with ')
    assert [decision.partition(":")[0] for decision in decisions] == [
        "(6,1) heads of 96 in float16, at a top_k of 4096",
        "(12,1) heads of 96 in float16, at a top_k of 4096",
        "the 16x128 indexer in bfloat16, at a top_k of 4096",
    ]
    assert "not triton: the head dimension is 96" in decisions[0]
    assert "not triton: the indexer's kernels take a top_k of up to 2048" in decisions[2]


@pytest.mark.skipif(not ON_CPU, reason="about a machine with no accelerator")
@pytest.mark.parametrize(
    ("flaw", "message"),
    [
        ("absent", r"triton can't be imported: .* `pip install '.\[ascend\]'`"),
        ("old", r"has no tl.gather. .* `pip install '.\[ascend\]'`"),
        ("numpy", "NumPy 2.4.0 breaks loops in the interpreter of Triton 3.6.0. Run `pip install 'numpy<2.4'`"),
    ],
)
def test_an_interpreter_that_cannot_serve_is_named_with_its_cure(monkeypatch, capsys, flaw, message):
    if flaw == "absent":
        monkeypatch.setitem(sys.modules, "triton", None)
    elif flaw == "old":
        monkeypatch.delattr(InterpreterBuilder, "create_gather")
    else:
        monkeypatch.setattr(triton, "__version__", "3.6.0")
        monkeypatch.setattr("numpy.__version__", "2.4.0")
    for command in ("check", "tune", "probe"):
        with pytest.raises(SystemExit, match=message):
            main([command])
    with pytest.raises(RuntimeError, match=message):
        sparse_attention(*batch((20, 2)).as_slots(), backend="triton")
    assert main(["info"]) == 0
    assert re.search(f"triton not available: .*{message}", capsys.readouterr().out)


def test_the_probe_prints_a_time_for_each_of_the_models_rates(capsys):
    assert main(["probe"]) == 0
    assert [rate for rate, _ in READ_LINE.findall(capsys.readouterr().out)] == list(FITTED)


@pytest.mark.parametrize("command", [[], ["bench"], ["report"]])
def test_help_imports_no_torch(command):
    arguments = sys.executable, "-X", "importtime", "-m", "triton_qsa", *command, "--help"
    done = subprocess.run(arguments, capture_output=True, text=True, check=True)
    imported = {line.rpartition("| ")[2].strip() for line in done.stderr.splitlines()}
    assert "triton_qsa.cli" in imported
    assert not imported & {"torch", "numpy", "triton", "rich", "msgspec", "huggingface_hub"}
