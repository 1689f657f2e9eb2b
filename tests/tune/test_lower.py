"""The lowering check, on kernels that have the faults that it looks for. It needs Huawei's compiler."""

import json
import subprocess
import sys
from importlib import metadata

import pytest

pytestmark = pytest.mark.skipif(not list(metadata.distributions(name="triton-ascend")), reason="needs triton-ascend")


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


def test_new_lengths_and_strides_compile_nothing(lowered):
    assert lowered["compilations"] == {
        "block_keys_kernel": 1,
        "slot_keys_kernel": 1,
        "union_kernel": 2,  # With and without a page table, as is the row kernel.
        "tile_kernel": 1,
        "row_kernel": 2,
    }
