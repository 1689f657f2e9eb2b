"""`triton-qsa report`, over a stand-in for the other commands, and once over the real ones."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import redirect_stdout
from pathlib import Path

import pytest

from tests.cli.models import QSA, save_in_hub_cache, save_model
from tests.cli.pipes import closed_pipe
from tests.support import ON_CPU, ROOT
from triton_qsa.cli import main, report

COMMANDS = """
import ctypes, os, sys, time
command = sys.argv[1]
print(f"started {sys.argv[1:]} as {os.getpid()}")
exec(os.environ.get(f"ON_{command}", ""))
"""


@pytest.fixture
def standin(monkeypatch, tmp_path):
    monkeypatch.setattr(report, "PROGRAM", (sys.executable, "-c", COMMANDS))
    monkeypatch.setattr(report, "WORKLOADS", ("serving",))
    monkeypatch.setattr(report, "_may_have_accelerator", lambda _: True)
    return tmp_path / "report.txt"


def assert_ends(pid):
    deadline, stat = time.monotonic() + 60, Path(f"/proc/{pid}/stat")
    while subprocess.run(["grep", "-qsv", ") Z ", stat]).returncode == 0:
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_a_step_that_fails_crashes_or_hangs_costs_no_other(standin, monkeypatch):
    monkeypatch.setenv("ON_info", "sys.stdout.buffer.write(b'\\xff\\n'); sys.exit('no table')")
    monkeypatch.setenv("ON_check", "ctypes.string_at(0)")
    monkeypatch.setenv("ON_probe", "time.sleep(3600)")
    assert main(["report", str(standin), "--minutes", "0.1"]) == 1
    info, check, probe, bench = standin.read_text().split("$ triton-qsa ")[1:]
    assert "no table\n[failed with status 1; " in info
    assert re.search(r"started \['check', '--full'.* in string_at.*\[died: Segmentation fault; ", check, re.DOTALL)
    assert_ends(re.search(r"as (\d+)\n\[stopped: it gave no answer in 6 s; ", probe)[1])
    assert re.search(r"\[passed; \d+ s\]\s+1 of the 4 steps passed", bench)


@pytest.mark.usefixtures("interruptible")
def test_ctrl_c_keeps_what_there_was_and_ends_the_step(standin, monkeypatch):
    monkeypatch.setenv("ON_probe", f"os.kill({os.getpid()}, {signal.SIGINT:d}); time.sleep(3600)")
    assert main(["report", str(standin)]) == 130
    text = standin.read_text()
    assert (text.count("[passed; "), "bench" in text) == (2, False)
    assert_ends(re.search(r"\['probe'\] as (\d+)\n\[interrupted; ", text)[1])


def test_a_closed_pipe_costs_no_step(standin):
    with closed_pipe(-1) as out, redirect_stdout(out):
        assert main(["report", str(standin)]) == 0
    assert "4 of the 4 steps passed" in standin.read_text()


def test_the_steps_get_the_model_and_its_path_is_masked(standin, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_model(tmp_path / "team x/check")
    monkeypatch.setenv("ON_check", "print(open(sys.argv[sys.argv.index('--model') + 1]).read())")
    assert main(["report", str(standin), "--model", "team x/check", "--tp", "4", "--dtype", "float16"]) == 0
    text, model = standin.read_text(), "--model <model> --tp 4 --dtype float16"
    steps = [f"info {model}", f"check --full {model}", "probe", f"bench {model} --workload serving"]
    assert re.findall(r"\$ triton-qsa (.*)", text) == steps
    assert (json.dumps(QSA) in text, "team x" in text) == (True, False)


def test_a_hub_id_is_masked_too_and_the_reports_process_loads_no_torch(tmp_path):
    program = """
import sys
from triton_qsa.cli import main, report
report.PROGRAM, report.WORKLOADS = ("echo",), ()
assert "huggingface_hub" not in sys.modules
assert main(["report", "report.txt", "--model", "acme/Qwen4"]) == 0
assert "torch" not in sys.modules
"""
    environment = os.environ | save_in_hub_cache(tmp_path / "hub", "acme/Qwen4") | {"PYTHONPATH": str(ROOT)}
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, env=environment, check=True)
    text = (tmp_path / "report.txt").read_text()
    assert ("\ninfo --model <model>\n" in text, "acme" in text) == (True, False)


def test_a_file_that_exists_is_left_alone(standin):
    standin.write_text("earlier")
    with pytest.raises(SystemExit, match=r"report\.txt exists, and hasn't been changed"):
        main(["report", str(standin)])
    assert standin.read_text() == "earlier"


def test_a_name_that_is_a_word_of_the_report_stays(monkeypatch):
    monkeypatch.setenv("USER", "npu")
    assert report.anonymous("torch-npu on npu:0") == "torch-npu on npu:0"


def test_names_are_masked_as_whole_words(standin, monkeypatch):
    monkeypatch.setenv("HOME", "/data/team-x/li/")
    monkeypatch.setenv("USER", "li")
    monkeypatch.setattr(socket, "gethostname", lambda: "npu-7.lab.example")
    leak = "/data/team-x/li/.cache, /tmp/torchinductor_li/lib, li@npu-7, npu-7.lab.example, npu-70"
    monkeypatch.setenv("ON_check", f"sys.exit({leak!r})")
    main(["report", str(standin)])
    assert "\n~/.cache, /tmp/torchinductor_<user>/lib, <user>@<host>, <host>, npu-70\n" in standin.read_text()


@pytest.mark.skipif(not ON_CPU, reason="on a device it is the whole of `check --full`")
def test_the_real_commands(monkeypatch, tmp_path):
    monkeypatch.delenv("TRITON_INTERPRET")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(report, "SHAPES", ("--heads", "2,1", "--indexer", "4,64"))
    monkeypatch.setattr(report, "WORKLOADS", ("decode-1x4",))
    assert main(["report", str(tmp_path / "report.txt")]) == 0
    text = (tmp_path / "report.txt").read_text()
    for line in "no ~/triton_qsa/CPU-", r"All \d+ checks passed", r"probe copy +\S+ ns", r"einsum and topk +\d":
        assert re.search(line, text)
    assert str(tmp_path) not in text
