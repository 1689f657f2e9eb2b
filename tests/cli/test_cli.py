import os
import re
import subprocess
import sys

import pytest

from tests.support import ON_CPU
from triton_qsa.backends import torch as torch_backend
from triton_qsa.bench.catalogue import Request
from triton_qsa.cli import check, main
from triton_qsa.key import Shape
from triton_qsa.tuning import trials


@pytest.fixture
def one_trial(monkeypatch, inline_workers):
    trial = trials.Trial("small", Shape(4, 1), (Request(20, 4),), top_k=4, path="tile")
    monkeypatch.setattr(check, "check_trials", lambda *_, **__: [trial])
    monkeypatch.setattr(check, "_config_rows", lambda *_: [])


def test_check_shows_the_tile_path_with_no_variable_set():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    report = subprocess.check_output([sys.executable, "-m", "triton_qsa", "check"], env=environment, text=True)
    for selection in ("blocks", "slots"):
        assert re.search(rf"{selection} +\(24,2\) +bf16 +\d+ x 2051 +triton +tile +0.00[12]\d +ok", report)
    assert re.search(r"All \d+ checks passed", report)


def test_check_fails_on_a_wrong_result(one_trial, monkeypatch, capsys):
    right = torch_backend.run
    monkeypatch.setattr(torch_backend, "run", lambda problem, config: right(problem._replace(scale=1.0), config))
    assert main(["check"]) == 1
    assert "FAIL blocks (4,1) bf16 4 x 19 torch: the output is outside" in capsys.readouterr().out


def test_check_reports_a_crash_and_goes_on(one_trial, monkeypatch, capsys):
    monkeypatch.setattr("triton_qsa.backends.triton.run", lambda *_: [][0])
    assert main(["check"]) == 1
    report = capsys.readouterr().out
    assert "IndexError: list index out of range" in report
    assert re.search(r"torch +- +0.00\d\d +ok", report)


def test_check_fails_if_the_tile_path_is_not_taken(one_trial, monkeypatch, capsys):
    monkeypatch.setattr("triton_qsa.kernels.launch._may_tile", lambda *_: False)
    assert main(["check"]) == 1
    assert "it should have taken the tile path" in capsys.readouterr().out


@pytest.mark.skipif(not ON_CPU, reason="about a machine with no accelerator")
def test_full_needs_an_accelerator():
    with pytest.raises(SystemExit, match="--full needs an NPU or a GPU"):
        main(["check", "--full"])


def test_full_adds_the_long_case():
    assert [(trial.size, trial.top_k) for trial in trials.full_trials(Shape(16, 2))] == [((7810, 65_536), 512)] * 2


def test_info_names_versions_and_reasons(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "torch_npu", None)
    assert main(["info"]) == 0
    report = capsys.readouterr().out
    assert re.search(r"Versions: triton-qsa \d.*, torch \d", report)
    assert "cann   not available: torch_npu can't be imported" in report
    assert "torch  available" in report
