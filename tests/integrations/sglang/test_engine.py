"""A whole engine on the tiny checkpoint that `make test-sglang` saves."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from triton_qsa.core.recordings import read_windows

ROOT = Path(__file__).parents[3]
CHECKPOINT = ROOT / "build" / "tiny-qwen4"

# The engine's torch store listens on every interface, so it gets a network of its own where that is allowed.
LOOPBACK_ONLY = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def run_engine(result, length, **switches):
    """The first prompt is cut to `length`. Returns each prompt's log-probabilities, its tokens, and the log."""
    isolated = subprocess.run(["env", *LOOPBACK_ONLY, "true"], capture_output=True).returncode == 0
    program = sys.executable, "-m", "tests.integrations.sglang.engine", CHECKPOINT, result, str(length)
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    process = subprocess.run(
        [*LOOPBACK_ONLY * isolated, *program], cwd=ROOT, env=os.environ | switches, **streams, timeout=3600
    )
    assert result.exists(), process.stdout[-6000:]
    answers = json.loads(result.read_text())
    steps = [answer["input_token_logprobs"][1:] + answer["output_token_logprobs"] for answer in answers]
    return [torch.tensor([step[:2] for step in request]) for request in steps], process.stdout


@pytest.fixture(scope="module")
def off(tmp_path_factory):
    steps, log = run_engine(tmp_path_factory.mktemp("engine") / "off.json", 2501, TRITON_QSA_SGLANG="0")
    assert ([len(own) for own in steps], "QSA kernels for" in log) == ([2500 + 6, 149 + 6], False)
    return steps


def compare(on, off, mean):
    (on, tokens_on), (off, tokens_off) = (torch.cat(steps).T for steps in (on, off))
    assert tokens_on.tolist() == tokens_off.tolist()
    assert (on - off).abs().mean() < mean
    assert (on - off).abs().max() < 0.05


def test_log_probabilities_match_with_the_plugin_on_and_off(off, tmp_path):
    switches = {"TRITON_QSA_SGLANG": "all", "TRITON_QSA_RECORD": str(tmp_path / "own.npz")}
    on, log = run_engine(tmp_path / "on.json", 2501, **switches)
    compare(on, off, 0.0005)  # Losing one of each row's 512 blocks gives 0.0008, and 0.11 at most.
    assert ("QSA kernels for prefill, decode, indexer" in log, "leaves" in log) == (True, False)
    assert "the 16x64 indexer in bfloat16 on cpu: torch" in log
    blocks, positions = read_windows(tmp_path / "own.npz")["ctx2501_layer0"]
    assert (int(positions[0]), bool((blocks[-1] >= 0).all()), int(blocks.max()) > 512) == (2048, True, True)


@pytest.mark.parametrize("length", [40, pytest.param(2501, marks=pytest.mark.sweep)])
def test_they_match_on_the_triton_kernels_too(off, tmp_path, length):
    on, log = run_engine(tmp_path / "on.json", length, TRITON_QSA_SGLANG="all", TRITON_QSA_BACKEND="triton")
    shared = len(off[0]) if length == 2501 else length - 1
    assert set(re.findall(r"Triton's \w+ is \w+", log)) == {"Triton's attention is right", "Triton's indexer is right"}
    # The kernels round the softmax's weights to BF16, which SGLang's code for a CPU doesn't. That gives 0.0016.
    compare([on[0][:shared], on[1]], [off[0][:shared], off[1]], 0.003)
    assert ("indexer (backend triton)" in log, "leaves" in log) == (True, False)
