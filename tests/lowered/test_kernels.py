"""Every kernel gives the right result and passes every check of `tune.chip`, from both of its inputs."""

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from tests.support import batch, indices, rising_scores, tensors
from triton_qsa import block_sparse_attention
from triton_qsa.backends.triton import forcing
from triton_qsa.bench.catalogue import Request
from triton_qsa.bench.indexer import IndexBatch
from triton_qsa.bench.workloads import request_rows
from triton_qsa.core.attention.op import AttentionShape
from triton_qsa.core.attention.reference import expand_blocks
from triton_qsa.core.backward.op import BackwardShape
from triton_qsa.core.indexer.op import IndexerShape
from triton_qsa.kernels.common import target
from tune.chip.schedule.core import ScheduleCore
from tune.variants import variants

pytestmark = pytest.mark.usefixtures("on_cores", "spare_core")
INDEXER = IndexerShape(4, 1, 128)


def tuned(shape):
    """Every value that the tuner may try, several at a time. The sweep also has each on its own."""
    together = variants(shape, singly=False)
    alone = (changes for changes in variants(shape, singly=True) if changes not in together)
    return [*together, *(pytest.param(changes, marks=pytest.mark.sweep) for changes in alone)]


@pytest.mark.parametrize(
    ("requests", "core_count", "changes"),
    [
        pytest.param([(5000, 22), (70, 18)], 2, {}, id="gathered"),
        pytest.param([(1100, 20)], 1, {}, id="in place"),
        pytest.param([(5000, 1), (900, 3)], 20, {}, id="split"),
        pytest.param([(3001, 2), (300, 1)], 2, {"queries": 0}, id="rows"),
        pytest.param([(3001, 1)], 4, {"queries": 0}, id="a row split"),
    ],
)
def test_attention(triton_run, configure, cores, requests, core_count, changes):
    configure(**changes)
    cores(core_count)
    triton_run.both(batch(*requests, heads=(12, 1), dim=256, top_k=200), path="row" if changes else "tile")


@pytest.mark.parametrize("path", ["tile", pytest.param("row", marks=pytest.mark.slow_stream)])
def test_prefill_at_full_width(triton_run, configure, path):
    """Qwen3.8-Flash-Next on one rank: (24,2) heads and 2,051 slots, through both ops."""
    configure(**{"queries": 0} if path == "row" else {})
    b = batch((9002, 12 if path == "tile" else 1), heads=(24, 2), dim=256, top_k=512)
    assert (b.as_slots()[3] >= 0).sum(1).max() == 2051
    triton_run.both(b, path=path)


def test_a_context_that_is_dense_only_at_its_start(triton_run, cores):
    """The cube reads its first stretch in place. The second has no selected block, and the third has a few."""
    cores(1)
    b = batch((8300, 10), heads=(12, 1), top_k=300)
    b.block_indices[:] = indices(torch.rand(10, 1024).topk(300).indices)
    b.block_indices[:, 0] = indices(range(2048, 2068, 2))
    triton_run.blocks(b, path="tile")


def test_scores_that_outgrow_their_references(triton_run, cores):
    cores(1)
    triton_run.slots(*rising_scores(10, dim=256, tokens=2048), path="tile")


@pytest.mark.parametrize("path", ["tile", "row"])
def test_no_nan_of_ours_reaches_the_cube(triton_run, configure, path):
    """The workspace and slot 0 hold NaN, the tile is short, its steps are odd, and one row has a slot past the pool."""
    configure(**{"queries": 0} if path == "row" else {})
    q, k, v = tensors(3, 200, (12, 1), 256, torch.float16)
    k[0] = v[0] = torch.nan
    slots = torch.arange(4, 144).repeat(3, 1)
    slots[1, 8:], slots[2, 5] = -1, 200
    triton_run.slots(q, k, v, indices(slots), path="ttr" if path == "tile" else path)


def test_rows_that_end_early_or_have_a_fault_in_either_vector_cores_part(triton_run, configure, cores):
    configure(queries=0)
    cores(1)
    slots = torch.arange(1100).repeat(4, 1)
    slots[0, 70:], slots[1, 1027:], slots[2, 700], slots[3, 130:], slots[3, 3] = -1, -1, 1100, -1, 1100
    triton_run.slots(*tensors(4, 1100, (12, 1)), indices(slots), path="row")


@pytest.mark.parametrize("changes", [*tuned(AttentionShape(12, 1)), {"unit_flag": True}], ids=str)
def test_attention_as_the_tuner_may_configure_it(triton_run, configure, cores, changes):
    """Tiles that are gathered and read in place, whose last segments have one step, two and more."""
    configure(**changes | {"max_share": 1.0})  # A lower one only sends more to the row path.
    cores(1)
    rows = changes.get("queries", 10)
    b = batch((3000, rows), (600, rows), (8, rows), (70, rows), heads=(12, 1), dim=256, top_k=200)
    triton_run.blocks(b, path="tile")


