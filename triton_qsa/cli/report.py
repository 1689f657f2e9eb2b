"""`triton-qsa report`: the other commands' output in one file, with no names in it. This process loads no torch."""

import os
import pwd
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from typing import TextIO

from triton_qsa.autotune.worker import Worker, WorkerError
from triton_qsa.cli.model_config import find_config
from triton_qsa.cli.shapes import chosen_shapes

PROGRAM = sys.executable, "-m", "triton_qsa"
SHAPES = "--heads", "24,2", "6,1", "--indexer", "4,128"
WORKLOADS = "serving", "long", "decode-16x4"  # A step for each, as a device's fault lasts as long as its process.
ENVIRONMENT = {"PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1", "COLUMNS": "160"}
COMMON_WORDS = "root", "localhost", "npu", "ascend", "triton", "torch", "cann"  # As names, they give nobody away.
PASSED = "passed"


def anonymous(text: str, model: str | None = None) -> str:
    """Without the home folder, the model's path, and the user's and the host's names."""
    homes, users = [os.environ.get("HOME", "")], [os.environ.get(name, "") for name in ("USER", "LOGNAME", "SUDO_USER")]
    with suppress(KeyError):  # A container may run as a user that it doesn't list.
        account = pwd.getpwuid(os.getuid())
        homes, users = [*homes, account.pw_dir], [*users, account.pw_name]
    host = socket.gethostname()
    masks = dict.fromkeys((host, host.partition(".")[0]), "<host>") | dict.fromkeys(users, "<user>")
    masks = {name: mask for name, mask in masks.items() if name.lower() not in COMMON_WORDS}
    masks |= {path.rstrip("/"): "~" for home in filter(None, homes) for path in (home, os.path.realpath(home))}
    masks |= {model: "<model>"} if model else {}
    names = "|".join(map(re.escape, sorted(filter(None, masks), key=len, reverse=True)))
    return re.sub(rf"(?<![^\W_])({names})(?![^\W_])", lambda name: masks[name[0]], text)


def _execute(command: list[str], output: str) -> str:
    """In a worker, so that the command and all that it starts end with the report, however that ends."""
    with open(output, "wb") as file:
        status = subprocess.call(command, stdout=file, stderr=file, env=os.environ | ENVIRONMENT)
    return f"died: {signal.strsignal(-status)}" if status < 0 else f"failed with status {status}" if status else PASSED


def _write(report: TextIO, model: str | None, text: str) -> None:
    masked = anonymous(text, model)
    for stream in (report, sys.stdout):
        print(masked, file=stream, flush=True)


def _step(write: Callable[[str], None], seconds: float, *arguments: str) -> bool:
    """Whether the command passed."""
    write(f"$ triton-qsa {' '.join(arguments)}")
    worker, verdict, start = Worker(), "interrupted", time.monotonic()
    with tempfile.NamedTemporaryFile() as output:
        try:
            verdict = worker.call(seconds, _execute, [*PROGRAM, *arguments], output.name)
        except WorkerError as error:
            verdict = f"stopped: {error}"
        finally:
            worker.close()
            text = output.read().decode(errors="replace")
            write(f"{text}[{verdict}; {time.monotonic() - start:.0f} s]\n")
    return verdict == PASSED


def _device_type() -> str:
    from triton_qsa.core.machine import default_device

    return default_device().type


def _may_have_accelerator(seconds: float) -> bool:
    """A driver that fails or hangs counts as one, so that the report shows what `check --full` makes of it."""
    with closing(Worker()) as worker, suppress(WorkerError):
        return bool(worker.call(seconds, _device_type) != "cpu")
    return True


def run(options: Namespace) -> int:
    if os.path.lexists(options.file):
        raise ValueError(f"{options.file} exists, and hasn't been changed. Name another file, or move it away")
    chosen_shapes(options)  # A bad model stops the report before there is a file.
    # The steps get the whole path of config.json. That can be masked, and a name such as "." can't.
    model = options.model and str(find_config(options.model).absolute())
    given = {"--model": model, "--tp": options.tp, "--dtype": options.dtype}
    own = [word for name, value in given.items() if value for word in (name, str(value))]
    own += ["--backward"] * options.backward
    shapes = own if model else [*SHAPES, *own]
    with options.file.open("x", encoding="utf-8") as report:
        write, seconds = partial(_write, report, model), 60 * options.minutes
        passed = _step(write, seconds, "info", *own)
        full = ("--full",) if _may_have_accelerator(seconds) else ()
        workloads = *WORKLOADS, *["pack-8k"] * options.backward
        steps = [("check", *full, *shapes), ("probe",), *(("bench", *shapes, "--workload", name) for name in workloads)]
        passes = [passed, *(_step(write, seconds, *step) for step in steps)]
        write(f"{sum(passes)} of the {len(passes)} steps passed.")
    print(f"The report is {options.file}. Nothing has been sent anywhere.")
    return int(not all(passes))
