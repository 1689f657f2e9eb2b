"""A failure of the machine or the workload is no candidate's, and each remedy that we name works."""

import errno
import re
import shlex
import signal
from functools import partial
from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.standins.npu_machine import InlineWorker
from tests.support import DEVICE, batch, restart
from triton_qsa import explain, explain_indexer
from triton_qsa.autotune import tasks, worker
from triton_qsa.autotune.attention import Attention
from triton_qsa.backends import BACKENDS, triton
from triton_qsa.backends.torch import TorchConfig, attend
from triton_qsa.bench import contenders
from triton_qsa.cli import main
from triton_qsa.core import machine
from triton_qsa.core.attention.config import default_config
from triton_qsa.core.attention.op import AttentionShape
from triton_qsa.core.indexer.op import IndexerShape
from triton_qsa.dispatch import lookup
from triton_qsa.dispatch.journal import PROOF, Journal
from triton_qsa.dispatch.table import Result

SHAPE, DEFAULT = AttentionShape(2, 1, 64), default_config(2, "npu")
OPTIONS = ["--heads", "2,1", "--dim", "64", "--jobs", "1"]
NO_MEMORY = "NPU out of memory. Tried to allocate 5.03 GiB (NPU 0; 60.96 GiB total capacity)"


@pytest.fixture
def tune(npu, monkeypatch, tmp_path):
    """The command, on a machine where the default configuration has passed. Torch computes for the kernels, faster."""
    monkeypatch.setattr(Attention, "axes", lambda *_: {"segment": (256, 512)})
    monkeypatch.setattr(tasks, "TIMED_RUNS", 3)
    monkeypatch.setattr("triton_qsa.kernels.attention.launch.attend", by_torch)
    monkeypatch.setattr(triton, "warmup", lambda *_: None)
    monkeypatch.setattr("triton_qsa.cli.check.check_trials", lambda *_, **__: [])
    np.savez(tmp_path / "own.npz", ctx50_blocks=[[3, 1], [0, 3]], ctx50_positions=[48, 49])
    Journal(DEVICE, lookup.user_folder()).add(SHAPE, PROOF, Result.of(DEFAULT))
    return ["tune", *OPTIONS, "--selections", str(tmp_path / "own.npz")]


def by_torch(call, _):
    return *attend(call, TorchConfig()), torch.ones(1)


def fail(monkeypatch, functions, name, error, when=lambda *_: True):
    real = functions[name]

    def failing(*arguments):
        if when(*arguments):
            raise error
        return real(*arguments)

    monkeypatch.setitem(functions, name, failing)


def takes(monkeypatch, seconds):
    """A run of a trial and a candidate lasts so long."""
    submit, result = InlineWorker.submit, InlineWorker.result

    def limited(self, limit, function, *arguments):
        self.late = function is tasks.run and seconds(*arguments[:2]) > limit
        submit(self, limit, function, *arguments)

    def answer(self):
        if self.late:
            raise worker.NoAnswerError("it gave no answer")
        return result(self)

    monkeypatch.setattr(InlineWorker, "submit", limited)
    monkeypatch.setattr(InlineWorker, "result", answer)


def faults():
    return Journal(DEVICE, lookup.user_folder()).faults(SHAPE)


def serving(**options):
    restart()
    return explain(*batch((70, 2), heads=(2, 1)).as_slots(), **options).backend


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError(NO_MEMORY),
        torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 72.00 MiB"),
        RuntimeError(f"{'x' * 999} call aclnnMatmul failed, error code is 207001 {'x' * 999}"),
        RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 8 bytes"),
        RuntimeError("LLVM ERROR: IO failure on output stream: No space left on device"),
        RuntimeError("Command 'bishengir-compile' died with <Signals.SIGKILL: 9>."),
        FileNotFoundError(errno.ENOENT, "No such file or directory", "bishengir-compile"),
        MemoryError(),
    ],
)
def test_the_machines_errors_are_known_even_inside_a_compilers(error):
    wrapped = ValueError("it didn't compile")
    assert type(worker.failure(wrapped)) is worker.WorkerError
    wrapped.__cause__ = error
    assert {type(worker.failure(x)) for x in (error, wrapped)} == {worker.MachineError}


def test_a_killed_worker_is_the_machines_failure():
    with pytest.raises(worker.MachineError, match="its process died: Killed"):
        worker.Worker().call(600, signal.raise_signal, signal.SIGKILL)


@pytest.mark.parametrize("backend", ["triton", "cann"])
def test_a_workload_that_does_not_fit_bars_nothing_and_a_lower_repeat_works(tune, monkeypatch, backend):
    fail(
        monkeypatch,
        BACKENDS[backend].ops,
        "attention",
        RuntimeError(NO_MEMORY),
        lambda call, _: len(call.q) == 40,
    )
    with pytest.raises(SystemExit, match=r"out of memory.* No candidate is blamed\. Lower --repeat, or free"):
        main([*tune, "--repeat", "20"])
    assert (faults(), serving()) == ({}, "triton")
    assert main([*tune, "--repeat", "2"]) == 0


