"""Each check fails on a fault that is planted in the instruction stream. test_races.py has those between cores."""

import re
from dataclasses import replace

import pytest
import torch

from tests.lowered.test_on_chip import cube, multiply, vector
from tune.chip.core import ChipError
from tune.chip.races import RaceError
from tune.chip.run import STREAM, verify
from tune.standin_device import Compiled

pytestmark = [pytest.mark.usefixtures("on_cores"), pytest.mark.parametrize("on_cores", [STREAM], indirect=True)]
S, V, M, MTE1, MTE2, MTE3, FIX = 0, 1, 2, 3, 4, 5, 10


@pytest.fixture
def plant(launches):
    """Checks a kernel as it is, and then with its LLVM IR edited."""

    def check(kernel, pattern, replacement=""):
        multiply() if kernel is cube else vector[(1,)](torch.zeros(256), torch.ones(256))
        (launch,) = launches
        verify(launch, STREAM)
        lowered = launch.compiled.lowered
        edited = lowered._replace(streams=tuple(re.sub(pattern, replacement, stream) for stream in lowered.streams))
        assert edited != lowered
        return lambda: verify(replace(launch, compiled=Compiled(launch.compiled.binary, "", lambda: edited)), STREAM)

    return check


def flags(source, target, action="(SET|WAIT)"):
    return rf"  call void @llvm.hivm.{action}.FLAG.IMM\(i64 {source}, i64 {target}, .*\n"


@pytest.mark.parametrize(
    ("kernel", "removed", "race"),
    [
        (vector, flags(MTE2, V), "vector0 V reads UB .* a write by vector0 MTE2"),
        (vector, flags(V, MTE3), "vector0 MTE3 reads UB .* a write by vector0"),
        (vector, rf"  call void @llvm.hivm.BARRIER\(i64 {V}\)\n", "vector0 V reads UB .* a write by vector0 V"),
        (cube, flags(M, FIX), "cube FIX reads L0C .* a write by cube M"),
    ],
    ids=["into UB", "out of UB", "within the vector unit", "L0C"],
)
def test_a_race(plant, kernel, removed, race):
    run = plant(kernel, removed)
    with pytest.raises(RaceError, match=f"^{kernel.__name__}: race: {race}"):
        run()


def test_a_deadlock(plant):
    run = plant(vector, flags(MTE2, V, "SET"))
    with pytest.raises(ChipError, match="deadlock: vector0 V waits for flag 0 of MTE2, which is never set"):
        run()


@pytest.mark.parametrize(
    ("kernel", "call", "reader"),
    [
        (vector, "load_gm_to_ubuf", "vector0 MTE3 reads UB"),
        (cube, "nd2nz", "cube M reads L0A"),
    ],
    ids=["UB", "L1"],
)
def test_a_result_that_depends_on_unwritten_memory(plant, kernel, call, reader):
    run = plant(kernel, rf"  call void @{call}.*\n")
    with pytest.raises(ChipError, match=f"^{kernel.__name__}: {reader} .* memory which nothing has written"):
        run()


@pytest.mark.parametrize(
    ("pattern", "replacement", "fault"),
    [
        (r"(call void @load_gm_to_ubuf\w+\(.*?, .*?, i64 )0", r"\g<1>1", "at byte 4 are outside x"),
        (r"(call void @store_ubuf_to_gm\w+\(.*addrspace\(1\) %\d+, i64 )0", r"\g<1>-8", "at byte -32 are outside out"),
        (r"(call void @vexp\w+\(.*?, .*?, i64 )0", r"\g<1>49152", "outside UB"),
    ],
    ids=["past a tensor", "before a tensor", "past UB"],
)
def test_a_stray_address(plant, pattern, replacement, fault):
    run = plant(vector, pattern, replacement)
    with pytest.raises(IndexError, match=f"^vector: .*{fault}"):
        run()


@pytest.mark.parametrize(
    ("pattern", "replacement", "unknown"),
    [
        (r"hivm\.BARRIER", "hivm.LULL", "the instruction LULL"),
        (r"BARRIER\(i64 6\)", "BARRIER(i64 9)", "pipe 9"),
        (r"(?s)(call void @llvm.hivm.)BARRIER\(i64 6\)(.*)", r"\1SET.CROSS.CORE(i64 5, i64 4129)\2"
         "declare void @llvm.hivm.SET.CROSS.CORE(i64, i64)", "the operand 0x1021"),
    ],
    ids=["instruction", "value", "bit"],
)  # fmt: skip
def test_what_is_unknown_is_an_error(plant, pattern, replacement, unknown):
    run = plant(vector, pattern, replacement)
    with pytest.raises(NotImplementedError, match=f"the model doesn't know {unknown}"):
        run()


def test_nan_must_not_reach_a_product():
    with pytest.raises(ChipError, match="cube: a product reads NaN from L0B"):
        multiply(b=torch.ones(32, 128).half().fill_diagonal_(torch.nan))
