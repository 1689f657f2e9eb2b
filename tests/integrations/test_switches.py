"""What of the SGLang plugin needs no SGLang."""

import os
import subprocess
import sys

import pytest

from triton_qsa.integrations.sglang import load
from triton_qsa.integrations.sglang.switches import NATIVE, SWAP, read_switches


@pytest.mark.parametrize(
    ("values", "parts"),
    [
        (["1", "true", " Yes\r", "ON", "y", "prefill", "Prefill,prefill"], ("prefill",)),
        (["prefill,decode", "decode, prefill"], ("prefill", "decode")),
        (["all", "ALL", "all,decode", "indexer,decode,prefill"], ("prefill", "decode", "indexer")),
        (["decode"], ("decode",)),
        (["", " ", "0", "False", "no", "off", "N"], None),
    ],
)
def test_spellings(values, parts):
    for value in values:
        switches = read_switches({SWAP: value, NATIVE: "false"})
        assert (switches and switches.parts) == parts
    assert read_switches({NATIVE: "True"})[:2] == ((), True)


@pytest.mark.parametrize(
    ("name", "value", "choices"),
    [
        (SWAP, "2", "false .0, false.*, all, or a comma-separated list of prefill, decode, indexer"),
        (SWAP, "prefill,verify", "list of prefill, decode, indexer"),
        (SWAP, "0,prefill", "list of"),
        (NATIVE, "all", r"true \(1, true, .*\) or false \(0, false, .*\)"),
    ],
)
def test_a_bad_value_stops_the_server_and_lists_the_good_ones(monkeypatch, name, value, choices):
    monkeypatch.setenv(name, value)
    with pytest.raises(SystemExit, match=f"{name} must be .*{choices}.*, but is '{value}'"):
        load()


def test_switched_off_it_imports_nothing_heavy():
    program = """
import sys
from importlib.metadata import entry_points
entry_points(group="sglang.srt.plugins")["triton_qsa"].load()()
print(*{"torch", "triton", "numpy", "sglang", "msgspec"} & set(sys.modules))
"""
    environment = {name: value for name, value in os.environ.items() if name not in (SWAP, NATIVE)}
    assert subprocess.check_output([sys.executable, "-c", program], env=environment) == b"\n"