@pytest.mark.parametrize(("group", "queries"), [(6, 21), (3, 31), (3, 16)])
def test_the_tuners_tiles_for_smaller_groups(triton_run, configure, cores, group, queries):
    """Past 16 queries, the masks and the plan's merge have twice the lanes."""
    configure(queries=queries)
    cores(1)
    triton_run.blocks(batch((3000, queries), (300, queries), heads=(group, 1), dim=256, top_k=100), path="tile")


@pytest.mark.parametrize(
    "changes",
    [{}, *(pytest.param(own, marks=pytest.mark.sweep) for own in variants(BackwardShape(12, 1), True))],
    ids=str,
)
def test_the_backward_pass(triton_run, configure, cores, changes):
    """The two programs add to the same slots. Their tiles are gathered and read in place, and the last one is short."""
    configure(**changes)
    b = batch((3000, 10), (600, 10), (5, 3), heads=(24, 2), dim=256, top_k=100)
    triton_run.gradients(block_sparse_attention, b[:3], b[3:], expand_blocks(*b[3:], 64), path="tile")


def test_the_backward_pass_where_one_program_reads_several_contexts_in_place(triton_run, configure, cores):
    """Their last segments have each number of steps."""
    configure(max_context=4.0)
    cores(1)
    b = batch((1500, 10), (700, 10), (900, 10), (1100, 10), heads=(12, 1), dim=256, top_k=100)
    triton_run.gradients(block_sparse_attention, b[:3], b[3:], expand_blocks(*b[3:], 64), path="tile")


def test_a_pack(triton_run):
    triton_run.pack([3, 0, 13, 5], heads=(12, 1), dim=256)


@pytest.fixture
def spare_core(monkeypatch):
    """triton-ascend 3.2.0 has the second vector core repeat the first's code, with its stores switched off.

    Its reads of the kernels' running state then race with the first core's writes. It gets noise for them here, so the
    tests show that whatever it reads, it stores nothing, stays inside every tensor and keeps to the flags.
    """
    load, noise = ScheduleCore.load, np.random.default_rng(0)
    state = "states", "kept_grades", "kept_indices", "references", "sums", "acc", "acc_stats"

    def racing_load(core, source, buffer, text):
        if core.name != "vector1" or source.name not in state:
            load(core, source, buffer, text)
        elif source.array.size:  # It raises outside the tensor.
            core.use("MTE2", buffer)
            buffer.array.view(np.int32)[...] = noise.integers(-(2**31), 2**31, buffer.shape) >> noise.integers(32)

    if target.VECTOR_CORES == 1:
        monkeypatch.setattr(ScheduleCore, "load", racing_load)


def indexer_inputs(requests, top_k, paged, shape=INDEXER):
    """One row has many ties."""
    inputs = IndexBatch(*request_rows(requests), shape, top_k, torch.device("cpu"), paged)
    inputs.packed[0][1, :, 1:] = 0
    return inputs


@pytest.mark.parametrize(
    ("paged", "core_count", "top_k"),
    [(False, 1, 512), (False, 20, 100), (True, 20, 512)],
    ids=["whole", "split", "paged"],
)
def test_the_indexer(cores, paged, core_count, top_k):
    """Over three segments. In the paged form, a long row and a short one each lack a page."""
    cores(core_count)
    inputs = indexer_inputs([Request(70_000, 3), Request(150, 1)], top_k, paged)
    inputs.paged[2][:, 1] = -1
    assert torch.equal(inputs.call("triton")(), inputs.call("torch")())


@pytest.mark.sweep
@pytest.mark.parametrize(("heads", "top_k", "paged"), [(16, 2048, False), (7, 1000, False), (16, 2048, True)])
def test_the_indexer_with_more_heads_and_a_longer_list(cores, heads, top_k, paged):
    """Only with over four heads does a loop carry the sum of a packed row's lines."""
    cores(1)
    inputs = indexer_inputs([Request(70_000, 2)], top_k, paged, IndexerShape(heads, 1, 256))
    assert torch.equal(inputs.call("triton")(), inputs.call("torch")())


@pytest.mark.parametrize("changes", tuned(INDEXER), ids=str)
def test_the_indexer_as_the_tuner_may_configure_it(cores, changes):
    """The last step has 200 of 256 keys, 72 of 128, or 8 of 64."""
    cores(1)
    inputs = indexer_inputs([Request(4 * (8192 + 200) - 3, 3)], 512, paged=False)
    # A table of an earlier release may ask for unit flags.
    with forcing(replace(INDEXER.default_config("npu"), **changes, unit_flag=True)):
        assert torch.equal(inputs.call("triton")(), inputs.call("torch")())
