"""What of the plugins needs no server."""

import os
import subprocess
import sys

import pytest

from triton_qsa.integrations import vllm
from triton_qsa.integrations.serving.switches import read_flag, read_switches
from triton_qsa.integrations.sglang import NATIVE, SWAP, load


@pytest.mark.parametrize(
    ("values", "parts"),
    [
        (["1", "true", " Yes\r", "ON", "y", "prefill", "Prefill,prefill"], ("prefill",)),
        (["prefill,decode", "decode, prefill"], ("prefill", "decode")),
        (["all", "ALL", "all,decode", "indexer,decode,prefill"], ("prefill", "decode", "indexer")),
        (["decode"], ("decode",)),
        (["", " ", "0", "False", "no", "off", "N"], ()),
    ],
)
def test_spellings(monkeypatch, values, parts):
    for value in values:
        monkeypatch.setenv(SWAP, value)
        assert read_switches(SWAP).parts == parts
    monkeypatch.setenv(NATIVE, "True")
    assert read_flag(NATIVE)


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


def test_a_vllm_with_no_vllm_ascend_does_not_start(monkeypatch):
    monkeypatch.setenv(vllm.SWAP, "1")
    monkeypatch.setattr("triton_qsa.core.log.logger.parent", None)
    with pytest.raises(RuntimeError, match="vllm-ascend isn't installed"):
        vllm.load()


@pytest.mark.parametrize("group", ["sglang.srt.plugins", "vllm.general_plugins"])
def test_switched_off_it_imports_nothing_heavy(group):
    program = """
import sys
from importlib.metadata import entry_points
entry_points(group=sys.argv[1])["triton_qsa"].load()()
print(*{"torch", "triton", "numpy", "sglang", "vllm", "msgspec", "wrapt"} & set(sys.modules))
"""
    environment = {name: value for name, value in os.environ.items() if name not in (SWAP, NATIVE, vllm.SWAP)}
    assert subprocess.check_output([sys.executable, "-c", program, group], env=environment) == b"\n"
