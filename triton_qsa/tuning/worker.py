"""A process that runs functions for its parent, so that a crash or a hang costs one call and nothing more."""

import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

from triton_qsa.log import logger

MESSAGE_LIMIT = 600  # Characters. A compiler's error may quote a whole kernel.
DYING_SECONDS = 30  # A process that is stuck in a driver may outlive SIGKILL.


class WorkerError(Exception):
    """The call raised, died or hung."""


def _describe(error: BaseException) -> str:
    text = " ".join(f"{type(error).__name__}: {error}".split())
    half = MESSAGE_LIMIT // 2
    return text if len(text) <= MESSAGE_LIMIT else f"{text[:half]} ... {text[-half:]}"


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
            pipe.send((None, _describe(error)))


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
        value, fault = None, f"it gave no answer in {self._seconds:g} s"
        try:
            if self._pipe.poll(max(self._deadline - time.monotonic(), 0)):
                value, fault = self._pipe.recv()
        except (EOFError, ConnectionError):
            assert self._process
            self._process.join(DYING_SECONDS)
            code = self._process.exitcode or 0
            fault = f"its process died: {signal.strsignal(-code) if code < 0 else f'exit status {code}'}"
        if fault:
            self.stop()
            raise WorkerError(fault)
        return value

    def call(self, seconds: float, function: Callable[..., Any], *arguments: Any) -> Any:
        self.submit(seconds, function, *arguments)
        return self.result()

    def stop(self) -> None:
        if self._process and self._process.pid:
            with suppress(ProcessLookupError):  # It may not lead a group yet.
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.kill()
            self._process.join(DYING_SECONDS)
            self._pipe.close()
        self._process = None
