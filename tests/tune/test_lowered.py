"""What Huawei's compiler makes of kernels: the lowering check, the stand-in cores and the model's counts."""

import json
import subprocess
import sys
from importlib import metadata

import pytest

pytestmark = [
    pytest.mark.skipif(not list(metadata.distributions(name="triton-ascend")), reason="needs triton-ascend"),
    pytest.mark.xdist_group("lowered"),
]


@pytest.fixture(scope="module")
def lowered():
    return json.loads(subprocess.check_output([sys.executable, "-m", "tests.tune.lowerings"]))


def test_counts_on_chip_memory(lowered):
    assert lowered["copy"] == {"memory": {"UB": 4096, "L1": 0, "L0C": 0}, "faults": []}


@pytest.mark.parametrize(
    ("kernel", "fault"),
    [
        ("overflow", "ub overflow, requires"),
        ("retry", "hidden retry"),
        ("element gather", "element-wise loop"),
        ("element scatter", "element-wise copy"),
        ("no flags", "has lost its flags"),
    ],
)
def test_finds_a_fault(lowered, kernel, fault):
    assert fault in "".join(lowered[kernel]["faults"])


def test_nothing_compiles_after_warmup(lowered):
    # Each op has a prepare and a row kernel, and keys and union at three widths. Both use the tile kernel, with and
    # without splits, in each of the shipped table's three configurations, and combine for its two segments.
    assert lowered["compilations"] == {"in warm-up": 2 * (2 + 2 * 3) + 2 * 3 + 2, "after it": 0}


@pytest.mark.parametrize("selection", ["Blocks", "TokenSlots"])
@pytest.mark.parametrize(("case", "tiled"), [("gathered", 1), ("in place", 1), ("split", 1), ("rows", 0)])
def test_the_scheduled_ir_computes_the_right_result(lowered, selection, case, tiled):
    assert lowered["scheduled"][f"{case}, {selection}"] == [None, tiled]


def test_the_indexers_scheduled_ir_selects_the_right_blocks(lowered):
    assert lowered["selected"] == {"packed": [True, 2], "split": [True, 3], "paged": [True, 3]}


def test_model_counts_copies(lowered):
    load, store = 32768 / 110, 32768 / 50
    for buffers in ("one buffer", "two buffers"):
        work = lowered["work"][buffers]
        assert (work["vector0 MTE2"], work["vector0 MTE3"]) == pytest.approx((8 * load, 8 * store))
    assert lowered["work"]["from HBM"]["vector0 MTE2"] == pytest.approx(8 * 32768 / 16)
    assert lowered["work"]["small copies"]["vector0 MTE2"] == 10 * 90


def test_model_overlaps_only_what_the_flags_allow(lowered):
    load, store = 32768 / 110, 32768 / 50
    assert lowered["work"]["one buffer"]["cycles"] == pytest.approx(8 * (load + store), rel=0.03)
    assert lowered["work"]["two buffers"]["cycles"] == pytest.approx(load + 8 * store, rel=0.03)


def test_model_counts_vector_and_cube_work(lowered):
    assert lowered["work"]["exponential"]["vector0 V"] == 32 + 2 * 8192 * 4 / 256
    work = lowered["work"]["product"]
    by_hand = 2 * 90, 8192 / 238 + 8192 / 119, 4**3, 16384 / 38
    assert [work[f"cube {pipe}"] for pipe in ("MTE2", "MTE1", "M", "FIX")] == pytest.approx(by_hand)


def test_model_refuses_what_it_cannot_account_for(lowered):
    assert "the model doesn't know vsqrt" in lowered["work"]["unknown"]
    assert "outside x" in lowered["work"]["out of bounds"]
