"""The real commands, with real worker processes, on the stand-in for an NPU."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from tests.standins import npu_machine
from tests.support import ON_CPU
from triton_qsa.dispatch import table

pytestmark = pytest.mark.skipif(not ON_CPU, reason="the stand-in needs Triton's interpreter")

STANDIN = Path(npu_machine.__file__).parent
NAME = "Ascend910_9362-cann9.0.0-triton3.6.0.post4.json"
EXPLAIN = """
import torch, triton_qsa
q, cache = torch.zeros(6, 2, 64, dtype=torch.bfloat16), torch.zeros(64, 1, 64, dtype=torch.bfloat16)
print(triton_qsa.explain(q, cache, cache, torch.zeros(6, 19, dtype=torch.int32)))
"""


class Machine:
    def __init__(self, folder):
        self.folder, self.log = folder / "tables", folder / "log"
        blocks = np.random.default_rng(0).permuted(np.tile(np.arange(10), (6, 1)), axis=1)[:, :4]
        np.savez(folder / "own.npz", ctx50_blocks=blocks, ctx50_positions=np.arange(44, 50))
        self.selections = folder / "own.npz"

    def start(self, *arguments, **settings):
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join([str(STANDIN), str(STANDIN.parents[2])]),
            "TRITON_QSA_TABLES": str(self.folder),
            npu_machine.VARIABLE: json.dumps({"log": str(self.log), **settings}),
        }
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen([sys.executable, *arguments], env=environment, start_new_session=True, **streams)

    def tune(self, *options, heads="2,1", **settings):
        shape = "--heads", heads, "--dim", "64", "--selections", str(self.selections), "--minutes", "30"
        return self.start("-m", "triton_qsa", "tune", *shape, *options, **settings)

    def entries(self):
        return table.read(self.folder / NAME).entries

    def journal(self):
        return [line for path in self.folder.glob("journals/*.jsonl") for line in path.read_text().split("\n") if line]

    def pids(self, action):
        lines = self.log.read_text().splitlines() if self.log.exists() else []
        return {int(line.split()[0]) for line in lines if line.split()[1] == action}


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


def finish(process, status=0):
    report = process.communicate(timeout=900)[0]
    assert process.returncode == status, report
    return report


def wait_for(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def test_faulty_candidates_cost_only_themselves_and_the_winner_serves(machine):
    report = finish(machine.start("-c", EXPLAIN))
    assert "Run `triton-qsa check --heads 2,1 --dim 64 --dtype bfloat16`" in report
    assert "\ncann, with" in report

    faults = {"queries=16": "wrong", "segment=128": "crashes", "segment=256": "hangs", "segment=1024": "no_compile"}
    faults["multibuffer=False"] = "raises"
    factors = dict.fromkeys(faults, 0.1) | {"queries=0": 0.5}
    process = machine.tune("--timeout", "20", "--jobs", "2", faults=faults, factors=factors, peer_us=40)
    report = finish(process)
    for reason in (
        "queries=16: the output is outside",
        "segment=128: its process died: Segmentation fault",
        "segment=256: it gave no answer in 20 s",
        "segment=1024: it doesn't compile: RuntimeError: ub overflow",
        "multibuffer=False: RuntimeError: the aicore execution is abnormal",
    ):
        assert f"Failed: (2,1) {reason}" in report
    assert re.search(r"\(2,1\) +blocks +8 +ctx50 x1 \w+ +100 +50 +- +300 +40 +queries=0 +new", report)
    assert "There is no" not in report
    assert re.search(r"2/2 .* at most 0:\d\d:\d\d left", report)

    blocks, slots = machine.entries()
    assert (blocks.winner.config.queries, slots.winner.config.queries, len(blocks.failures)) == (0, 0, 5)
    assert len(machine.pids("compile")) >= 2
    assert process.pid not in machine.pids("run") | machine.pids("compile")
    assert not any(map(is_running, machine.pids("run") | machine.pids("compile")))

    report = finish(machine.start("-c", EXPLAIN))
    assert report.startswith("triton, with TileConfig(queries=0,")
    assert f"(user's table {machine.folder / NAME}, measured at 8 rows)" in report
    assert "not cann: the table has 300 us for it, and 50 us for triton" in report


@pytest.mark.parametrize(
    ("signal_number", "status"),
    [(signal.SIGINT, 130), pytest.param(signal.SIGKILL, -9, marks=pytest.mark.sweep)],
    ids=["^C", "kill"],
)
@pytest.mark.usefixtures("interruptible")
def test_a_stopped_run_keeps_its_results_and_leaves_no_worker(machine, signal_number, status):
    process = machine.tune("--jobs", "1", faults={"segment=256": "hangs"})
    wait_for(lambda: machine.log.exists() and re.search("run .*segment=256", machine.log.read_text()))
    os.killpg(process.pid, signal_number)
    report = finish(process, status)
    assert "Traceback" not in report
    assert ("Run it again to resume" in report) == (signal_number == signal.SIGINT)
    wait_for(lambda: not any(map(is_running, machine.pids("run") | machine.pids("compile"))))

    finished = machine.journal()
    assert len(finished) >= 4
    assert f"Resuming with {len(finished)} results" in finish(machine.tune("--jobs", "1"))
    assert machine.journal()[: len(finished)] == finished
    assert len(set(machine.journal())) == len(machine.journal())
    assert [entry.failures for entry in machine.entries()] == [(), ()]


@pytest.mark.sweep
def test_two_runs_at_once_keep_each_others_results(machine):
    for process in [machine.tune("--jobs", "1", heads=heads) for heads in ("2,1", "4,1")]:
        finish(process)
    assert sorted(entry.q_heads for entry in machine.entries()) == [2, 2, 4, 4]
    proofs = [record["shape"][:5] for record in map(json.loads, machine.journal()) if record["trial"] == "proof"]
    assert sorted(proofs) == ["(2,1)", "(4,1)"]


@pytest.mark.sweep
def test_check_survives_a_crash_and_withholds_its_pass(machine):
    check = "-m", "triton_qsa", "check", "--heads", "2,1", "--dim", "64", "--jobs", "1"
    assert re.search(r"All \d+ checks passed", finish(machine.start(*check)))
    assert finish(machine.start("-c", EXPLAIN)).count("\ntriton, with") == 1

    report = finish(machine.start(*check, faults={"segment=512": "crashes"}), 1)
    assert "FAIL (2,1) bf16 default: " in report
    assert "it failed on this stack" in finish(machine.start("-c", EXPLAIN)).split("\ncann, with")[1]
