import json
import subprocess
import sys
from collections import Counter
from importlib import metadata

import numpy as np
import pytest

from triton_qsa.dispatch import lookup, table
from tune.schedule.core import Core
from tune.schedule.timing import replay


def cores():
    return [Core(name, 0, Counter()) for name in ("cube", "vector0", "vector1")]


def test_the_cube_waits_for_the_slower_vector_core():
    cube, *vectors = cores()
    for vector, cycles in zip(vectors, (100, 700), strict=True):
        vector.note("work", "MTE3", cycles)
        vector.note("signal", "MTE3", [(vector.name, "cube", 0)])
    cube.note("await", [(vector.name, "cube", 0) for vector in vectors])
    cube.note("work", "M", 50)
    assert replay([cube, *vectors], 90, {}).cycles == 750


@pytest.mark.parametrize("wait", [("wait", "V", "MTE2", 0), ("await", [("vector0", "cube", 0)])])
def test_a_wait_that_is_never_set_is_a_deadlock(wait):
    program = cores()
    program[0].note(*wait)
    with pytest.raises(RuntimeError, match="deadlock"):
        replay(program, 90, {})


def test_a_programs_cores_share_its_hbm():
    program = cores()
    for core in program:
        core.note("copy", "MTE2", "x", 1, 32_000, 110)
    assert replay(program, 90, {"x": 1}).cycles == 3000


@pytest.mark.skipif(not list(metadata.distributions(name="triton-ascend")), reason="needs triton-ascend")
def test_models_each_window_of_a_file(tmp_path):
    blocks = np.tile(np.arange(0, 256, 2), (200, 1))
    np.savez(tmp_path / "own.npz", ctx9000_blocks=blocks, ctx9000_positions=np.arange(9000, 9200))
    options = "--op", "block_sparse_attention", "--heads", "12,1", "--selections", "own.npz", "--json", "out.json"
    options += "--indexer", "4,128"
    options = [str(tmp_path / option) if "." in option else option for option in options]
    subprocess.check_call([sys.executable, "-m", "tune.model", *options])
    record, selection = json.loads((tmp_path / "out.json").read_text())
    assert (record["op"], record["soc"], record["workload"]) == ("block_sparse_attention", "Ascend910_9362", "ctx9000")
    assert (record["q_heads"], record["kv_heads"], record["tile_share"]) == (12, 1, 1)
    assert record["baseline_us"] == pytest.approx(3.17 * 200 * 513.5 / 2048)
    # Each of 20 cores has one tile, of 128 blocks and its tails: nine steps, of both products and the mask's.
    assert record["pipes"]["tile cube M"] == pytest.approx(9 * (512 + 32 + 512) / 1500)
    assert 5 * 10 < record["modelled_us"] < min(record["serial_us"], record["slow_copy_us"])
    # Each core has one tile there too, of nine pairs of steps of 128 keys.
    assert selection["pipes"]["select cube M"] == pytest.approx(9 * 64 * 256 * 128 / 16**3 / 1500)
    assert selection["cube_floor_us"] == pytest.approx(200 * 2274.75 * 4 * 128 / 16**3 / 20 / 1500, rel=1e-3)
    assert selection["baseline_us"] > selection["cube_floor_us"]


@pytest.mark.skipif(not list(metadata.distributions(name="triton-ascend")), reason="needs triton-ascend")
@pytest.mark.sweep
def test_regenerating_a_shipped_entry_gives_its_winner(tmp_path):
    options = "--heads", "12,1", "--workload", "decode", "--folder", str(tmp_path)
    subprocess.check_call([sys.executable, "-m", "tune.tables", *options])
    made = sorted(tmp_path.glob("*.json"))
    assert [path.name for path in made] == sorted(path.name for path in lookup.SHIPPED.glob("*-triton3.6.json"))
    for path in made:
        shipped, entries = table.read(lookup.SHIPPED / path.name), table.read(path).entries
        basis = "untuned" if "950" in path.name else "modelled"
        expected = [(basis, shipped.nearest(entry.bucket).winner.config) for entry in entries]
        assert [(entry.basis, entry.winner.config) for entry in entries] == expected != []
