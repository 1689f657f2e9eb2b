"""Our launchers under triton-ascend's own JIT, driver and launcher."""

import re

import pytest
import torch
from msgspec.structs import replace
from torch_npu._C import CUBE_CORES, Stream

import triton_qsa
from tests.npu.inside.calls import ATTENTION, FIRST, INDEXER, SECOND, batch, every_op
from triton_qsa.autotune import tasks
from triton_qsa.backends import triton
from triton_qsa.kernels.attention.warmup import USUAL_INDEX_DTYPES
from triton_qsa.kernels.common import target

MIXED = {"tile_kernel", "row_kernel", "select_kernel"}
VECTOR = {f"{name}_kernel" for name in ("plan", "combine", "join")}


def flags(runtime, name):
    (found,) = {tuple(launch.binary.flags) for launch in runtime.launches if launch.binary.name == name}
    return set(found)


@pytest.mark.parametrize(("tensors", "current"), [(SECOND, FIRST), (FIRST, SECOND)])
def test_a_call_launches_on_its_tensors_device_and_that_devices_current_stream(runtime, tensors, current):
    calls = every_op(tensors)
    torch.npu.set_device(current)
    for number in (3, 4):
        runtime.launches.clear()
        stream = runtime.streams[tensors.index] = Stream(tensors.index, number)
        assert {out.device for out in calls()} == {tensors}
        assert {launch.binary.name for launch in runtime.launches} == MIXED | VECTOR
        for launch in runtime.launches:
            assert (launch.device, launch.binary.device, launch.stream) == (tensors.index, tensors.index, stream.handle)
            pointers = [x for x in launch.arguments if hasattr(x, "data_ptr")]
            assert {getattr(x, "memory", x).device for x in pointers} == {tensors}
            assert all(x.size() for x in pointers)  # Under the profiler, the launcher's C++ calls it.
    assert torch.npu.current_device() == current.index


def test_the_largest_grids_fill_the_cores_once_and_reach_them_as_they_are(runtime):
    """Beyond that, the 3.6 line loops over programs, and on a 910B compiles variants that merge them."""
    cubes = CUBE_CORES[runtime.soc]
    assert tasks.cores() == cubes
    every_op(FIRST, rows=4)()
    triton_qsa.block_sparse_attention(*batch(rows=2000), backend="triton")
    for names, mode, cores in (MIXED, "mix", cubes), (VECTOR, "aiv", 2 * cubes):
        launches = [launch for launch in runtime.launches if launch.binary.name in names]
        assert {launch.binary.mode for launch in launches} == {mode}
        assert max(launch.programs for launch in launches) == cores
        for spec in filter(None, (launch.spec for launch in launches)):
            assert (spec["physical_blocks"], spec["coalesce_factor"], spec["flags"] >> 8) == (cores, 1, 0)


def test_no_kernel_needs_a_lock(runtime):
    """The 3.2 line's launcher would initialise it with a blocking copy, which no graph replays."""
    every_op(FIRST)()
    assert not [launch.binary.name for launch in runtime.launches if re.search("sync_block_lock", launch.binary.source)]


def test_our_options_reach_the_compiler(runtime):
    every_op(FIRST)()
    own_split = target.VECTOR_CORES.value == 2
    for name in MIXED | VECTOR:
        expected = {"--enable-auto-multi-buffer=False"}
        if name in MIXED:
            expected = {"--disable-auto-inject-block-sync=True", f"--enable-auto-bind-sub-block={not own_split}"}
        assert expected <= flags(runtime, name)


def test_the_tuned_options_reach_the_compiler(runtime):
    config = replace(ATTENTION.default_config("npu"), multibuffer=False, unit_flag=True, sync_solver=False)
    with triton.forcing(config):
        triton_qsa.block_sparse_attention(*batch(), backend="triton")
    expected = "auto-multi-buffer=False", "hivm-unit-flag-sync=True", "hivm-graph-sync-solver=False"
    assert {f"--enable-{flag}" for flag in expected} <= flags(runtime, "tile_kernel")


def test_a_workers_build_loads_all_that_its_calls_need_and_launches_nothing(runtime):
    """With another dtype than the other tests', so that nothing is there yet."""
    shape = replace(ATTENTION, dtype="float16")
    tasks.build(shape, shape.default_config("npu"), 512, int64=False)
    assert runtime.compiled
    assert not runtime.launches
    loaded, blocks = len(runtime.loaded), batch()
    triton_qsa.block_sparse_attention(*(x.half() for x in blocks[:3]), *blocks[3:], backend="triton")
    assert (len(runtime.loaded), bool(runtime.launches)) == (loaded, True)


def test_after_warmup_a_capture_neither_loads_a_kernel_nor_syncs(runtime, monkeypatch):
    monkeypatch.setattr("triton_qsa.ops.attention.SORT_SIZES", [512])  # Each further width takes seconds.
    triton_qsa.warmup(6, 1, ATTENTION.dim, index_dtypes=USUAL_INDEX_DTYPES, device=SECOND, backend="triton")
    triton_qsa.warmup_indexer(INDEXER.q_heads, INDEXER.dim, device=SECOND, backend="triton")
    calls, loaded = [every_op(SECOND, rows) for rows in (2, 6, 400)], len(runtime.loaded)
    runtime.capturing.add(runtime.streams[1])
    for call in calls:
        call()
    assert len(runtime.loaded) == loaded
