"""What runs with no torch. `make test-python-3.10` runs it on the oldest Python that we promise."""

import json
import os
import subprocess
import sys
from pathlib import Path

from triton_qsa.autotune.worker import Worker
from triton_qsa.cli.model_config import read_model
from tune.processes import in_new_processes

ROOT = Path(__file__).parent.parent


def test_every_file_is_of_this_pythons_syntax():
    sources = [path for folder in ("triton_qsa", "tune", "tests") for path in (ROOT / folder).rglob("*.py")]
    assert len([compile(path.read_bytes(), path, "exec") for path in sources]) > 100


def test_the_command_starts():
    assert "report" in subprocess.check_output([sys.executable, "-m", "triton_qsa", "--help"], text=True)


def test_a_models_shapes_and_buckets(tmp_path):
    config = {"num_attention_heads": 24, "num_key_value_heads": 2, "indexer_n_heads": 4, "indexer_head_dim": 128}
    (tmp_path / "config.json").write_text(json.dumps(config))
    shapes, _ = read_model(tmp_path, 2)
    assert [(shape.label, len(shape.buckets())) for shape in shapes] == [("(12,1)", 1540), ("4x128", 2772)]


def test_a_worker_and_each_job_of_the_tools_get_a_process_of_their_own():
    worker = Worker()
    pids = {os.getpid(), worker.call(60, os.getpid), *in_new_processes([os.getpid] * 3)}
    worker.close()
    assert len(pids) == 5
