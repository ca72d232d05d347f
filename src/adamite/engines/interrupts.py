"""Keeps Ctrl-C, which may raise between any two lines of Python, from leaving a job half done.

Python runs a signal's handler only between its own instructions. So a job is safe if it is all
calls to C, as the CPU kernel is, or if the handlers are held back until it ends.
"""

import _signal  # type: ignore[import-not-found]
import ctypes
import functools
import operator
import os
import threading
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from itertools import compress, starmap
from typing import Any, TypeAlias

Call: TypeAlias = tuple[Any, ...]
"""A function, followed by its arguments."""

# The `signal` module wraps `_signal` in enums, which take ten times as long as all the rest.
_SIGNALS = tuple(_signal.valid_signals())
_SignalAction = ctypes.c_uint64 * 64  # room for any system's `struct sigaction`


def all_at_once(calls: Iterable[Call]) -> None:
    """Make each call, with no Python in between for an interrupt to stop.

    The functions must be written in C, as the methods of `dict` are.
    """
    [*starmap(operator.call, [*calls])]


def with_signals_held(action: Callable[[], None]) -> None:
    """Run Python that must not be stopped, and then the handlers of signals that came meanwhile."""
    if threading.current_thread() is not threading.main_thread():  # where no handler runs
        action()
        return
    every = [*map(_signal.getsignal, _SIGNALS)]
    handlers = dict(compress(zip(_SIGNALS, every, strict=True), map(callable, every)))
    arrived: dict[Any, Any] = {}
    native = _native_handlers(handlers)
    hold = [*((_signal.signal, number, arrived.__setitem__) for number in handlers), *native]
    release = [*((_signal.signal, *pair) for pair in handlers.items()), *native]
    try:
        all_at_once(hold)
        action()
    finally:
        try:
            all_at_once(release)
        except BaseException:  # from a handler that was back before the others were
            all_at_once(release)
            raise
        finally:
            with ExitStack() as pending:  # which calls them all, though one may raise
                for number, frame in reversed(arrived.items()):
                    pending.callback(handlers[number], number, frame)


def _native_handlers(numbers: Iterable[int]) -> list[Call]:
    """Give the calls that put back what the system now does on these signals.

    `signal.signal` overwrites that, though `faulthandler` or a C library may have set it.
    """
    if os.name != "posix":
        return []
    sigaction = _sigaction()
    saved = {number: _SignalAction() for number in numbers}
    return [(sigaction, n, old, None) for n, old in saved.items() if sigaction(n, None, old) == 0]


@functools.cache
def _sigaction() -> Any:
    return ctypes.PyDLL(None).sigaction
