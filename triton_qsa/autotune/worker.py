"""A process that runs functions for its parent, so that a crash or a hang costs one call and nothing more."""

import errno
import multiprocessing
import os
import re
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

from triton_qsa.core.log import logger

MESSAGE_LIMIT = 600  # Characters. A compiler's error may quote a whole kernel.
DYING_SECONDS = 30  # A process that is stuck in a driver may outlive SIGKILL.

# Allocators raise a plain RuntimeError, as older torch-npu does, and a compiler reports only in words.
_MACHINE_WORDS = re.compile(
    "|".join(
        (
            "out of memory",  # Torch's allocators for an NPU and a GPU.
            "can't allocate memory",  # Its allocator for the host.
            "error code is 207001|Failed to (apply for|allocate) memory",  # CANN's runtime.
            "bad_alloc|SIGKILL",  # A compiler.
            *map(os.strerror, (errno.ENOMEM, errno.ENOSPC, errno.EDQUOT, errno.EMFILE, errno.EROFS, errno.EACCES)),
        )
    ),
    re.IGNORECASE,
)
_SENT_SIGNALS = signal.SIGKILL, signal.SIGTERM, signal.SIGHUP  # Linux ends a process with the first for lack of memory.


class WorkerError(Exception):
    """The call raised, died or hung."""


class MachineError(WorkerError):
    """The machine lacked memory, disk space or a tool, or something else ended the process."""


class NoAnswerError(WorkerError):
    """The call hung, or was too large for its time limit."""


def _is_the_machines(error: BaseException | None) -> bool:
    if error is None:
        return False
    own = isinstance(error, (MemoryError, OSError, ImportError)) or _MACHINE_WORDS.search(str(error))
    return bool(own) or _is_the_machines(error.__cause__)


def failure(error: Exception) -> WorkerError:
    """What the parent gets for an error that the call raised."""
    text = " ".join(f"{type(error).__name__}: {error}".split())
    half = MESSAGE_LIMIT // 2
    text = text if len(text) <= MESSAGE_LIMIT else f"{text[:half]} ... {text[-half:]}"
    return MachineError(text) if _is_the_machines(error) else WorkerError(text)


def _die_with(parent: BaseProcess) -> None:
    parent.join()
    os.killpg(0, signal.SIGKILL)


def _serve(pipe: Connection) -> None:
    os.setsid()  # Its compilers can then be killed with it, and Ctrl-C reaches only the parent.
    logger.disabled = True  # It would repeat the parent's warnings at every start.
    threading.Thread(target=_die_with, args=[multiprocessing.parent_process()], daemon=True).start()
    while True:
        try:
            function, arguments = pipe.recv()
            pipe.send((function(*arguments), None))
        except (EOFError, BrokenPipeError):
            return
        except Exception as error:
            pipe.send((None, failure(error)))


class Worker:
    """It starts when needed, and afresh after any failure, as a device's fault outlives the call that caused it."""

    def __init__(self) -> None:
        self._process: BaseProcess | None = None

    def submit(self, seconds: float, function: Callable[..., Any], *arguments: Any) -> None:
        if self._process is None:
            context = multiprocessing.get_context("spawn")
            self._pipe, other_end = context.Pipe()
            process = context.Process(target=_serve, args=[other_end], daemon=True)
            process.start()
            other_end.close()
            self._process = process
        self._seconds, self._deadline = seconds, time.monotonic() + seconds
        with suppress(ConnectionError):  # `result` will say that it died.
            self._pipe.send((function, arguments))

    def result(self) -> Any:
        value = None
        fault: WorkerError | None = NoAnswerError(f"it gave no answer in {self._seconds:g} s")
        try:
            if self._pipe.poll(max(self._deadline - time.monotonic(), 0)):
                value, fault = self._pipe.recv()
        except (EOFError, ConnectionError):
            assert self._process
            self._process.join(DYING_SECONDS)
            code = self._process.exitcode or 0
            kind = MachineError if -code in _SENT_SIGNALS else WorkerError
            fault = kind(f"its process died: {signal.strsignal(-code) if code < 0 else f'exit status {code}'}")
        if fault:
            self.close()
            raise fault
        return value

    def call(self, seconds: float, function: Callable[..., Any], *arguments: Any) -> Any:
        self.submit(seconds, function, *arguments)
        return self.result()

    def close(self) -> None:
        if self._process and self._process.pid:
            with suppress(ProcessLookupError):  # It may not lead a group yet.
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.kill()
            self._process.join(DYING_SECONDS)
            self._pipe.close()
        self._process = None
