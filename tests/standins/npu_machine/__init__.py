"""A stand-in for a machine with an NPU. The interpreter runs the kernels; this supplies the name, clock and faults.

With this folder on PYTHONPATH, `sitecustomize.py` installs it in every process, workers included.
"""

import ctypes
import os
import sys
import time
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from types import SimpleNamespace

import torch

from tests.standins import cann_op
from triton_qsa.autotune.worker import failure
from triton_qsa.backends import cann, triton
from triton_qsa.bench import attention, measure
from triton_qsa.core import machine
from triton_qsa.core.attention.arguments import Blocks

VARIABLE = "STANDIN_NPU"


@dataclass
class StandinNpu:
    """Settings name configurations as "field=value". A call takes 100 us, times each factor that applies."""

    soc: str = "Ascend910_9362"
    cann: str = "9.0.0"
    triton: str = "3.6.0.post4"
    factors: dict = field(default_factory=dict)
    faults: dict = field(default_factory=dict)  # Setting: the name of a method below.
    cann_us: float = 300
    peer_us: float | None = None  # None if sgl_kernel_npu isn't installed.
    log: str | None = None  # A file that gets a line, with the process id, for each launch and compilation.
    now_us: float = 0

    def install(self, monkeypatch):
        ours, canns, real_warmup = triton.BACKEND.ops, cann.BACKEND.ops, triton.warmup
        real_run, real_select, real_cann = ours["attention"], ours["indexer"], canns["attention"]
        self.calls = []

        @lru_cache(maxsize=4)
        def interpret(config, op, q):  # Timed repeats needn't wait for the interpreter. `q` counts by identity.
            return real_run(self.call, config)

        def run(call, config):
            config = triton._forced.get() or config
            if self.compiling:
                return real_run(call, config)
            self.call = call
            self._note("run", config)
            self.now_us += 100 * torch.tensor(self._matches(self.factors, config)).prod().item()
            out, lse = interpret(config, isinstance(call.selection, Blocks), call.q)
            for fault in self._matches(self.faults, config):
                out = getattr(self, fault)(out, call) if fault != "no_compile" else out
            return out, lse

        def select(call, config):
            config = triton._forced.get() or config
            out = real_select(call, config)
            if not self.compiling:
                self._note("run", config)
                self.now_us += 100 * torch.tensor(self._matches(self.factors, config)).prod().item()
            return out.flip(1) if "wrong" in self._matches(self.faults, config) else out

        def warmup(shape, device, config, *rest):
            self._note("compile", config)
            if "no_compile" in self._matches(self.faults, config):
                raise RuntimeError("ub overflow, requires 2000000 bits")
            self.compiling = True
            real_warmup(shape, device, config, *rest)
            self.compiling = False

        def run_cann(call, config):
            self.now_us += self.cann_us
            out, lse = real_cann(call, config)
            return getattr(self, self.faults["cann"])(out, call) if "cann" in self.faults else out, lse

        def peer(inputs):
            if self.peer_us is None:
                raise ImportError("no sgl_kernel_npu")

            def call():
                self.now_us += self.peer_us
                return attention.sparse_attention(*inputs.slots, backend="torch")

            return call

        self.compiling = False
        monkeypatch.setattr(machine, "stack", lambda _: machine.Stack(self.soc, self.cann, self.triton))
        monkeypatch.setattr(measure, "time", SimpleNamespace(perf_counter=lambda: self.now_us / 1e6))
        monkeypatch.setitem(ours, "attention", run)
        monkeypatch.setitem(ours, "indexer", select)
        monkeypatch.setattr(triton, "warmup", warmup)
        monkeypatch.setitem(canns, "attention", run_cann)
        monkeypatch.setitem(attention.SUITE.peers["npu"], "sgl_kernel_npu attention", peer)
        monkeypatch.setitem(sys.modules, "torch_npu", cann_op.make())
        return self

    def _matches(self, by_setting, config):
        settings = {f"{name}={getattr(config, name)}" for name in config.__struct_fields__}
        return [value for setting, value in by_setting.items() if setting in settings]

    def _note(self, action, config):
        self.calls.append((action, config))
        if self.log:
            with Path(self.log).open("a") as log:
                print(os.getpid(), action, config, file=log)

    # Faults.

    def wrong(self, out, call):
        return out * 1.05

    def wrong_for_blocks_in_prefill(self, out, call):
        return out * 1.05 if isinstance(call.selection, Blocks) and len(out) == 12 else out

    def wrong_in_the_proof(self, out, call):
        return out * 1.05 if len(out) == 8 else out

    def unwritten(self, out, call):
        return out.new_empty(out.shape)

    def racy(self, out, call):
        return out + (len(self.calls) > 1 and self.calls[-2] == self.calls[-1]) * 1e-2

    def raises(self, out, call):
        raise RuntimeError("the aicore execution is abnormal")

    def crashes(self, out, call):
        ctypes.string_at(0)

    def hangs(self, out, call):
        time.sleep(3600)


class InlineWorker:
    """Stands in for a worker process, in tests whose subject is something else."""

    def submit(self, seconds, function, *arguments):
        self.work = function, arguments

    def result(self):
        try:
            return self.work[0](*self.work[1])
        except Exception as error:
            raise failure(error) from error

    def call(self, *work):
        self.submit(*work)
        return self.result()

    def close(self):
        pass
