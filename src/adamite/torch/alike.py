"""Finds the parameters that look alike, so that what is worked out for one can serve them all.

Such parameters are a cohort. Small ones can also be stacked, and then share each tensor operation.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from itertools import repeat
from operator import attrgetter, itemgetter
from typing import Any, TypeVar

import torch
from torch import Tensor

from adamite.engines import eager
from adamite.engines.tensor_kinds import is_plain
from adamite.rules import Rule
from adamite.torch import groups
from adamite.torch.gradients.tensor import ByteGradient

T = TypeVar("T")

_facts = attrgetter("__class__", "dtype", "device", "shape", "layout")


def look(value: Any) -> Hashable:
    """Sum up a plain tensor or a number, without its values. All else is only like itself."""
    kind: Any = type(value)
    if not is_plain(kind):
        return kind if kind is float or kind is int else id(value)
    try:
        return _facts(value), value.stride()
    except RuntimeError:  # it is nested or compressed
        return id(value)


def look_of_parameter(param: Tensor) -> Hashable:
    """Frameworks mark parameters with attributes, which may bear on their format."""
    return look(param), *vars(param)


def stored(gradient: Tensor | None) -> Sequence[Tensor | None]:
    """Give the tensors that hold a gradient's values."""
    if isinstance(gradient, ByteGradient) and gradient.is_whole:
        return gradient.stored
    return [gradient]


def look_of_gradient(gradient: Tensor | None) -> Hashable:
    return getattr(gradient, "dtype", None), *map(look, stored(gradient))


def look_of_state(entry: Any) -> Hashable:
    return (*entry, *map(look, entry.values())) if isinstance(entry, dict) else id(entry)


def first_alike(rule: Rule, param_groups: Iterable[Mapping[str, Any]]) -> list[int]:
    """Give for each group the number of the first that differs from it only in its rate's value."""
    names, firsts, seen = [x for x in groups.declared(rule) if x != "lr"], [], dict[Any, int]()
    for number, group in enumerate(param_groups):
        values = [*map(group.get, names)]
        key = look(group.get("lr")), *values, *map(type, values)
        try:
            firsts.append(seen.setdefault(key, number))
        except TypeError:  # a list or an array can't be hashed
            firsts.append(number)
    return firsts


def cohorts(members: Iterable[T], looks: Iterable[Hashable]) -> list[list[T]]:
    """Sort members by their looks. Each cohort keeps their order."""
    found = defaultdict(list)
    for member, key in zip(members, looks, strict=True):
        found[key].append(member)
    return [*found.values()]


def columns(entries: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    """Gather a cohort's state by its keys."""
    return {key: [*map(itemgetter(key), entries)] for key in entries[0]}


def rows(state: Mapping[str, Sequence[Any]]) -> list[dict[str, Any]]:
    """Undo `columns`, for state that has some keys."""
    return [*map(dict, map(zip, repeat(state), zip(*state.values(), strict=True)))]


def stacks(cohort: Sequence[T], param: Tensor) -> list[Sequence[T]]:
    """Cut a cohort that looks like `param` into runs whose tensors together fit in one piece."""
    size = eager.piece_size(param) // (param.numel() * (1 + param.is_complex()) or 1) or 1
    return [cohort[start : start + size] for start in range(0, len(cohort), size)]


def stacked(tensors: Sequence[Tensor]) -> Tensor:
    """Copy several tensors into one, along a new first axis. One alone is given as it is."""
    return tensors[0] if len(tensors) == 1 else torch.stack([*tensors])


def stacked_order(order: Sequence[int], count: int) -> Sequence[int]:
    """Give the order of the axes of `count` tensors once they are `stacked`, from that of one."""
    return order if count == 1 else (0, *(axis + 1 for axis in order))
