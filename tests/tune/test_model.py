import json
import subprocess
import sys
from collections import defaultdict
from itertools import pairwise

import numpy as np
import pytest

from triton_qsa.dispatch import lookup, table

pytestmark = [pytest.mark.usefixtures("huawei_compiler"), pytest.mark.xdist_group("model")]
BLOCK_OP = "--op", "block_sparse_attention", "--heads", "12,1"
COUNTS = "l2_bytes", "copies", "scalar_instructions", "launches"


def model(folder, *options):
    subprocess.check_call([sys.executable, "-m", "tune.model", *map(str, options), "--json", folder / "out.json"])
    return json.loads((folder / "out.json").read_text())


@pytest.fixture(scope="module")
def window(tmp_path_factory):
    """Each of 20 cores has one tile, of the same 128 blocks and its tails."""
    folder, blocks = tmp_path_factory.mktemp("window"), np.tile(np.arange(0, 256, 2), (200, 1))
    np.savez(folder / "own.npz", ctx9000_blocks=blocks, ctx9000_positions=np.arange(9000, 9200))
    options = "--selections", folder / "own.npz", "--indexer", "4,128", "--timeline", folder / "timelines"
    return folder, *model(folder, *BLOCK_OP, *options)


def test_models_each_window_of_a_file(window):
    _, record, selection = window
    assert (record["op"], record["soc"], record["workload"]) == ("block_sparse_attention", "Ascend910_9362", "ctx9000")
    assert (record["q_heads"], record["kv_heads"], record["rows"], record["tile_share"]) == (12, 1, 200, 1)
    assert record["baseline_us"] == pytest.approx(3.17 * 200 * 513.5 / 2048)
    # Five wide steps, of both products and the mask's.
    assert record["pipes"]["tile cube M"] == pytest.approx(5 * (1024 + 64 + 1024) / 1500)
    assert record["modelled_us"] < record["cautious_us"]
    # Each core has one tile there too, of nine pairs of steps of 128 keys.
    assert selection["pipes"]["select cube M"] == pytest.approx(9 * 64 * 256 * 128 / 16**3 / 1500)
    assert selection["cube_floor_us"] == pytest.approx(200 * 2274.75 * 4 * 128 / 16**3 / 20 / 1500, rel=1e-3)
    assert selection["baseline_us"] > selection["cube_floor_us"]


@pytest.mark.sweep
def test_the_backward_pass_has_six_products_for_the_forward_passes_two(window, tmp_path):
    forward, backward = model(tmp_path, *BLOCK_OP, "--backward", "--selections", window[0] / "own.npz")
    assert (backward["op"], backward["tile_share"], backward["launches"]) == (f"{forward['op']}_backward", 1, 3)
    assert backward["pipes"]["backward cube M"] == pytest.approx(5 * (6 * 1024 + 64) / 1500)


def test_the_counts_are_of_the_whole_call(window):
    _, record, _ = window
    assert record["launches"] == 3
    # K and V are each copied block by block, stored, and loaded again. The rest is about as much once more.
    blocks = 20 * 5 * 32 * 2
    assert 3 * blocks * 2048 < record["l2_bytes"] < 9 * blocks * 2048
    assert blocks < record["copies"] < 4 * blocks < record["scalar_instructions"]


def test_the_critical_path_adds_up_to_each_kernels_time(window):
    for record in window[1:]:
        kernels = defaultdict(float)
        for step in record["critical_path"]:
            kernels[step["kernel"]] += step["us"]
        assert kernels == pytest.approx(record["kernels"])
        assert min(step["us"] for step in record["critical_path"]) > 0
        assert sum(kernels.values()) == pytest.approx(record["modelled_us"])


def test_the_timeline_has_a_thread_for_each_pipe_with_no_overlap(window):
    events = json.loads((window[0] / "timelines" / "block_sparse_attention-ctx9000-12-1.json").read_text())[
        "traceEvents"
    ]
    names = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    spans = defaultdict(list)
    for event in (event for event in events if event["ph"] == "X"):
        spans[event["tid"]].append((round(1000 * event["ts"]), round(1000 * (event["ts"] + event["dur"]))))
    assert {"cube M", "cube FIX", "vector0 V", "vector1 MTE2", "vector1 S"} <= {names[thread] for thread in spans}
    assert all(end <= start for own in spans.values() for (_, end), (start, _) in pairwise(own))


@pytest.fixture(scope="module")
def varied(tmp_path_factory):
    """Each of 20 cores has five tiles, whose unions differ."""
    folder, random = tmp_path_factory.mktemp("varied"), np.random.default_rng(0)
    blocks = [random.permutation(300 + 100 * (row // 30 % 4))[:128] * 2 for row in range(1000)]
    np.savez(folder / "own.npz", ctx9000_blocks=blocks, ctx9000_positions=np.arange(9000, 10000))
    return lambda *options: model(folder, *BLOCK_OP, "--selections", folder / "own.npz", *options)[0]


def assert_close(sample, whole, rel):
    assert sample["modelled_us"] != whole["modelled_us"]
    for figure in ("modelled_us", "cautious_us", *COUNTS):
        assert sample[figure] == pytest.approx(whole[figure], rel=rel), (sample["op"], figure)


@pytest.mark.sweep
def test_a_sample_of_tiles_is_close_to_a_whole_run(varied):
    assert_close(varied(), varied("--whole"), 0.05)


@pytest.mark.sweep
def test_a_sample_is_close_in_every_op_when_a_few_unions_are_far_larger(tmp_path):
    random = np.random.default_rng(0)
    blocks = [random.permutation(1100 if row // 10 in (7, 33) else 160)[:128] * 2 for row in range(400)]
    np.savez(tmp_path / "own.npz", ctx9000_blocks=blocks, ctx9000_positions=np.arange(9000, 9400))
    options = "--heads", "12,1", "--indexer", "4,128", "--selections", tmp_path / "own.npz"
    for sample, whole in zip(model(tmp_path, *options), model(tmp_path, *options, "--whole"), strict=True):
        assert_close(sample, whole, 0.1)


@pytest.mark.sweep
def test_the_scheduled_ir_is_close_to_the_stream(varied):
    stream, schedule = varied(), varied("--schedule")
    assert schedule["scalar_instructions"] != stream["scalar_instructions"]
    assert schedule["modelled_us"] == pytest.approx(stream["modelled_us"], rel=0.2)
    for count in ("l2_bytes", "copies", "launches"):
        assert schedule[count] == pytest.approx(stream[count], rel=0.01), count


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
