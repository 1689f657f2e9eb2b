"""Runs a launch's scheduled IR with every check on."""

from tune.schedule import races
from tune.schedule.checked import CheckedCore
from tune.schedule.execute import execute
from tune.standin_device import Launch


def verify(launch: Launch) -> None:
    """A fault's message starts with the kernel's name."""
    try:
        programs = execute(launch, CheckedCore)
        for core in (core for cores in programs for core in cores):
            core.check_end()
        races.check(launch, programs)
    except (IndexError, RuntimeError) as fault:
        raise type(fault)(f"{launch.kernel.__name__}: {fault}") from fault
