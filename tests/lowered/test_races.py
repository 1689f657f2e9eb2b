"""The check of the flags catches each kind of race on global memory. test_on_chip.py has the other memories."""

import pytest
import torch
import triton
import triton.language as tl

from triton_qsa.kernels.common import target
from triton_qsa.kernels.common.target import rendezvous, vector_core
from tune.chip.races import RaceError
from tune.compiler import installed

pytestmark = pytest.mark.usefixtures("on_cores")
OVER_SCRATCH = "(?=.*cube MTE2)(?=.*vector0 MTE3).* scratch at"  # In either order.


@triton.jit
def pipeline(out, x, scratch, beats, BANKS: tl.constexpr, MEET: tl.constexpr):
    """A vector core fills one bank, while the cube multiplies the one that was filled in the last beat."""
    at = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    for beat in range(beats):
        if beat >= 0:
            if beat > 0:
                earlier = tl.load(scratch + (beat + 1) % BANKS * 256 + at)
                tl.store(out + (beat - 1) * 256 + at, tl.dot(earlier, earlier))
            for _ in range(vector_core(), 1):
                tl.store(scratch + beat % BANKS * 256 + at, tl.load(x + beat * 256 + at) * 2)
        if MEET == "always" or beat % 2 == 0:
            rendezvous()


def run_pipeline(programs=1, **options):
    x, out = torch.randint(-3, 3, (6, 16, 16)).half(), torch.empty(5, 16, 16)
    pipeline[(programs,)](out, x, x.new_zeros(2, 16, 16), 6, **options, **target.TILE_OPTIONS)
    assert torch.equal(out, 4 * x[:5].float() @ x[:5].float())


def test_two_banks_and_a_rendezvous_are_enough():
    run_pipeline(BANKS=2, MEET="always")


@pytest.mark.parametrize("options", [{"BANKS": 1, "MEET": "always"}, {"BANKS": 2, "MEET": "at times"}], ids=str)
def test_the_cube_and_a_vector_core_race_on_less(options):
    with pytest.raises(RaceError, match=OVER_SCRATCH):
        run_pipeline(**options)


def test_two_programs_race_on_one_scratch():
    with pytest.raises(RaceError, match="by another program"):
        run_pipeline(programs=2, BANKS=2, MEET="always")


@triton.jit
def read_back(out, scratch, alias):
    lane = tl.arange(0, 64)
    tl.store(scratch + lane, lane)
    tl.store(out + lane, tl.load(alias + lane))


def test_a_core_races_with_itself_through_a_second_pointer():
    out, scratch, other = torch.zeros(3, 64, dtype=torch.int32)
    read_back[(1,)](out, scratch, other)
    with pytest.raises(
        RaceError, match="vector0 MTE2 reads alias at byte 0, with no flag after a write by vector0 MTE3"
    ):
        read_back[(1,)](out, scratch, scratch)


@triton.jit
def store_twice(out, alias):
    lane = tl.arange(0, 64)
    first, second = lane * 3, lane * 5
    tl.store(out + lane, first)
    tl.store(alias + lane, second)


def test_two_stores_of_one_pipe_race_with_no_barrier():
    out, other = torch.zeros(2, 64, dtype=torch.int32)
    store_twice[(1,)](out, other)
    with pytest.raises(
        RaceError, match="vector0 MTE3 writes alias at byte 0, with no flag after a write by vector0 MTE3"
    ):
        store_twice[(1,)](out, out)


@triton.jit
def unpaired(out, x, sets, waits):
    at = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    tl.store(out + at, tl.dot(tl.load(x + at), tl.load(x + at)))
    for _ in range(sets):
        target.ascend.sync_block_set("cube", "vector", 0)
    for _ in range(waits):
        target.ascend.sync_block_wait("cube", "vector", 0)
    for _ in range(vector_core(), 1):
        tl.store(out + 256 + at, tl.exp(tl.load(out + at)))


@pytest.mark.parametrize(("sets", "waits", "fault"), [(2, 3, "deadlock"), (3, 2, "still set at the end")])
def test_each_flag_must_be_set_as_often_as_it_is_awaited(sets, waits, fault):
    tensors = torch.empty(2, 16, 16), torch.zeros(16, 16).half()
    unpaired[(1,)](*tensors, 2, 2, **target.TILE_OPTIONS)
    with pytest.raises(RuntimeError, match=fault):
        unpaired[(1,)](*tensors, sets, waits, **target.TILE_OPTIONS)


@triton.jit
def gather_then_multiply(out, x, scratch, tiles, steps):
    """The plain way to write the tile path: one scratch, and flags that the compiler chooses."""
    at = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    for tile in range(tiles):
        for step in range(steps):
            tl.store(scratch + step * 256 + at, tl.load(x + (tile * steps + step) * 256 + at) * 2)
        for step in range(steps):
            gathered = tl.load(scratch + step * 256 + at)
            tl.store(out + (tile * steps + step) * 256 + at, tl.dot(gathered, gathered))


def test_the_compilers_own_flags_race_in_npu_ir_1_2():
    """AscendNPU-IR 1.2 alternates two sets of flags, as if the scratch were doubled."""
    x = torch.ones(8, 16, 16).half()
    arguments = torch.empty(8, 16, 16), x, x.new_zeros(2, 16, 16), 4, 2
    if installed().npu_ir == "1.2.0":
        with pytest.raises(RaceError, match=OVER_SCRATCH):
            gather_then_multiply[(1,)](*arguments)
    else:
        gather_then_multiply[(1,)](*arguments)
        assert (arguments[0] == 64).all()
