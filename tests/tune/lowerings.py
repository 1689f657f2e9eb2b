"""Lowers test_lower.py's kernels for Ascend, which needs a process of its own, and prints the findings as JSON."""

import json
from collections import Counter

import torch

from triton_qsa.bench.workloads import Request, make_batch
from triton_qsa.kernels.config import default_config
from triton_qsa.problem import Blocks, Problem, TokenSlots
from tune import inspect_ir
from tune.standin_device import standin_device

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

    for rows, prefix, top_k in (1, 5, 1), (3, 200, 16), (16, 1008, 17), (17, 2000, 500), (1000, 3000, 512):
        b = make_batch([Request(prefix, rows)], top_k=top_k)
        k, v = torch.cat(b[1:3], -1).chunk(2, -1) if rows % 2 else b[1:3]
        for selection in Blocks(*b[3:], 4), TokenSlots(b.as_slots()[3]):
            attend(Problem(b.q, k, v, selection, 1 / rows, False), default_config(12))
    distinct = {id(launch.compiled): launch.kernel.__name__ for launch in launches}
    findings["compilations"] = Counter(distinct.values())

print(json.dumps(findings))
