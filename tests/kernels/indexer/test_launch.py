"""What the indexer reads, allocates and launches."""

import numpy as np
import pytest
import torch
from triton.runtime.interpreter import interpreter_builder

from tests.kernels.dry_run import DryRun
from tests.support import ON_CPU, indices
from triton_qsa import select_blocks, select_paged_blocks
from triton_qsa.core.indexer.arguments import IndexerCall
from triton_qsa.core.indexer.op import IndexerShape
from triton_qsa.kernels.common import launcher
from triton_qsa.kernels.indexer import launch


@pytest.mark.parametrize(("device_type", "count"), [("npu", 24), ("cuda", 132)])
@pytest.mark.parametrize("top_k", [512, 2048])
@pytest.mark.parametrize(("heads", "dim"), [(1, 64), (4, 128), (16, 256)])
def test_scratch_is_bounded_and_nothing_syncs(monkeypatch, device_type, count, top_k, heads, dim):
    """The tensors have no data, so a sync with the host raises."""
    config = IndexerShape(heads, 1, dim).default_config(device_type)
    for rows, requests in (81_920, 0), (8193, 0), (4096, 0), (300, 0), (7, 0), (1, 1), (512, 512), (41 * 16, 41):
        q, per_row = torch.empty(rows, heads, dim, device="meta"), torch.empty(rows, device="meta")
        keys = torch.empty(262_144, dim, device="meta")
        table = torch.empty(requests, 16_384, device="meta") if requests else None
        call = IndexerCall(q, keys.unflatten(0, (-1, 16)) if requests else keys, table, per_row, per_row, top_k)
        dry = DryRun(monkeypatch, count)
        dry.repeat(launch.select, call, config)
        assert dry.bytes <= 128 * 2**20
        assert (len(dry.grids) <= 2, max(dry.grids) <= (8 * count,)) == (True, True)


def keys_read(memory, ranges, keys, top_k=16):
    """How often each key is loaded."""
    q, k = torch.randn(len(ranges), 4, 64).bfloat16(), torch.randn(keys, 1, 64).bfloat16()
    memory.log = []
    select_blocks(q, k, *indices(ranges).T.contiguous(), top_k, backend="triton")
    offsets = np.concatenate([at for kind, at in memory.log if kind == "load"]).astype(np.int64) - k.data_ptr()
    return np.bincount(offsets[(offsets >= 0) & (offsets < k.nbytes)] // 128, minlength=keys) // 64


@pytest.mark.interpreter
def test_a_tile_reads_its_rows_ranges_together_and_no_other_key(memory, cores):
    cores(1)
    ranges = (5, 300), (5, 301), (250, 400), (410, 426), (430, 430), (500, 517), (900, 9200)
    expected = np.zeros(9300, int)
    expected[5:400] = expected[500:517] = expected[900:9200] = 1
    reads = keys_read(memory, ranges, 9300)
    assert np.array_equal(reads > 0, expected)
    assert reads[5:260].max() == reads[900:9000].max() == 1


@pytest.mark.interpreter
def test_rows_that_fit_read_no_key(memory):
    assert not keys_read(memory, [(0, end) for end in range(17)], 40).any()


@pytest.mark.interpreter
def test_a_lone_row_is_split_by_its_own_length_and_not_by_the_page_tables_width(cores):
    cores(4)
    q, cache = torch.randn(1, 4, 64).bfloat16(), torch.randn(64, 16, 1, 64).bfloat16()
    table, seen = indices([[*range(64)] * 64]), {}

    def run(kernel, programs, arguments):
        launcher.run(kernel, programs, arguments)
        seen.update(arguments)

    with launcher.launching_with(run):
        select_paged_blocks(q, cache, table, indices([0]), indices([1024]), 8, backend="triton")
    assert (seen["part_indices"][:32].view(4, 8) // 256).tolist() == [[split] * 8 for split in range(4)]


@pytest.mark.skipif(not ON_CPU, reason="it would need the memory")
def test_a_keys_offset_has_64_bits(tmp_path):
    far = torch.from_file(str(tmp_path / "sparse"), shared=True, size=2**31 + 2**27, dtype=torch.bfloat16)
    keys = far.as_strided((520, 1, 64), (2**22, 64, 1))
    keys[515:] = 1
    q = torch.ones(1, 4, 64, dtype=torch.bfloat16)
    assert select_blocks(q, keys, indices([512]), indices([520]), 5, backend="triton").tolist() == [[3, 4, 5, 6, 7]]


@pytest.mark.interpreter
def test_a_negative_zero_ranks_as_zero(monkeypatch):
    q, keys = torch.ones(1, 1, 64, dtype=torch.bfloat16), torch.zeros(100, 1, 64, dtype=torch.bfloat16)
    keys[::2, 0, 0] = torch.arange(1, 51)
    maximum = interpreter_builder.create_maximumf

    def signed(*operands):
        result = maximum(*operands)
        result.data[result.data == 0] = -0.0
        return result

    monkeypatch.setattr(interpreter_builder, "create_maximumf", signed)
    assert select_blocks(q, keys, indices([0]), indices([100]), 3, backend="triton").tolist() == [[94, 96, 98]]
