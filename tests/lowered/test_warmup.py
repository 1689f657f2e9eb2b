"""Nothing compiles after warm-up."""

from collections import Counter
from itertools import product

import pytest
import torch

import triton_qsa
from tests.support import batch, change
from triton_qsa.bench.catalogue import Request
from triton_qsa.bench.indexer import IndexBatch
from triton_qsa.bench.workloads import request_rows
from triton_qsa.core.indexer.op import IndexerShape


@pytest.fixture
def specialisations(lowered, launches, monkeypatch):
    """Of the launches since it was last asked. The shipped table chooses the configurations."""
    monkeypatch.setattr("triton_qsa.core.machine.interpreting", lambda: False)
    monkeypatch.setattr("triton_qsa.core.machine.stack", lambda _: lowered.stack)
    change(monkeypatch, "triton", limits=lambda _: None)  # The tensors are on the CPU.

    def take():
        found = {(launch.kernel.__name__, id(launch.compiled)) for launch in launches}
        launches.clear()
        return found

    return take


def test_attention(specialisations):
    dtypes = torch.int32, torch.int32, torch.int32, torch.int64
    triton_qsa.warmup(24, 2, index_dtypes=dtypes, device="cpu", backend="triton")
    warm = specialisations()
    # Each op has a plan at three widths, and a row kernel with and without splits. They share the tile kernel, with and
    # without splits, and a combine for each path.
    counts = Counter(kernel for kernel, _ in warm)
    assert counts == {"plan_kernel": 2 * 3, "row_kernel": 2 * 2, "tile_kernel": 2, "combine_kernel": 2}

    sizes = (1, 5, 1), (3, 200, 16), (16, 1008, 17), (17, 2000, 2048), (1000, 3000, 600), (2, 9, 3000)
    for rows, prefix, top_k in sizes:
        b = batch((prefix, rows), heads=(24, 2), dim=256, top_k=top_k)
        k, v = torch.cat(b[1:3], -1).chunk(2, -1) if rows % 2 else torch.stack(b[1:3], 1).unbind(1)
        triton_qsa.block_sparse_attention(b.q, k, v, *b[3:], 1 / rows, backend="triton")
        triton_qsa.sparse_attention(b.q, k, v, b.as_slots()[3], backend="triton")
    assert set() < specialisations() <= warm


def test_the_indexer(specialisations):
    triton_qsa.warmup_indexer(4, 128, device="cpu", backend="triton")
    warm = specialisations()
    for (prefix, rows), paged in product([(5, 1), (4000, 17), (90_000, 1), (33_000, 300)], (False, True)):
        requests = request_rows([Request(prefix, rows)] * 2)
        IndexBatch(*requests, IndexerShape(4, 1, 128), 512, torch.device("cpu"), paged).call("triton")()
    assert set() < specialisations() <= warm
