"""What `tune.lower` reads from the compiler, and what the cost model counts in it."""

import pytest
import torch
import triton
import triton.language as tl

from tune import inspect_ir
from tune.chip import rates
from tune.chip.run import PLAIN, SCHEDULE, STREAM, execute
from tune.chip.timing import Timed

CHIP = rates.Soc(cube_cores=1, mhz=1000, l2_mib=1)  # A cycle is a nanosecond.
X, Y, ORDER = torch.ones(2**16), torch.zeros(2**16), torch.zeros(32, dtype=torch.int32)


@pytest.fixture(autouse=True)
def figures_are_of_one_compiler(lowered):
    if lowered.soc != "Ascend910_9362" or not lowered.stack.triton.startswith("3.6"):
        pytest.skip("the figures are those of the 3.6 line, for the 910C")


@triton.jit
def copy(x, y, count, SIZE: tl.constexpr):
    for start in range(0, count, SIZE):
        tl.store(y + start + tl.arange(0, SIZE), tl.load(x + start + tl.arange(0, SIZE)))


@triton.jit
def permute(x, y, order, SCATTER: tl.constexpr):
    lane = tl.arange(0, 32)
    index = tl.load(order + lane)
    tl.store(y + (index if SCATTER else lane), tl.load(x + (lane if SCATTER else index)))


@triton.jit
def mixed(x, y):
    at = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    tl.store(y + at, tl.exp(tl.dot(tl.load(x + at), tl.load(x + at))))


@triton.jit
def product(a, b, c):
    at = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    tl.store(c + at, tl.dot(tl.load(a + at), tl.load(b + at)))


@triton.jit
def exponential(x, y):
    tl.store(y + tl.arange(0, 8192), tl.exp(tl.load(x + tl.arange(0, 8192))))


@triton.jit
def root(x, y):
    tl.store(y + tl.arange(0, 64), tl.sqrt(tl.load(x + tl.arange(0, 64))))


@triton.jit
def divide(out, turns, divisor):
    x = turns
    for turn in range(turns):
        x = (x + turn) // divisor
    tl.store(out, x)


def test_counts_on_chip_memory(launches):
    copy[(1,)](X, Y, 7, 1024, multibuffer=False)
    log = launches[0].compiled.log
    assert (inspect_ir.on_chip_bytes(log), inspect_ir.faults(log)) == ({"UB": 4096, "L1": 0, "L0C": 0}, [])


@pytest.mark.parametrize(
    ("launch", "fault"),
    [
        (lambda: copy[(1,)](X, Y, 7, 65536), "ub overflow, requires"),
        (lambda: copy[(1,)](X, Y, 7, 32768), "hidden retry"),
        (lambda: permute[(1,)](X, Y, ORDER, False), "element-wise loop"),
        (lambda: permute[(1,)](X, Y, ORDER, True), "element-wise copy"),
        (lambda: mixed[(1,)](X, Y, disable_auto_inject_block_sync=True), "has lost its flags"),
        (lambda: copy[(1,)](X, Y, 7, -1), "error: "),
    ],
)
def test_finds_a_fault(launches, launch, fault):
    launch()
    assert fault in "".join(inspect_ir.faults(launches[0].compiled.log))


@pytest.fixture(params=[SCHEDULE, STREAM])
def work(request, launches):
    """The last launch's cycles, in all and by pipe, and its counts. Only the rates that are given take any time."""

    def count(**given):
        (program,) = execute(launches[-1], PLAIN[request.param])
        timed, own = Timed(program, {}), dict.fromkeys(rates.FITTED, 0) | given
        cycles = {lane: 1000 * us for lane, us in timed.busy(own, CHIP).items()}
        return {"cycles": 1000 * sum(timed.path(own, CHIP).values()), **cycles, **timed.graph.counts}

    return count


@pytest.mark.parametrize("multibuffer", [False, True])
def test_model_counts_copies_and_overlaps_only_what_the_flags_allow(work, multibuffer):
    copy[(1,)](X, Y, 2**16, 8192, multibuffer=multibuffer)
    done, load, store = work(load_kib=10, store_kib=20), 320, 640
    assert (done["copies"], done["l2_bytes"]) == (16, 2 * X.nbytes + 48)  # The core fetches its arguments too.
    assert (done["vector0 MTE2"], done["vector0 MTE3"]) == pytest.approx((8 * load, 8 * store))
    assert done["cycles"] == pytest.approx((1 if multibuffer else 8) * load + 8 * store)


def test_model_counts_small_copies_and_vector_and_cube_work(work):
    copy[(1,)](X, Y, 640, 64)
    assert work(copy=90)["vector0 MTE2"] == pytest.approx(10 * 90)
    exponential[(1,)](X, Y)
    assert work()["vector0 V"] == pytest.approx(rates.VECTOR_START + 8192 / 32)
    product[(1,)](X.bfloat16(), X.bfloat16(), Y)
    done, by_hand = work(copy=90, burst=1), (2 * (90 + 63), 8192 / 256 + 8192 / 128, 4**3, 90 + 63)
    assert [done[f"cube {pipe}"] for pipe in ("MTE2", "MTE1", "M", "FIX")] == pytest.approx(by_hand)


def test_model_tells_a_division_from_other_scalar_work(work):
    divide[(1,)](ORDER, 50, 7)
    assert work(division=1)["cycles"] == pytest.approx(50, abs=2)
    assert 2 * 50 <= work(arithmetic=1)["cycles"] < 8 * 50


def test_model_refuses_an_address_outside_a_tensor(work):
    exponential[(1,)](X[:8191], Y)
    with pytest.raises(IndexError, match="outside x"):
        work()


def test_model_refuses_an_operation_of_the_scheduled_ir_that_it_does_not_know(launches):
    root[(1,)](X, Y)
    with pytest.raises(NotImplementedError, match="the model doesn't know vsqrt"):
        next(execute(launches[0], PLAIN[SCHEDULE]))
