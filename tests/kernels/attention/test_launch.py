"""What the launchers allocate and launch at full size."""

from dataclasses import replace

import msgspec
import pytest
import torch

from tests.kernels.dry_run import DryRun, empty_call
from tests.support import batch, indices, restart
from triton_qsa import block_sparse_attention
from triton_qsa.autotune.attention import Attention
from triton_qsa.core.attention.config import default_config
from triton_qsa.core.attention.op import AttentionShape
from triton_qsa.core.sizes import SHIPPED_SHAPES
from triton_qsa.kernels.attention import staged
from triton_qsa.kernels.attention.tiling import FORWARD, tiling
from triton_qsa.kernels.common.launcher import compiling_only


@pytest.mark.parametrize("heads", [*SHIPPED_SHAPES, (64, 1), (8, 8)], ids=str)
@pytest.mark.parametrize("op", ["blocks", "slots"])
@pytest.mark.parametrize("top_k", [512, 2048])
@pytest.mark.parametrize("cores", [24, 132])
def test_8192_rows_take_few_launches_and_128_mib_at_most(monkeypatch, heads, op, top_k, cores):
    dry = DryRun(monkeypatch, cores)
    dry.attend(op, 8192, heads, top_k)
    assert not dry.ops
    assert len(dry.grids) == 3 if top_k == 512 else len(dry.grids) <= 9
    assert 2**20 < dry.bytes <= 124 * 2**20  # Ascend's compiler adds a little.


@pytest.mark.parametrize("rows", [1, 4, 16, 40])
@pytest.mark.parametrize("heads", [(24, 2), (128, 1)], ids=str)
def test_few_rows_are_split_over_the_cores_in_little_workspace(monkeypatch, rows, heads):
    dry = DryRun(monkeypatch, 24)
    dry.attend("blocks", rows, heads, 2048)
    assert dry.grids[1] >= (10,)
    assert dry.bytes <= 124 * 2**20


@pytest.mark.parametrize("op", ["blocks", "slots"])
@pytest.mark.parametrize(("rows", "grids"), [(1, [(18,), (2,)]), (128, [(20,)])])
def test_the_row_path_alone_takes_at_most_two_launches(monkeypatch, op, rows, grids):
    dry = DryRun(monkeypatch, 20)
    dry.attend(op, rows, (24, 2), 512, queries=0)
    assert (dry.grids, dry.ops) == (grids, [])


@pytest.mark.parametrize(
    ("rows", "requests", "tile_rows"),
    [(512, 128, 4), (384, 128, 3), (400, 200, 2), (400, 400, 10), (400, 101, 10), (400, 2, 10), (8000, 2000, 10)],
)
def test_in_verify_each_request_has_a_tile_of_its_own(rows, requests, tile_rows):
    call = empty_call("blocks", rows, (24, 2), 512)
    selection = call.selection._replace(page_table=call.selection.page_table[:1].expand(requests, -1))
    sizes = staged.sizes_of(call._replace(selection=selection), default_config(12, "npu"), 20, FORWARD)
    assert (sizes.queries, sizes.rows) == (tile_rows, 128)


@pytest.mark.parametrize("op", ["blocks", "slots"])
@pytest.mark.parametrize("top_k", [512, 2048])
def test_ten_times_the_rows_need_no_more_programs_and_no_more_workspace(monkeypatch, op, top_k):
    usual = DryRun(monkeypatch, 24)
    usual.attend(op, 8192, (24, 2), top_k)
    tenfold = DryRun(monkeypatch, 24)
    tenfold.attend(op, 81_920, (24, 2), top_k)
    assert max(tenfold.grids) <= (24 * 8,)
    assert len(tenfold.grids) <= 10 * len(usual.grids)
    assert tenfold.bytes <= 124 * 2**20


@pytest.mark.parametrize("heads", [(24, 2), (2, 1), (64, 1)], ids=str)
@pytest.mark.parametrize("top_k", [512, 2048])
@pytest.mark.parametrize("rows", [1, 64, 8192, 81_920])
def test_a_gpus_kernels_need_no_more_workspace(monkeypatch, heads, top_k, rows):
    dry = DryRun(monkeypatch, 132)
    dry.attend("blocks", rows, heads, top_k, staged=False, segment=128)
    assert not dry.ops
    assert dry.bytes <= 128 * 2**20


def test_chunks_of_rows_give_the_same_bits(triton_run, monkeypatch):
    b = batch((100, 14), (30, 11), heads=(24, 2))
    whole = triton_run.both(b, path="tile")
    monkeypatch.setattr(staged, "tiling", lambda *call: replace(tiling(*call), chunk_tiles=1))
    restart()
    assert all(map(torch.equal, triton_run.both(b, path="tile"), whole))


@pytest.mark.parametrize("segment", [128, 256, 1024])
@pytest.mark.parametrize("queries", [1, 5, 10])
@pytest.mark.parametrize(("rows", "top_k"), [(3, 2048), (8192, 512), (8192, 2048)])
def test_no_configuration_needs_more_workspace(monkeypatch, segment, queries, rows, top_k):
    dry = DryRun(monkeypatch, 24)
    dry.attend("blocks", rows, (24, 2), top_k, segment=segment, queries=queries)
    assert dry.bytes <= 124 * 2**20


def test_few_rows_in_several_chunks_are_not_split():
    config = msgspec.structs.replace(default_config(4, "npu"), chunk_mib=1, segment=128)
    sizes = tiling(config, 200, 4, 1, 256, torch.bfloat16, 2048, 132)
    assert (sizes.chunk_tiles * sizes.queries < 200, sizes.splits) == (True, 1)


@pytest.mark.parametrize("queries", [1, 4])
def test_small_tiles_hold_the_widest_rows_unshared(triton_run, configure, queries):
    configure(queries=queries)
    triton_run.blocks(batch(*[(9000, 1)] * queries, heads=(2, 1), top_k=2048), path="tile")


@pytest.mark.parametrize("segment", [128, 256, 1024])
@pytest.mark.parametrize(("queries", "max_context", "core_count"), [(1, 2, 8), (5, 8, 1), (10, 1, 2), (10, 4, 16)])
def test_each_tunable_size_gives_the_right_result(
    triton_run, configure, cores, segment, queries, max_context, core_count
):
    configure(segment=segment, queries=queries, max_context=max_context)
    cores(core_count)
    triton_run.blocks(batch((1300, 10), (20, 2), heads=(12, 1), top_k=100), path="tile")


@pytest.mark.parametrize("max_share", Attention().axes(AttentionShape(12, 1).buckets()[0], "npu")["max_share"])
def test_each_tunable_share_sends_only_larger_unions_to_the_row_path(triton_run, configure, cores, max_share):
    """The rows of the first tile all select the same blocks, and those of the second share none."""
    configure(max_share=max_share)
    cores(1)
    b = batch((900, 20), heads=(12, 1))
    b.block_indices[:10], b.block_indices[10:] = b.block_indices[0].clone(), indices(range(80)).view(10, 8)
    triton_run.blocks(b, path="tile" if max_share == 1 else "t" * 10 + "r" * 10)


def test_compiling_only_runs_nothing():
    b = batch((100, 3))
    with compiling_only():
        assert block_sparse_attention(*b, backend="triton").isnan().all()  # As the tests fill new memory.
    assert not block_sparse_attention(*b, backend="triton").isnan().any()
