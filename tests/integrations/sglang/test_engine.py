"""A whole engine on the tiny checkpoint that `make test-sglang` saves."""

import json
import os
import subprocess
import sys
from pathlib import Path

import torch

from triton_qsa.core.recordings import read_windows

ROOT = Path(__file__).parents[3]
CHECKPOINT = ROOT / "build" / "tiny-qwen4"

# The engine's torch store listens on every interface, so it gets a network of its own where that is allowed.
LOOPBACK_ONLY = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def run_engine(result, **switches):
    isolated = subprocess.run(["env", *LOOPBACK_ONLY, "true"], capture_output=True).returncode == 0
    command = [*LOOPBACK_ONLY * isolated, sys.executable, "-m", "tests.integrations.sglang.engine", CHECKPOINT, result]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    process = subprocess.run(command, cwd=ROOT, env=os.environ | switches, timeout=900, **streams)
    assert result.exists(), process.stdout[-6000:]
    answers = json.loads(result.read_text())
    steps = [answer["input_token_logprobs"][1:] + answer["output_token_logprobs"] for answer in answers]
    return torch.tensor([step[:2] for request in steps for step in request]).T, process.stdout


def test_log_probabilities_match_with_the_plugin_on_and_off(tmp_path):
    (off, tokens_off), log_off = run_engine(tmp_path / "off.json", TRITON_QSA_SGLANG="0")
    switches = {"TRITON_QSA_SGLANG": "all", "TRITON_QSA_RECORD": str(tmp_path / "own.npz")}
    (on, tokens_on), log_on = run_engine(tmp_path / "on.json", **switches)

    assert (len(on), tokens_on.tolist()) == (2500 + 149 + 2 * 6, tokens_off.tolist())
    assert (on - off).abs().mean() < 0.0005  # Losing one of each row's 512 blocks gives 0.0008, and 0.11 at most.
    assert (on - off).abs().max() < 0.05

    assert ("QSA kernels for prefill, decode, indexer" in log_on, "leaves" in log_on) == (True, False)
    assert "QSA kernels for" not in log_off
    assert "the 16x64 indexer in bfloat16 on cpu: torch" in log_on
    blocks, positions = read_windows(tmp_path / "own.npz")["ctx2501_layer0"]
    assert (int(positions[0]), bool((blocks[-1] >= 0).all()), int(blocks.max()) > 512) == (2048, True, True)
