"""Where an array's elements lie in memory."""

import ctypes
from collections.abc import Callable

import numpy as np

from adamite.engines.memory import View
from adamite.shortcuts import Shortcut, require

_word_at = ctypes.c_ssize_t.from_address
_DATA_FIELD = object.__basicsize__  # in NumPy's C ABI, right after the object's header


def _asked(array: np.ndarray) -> int:
    return array.ctypes.data


def _read(array: np.ndarray) -> int:
    """In a fifth of the time of asking, which would be most of a small step."""
    return _word_at(id(array) + _DATA_FIELD).value


def _prove() -> Callable[[np.ndarray], int]:
    require(np.ndarray.__basicsize__ > _DATA_FIELD >= 0, "an array is too short to hold an address")
    base = np.zeros((4, 6))
    probes: list[np.ndarray] = [base, base[1:, ::-2], np.zeros(3, np.float16)]
    require([*map(_read, probes)] == [*map(_asked, probes)], "it read wrong addresses")
    return _read


_READ = Shortcut("numpy addresses", _prove)


def address_reader() -> Callable[[np.ndarray], int]:
    """The quickest right way to get an array's address."""
    return _READ.get() or _asked


def as_real(array: np.ndarray) -> np.ndarray:
    """A view in which a complex number is two reals."""
    array = np.asarray(array)
    return array[..., None].view(array.real.dtype) if array.dtype.kind == "c" else array


def view_of(array: np.ndarray) -> View:
    real = as_real(array)
    return View(real.ctypes.data, real.shape, real.strides, real.itemsize)
