"""One array of a tree: what is known of it, and what it and its gradient must be."""

from typing import Any, NamedTuple

import numpy as np

from adamite import formats
from adamite.arrays.addresses import view_of
from adamite.engines import Request, memory
from adamite.engines.cpu import CpuEngine
from adamite.formats import Format
from adamite.formats.fallback import fall_back
from adamite.rules import Rule
from adamite.rules.options import Options

_DTYPES = [np.dtype(code) for code in ("f8", "f4", "f2", "c16", "c8")]


class Leaf(NamedTuple):
    """What stays the same about one parameter array."""

    path: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    order: tuple[int, ...]
    """The axes from outermost to innermost, as they first were, so elements keep their noise."""

    @property
    def real_shape(self) -> tuple[int, ...]:
        return (*self.shape, 2) if self.dtype.kind == "c" else self.shape


def describe(path: str, array: Any) -> Leaf:
    _check_updatable(path, array)
    return Leaf(path, array.shape, array.dtype, memory.memory_order(view_of(array).strides))


def format_of(rule: Rule, leaf: Leaf, given: Options) -> Format:
    name = np.finfo(leaf.dtype).dtype.name
    form = formats.choose(rule, name, name, fall_back(given, leaf.real_shape)[0])
    if obstacle := CpuEngine.obstacle(Request(form)):
        raise TypeError(f"Can't step params{leaf.path}: there is no {obstacle}. Use float32.")
    try:
        form.check_shape(leaf.real_shape)
    except TypeError as error:
        raise ValueError(f"Can't step params{leaf.path}: {error}.") from None
    return form


def check_parameter(leaf: Leaf, array: Any) -> None:
    _check_updatable(leaf.path, array)
    _check_match(f"params{leaf.path}", array, leaf)


def _check_updatable(path: str, array: Any) -> None:
    if not isinstance(array, np.ndarray) or isinstance(array, np.ma.MaskedArray):
        raise TypeError(
            f"params{path} is of type {type(array).__name__}. Only plain NumPy arrays can be "
            "updated in place: use np.array(..., dtype=float), or adamite.torch for tensors."
        )
    if array.dtype not in _DTYPES:
        raise TypeError(
            f"params{path} has the dtype {array.dtype}. Convert it with astype to one of "
            f"{', '.join(map(str, _DTYPES))}."
        )
    if view_of(array).overlaps_itself():
        raise ValueError(f"params{path} has elements that share memory. Pass a copy.")
    if not array.flags.writeable:
        raise ValueError(f"params{path} is read-only, and Adam updates in place. Pass a copy.")


def _check_match(name: str, array: np.ndarray, leaf: Leaf) -> None:
    if array.shape != leaf.shape:
        raise ValueError(
            f"{name} has shape {array.shape}, where {leaf.shape} is needed. Nothing was changed."
        )
    if array.dtype != leaf.dtype:
        raise TypeError(
            f"{name} has the dtype {array.dtype}, where {leaf.dtype} is needed. Convert it with "
            "astype. Nothing was changed."
        )


def as_gradient(leaf: Leaf, grad: Any) -> np.ndarray:
    if isinstance(grad, np.ma.MaskedArray):
        raise TypeError(f"grads{leaf.path} is masked. Say what the gaps hold with filled().")
    # A Python number has no width of its own, so it takes the parameter's.
    array = np.asarray(grad, leaf.dtype if type(grad) in (int, float) else None)
    _check_match(f"grads{leaf.path}", array, leaf)
    return array
