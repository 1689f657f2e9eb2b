"""The fit of the rates, and the command that sets the model beside measurements."""

import re
import subprocess
import sys

import msgspec
import pytest

from tune import calibrate
from tune.chip.rates import CAUTIOUS, FITTED, MODELLED, SOCS, shipped
from tune.fit import Measurement, fit

KERNEL = """
import torch, triton, triton.language as tl

@triton.jit
def copy(x, y, turns):
    for turn in range(turns):
        at = (tl.program_id(0) * turns + turn) * 4096 + tl.arange(0, 4096)
        tl.store(y + at, tl.load(x + at))

def run(turns):
    copy[(96,)](*torch.zeros(2, 96 * turns * 4096), turns)
"""
CASES = """
[[kernel]]
file = "copy"
source = "A stand-in"
timing = "Made up"
cases = [
  { name = "short", shape = { turns = 2 }, measured_us = 10 },
  { name = "long", shape = { turns = 32 }, measured_us = 1000 },
]
"""


def standin_measurement(us, *paths):
    """The model's time is that of the longest path, and each path has some amounts of the rates."""
    return Measurement(
        us, 0.01, lambda rates: max(({("", name): n * rates[name] for name, n in path.items()} for path in paths),
                                    key=lambda path: sum(path.values())),
    )  # fmt: skip


def test_the_fit_follows_a_path_that_is_critical_only_at_the_answer():
    either = {"copy": 1}, {"burst": 10}  # At the guesses, they take 25 and 20.
    best, slow = fit([standin_measurement(15, {"copy": 1}), standin_measurement(60, *either)], [1, 1])
    assert (best["copy"], best["burst"]) == pytest.approx((15, 6), rel=0.01)
    assert slow["copy"] == pytest.approx(15, rel=0.02)
    division = FITTED["division"]  # Nothing measures it.
    assert (best["division"], slow["division"]) == pytest.approx((division.guess, division.guess * division.doubt))


def test_a_left_out_kernel_has_no_say_in_its_own_figure():
    measured = {
        file: {f"{file} {n}": standin_measurement(n * us, {"copy": n}) for n in (1, 2)}
        for file, us in {"a": 30, "b": 30, "odd": 31}.items()
    }
    best, _ = calibrate._fit(measured)
    assert best["copy"] > 30.1
    left_out = dict(calibrate._left_out(measured, best))
    assert (left_out["odd 1"], left_out["odd 2"]) == pytest.approx((30, 60), rel=1e-3)


def test_the_shipped_rates_keep_l2_within_what_has_been_seen():
    modelled, cautious = shipped()[MODELLED], shipped()[CAUTIOUS]
    assert list(modelled) == list(cautious) == list(FITTED)
    assert all(cautious[name] > modelled[name] for name in FITTED)
    assert 2**20 / modelled["l2_mib"] <= 4100
    assert 2**20 / cautious["l2_mib"] <= 3150


def test_the_projects_cases_are_whole():
    files = (msgspec.toml.decode(path.read_bytes(), type=dict[str, list[calibrate.Kernel]]) for path in calibrate.CASES)
    kernels = [kernel for file in files for kernel in file["kernel"]]
    names = [case.name for kernel in kernels for case in kernel.cases]
    assert len(set(names)) == len(names) > 0
    assert {kernel.soc for kernel in kernels} <= set(SOCS)


def command(folder, cases):
    (folder / "cases.toml").write_bytes(cases.encode())
    arguments = sys.executable, "-m", "tune.calibrate", folder, "--cases", folder / "cases.toml"
    return subprocess.run(arguments, capture_output=True, text=True, check=False)


@pytest.mark.usefixtures("huawei_compiler")
def test_a_folders_kernel_is_modelled_in_all_its_waves(tmp_path):
    (tmp_path / "copy.py").write_text(KERNEL)
    printed = command(tmp_path, "\ufeff" + CASES.replace("\n", "\r\n")).stdout
    rates = shipped()[MODELLED]
    at_the_limit_of_l2 = (96 * 32 * 2 * 16 / 1024 * rates["l2_mib"] + rates["launch"]) / 1000
    assert float(re.search(r"long +1000.0 +(\S+)", printed)[1]) == pytest.approx(at_the_limit_of_l2, rel=0.15)
    assert "0 of the 1 cases of over 100 us are within 30%" in printed


@pytest.mark.usefixtures("huawei_compiler")
@pytest.mark.parametrize(
    ("source", "cases", "cause"),
    [
        (None, CASES, r"there is no \S+copy.py, which should hold A stand-in"),
        (KERNEL, CASES.replace("timing", "time"), "`time`"),
        (KERNEL, CASES.replace("= 1000", "= 0"), "> 0.0 - at .*measured_us"),
        (KERNEL, CASES.replace("long", "short"), "more than one case is named 'short'"),
        (KERNEL, CASES.replace("turns", "laps"), "the shape of 'short' does not fit `run`"),
        ("", CASES, "has no function `run`"),
        ("def run(turns): pass", CASES, "launches no kernel for 'short'"),
    ],
    ids=["no source", "unknown key", "no time", "same name", "other shape", "no run", "no launch"],
)
def test_bad_input_is_refused_with_the_cause(tmp_path, monkeypatch, capsys, source, cases, cause):
    (tmp_path / "cases.toml").write_text(cases)
    if source is not None:
        (tmp_path / "copy.py").write_text(source)
    monkeypatch.setattr(sys, "argv", ["calibrate", str(tmp_path), "--cases", str(tmp_path / "cases.toml")])
    with pytest.raises(SystemExit, match="2"):
        calibrate.main()
    assert re.search(cause, capsys.readouterr().err)
