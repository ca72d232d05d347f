"""The state of one NumPy array: making it, checking a saved one, and changing its format."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from adamite.arrays.array_ops import OPS
from adamite.formats import ITEMSIZE, Format, average
from adamite.frontend import state as shared_state
from adamite.rules.base import Settings
from adamite.tracing.ops import BLOCK

State: TypeAlias = dict[str, np.ndarray]
"""Real arrays by the format's keys. A complex parameter's have a last axis of 2."""

# NumPy has no bfloat16, so such values are kept as the high halves of their float32 bits.
_STORAGE = {dtype: dtype for dtype in ITEMSIZE} | {"bfloat16": "uint16"}
_MEANING = {np.dtype(stored): meant for meant, stored in _STORAGE.items()}


def _of_blocks(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (*shape[:-1], shape[-1] // BLOCK)


class _Inspector:
    """This is the `adamite.frontend.state.Inspector` of one array."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._shape = shape

    def is_number(self, value: np.ndarray) -> bool:
        return value.ndim == 0 and value.dtype.kind in "fiu"

    def dtype(self, key: str, value: np.ndarray, per_block: bool) -> str:
        if value.shape != (shape := _of_blocks(self._shape) if per_block else self._shape):
            raise ValueError(f"{key} has shape {value.shape}, where {shape} is needed")
        if value.dtype == np.float16 and key != average.KEY:  # too narrow for a square
            return repr(value.dtype)
        return _MEANING.get(value.dtype, repr(value.dtype))

    def number(self, value: np.ndarray) -> float:
        return float(value)

    def has_negative(self, value: np.ndarray) -> bool:
        return bool((widened(value, None) < 0).any())


def started(weights: np.ndarray, form: Format) -> State:
    """Make the zero moments and step count, in the layout of the real view `weights`."""
    state = {name: np.full((), scalar.start, np.float64) for name, scalar in form.scalars.items()}
    for key, dtype in form.arrays.items():
        like = np.empty(_of_blocks(weights.shape), bool) if key in form.per_block else weights
        state[key] = np.zeros_like(like, _STORAGE[dtype])
    return state


def _holds(state: State, arrays: Mapping[str, str]) -> bool:
    return all(key in state and state[key].dtype == _STORAGE[x] for key, x in arrays.items())


def is_in(state: State, form: Format) -> bool:
    """Whether a state of ours is in this format, and has nothing more."""
    return _holds(state, form.arrays) and len(state) == len(form.arrays) + len(form.scalars)


def restored(saved: Mapping[str, Any], weights: np.ndarray, form: Format, s: Settings) -> State:
    """Make a checked copy of `saved` in the format `form`."""
    saved = {**saved, **average.missing_scalars(saved)}
    new = old = {
        key: np.asarray(saved[key]) for key in shared_state.known_keys(form.rule) if key in saved
    }
    shared_state.check(form.rule, old, _Inspector(weights.shape))
    state = started(weights, form)
    if not _holds(old, shared_state.arrays_of(form.state_codecs)):
        conversion = shared_state.Conversion(form, old, s)
        lines = weights.size // BLOCK if conversion.blocked else weights.size

        def in_lines(x: np.ndarray) -> np.ndarray:
            return x.reshape(lines, x.size // lines if lines else 1)

        with np.errstate(all="ignore"):
            stored = {key: in_lines(widened(old[key], form.compute)) for key in conversion.reads}
            index, new = in_lines(np.arange(weights.size).astype(np.int32)), dict(old)
            for key, values in conversion(OPS, stored, index).items():
                narrowed = OPS.bits(values) >> 16 if form.arrays[key] == "bfloat16" else values
                new[key] = narrowed.reshape(state[key].shape)
        new |= {key: np.array(value) for key, value in conversion.new_scalars.items()}
    with np.errstate(all="ignore"):
        for key in state.keys() & new.keys():  # an average that was not saved starts now
            np.copyto(state[key], new[key], casting="unsafe")
    return state


def upgraded(saved: Mapping[str, Any]) -> State:
    """Copy a state that any version stored, with the scalars that its average now needs."""
    return {key: np.array(x) for key, x in {**saved, **average.missing_scalars(saved)}.items()}


def widened(array: np.ndarray, compute: str | None) -> np.ndarray:
    """Flatten an array, and widen it as an engine would."""
    array = array.ravel()
    if array.dtype.kind == "i":
        return array.astype(np.int32)
    if array.dtype == np.uint16:
        array = OPS.from_bits(array.astype(np.int32) << 16)
    return np.asarray(array, compute)
