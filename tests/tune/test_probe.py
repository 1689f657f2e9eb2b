"""From what `triton-qsa probe` prints to the model's rates."""

import json
import os
import shlex
import subprocess
import sys
from functools import partial

import numpy as np
import pytest

from tests.support import ROOT, doc_commands
from triton_qsa.bench.probes import LINE, REHEARSAL
from tune import probe
from tune.chip.rates import CAUTIOUS, FITTED, MODELLED, SOCS, shipped
from tune.processes import in_new_processes

SOC = "Ascend910_9382"
TIMES = {rate: 10.0 + place for place, rate in enumerate(FITTED)}
pytestmark = pytest.mark.xdist_group("probe")


def printed(times, device=SOC):
    return "\n".join([f"Device:   {device}", *(LINE.format(rate=rate, ns=ns, turn="x") for rate, ns in times.items())])


@pytest.fixture(scope="module")
def walked(huawei_compiler):
    return in_new_processes([partial(probe.walk, SOC)])[0]


def printed_at(rates, walked):
    return printed({rate: 1000 * sum(probe.turn_path(own, SOCS[SOC], rates).values()) for rate, own in walked.items()})


@pytest.mark.parametrize("seed", range(4))
def test_probes_that_the_model_timed_at_other_rates_give_those_rates_back(walked, tmp_path, seed):
    factors = np.random.default_rng(seed).uniform(-0.8, 0.8, len(FITTED))
    other = {
        name: rate.guess * rate.doubt**factor for (name, rate), factor in zip(FITTED.items(), factors, strict=True)
    }
    (tmp_path / "probe.txt").write_text(printed_at(other, walked))
    soc, read = probe.read(tmp_path / "probe.txt")
    figures = probe.solve(walked, SOCS[soc], read)
    assert figures[MODELLED] == pytest.approx(other, rel=0.03)
    assert all(figures[CAUTIOUS][name] > rate for name, rate in figures[MODELLED].items())


@pytest.mark.parametrize("rate", ["hbm_mib", "l2_mib", "flag", "store_kib", "cross_core_flag"])
def test_a_rate_that_is_far_from_its_guess_comes_back(walked, capsys, rate):
    other = shipped()[MODELLED] | {rate: 3 * shipped()[MODELLED][rate]}
    times = {name: 1000 * sum(probe.turn_path(own, SOCS[SOC], other).values()) for name, own in walked.items()}
    assert probe.solve(walked, SOCS[SOC], times)[MODELLED][rate] == pytest.approx(other[rate], rel=0.03)
    assert "No rates explain" not in capsys.readouterr().out


def test_times_that_no_rates_explain_are_named(walked, capsys):
    at_shipped = (1000 * sum(probe.turn_path(own, SOCS[SOC], shipped()[MODELLED]).values()) for own in walked.values())
    times = dict(zip(walked, at_shipped, strict=True))
    probe.solve(walked, SOCS[SOC], times | {"hbm_latency": times["scalar_miss"] / 4})  # HBM can't be nearer than L2.
    assert "No rates explain the probes of scalar_miss, hbm_latency" in capsys.readouterr().out


def test_the_docs_commands_model_a_call_at_the_shipped_rates_and_at_a_files(walked, tmp_path):
    (tmp_path / "probe.txt").write_text(printed_at(shipped()[CAUTIOUS], walked))
    small = "--op", "block_sparse_attention", "--heads", "12,1", "--workload", "decode-1x1", "--json", "out.json"
    records = []
    for command in doc_commands("python -m tune.model"):
        chip = () if "--rates" in command else ("--soc", SOC)  # The file names its own.
        arguments = sys.executable, *shlex.split(command)[1:], *small, *chip
        subprocess.check_call(arguments, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(ROOT)})
        records += json.loads((tmp_path / "out.json").read_text())
    plain, probed = records
    assert probed["soc"] == SOC
    assert probed["modelled_us"] == pytest.approx(plain["cautious_us"], rel=0.02)


@pytest.mark.parametrize(
    "save",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        str.upper,
        lambda text: "\n".join(reversed(text.replace("  ", "\t").splitlines())),
        lambda text: (
            f"$ triton-qsa info\nDevice:   {SOC}\n[passed; 2 s]\n\n$ triton-qsa probe\n{text}\n[passed; 9 s]\n"
        ),
    ],
    ids=["BOM and CRLF", "capitals", "other order", "in a report"],
)
def test_the_file_may_be_saved_in_other_ways(tmp_path, save):
    (tmp_path / "probe.txt").write_bytes(save(printed(TIMES)).encode())
    assert probe.read(tmp_path / "probe.txt") == (SOC, TIMES)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (printed(TIMES).encode("utf-16"), "must be UTF-8"),
        (f"{REHEARSAL}\n{printed(TIMES)}".encode(), "from Triton's interpreter"),
        (printed(TIMES, "NVIDIA H100").encode(), "from 'NVIDIA H100'"),
        (printed(dict(list(TIMES.items())[:-1])).encode(), "no time for the probes of program"),
        (printed(TIMES | {"copy": -3}).encode(), "'-3.00' for copy, which is no positive time"),
    ],
    ids=["UTF-16", "rehearsal", "GPU", "cut short", "negative"],
)
def test_a_file_that_cannot_serve_is_refused_with_the_cause(tmp_path, text, cause):
    (tmp_path / "probe.txt").write_bytes(text)
    with pytest.raises(ValueError, match=cause):
        probe.read(tmp_path / "probe.txt")
