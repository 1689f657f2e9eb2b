"""Lowers and runs the kernels of test_lowered.py, which needs a process of its own, and prints the findings as JSON."""

import json
from itertools import product
from unittest.mock import patch

import torch
from msgspec.structs import replace

import triton_qsa
from triton_qsa import reference
from triton_qsa.bench.catalogue import Request
from triton_qsa.bench.indexer import IndexInputs
from triton_qsa.bench.workloads import make_batch, request_rows
from triton_qsa.kernels.config import default_config
from triton_qsa.key import Shape
from triton_qsa.problem import Blocks, Problem, TokenSlots
from tune import inspect_ir
from tune.schedule.execute import execute
from tune.schedule.timing import replay
from tune.standin_device import standin_device, standin_stack

CPU = torch.device("cpu")

with standin_device("Ascend910_9362") as launches:
    import triton
    import triton.language as tl

    from triton_qsa.kernels.launch import attend

    @triton.jit
    def copy(x, y, count, SIZE: tl.constexpr):
        for start in range(0, count, SIZE):
            tl.store(y + start + tl.arange(0, SIZE), tl.load(x + start + tl.arange(0, SIZE)))

    @triton.jit
    def permute(x, y, order, SCATTER: tl.constexpr):
        lane = tl.arange(0, 32)
        index = tl.load(order + lane)
        tl.store(y + (index if SCATTER else lane), tl.load(x + (lane if SCATTER else index)))

    @triton.jit
    def mixed(x, y):
        at = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
        tl.store(y + at, tl.exp(tl.dot(tl.load(x + at), tl.load(x + at))))

    x, order = torch.empty(8), torch.empty(8, dtype=torch.int32)
    kernels = {
        "copy": lambda: copy[(1,)](x, x, 7, 1024, multibuffer=False),
        "overflow": lambda: copy[(1,)](x, x, 7, 65536),
        "retry": lambda: copy[(1,)](x, x, 7, 32768),
        "element gather": lambda: permute[(1,)](x, x, order, False),
        "element scatter": lambda: permute[(1,)](x, x, order, True),
        "no flags": lambda: mixed[(1,)](x, x, disable_auto_inject_block_sync=True),
    }
    findings = {}
    for name, launch in kernels.items():
        launch()
        log = launches.pop().compiled.log
        findings[name] = {"memory": inspect_ir.on_chip_bytes(log), "faults": inspect_ir.faults(log)}

    def specialisations(calls):
        launches.clear()
        calls()
        return {id(launch.compiled) for launch in launches}

    def serve():
        for rows, prefix, top_k in (
            (1, 5, 1),
            (3, 200, 16),
            (16, 1008, 17),
            (17, 2000, 2048),
            (1000, 3000, 600),
            (2, 9, 3000),
        ):
            b = make_batch([Request(prefix, rows)], top_k=top_k)
            k, v = torch.cat(b[1:3], -1).chunk(2, -1) if rows % 2 else torch.stack(b[1:3], 1).unbind(1)
            triton_qsa.block_sparse_attention(b.q, k, v, *b[3:], 1 / rows, backend="triton")
            triton_qsa.sparse_attention(b.q, k, v, b.as_slots()[3], backend="triton")

    with (  # The stand-in's tensors are on the CPU.
        patch("triton_qsa.backends.triton.decline", return_value=None),
        patch("triton_qsa.machine.stack", return_value=standin_stack("Ascend910_9362")),
    ):
        dtypes = torch.int32, torch.int32, torch.int32, torch.int64
        warm = specialisations(lambda: triton_qsa.warmup(24, 2, index_dtypes=dtypes, device="cpu", backend="triton"))
        findings["compilations"] = {"in warm-up": len(warm), "after it": len(specialisations(serve) - warm)}

    # The scheduled IR, run on the stand-in cores: gathered, read in place, split, and on the row path.
    findings["scheduled"] = {}
    cases = {
        "gathered": ([(5000, 12), (70, 8)], 1, {}),
        "in place": ([(1100, 10)], 1, {}),
        "split": ([(5000, 1), (900, 3)], 20, {}),
        "rows": ([(300, 2)], 2, {"queries": 0}),
    }
    for name, (requests, cores, changes) in cases.items():
        b = make_batch([Request(*request) for request in requests], top_k=200)
        slots = b.as_slots()[3]
        expected = reference.attention(*b[:3], slots.tolist())
        for selection in Blocks(*b[3:], 4), TokenSlots(slots):
            launches.clear()
            with patch("triton_qsa.kernels.target.cores", return_value=cores):
                *result, done = attend(
                    Problem(*b[:3], selection, 1 / 16, True), replace(default_config(12, "npu"), **changes)
                )
            for launch in launches:
                execute(launch)
            verdict = [reference.mismatch(result, expected), float(done.float().mean())]
            findings["scheduled"][f"{name}, {type(selection).__name__}"] = verdict

    # The indexer likewise: ties, three segments, splits and pages.
    findings["selected"], shape = {}, Shape(4, 1, 128, indexer=True)
    for name, paged, cores, top_k in ("packed", False, 1, 512), ("split", False, 20, 100), ("paged", True, 20, 512):
        inputs = IndexInputs(*request_rows([Request(70_000, 3), Request(9, 1)]), shape, top_k, CPU, paged)
        inputs.packed[0][1, :, 1:] = 0
        launches.clear()
        with (
            patch("triton_qsa.backends.triton.decline", return_value=None),
            patch("triton_qsa.kernels.target.cores", return_value=cores),
        ):
            out = inputs.call("triton")()
        for launch in launches:
            execute(launch)
        findings["selected"][name] = [torch.equal(out, inputs.call("torch")()), len(launches)]

    with patch("triton_qsa.backends.triton.decline", return_value=None):
        warm = specialisations(lambda: triton_qsa.warmup_indexer(4, 128, device="cpu", backend="triton"))
        for (prefix, rows), paged in product([(5, 1), (4000, 17), (90_000, 1), (33_000, 300)], (False, True)):
            inputs = IndexInputs(*request_rows([Request(prefix, rows)] * 2), shape, 512, CPU, paged)
            findings["compilations"]["after it"] += len(specialisations(inputs.call("triton")) - warm)

    # Work that can be counted by hand.
    @triton.jit
    def product(a, b, c):
        at = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
        tl.store(c + at, tl.dot(tl.load(a + at), tl.load(b + at)))

    @triton.jit
    def exponential(x, y):
        tl.store(y + tl.arange(0, 8192), tl.exp(tl.load(x + tl.arange(0, 8192))))

    @triton.jit
    def root(x, y):
        tl.store(y + tl.arange(0, 64), tl.sqrt(tl.load(x + tl.arange(0, 64))))

    x, y, half = torch.ones(2**16), torch.zeros(2**16), torch.ones(4096, dtype=torch.bfloat16)
    findings["work"] = {}
    for name, (call, misses) in {
        "one buffer": (lambda: copy[(1,)](x, y, 2**16, 8192, multibuffer=False), {}),
        "two buffers": (lambda: copy[(1,)](x, y, 2**16, 8192), {}),
        "from HBM": (lambda: copy[(1,)](x, y, 2**16, 8192), {"x": 1}),
        "small copies": (lambda: copy[(1,)](x, y, 640, 64), {}),
        "exponential": (lambda: exponential[(1,)](x, y), {}),
        "product": (lambda: product[(1,)](half, half, y), {}),
        "unknown": (lambda: root[(1,)](x, y), {}),
        "out of bounds": (lambda: exponential[(1,)](x[:8191], y), {}),
    }.items():
        call()
        try:
            timing = replay(execute(launches.pop())[0], 90, misses)
            findings["work"][name] = {"cycles": timing.cycles, **timing.busy}
        except (NotImplementedError, IndexError) as error:
            findings["work"][name] = str(error)

print(json.dumps(findings))
