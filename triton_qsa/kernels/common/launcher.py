"""Every launch goes through here, so that the tuner can compile without running, and the benchmark can time a part."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any

Launcher = Callable[[Any, int, dict[str, Any]], None]  # Of a kernel, its number of programs and its arguments.


def run(kernel: Any, programs: int, arguments: dict[str, Any]) -> None:
    kernel[(programs,)](**arguments)


_launcher: ContextVar[Launcher] = ContextVar("launcher", default=run)
current = _launcher.get


def launch(kernel: Any, programs: int, /, **arguments: Any) -> None:
    """The keywords are the kernel's parameters and the compiler's options."""
    current()(kernel, programs, arguments)


@contextmanager
def launching_with(launcher: Launcher) -> Iterator[None]:
    token = _launcher.set(launcher)
    try:
        yield
    finally:
        _launcher.reset(token)


def compiling_only() -> AbstractContextManager[None]:
    """Inside, a launch compiles its kernel and builds Triton's launcher for it, and runs nothing."""

    def build(kernel: Any, programs: int, arguments: dict[str, Any]) -> None:
        if binary := kernel.run(grid=(programs,), warmup=True, **arguments):  # The interpreter has none.
            binary[(programs,)]

    return launching_with(build)
