"""The timing of traces that are written by hand, at rates that make the sums easy."""

import pytest

from tune.chip import rates
from tune.chip.core import CORES, Copy, Program, Work
from tune.chip.schedule.core import ScheduleCore
from tune.chip.timing import CHIP, Run, Timed

SOC = rates.Soc(cube_cores=2, mhz=1000, l2_mib=1)  # A cycle is a nanosecond.


def only(**given):
    return dict.fromkeys(rates.FITTED, 0) | given


def program(names=("vector0",)):
    own = Program(0, names)
    return own, *(ScheduleCore(name, own) for name in names)


def timed(*cores, **misses):
    for core in cores:
        core.end()
    return Timed(cores[0].program, misses)


def path_ns(work, **given):
    return {key: round(1000 * us) for key, us in work.path(only(**given), SOC).items() if us}


def test_the_cube_waits_for_the_slower_vector_core_and_its_flag():
    _, cube, *vectors = program(CORES)
    for vector, kib in zip(vectors, (1, 7), strict=True):
        vector.note("MTE3", Copy("x", 0, 1024 * kib))
        vector.signal_peers("MTE3", 0)
    cube.await_peers(0)
    cube.note("M", Work("product", 50))
    assert path_ns(timed(cube, *vectors), store_kib=100, cross_core_flag=400) == {
        ("vector1 MTE3", "store_kib"): 700,
        ("cube S", "cross_core_flag"): 400,
        ("cube M", "product"): 50 + rates.LATENCY["M"],
    }


@pytest.mark.parametrize(("waits", "latencies"), [(False, 1), (True, 5)])
def test_a_copys_latency_is_paid_only_where_something_waits_for_it(waits, latencies):
    _, core = program()
    for _ in range(5):
        core.note("MTE2", Copy("x", 0, 64, bursts=3))
        if waits:
            core.barrier("MTE2")
    path = path_ns(timed(core, x=0.5), copy=20, burst=2, copy_latency=100, hbm_latency=300)
    expected = {"copy": 100, "burst": 20, "copy_latency": 100 * latencies, "hbm_latency": 150 * latencies}
    assert path == {("vector0 MTE2", cause): ns for cause, ns in expected.items()}


def test_a_full_queue_stops_the_scalar_unit():
    _, core = program()
    for _ in range(rates.QUEUE_DEPTH + 8):
        core.note("MTE2", Copy("x", 0, 64))
    core.scalar[:] = 1000, 10, 5, 2
    path = path_ns(timed(core), copy=10, arithmetic=1, division=30, ub_access=8, issue=4)
    scalar = {"arithmetic": 1000, "division": 300, "ub_access": 40, "issue": 8}
    assert path == {("vector0 MTE2", "copy"): 80} | {("vector0 S", kind): ns for kind, ns in scalar.items()}


def test_the_scalar_unit_misses_each_cache_line_once():
    _, core = program()
    for address in (0, 4, 60, 64, 0):
        core.note("S", Copy("x", address, 4))
    work = timed(core)
    assert path_ns(work, scalar_miss=100) == {("vector0 S", "scalar_miss"): 200}
    assert (work.graph.counts["l2_bytes"], work.graph.counts["copies"]) == (20, 0)


@pytest.fixture
def one_mib():
    _, core = program()
    core.note("MTE2", Copy("x", 0, 2**20))
    return timed(core, x=0.25)


@pytest.mark.parametrize(
    ("limits", "path"),
    [
        ({"l2_mib": 200, "hbm_mib": 800}, {("vector0 MTE2", "load_kib"): 1024}),
        ({"l2_mib": 300, "hbm_mib": 800}, {(CHIP, "l2_mib"): 1200}),
        ({"l2_mib": 300, "hbm_mib": 2000}, {(CHIP, "hbm_mib"): 2000}),
    ],
    ids=["neither", "L2", "HBM"],
)
def test_all_cores_share_l2_and_hbm(one_mib, limits, path):
    time = Run({0: one_mib}, [0] * 4, 4).time(only(load_kib=1, launch=500, **limits), SOC)
    assert {key: round(1000 * us) for key, us in time.path.items() if us} == path | {(CHIP, "launch"): 500}
    assert time.counts | {"hbm_bytes": 2**20, "l2_bytes": 4 * 2**20, "copies": 4, "launches": 1} == time.counts


@pytest.mark.parametrize(("start", "ns"), [(10, 3 * 1024 + 3 * 10), (1000, 9 * 1000 + 1024)], ids=["waves", "starts"])
def test_programs_start_one_at_a_time_on_a_free_core(one_mib, start, ns):
    assert Run({0: one_mib}, [0] * 9, 4).time(only(load_kib=1, program=start), SOC).us == pytest.approx(ns / 1000)
