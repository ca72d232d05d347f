"""Threads for the kernels where the host has none to lend."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

from adamite.engines.interrupts import Call

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
"""How many this process may use."""


class Pool(NamedTuple):
    """A source of threads."""

    size: Callable[[], int]
    grain: int
    """The fewest elements that are worth one more thread."""
    call: Callable[[Any, int, int], Call | None]
    """Gives the call to C that runs a kernel on a job with so many threads, if there is one.

    Otherwise the job goes to `run_on_own_threads`.
    """


def thread_count() -> int:
    """Follow `numba.set_num_threads`, or else NUMBA_NUM_THREADS, OMP_NUM_THREADS or the cores."""
    count = _limit("NUMBA_NUM_THREADS") or min(CORES, _limit("OMP_NUM_THREADS") or CORES)
    if numba := sys.modules.get("numba"):
        with contextlib.suppress(ValueError, AttributeError):  # or it is still being imported
            numba.threading_layer()  # raises if its threads have not started, as the next would do
            count = min(count, numba.get_num_threads())
    return count


def _limit(variable: str) -> int:
    first = os.environ.get(variable, "").partition(",")[0]
    return int(first) if first.isdecimal() else 0


@functools.cache
def _executor(process: int) -> ThreadPoolExecutor:
    """Make a pool for each process, because threads do not survive a fork."""
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="adamite")


def _help(promise: Future[None], kernel: Any, thread: int, job: int) -> None:
    if promise.set_running_or_notify_cancel():
        kernel.ctypes(thread, 0, job)
        promise.set_result(None)


def run_on_own_threads(kernel: Any, job: int, threads: int) -> None:
    """Hold signals while this runs: it must wait for the threads before their memory can go."""
    helpers = [Future[None]() for _ in range(1, threads)]
    try:
        # If no more threads can be had, the calling one does all that is left.
        with contextlib.suppress(RuntimeError):
            for thread, helper in enumerate(helpers, 1):
                _executor(os.getpid()).submit(_help, helper, kernel, thread, job)
    finally:
        kernel.ctypes(0, 0, job)
        for helper in helpers:
            if not helper.cancel():
                helper.result()


# Waking a sleeping thread through Python takes about 0.1 ms, in which one steps this many elements.
OWN_POOL = Pool(thread_count, 200_000, lambda *_: None)
