"""Every example in the docs runs."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest

from tests.support import ON_CPU, ROOT, doc_commands, doc_examples
from triton_qsa.bench.catalogue import Request
from triton_qsa.cli import main, report
from triton_qsa.dispatch import table

# A small model stands for the docs' own, and the stand-in NPU's trials are small too.
MODEL = {"num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 64}
MODEL |= {"indexer_n_heads": 4, "indexer_head_dim": 64}

# Commands that need an environment of their own, and what runs them.
ELSEWHERE = {
    "make ": ".ci/run",
    "pip install .": "tests/test_install.py",
    "python -m tune.model ": "tests/tune/test_probe.py",
    "python -m sglang.": "tests/integrations/sglang/test_docs.py",
    "TRITON_QSA_SGLANG=1 python -m sglang.": "tests/integrations/sglang/test_docs.py",
    "TRITON_QSA_VLLM=": "tests/integrations/vllm/test_docs.py",
}


@pytest.mark.parametrize("example", doc_examples("python"), ids=lambda example: example.splitlines()[-1][:40])
def test_a_programs_assertions_hold(example):
    assert "assert " in example
    exec(example, {})


def test_the_example_table_opens(tmp_path):
    (example,) = doc_examples("json")
    (tmp_path / "example.json").write_text(example)
    assert table.read(tmp_path / "example.json").entries[0].winner.config.queries == 21


@pytest.mark.skipif(not ON_CPU, reason="on a device, each takes many minutes")
@pytest.mark.parametrize("command", doc_commands("triton-qsa "))
def test_a_command_succeeds(command, request, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    Path("config.json").write_text(json.dumps(MODEL))
    np.savez("own.npz", ctx99_blocks=np.tile(np.arange(8), (2, 1)), ctx99_positions=np.arange(90, 92))
    arguments = shlex.split(re.sub(r"/models/\S+", ".", command))[1:]
    if arguments[0] == "bench":
        monkeypatch.delenv("TRITON_INTERPRET")
        monkeypatch.setattr("triton_qsa.cli.bench.CPU_ROWS", 1)
        arguments += ["--runs", "1"] + ["--workload", "first-chunk"] * ("--workload" not in arguments)
    elif arguments[0] == "report":  # cli/test_report.py runs its steps.
        monkeypatch.setattr(report, "PROGRAM", ("echo",))
        monkeypatch.setattr(report, "WORKLOADS", ())
    elif arguments[0] != "info":
        request.getfixturevalue("npu")
        monkeypatch.setattr("triton_qsa.autotune.tunable.LONG", Request(70, 3))
        arguments += ["--heads", "2,1", "--dim", "64"] * ("--model" not in arguments)
        arguments += ["--minutes", "0.05"] * (arguments[0] == "tune")
    assert main(arguments) == 0
    for written in re.findall(r"\S+\.(?:json|png|txt)\b", command):
        assert Path(written).stat().st_size


def test_no_other_command_goes_unrun():
    known = ("triton-qsa ", "export TRITON_QSA_TABLES=", *ELSEWHERE)
    assert [command for command in doc_commands("") if not command.startswith(known)] == []
    assert all((ROOT / runner).exists() for runner in ELSEWHERE.values())
    assert {command.split()[1] for command in doc_commands("make ")} <= set((ROOT / ".ci/run").read_text().split())


def test_links_lead_to_a_page_and_a_heading():
    for page in ROOT / "README.md", *ROOT.glob("docs/*.md"):
        for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name} links to {path}"
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
            assert anchor in {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in headings}, page.name
