"""A parameter's scalars in a checkpoint, which has no float64 tensor: some devices have none."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from adamite import formats
from adamite.formats import average
from adamite.frontend import state as shared_state
from adamite.rules.base import Rule, cached_for_rule
from adamite.torch import state as states

_LAST_FLOAT32_COUNT = 2**24


def counts(ts: Sequence[float]) -> list[Tensor | int]:
    """Give each t as torch keeps it, in a float32, or as an int where that would not be exact."""
    tensors = states.as_tensors(ts, torch.float32, states.CPU)
    return [int(t) if t > _LAST_FLOAT32_COUNT else x for t, x in zip(ts, tensors, strict=True)]


@cached_for_rule
def _names(rule: Rule) -> tuple[str, ...]:
    """List the keys of the scalars in any format. A 0-d parameter's arrays look like them."""
    encodings = shared_state.encodings(rule, shared_state.narrowable(rule))
    codecs = [codec for encoding in encodings for codec in encoding]
    return (
        *(scalar.name for scalar in formats.scalars_of(rule, codecs)),
        *shared_state.AVERAGE_SCALARS,
    )


def portable(rule: Rule, state: Mapping[Any, Any], whole: bool = False) -> dict[Any, Any]:
    """Give the state with Python's floats for scalars, but t as `counts` or a `whole` number."""
    saved = {key: dict(x) if isinstance(x, dict) else x for key, x in state.items()}
    entries = [x for x in saved.values() if isinstance(x, dict)]
    for name in set[Any]().union(*entries).intersection(_names(rule)):
        holders = [entry for entry in entries if _is_readable(entry.get(name))]
        values = [entry[name].item() for entry in holders]
        if name == "step":
            values = [*map(int, values)] if whole else counts(values)
        for entry, value in zip(holders, values, strict=True):
            entry[name] = value
    return saved


def _is_readable(value: Any) -> bool:
    return isinstance(value, Tensor) and value.numel() == 1 and not value.is_meta


def restore(rule: Rule, state: Mapping[Any, Any]) -> None:
    """Make tensors again, in place, of the numbers that `portable` left in any version's pickle."""
    for entry in state.values():
        if not isinstance(entry, dict):
            continue
        entry |= average.missing_scalars(entry)
        for name in _names(rule):
            if isinstance(entry.get(name), int | float):
                entry[name] = states.scalar(entry[name], states.CPU)
