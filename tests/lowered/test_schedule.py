"""The scheduled IR of every kernel gives the right result, and its flags rule out races and deadlocks."""

import numpy as np
import pytest
import torch

from tests.support import batch
from triton_qsa.bench.catalogue import Request
from triton_qsa.bench.indexer import IndexBatch
from triton_qsa.bench.workloads import request_rows
from triton_qsa.kernels import target
from triton_qsa.key import Shape
from tune.schedule.core import Core

pytestmark = pytest.mark.usefixtures("scheduled")


@pytest.mark.parametrize(
    ("requests", "core_count", "changes"),
    [
        pytest.param([(5000, 22), (70, 18)], 2, {}, id="gathered"),
        pytest.param([(1100, 20)], 1, {}, id="in place"),
        pytest.param([(5000, 1), (900, 3)], 20, {}, id="split"),
        pytest.param([(300, 3)], 2, {"queries": 0}, id="rows"),
    ],
)
def test_attention(triton_run, configure, cores, requests, core_count, changes):
    configure(**changes)
    cores(core_count)
    triton_run.both(batch(*requests, heads=(12, 1), dim=256, top_k=200), path="row" if changes else "tile")


@pytest.mark.parametrize(
    "changes",
    [
        {"segment": 128},
        {"segment": 256, "queries": 5},
        {"segment": 1024},
        {"sync_solver": False},
        {"multibuffer": False},
    ],
    ids=str,
)
def test_other_configurations_of_the_tables_and_the_tuner(triton_run, configure, changes):
    configure(**changes)
    triton_run.blocks(batch((3000, 14), (70, 6), heads=(24, 2), dim=256, top_k=300), path="tile")


@pytest.fixture
def spare_core(monkeypatch):
    """triton-ascend 3.2.0 has the second vector core repeat the first's code, with its stores switched off.

    Its reads of a row's kept scores then race with the first core's writes. It gets noise for them here, so the test
    shows that whatever it reads, it stores nothing, stays inside every tensor and keeps to the flags.
    """
    load, noise = Core.load, np.random.default_rng(0)

    def racing_load(core, source, buffer, text):
        load(core, source, buffer, text)
        if core.name == "vector1" and source.name in ("states", "kept_scores", "kept_indices") and buffer.array.size:
            assert not any(access.writes for access in core.accesses)
            core.accesses.pop()
            buffer.array.view(np.int32)[...] = noise.integers(-(2**31), 2**31, buffer.shape) >> noise.integers(32)

    if target.VECTOR_CORES == 1:
        monkeypatch.setattr(Core, "load", racing_load)


@pytest.mark.usefixtures("spare_core")
@pytest.mark.parametrize(
    ("paged", "core_count", "top_k"),
    [(False, 1, 512), (False, 20, 100), (True, 20, 512)],
    ids=["whole", "split", "paged"],
)
def test_the_indexer(cores, paged, core_count, top_k):
    """With ties, over three segments."""
    cores(core_count)
    rows = request_rows([Request(70_000, 3), Request(9, 1)])
    inputs = IndexBatch(*rows, Shape(4, 1, 128, indexer=True), top_k, torch.device("cpu"), paged)
    inputs.packed[0][1, :, 1:] = 0
    assert torch.equal(inputs.call("triton")(), inputs.call("torch")())
