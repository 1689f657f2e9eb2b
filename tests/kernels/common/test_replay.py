"""A repeated call, and the one allocation of its workspace. In the interpreter, other tests keep the buffers apart."""

from dataclasses import replace
from itertools import combinations

import pytest
import torch

from tests.kernels.dry_run import ALLOCATE, DryRun, empty_call
from tests.support import batch, indices
from triton_qsa import block_sparse_attention, select_blocks
from triton_qsa.core.attention.config import default_config
from triton_qsa.kernels.attention import staged
from triton_qsa.kernels.attention.launch import attend
from triton_qsa.kernels.attention.tiling import tiling
from triton_qsa.kernels.common import launcher, packing, replay


@pytest.fixture
def together(monkeypatch):
    monkeypatch.setattr(packing, "allocate", ALLOCATE)


@pytest.mark.usefixtures("together")
@pytest.mark.parametrize("core_count", [1, 20], ids=["whole", "split"])
def test_buffers_in_one_allocation_give_the_right_result(run, cores, core_count):
    cores(core_count)
    b = batch((1500, 6), top_k=150)
    b.block_indices[2, 0] = b.block_indices[2, 1]  # So the row path reuses the tile path's memory.
    run.blocks(b, path="ttrttt")


@pytest.mark.usefixtures("together")
def test_the_indexers_buffers_in_one_allocation(selector):
    b = batch((5000, 2))
    arguments = b.q.round(), b.k_cache.flatten(0, 1).round(), indices([0, 7]), indices([4900, 5000]), 20
    assert torch.equal(select_blocks(*arguments, backend=selector), select_blocks(*arguments, backend="torch"))


@pytest.mark.parametrize(("rows", "top_k"), [(4, 512), (8192, 2048)], ids=["split", "chunks"])
@pytest.mark.parametrize("device_type", ["npu", "cuda"])
def test_buffers_whose_uses_overlap_share_no_byte(monkeypatch, rows, top_k, device_type):
    DryRun(monkeypatch, 24)
    launches, uses = [], {}
    with launcher.launching_with(lambda _kernel, _programs, arguments: launches.append(arguments)):
        attend(empty_call("blocks", rows, (24, 2), top_k), default_config(12, device_type))
    for number, arguments in enumerate(launches):
        for x in arguments.values():
            if isinstance(x, packing.Pointer):
                assert (x.data_ptr() % 512, x.start + x.buffer.nbytes <= x.memory.nbytes) == (0, True)
                uses.setdefault(x, []).append(number)
    assert len(uses) > 5
    for one, other in combinations(uses, 2):
        if uses[one][0] <= uses[other][-1] and uses[other][0] <= uses[one][-1]:
            assert one.start + one.buffer.nbytes <= other.start or other.start + other.buffer.nbytes <= one.start


def test_a_repeated_call_uses_its_own_tensors_in_every_chunk(triton_run, monkeypatch):
    """The first call's K and V are one tensor. The second's tensors start inside their memory."""
    monkeypatch.setattr(staged, "tiling", lambda *call: replace(tiling(*call), chunk_tiles=1))
    b = batch((100, 14), heads=(12, 1))
    first, second = zip(*(torch.stack([x.flip(0), x]) for x in b), strict=True)
    block_sparse_attention(first[0], first[1], first[1], *first[3:], backend="triton", return_lse=True)
    triton_run.blocks(b._make(second), path="tile")
    assert replay.record.cache_info().misses == 1


def test_other_strides_dtypes_or_scales_are_worked_out_anew(triton_run):
    b = batch((100, 3))
    wide = b.k_cache.repeat(1, 1, 1, 2)[..., : b.q.shape[2]]
    for own in b, b._replace(k_cache=wide), b._replace(block_indices=b.block_indices.long()):
        triton_run.blocks(own, path="tile")
    results = [block_sparse_attention(*b, scale, backend="triton") for scale in (0.5, 0.25)]
    assert not torch.equal(*results)
    assert replay.record.cache_info().misses == 5
