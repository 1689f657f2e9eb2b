"""CPU time of every interface on this host: `OMP_NUM_THREADS=1 python -m tests.bench.host_times [SECTION ...]`."""

import os
import resource
import subprocess
import sys
import tempfile
import time
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import torch

import triton_qsa
from triton_qsa.bench.catalogue import Request
from triton_qsa.bench.indexer import PEERS, IndexBatch
from triton_qsa.bench.workloads import make_batch, request_rows
from triton_qsa.core import machine
from triton_qsa.core.indexer.op import IndexerShape

CPU = torch.device("cpu")
ATTENTION = {"1 row at 3K": [Request(3001, 1)], "300 rows at 41K": [Request(41_003, 300)]}
SELECTION = {
    "packed, 1 row at 3K": [Request(3001, 1)],
    "packed, 1,500 rows at 90K": [Request(90_001, 1500)],
    "packed, 48 requests of 50 rows at 9K": [Request(9001, 50)] * 48,
    "packed, a first chunk of 3,000": [Request(0, 3000)],
    "paged, 1 row at 3K": [Request(3001, 1)],
    "paged, 96 requests at 5K and one at 200K": [Request(5001, 1)] * 96 + [Request(200_001, 1)],
    "paged, 24 requests of 3 rows at 50K": [Request(50_001, 3)] * 24,
}
FIRST_CALL = "x = torch.zeros(1, 1, 64).bfloat16(); triton_qsa.sparse_attention(x, x, x, torch.tensor([[0]]))"


def show(name, *calls, clock=time.process_time):
    """For each call, the least of at least three runs, or of as many as fit in half a second."""
    for index, call in enumerate(calls):
        times = []
        while len(times) < 3 or sum(times) < 0.5:
            start = clock()
            call()
            times.append(clock() - start)
        print(f"{'' if index else name:{0 if index else 64}}{min(times) * 1e3:12.3f} ms", end="")
    print(flush=True)


def plain_attention(q, k_cache, v_cache, slots):
    def chunk(q, slots):
        k, v = (cache.flatten(0, 1)[slots.clamp(min=0)].transpose(1, 2).float() for cache in (k_cache, v_cache))
        scores = q.unflatten(1, (k.shape[1], -1)).float() @ k.mT / 16
        return (scores.masked_fill(slots[:, None, None] < 0, -torch.inf).softmax(-1) @ v).flatten(1, 2).to(q.dtype)

    return torch.cat([chunk(*pair) for pair in zip(q.split(4), slots.split(4), strict=True)])


def plain_merge(outputs, lses):
    lse = torch.stack(lses).logsumexp(0)
    return sum(out * (own - lse).exp()[..., None] for out, own in zip(outputs, lses, strict=True)).bfloat16(), lse


def index_inputs(name):
    return IndexBatch(*request_rows(SELECTION[name]), IndexerShape(4, 1, 128), 512, CPU, "paged" in name)


def attention():
    """The torch backend, then plain torch."""
    for name, requests in ATTENTION.items():
        batch = make_batch(requests)
        plain = partial(plain_attention, *batch.as_slots())
        show(f"block op, {name}", partial(triton_qsa.block_sparse_attention, *batch), plain)
        show(f"token op, {name}", partial(triton_qsa.sparse_attention, *batch.as_slots()), plain)


def selection():
    """The torch backend, then `einsum` and `topk` told each request's range."""
    for name in SELECTION:
        inputs = index_inputs(name)
        show(name, inputs.call("torch"), PEERS["einsum and topk"](inputs))


def merge():
    """Ours, then plain torch."""
    for rows, parts in (1, 2), (3000, 4):
        arguments = [torch.randn(rows, 24, 256).bfloat16()] * parts, [torch.randn(rows, 24)] * parts
        calls = (partial(function, *arguments) for function in (triton_qsa.merge_attention, plain_merge))
        show(f"{parts} parts of {rows} rows", *calls)


def host():
    """With a 910C's tables, and with Triton's launches and the CANN op doing nothing."""
    from tests.support import restart

    def cann_op(query, *_, **__):
        return query, None, None

    with (
        patch.dict(os.environ, TRITON_INTERPRET="1"),
        patch.dict(sys.modules, torch_npu=SimpleNamespace(npu_sparse_flash_attention=cann_op)),
        patch.object(machine, "stack", lambda _: machine.Stack("Ascend910_9362", "9.0.0", "3.6.0")),
        patch("triton.runtime.jit.KernelInterface.__getitem__", lambda *_: lambda *_, **__: None),
        patch.multiple("triton_qsa.kernels.common.target", launching_on=nullcontext, cores=lambda _: 20),
    ):
        for name, requests in ATTENTION.items():
            batch = make_batch(requests)
            for backend in ("triton", "cann"):
                show(f"{backend} block op, {name}", partial(triton_qsa.block_sparse_attention, *batch, backend=backend))
            slots = batch.as_slots()
            show(f"triton token op, {name}", partial(triton_qsa.sparse_attention, *slots, backend="triton"))
        full = make_batch([Request(0, 8192)])
        call = partial(triton_qsa.block_sparse_attention, *full, backend="triton")
        forget = sys.modules["triton_qsa.kernels.common.replay"].record.cache_clear
        show("triton block op, 8,192 rows, then with new shapes", call, lambda: (forget(), call()))
        for name in list(SELECTION)[1::3]:
            show(f"triton selection, {name}", index_inputs(name).call("triton"))
        explain = partial(triton_qsa.explain, *slots, backend="triton")
        show("explain, then with the tables unread", explain, lambda: (restart(), explain()))
        for warm in partial(triton_qsa.warmup, 24, 2), partial(triton_qsa.warmup_indexer, 4, 128):
            with patch("triton_qsa.backends.triton.warmup"):
                show(f"{warm.func.__name__}'s choices", lambda warm=warm: (restart(), warm(backend="triton")))


def processes():
    """From start to exit, with workers."""

    def clock():
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    commands = "--help", "info", "check --heads 4,1", "bench --heads 6,1 --workload long --runs 3"
    programs = "pass", "import triton_qsa", "import torch", f"import torch, triton_qsa; {FIRST_CALL}"
    for arguments in *(["-c", code] for code in programs), *(["-m", "triton_qsa", *c.split()] for c in commands):
        with tempfile.TemporaryDirectory() as tables:
            options = {"env": os.environ | {"TRITON_QSA_TABLES": tables}, "capture_output": True, "check": True}
            name = " ".join(arguments[1:]).replace(FIRST_CALL, "a first call")
            show(name, partial(subprocess.run, [sys.executable, *arguments], **options), clock=clock)


if __name__ == "__main__":
    for section in (attention, selection, merge, host, processes):
        if section.__name__ in (sys.argv[1:] or [section.__name__]):
            print(f"\n{section.__name__}: {section.__doc__}")
            section()
