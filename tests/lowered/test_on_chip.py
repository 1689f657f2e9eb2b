"""Each check of UB, L1 and L0C fails on a fault: one that is planted in the scheduled IR, or a compiler's own."""

import re
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
import triton
import triton.language as tl

from tune import inspect_ir
from tune.chip.core import ChipError
from tune.chip.races import RaceError
from tune.chip.run import SCHEDULE, verify
from tune.compiler import Lowered, installed
from tune.standin_device import Compiled

pytestmark = [pytest.mark.usefixtures("on_cores"), pytest.mark.parametrize("on_cores", [SCHEDULE], indirect=True)]


@triton.jit
def vector(out, x):
    lane = tl.arange(0, 256)
    tl.store(out + lane, tl.exp(tl.load(x + lane)) * 2)


@triton.jit
def cube(out, a, b, count, N: tl.constexpr, MASKED: tl.constexpr):
    line, column, d = tl.arange(0, 16)[:, None], tl.arange(0, N), tl.arange(0, 128)[None, :]
    at = b + column[:, None] * 128 + d
    keys = tl.load(at, column[:, None] < count) if MASKED else tl.load(at)
    tl.store(out + line * N + column[None, :], tl.dot(tl.load(a + line * 128 + d), tl.trans(keys)))


def multiply(n=32, count=None, b=None, **options):
    out, b = torch.zeros(16, n), torch.ones(n, 128).half() if b is None else b
    cube[(1,)](out, torch.ones(16, 128).half(), b, count or n, n, count is not None, **options)
    return out


@pytest.fixture
def plant(launches):
    """Checks a kernel as it is, and then with its scheduled IR edited."""

    def check(kernel, edit, **options):
        multiply(**options) if kernel is cube else vector[(1,)](torch.zeros(256), torch.ones(256))
        (launch,) = launches
        verify(launch, SCHEDULE)
        edited = edit(launch.compiled.log)
        assert edited != launch.compiled.log
        planted = replace(launch, compiled=Compiled(launch.compiled.binary, "", lambda: Lowered(edited)))
        return lambda: verify(planted, SCHEDULE)

    return check


def without(operation):
    return lambda ir: re.sub(rf"^ *hivm\.hir\.{operation}.*\n", "", ir, flags=re.MULTILINE)


def set_at_the_start(source, target):
    """The flag then orders nothing."""
    flag = rf"set_flag\[<PIPE_{source}>, <PIPE_{target}>"

    def edit(ir):
        sets = "".join(re.findall(rf" *hivm\.hir\.{flag}.*\n", ir))
        return re.sub(r"hivm\.hir\.set_mask_norm.*\n", lambda start: start[0] + sets, without(flag)(ir))

    return edit


@pytest.mark.parametrize(
    ("kernel", "operation", "reader"),
    [
        (vector, "load", "vector0 V reads the UB"),
        (vector, "vexp", "vector0 V reads the UB"),
        (cube, "nd2nz", "cube MTE1 reads the L1"),
        (cube, "mmadL1", "cube FIX reads the L0C"),
    ],
    ids=["UB", "UB that another buffer wrote", "L1", "L0C"],
)
def test_a_read_of_what_nothing_wrote_names_the_kernel_and_the_buffer(plant, kernel, operation, reader):
    run = plant(kernel, without(operation))
    with pytest.raises(ChipError, match=rf"^{kernel.__name__}: {reader} buffer %\d+ .* where nothing has written it"):
        run()


@pytest.mark.parametrize(
    ("kernel", "edit", "race"),
    [
        (vector, set_at_the_start("MTE2", "V"), "vector0 V reads the UB .* a write by vector0 MTE2"),
        (vector, set_at_the_start("V", "MTE3"), "vector0 MTE3 reads the UB .* a write by vector0"),
        (vector, without(r"pipe_barrier\[<PIPE_V>"), "vector0 V reads the UB .* a write by vector0 V"),
        (cube, set_at_the_start("MTE2", "MTE1"), "cube MTE1 reads the L1 .* a write by cube MTE2"),
        (cube, set_at_the_start("M", "FIX"), "cube FIX reads the L0C .* a write by cube M"),
    ],
    ids=["into UB", "out of UB", "within the vector unit", "L1", "L0C"],
)
def test_a_race_on_chip(plant, kernel, edit, race):
    run = plant(kernel, edit)
    with pytest.raises(RaceError, match=f"^{kernel.__name__}: race: {race}"):
        run()


@pytest.mark.parametrize(
    ("operation", "fault"), [("mmadL1", "FIX waits for ever for a unit flag"), ("fixpipe", "still set at the end")]
)
def test_unit_flags_must_be_flipped_on_both_sides(plant, operation, fault):
    def edit(ir):
        return re.sub(rf"(hir\.{operation} .*)ENABLED_WITH_UPDATE", r"\1ENABLED_WITHOUT_UPDATE", ir)

    run = plant(cube, edit, unit_flag=True)
    with pytest.raises(ChipError, match=fault):
        run()


def test_nan_must_not_reach_a_product():
    with pytest.raises(ChipError, match="cube: a product reads NaN from the L1 buffer"):
        multiply(b=torch.ones(32, 128).half().fill_diagonal_(torch.nan))


@pytest.mark.parametrize(
    ("options", "fault"),
    [
        ({"n": 128, "count": 72}, "FIX reads the L0C buffer .* where nothing has written it"),
        ({"n": 128, "count": 72, "unit_flag": True}, "FIX waits for ever for a unit flag"),
        ({"n": 256, "count": 200}, "writes past its half of L0B"),
    ],
    ids=["unwritten", "unit flags", "L0B"],
)
def test_a_masked_operand_narrows_the_product_on_the_3_2_line(options, fault):
    with pytest.raises(ChipError, match=fault) if installed().npu_ir else nullcontext():
        assert (multiply(**options)[:, : options["count"]] == 128).all()


@triton.jit
def choose(out, x, first):
    lane = tl.arange(0, 64)
    tl.store(out + lane, tl.where(first > 2, 7.0, tl.exp(tl.load(x + lane))))


def test_a_select_on_a_scalar_is_refused_where_the_library_gets_a_bit_for_a_pointer(launches):
    choose[(1,)](torch.zeros(64), torch.zeros(64), 5)
    miscompiled = installed() == ("3.2.0", "1.1.0")
    assert inspect_ir.faults(launches[0].compiled.log) == ["a select of vectors on a scalar condition"] * miscompiled
