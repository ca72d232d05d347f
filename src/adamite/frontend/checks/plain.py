"""Options in Python's own types, which any loader takes, even with `weights_only=True`."""

import enum
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

_PLAIN = {bool, int, float, str, type(None)}


def plain_option(value: Any) -> Any:
    """Convert one of adamite's options, which means the same in any type. A tensor stays one."""
    if isinstance(value, np.ndarray):
        return plain_numbers(value.tolist())
    if isinstance(value, enum.Enum):
        return plain_option(value.value)
    if isinstance(value, str):
        return str(value)
    if isinstance(value, Sequence):
        return (tuple if isinstance(value, tuple) else list)(map(plain_option, value))
    return plain_numbers(value)


def plain_numbers(value: Any) -> Any:
    """Convert a value of the user's own. Only its scalars change, so it keeps its meaning."""
    if type(value) in (list, tuple) and not _PLAIN.issuperset(map(type, value)):
        return type(value)(map(plain_numbers, value))
    if type(value) is dict:
        return {plain_numbers(key): plain_numbers(x) for key, x in value.items()}
    if isinstance(value, np.generic | np.ndarray) and value.ndim == 0:
        return float(value) if isinstance(value, np.floating) else value.item()
    if isinstance(value, numbers.Number) and not isinstance(value, int | complex | enum.Enum):
        return float(value)  # type: ignore[arg-type]
    return value


def plain_group(group: Mapping[str, Any], ours: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: x if type(x) in _PLAIN else plain_option(x) if key in ours else plain_numbers(x)
        for key, x in group.items()
    }