@pytest.mark.parametrize("command", ["check", "tune"])
@pytest.mark.parametrize(
    ("functions", "name", "error"),
    [
        (BACKENDS["triton"].ops, "attention", torch.OutOfMemoryError(NO_MEMORY)),
        (vars(triton), "warmup", OSError(errno.ENOSPC, "No space left on device")),
        (vars(tasks), "cores", RuntimeError("the device is busy")),
    ],
)
def test_a_machine_in_trouble_takes_no_pass_away_and_a_second_run_works(
    tune, monkeypatch, command, functions, name, error
):
    arguments = tune if command == "tune" else ["check", *OPTIONS]
    with monkeypatch.context() as trouble:
        fail(trouble, functions, name, error)
        with pytest.raises(SystemExit, match=r"No candidate is blamed\. .*, and run the command again"):
            main(arguments)
    assert (faults(), serving()) == ({}, "triton")
    assert main(arguments) == 0


@pytest.mark.parametrize(("command", "limit"), [("check", "5"), ("tune", "60")])
def test_a_slow_workload_is_no_hang_and_a_higher_timeout_works(tune, monkeypatch, command, limit):
    arguments = tune if command == "tune" else ["check", *OPTIONS]
    takes(monkeypatch, lambda *_: 100)
    with pytest.raises(SystemExit, match=r"No candidate is blamed\. Raise --timeout, and run the command again"):
        main([*arguments, "--timeout", limit])
    assert (faults(), serving()) == ({}, "triton")
    assert main([*arguments, "--timeout", "200"]) == 0


def test_a_hang_in_check_takes_the_pass_away_until_check_passes(tune, monkeypatch):
    with monkeypatch.context() as trouble:
        takes(trouble, lambda *_: 3600)
        assert main(["check", *OPTIONS]) == 1
    assert serving() == "cann"
    assert (main(["check", *OPTIONS]), serving()) == (0, "triton")


def test_a_hang_beside_quick_runs_is_the_candidates_until_fresh(tune, monkeypatch):
    with monkeypatch.context() as trouble:
        takes(trouble, lambda _, candidate: 3600 * (candidate == "cann"))
        assert main([*tune, "--timeout", "5"]) == 0
    assert list(faults()) == ["cann"]
    assert (main([*tune, "--fresh"]), faults()) == (0, {})


def test_a_peer_that_does_not_fit_is_left_out(tune, npu, monkeypatch, caplog):
    npu.peer_us = 10
    fail(monkeypatch, vars(contenders), "_tried", RuntimeError(NO_MEMORY))
    assert (main(tune), faults()) == (0, {})
    assert "sgl_kernel_npu attention is left out of ctx50" in caplog.text


def test_a_top_k_that_the_indexer_declines_is_not_tuned(npu, monkeypatch, capsys):
    monkeypatch.setattr("triton_qsa.autotune.tunable.TINY_TOP_K", 4096)
    assert main(["tune", "--indexer", "4,64"]) == 1
    assert "Not tuned: the 4x64 indexer in bfloat16, as the indexer's kernels take a top_k" in capsys.readouterr().out
    assert not Journal(DEVICE, lookup.user_folder()).faults(IndexerShape(4, 1, 64))


@pytest.mark.parametrize("calls", ["attention", "batch-invariant", "a graph's row path", "indexer"])
def test_the_command_that_a_warning_names_turns_the_kernels_on(tune, monkeypatch, caplog, calls):
    b = batch((70, 2), heads=(4, 1), dtype=torch.float16)
    monkeypatch.setattr(machine, "capturing", lambda _: calls == "a graph's row path")

    def decision():
        restart()
        if calls == "indexer":
            return explain_indexer(b.q, b.k_cache[0])
        scale = -1.0 if calls == "a graph's row path" else None
        return explain(*b.as_slots(), scale, batch_invariant=calls == "batch-invariant")

    assert decision().backend != "triton"
    assert main(shlex.split(re.search("Run `triton-qsa (.*)`, then restart", caplog.text)[1])) == 0
    assert decision().backend == "triton"


def test_deleting_the_table_and_running_check_drops_only_the_tuning(tune, npu):
    def config():
        restart()
        return explain(*batch((48, 2), heads=(2, 1), top_k=2).as_slots()).config

    npu.factors = {"segment=256": 0.5}
    assert (main(tune), config().segment) == (0, 256)
    lookup.user_path(machine.stack(DEVICE), lookup.user_folder()).unlink()
    restart()
    assert (main(["check", *OPTIONS]), config()) == (0, DEFAULT)


def test_moving_a_damaged_table_away_lets_tune_run(tune, tmp_path):
    path = lookup.user_path(machine.stack(DEVICE), lookup.user_folder())
    path.write_text("{")
    with pytest.raises(SystemExit, match="Mend it or move it away"):
        main(tune)
    path.rename(tmp_path / "damaged.json")
    assert main(tune) == 0


def test_a_run_that_is_a_little_slower_than_one_near_the_limit_is_no_hang(tune, npu, monkeypatch):
    takes(monkeypatch, lambda _, candidate: 70 * (getattr(candidate, "segment", 0) == 256))
    clock = SimpleNamespace(monotonic=partial(next, count(step=40)))  # Every other run takes 40 s.
    monkeypatch.setattr("triton_qsa.autotune.runner.time", clock, raising=False)
    with pytest.raises(SystemExit, match="Raise --timeout"):
        main(tune)
    assert faults() == {}
