"""Runs a launch's linalg with each tensor against unreadable pages, in a process that a fault may kill."""

import ctypes
import faulthandler
import mmap
import os
import signal
import threading
import traceback
from collections import defaultdict
from itertools import product

import torch

from tests.standins.linalg import library
from tests.standins.linalg.build import build
from tune.standin_device import span_bytes

GUARD = 2**28  # Bytes on each side.
TOO_LARGE_TO_COPY = 2**30  # Only a pool is. It is read in place, with no guards.
HUNG_SECONDS = 300
CAUSES = {
    signal.SIGSEGV: "an access outside a tensor",
    signal.SIGABRT: "a gather outside its vector",
    signal.SIGALRM: "a hang",
}

_libc = ctypes.CDLL(None)


class DeviceFault(AssertionError):
    pass


class Guarded:
    """A copy of the bytes that some views of one storage span, with a guard right before it or right after it."""

    def __init__(self, views, at_end):
        self.source = self.address = min(x.data_ptr() for x in views)
        self.size = max(x.data_ptr() + span_bytes(x) for x in views) - self.source
        if self.size < TOO_LARGE_TO_COPY:
            room = self.size + -self.size % mmap.PAGESIZE
            self.memory = mmap.mmap(-1, GUARD + room + GUARD)  # Shared with the child.
            start = ctypes.addressof(ctypes.c_char.from_buffer(self.memory)) + GUARD
            for guard in start - GUARD, start + room:
                assert _libc.mprotect(ctypes.c_void_p(guard), ctypes.c_size_t(GUARD), 0) == 0
            self.address = start + (room - self.size) * at_end
            ctypes.memmove(self.address, self.source, self.size)

    def memref(self, x):
        address = self.address + x.data_ptr() - self.source
        return address, address, 0, span_bytes(x) // x.itemsize, 1

    def copy_back(self):
        if self.address != self.source:
            ctypes.memmove(self.source, self.address, self.size)


def _storage(x):
    return x.untyped_storage().data_ptr()


def _run_programs(program, placements, programs):
    """The cube's work is in both vector cores' code. They write the same values, to a bank that neither reads."""

    def core(number, barrier):
        library.core.number, library.core.barrier = number, barrier
        for arguments, index in product(placements, range(programs)):
            program.function(*[0] * 10, *arguments, programs, 1, 1, index, 0, 0)  # After two unused buffers.

    barrier = threading.Barrier(program.vector_cores)
    threads = [threading.Thread(target=core, args=(n, barrier)) for n in range(program.vector_cores)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def _in_a_child(function, *arguments):
    """Returns its exit code."""
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    try:
        faulthandler.disable()
        threading.excepthook = lambda error: (traceback.print_exception(error.exc_value), os._exit(1))
        signal.alarm(HUNG_SECONDS)
        function(*arguments)
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def run(launch):
    assert launch.compiled.binary, launch.compiled.log
    program, values = build(launch.compiled.binary.asm["ttadapter"]), launch.runtime_arguments.values()
    views = defaultdict(list)
    for x in (x for x in values if isinstance(x, torch.Tensor)):
        views[_storage(x)].append(x)

    placements = []
    for at_end in False, True:  # A tensor seldom fills its last page, so the launch runs once for each end.
        copies = {storage: Guarded(own, at_end) for storage, own in views.items()}
        parts = (copies[_storage(x)].memref(x) if isinstance(x, torch.Tensor) else [x] for x in values)
        placements.append((copies, [part for each in parts for part in each]))

    if code := _in_a_child(_run_programs, program, [arguments for _, arguments in placements], launch.programs):
        raise DeviceFault(f"{launch.kernel.__name__}: {CAUSES.get(-code, f'exit code {code}')}")
    for copy in copies.values():
        copy.copy_back()
