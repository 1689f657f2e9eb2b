import zipfile

import numpy as np
import pytest
import torch

from triton_qsa.bench.selections import select
from triton_qsa.core.recordings import read_windows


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


def listed(path):
    return {name: [x.tolist() for x in window] for name, window in read_windows(path).items()}


@pytest.mark.parametrize("dtype", ["<i8", ">i4", "<u8"])
def test_a_block_that_is_not_complete_at_its_rows_position_becomes_padding(tmp_path, dtype):
    blocks = np.array([[1, 0, 2**30], [1, 2, -7]]).astype(dtype)
    np.savez(tmp_path / "own.npz", ctx8_blocks=blocks, ctx8_positions=np.array([6, 7], dtype), notes={"by": "me"})
    assert listed(tmp_path / "own.npz") == {"ctx8": [[[-1, 0, -1], [1, -1, -1]], [6, 7]]}


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_change_to_any_byte_is_harmless_or_gets_one_line_that_names_the_file(tmp_path, save):
    save(path := tmp_path / "own.npz", ctx8_blocks=[[1, 0]], ctx8_positions=[7])
    whole, outcomes = path.read_bytes(), set()
    for place, byte in enumerate(whole):
        for flip in 1, 255:
            path.write_bytes(whole[:place] + bytes([byte ^ flip]) + whole[place + 1 :])
            try:
                outcomes.add(str(listed(path)))
            except ValueError as error:
                outcomes.add("named" if str(error).startswith(str(path)) and "\n" not in str(error) else str(error))
    assert outcomes == {"named", "{'ctx8': [[[1, 0]], [7]]}"}


def test_a_damaged_shape_is_not_read_as_a_narrower_window(tmp_path):
    np.savez(path := tmp_path / "own.npz", ctx8_blocks=np.zeros((16, 512), int), ctx8_positions=np.full(16, 7))
    path.write_bytes(path.read_bytes().replace(b"(16, 512)", b"(16, 112)"))
    with pytest.raises(ValueError, match=r"own\.npz is damaged"):
        read_windows(path)


def test_a_member_that_is_no_array_of_numbers_is_explained(tmp_path):
    np.savez(tmp_path / "ragged.npz", ctx8_blocks=np.array([[1], [0, 1]], object), ctx8_positions=[7, 8])
    with zipfile.ZipFile(tmp_path / "text.npz", "w") as archive:
        archive.writestr("ctx8_blocks", "1")
        archive.writestr("ctx8_positions", "7")
    for name in "ragged.npz", "text.npz":
        with pytest.raises(ValueError, match=name):
            read_windows(tmp_path / name)
