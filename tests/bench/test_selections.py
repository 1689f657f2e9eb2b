import pytest
import torch

from triton_qsa.bench.selections import select


def selections(prefix, rows=256, seed=0):
    return select(torch.arange(prefix, prefix + rows), 512, torch.Generator().manual_seed(seed))


def mean_run(tiles):
    unions = [tile.unique() for tile in tiles]
    return sum(map(len, unions)) / sum(1 + int((union.diff() > 1).sum()) for union in unions)


@pytest.mark.parametrize("prefix", [12_000, 57_726, 253_952])
def test_shares_no_more_than_real_weights(prefix):
    blocks = selections(prefix)
    for rows, published in {2: 1.30, 4: 1.72, 8: 2.28, 16: 3.08}.items():
        unions = [len(tile.unique()) / 512 for tile in blocks.split(rows)]
        assert published <= sum(unions) / len(unions) <= published * 1.1


def test_runs_are_no_longer_than_in_the_traces():
    blocks = selections(32_768)
    assert mean_run(blocks.split(1)) <= 1.9
    assert mean_run(blocks.split(16)) <= 3.3


def test_rows_hold_distinct_complete_blocks_unsorted_then_padding():
    blocks = selections(1990, 128)
    for position, row in enumerate(blocks.tolist(), 1990):
        count = min((position + 1) // 4, 512)
        assert row[count:] == [-1] * (512 - count)
        assert len(set(row[:count]) & set(range((position + 1) // 4))) == count
        assert row[:count] != sorted(row[:count])


def test_the_seed_decides():
    assert torch.equal(selections(5000, 8), selections(5000, 8))
    assert not torch.equal(selections(5000, 8), selections(5000, 8, seed=1))
