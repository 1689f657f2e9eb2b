"""Runs each job in a new process, as `standin_device` needs."""

import gc
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context
from typing import TypeVar

YOUNG_OBJECTS = 500_000  # From one garbage collection to the next. A trace is millions of tuples, and none is garbage.

_Result = TypeVar("_Result")


def _in_a_new_process(job: Callable[[], _Result]) -> _Result:
    with ProcessPoolExecutor(1, get_context("spawn"), gc.set_threshold, (YOUNG_OBJECTS,)) as process:
        return process.submit(job).result()


def in_new_processes(jobs: Iterable[Callable[[], _Result]]) -> list[_Result]:
    """As many at a time as there are CPUs."""
    os.environ["OMP_NUM_THREADS"] = "1"  # The jobs' products are small.
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        return list(threads.map(_in_a_new_process, jobs))
