"""Ways to finish what has been begun, though Ctrl-C may raise between any two lines of Python."""

import operator
from collections import deque
from collections.abc import Callable, Iterable
from itertools import starmap
from typing import Any


def all_at_once(calls: Iterable[tuple[Any, ...]]) -> None:
    """Make each call (function, *arguments), with no Python in between for an interrupt to stop.

    The functions must be written in C, as the methods of `dict` are.
    """
    deque(starmap(operator.call, list(calls)), maxlen=0)


def to_the_end(action: Callable[[], None]) -> None:
    """Run `action`, and if it is interrupted run it again. It must be safe to repeat."""
    try:
        action()
    except BaseException:
        action()
        raise
