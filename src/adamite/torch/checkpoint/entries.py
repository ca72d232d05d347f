"""Checks and copies the saved state of a cohort of parameters.

The first one's state stands for all in everything but its values, which are checked in stacks.
"""

import copy
import warnings
from collections.abc import Iterator, Mapping, Sequence
from itertools import compress
from math import inf
from operator import not_
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from adamite.engines import eager
from adamite.formats import STEP_COUNT, average
from adamite.frontend import state as shared_state
from adamite.rules import Rule
from adamite.rules.base import Ratio, Slot, as_floats
from adamite.torch import alike, storage
from adamite.torch import state as states
from adamite.torch.checkpoint import foreign, transport
from adamite.torch.distributed import shards
from adamite.torch.groups import Group
from adamite.torch.state import Columns, State


def loaded(
    rule: Rule, param: Tensor, entries: Sequence[Any], group: Group, is_ours: bool
) -> list[State]:
    """Give the state of parameters that look like `param`, or raise ValueError or TypeError."""
    first = _translated(rule, param, entries[0], group, is_ours)
    if alike.look_of_state(first) != alike.look_of_state(entries[0]):
        entries = [first, *(_translated(rule, param, x, group, is_ours) for x in entries[1:])]
    saved = alike.columns(entries)
    # A lazy module's parameter has no shape yet, so its state is checked at the first step.
    ours = () if is_lazy(param) else shared_state.known_keys(rule)
    new: dict[str, Sequence[Any]] = {
        key: [_copy(x, param) for x in column] for key, column in saved.items() if key not in ours
    }
    if len(new) < len(saved):
        new = _own_part(rule, param, saved, group, is_ours) | new
    for slot in () if ours or is_ours else rule.slots:  # all that can be checked with no shape
        if _has_values(first.get(slot.name)):
            _check_range(slot, states.real_shard(first[slot.name]), is_ours)
    return alike.rows(new) or [{} for _ in entries]


def _translated(rule: Rule, param: Tensor, saved: Any, group: Group, is_ours: bool) -> State:
    """Give one parameter's saved state under our keys."""
    if not isinstance(saved, Mapping):
        raise TypeError("it is not a dict")
    saved = transport.received(rule, saved)
    if is_ours:
        return {**saved, **average.missing_scalars(saved)}
    return foreign.read_entry(rule, param, saved, group)


def _copy(value: Any, param: Tensor) -> Any:
    if isinstance(value, Tensor):
        return states.moved(value.detach(), param.device).clone()
    return copy.deepcopy(value)


def _has_values(value: Any) -> bool:
    return isinstance(value, Tensor) and not value.is_meta and shards.local(value).numel() > 0


def _own_part(
    rule: Rule, param: Tensor, saved: dict[str, list[Any]], group: Group, is_ours: bool
) -> dict[str, Sequence[Any]]:
    """Check the part of the state that is not the user's, and copy it into the group's format."""
    for key in shared_state.WEIGHT_ARRAYS.keys() & saved.keys():
        if isinstance(saved[key][0], Tensor) and saved[key][0].is_floating_point():
            del saved[key]  # it has been through torch's loader, whose cast spoilt it
    first = {key: column[0] for key, column in saved.items()}
    numbers = {x: states.as_numbers(saved[x.name]) for x in states.check(rule, param, first)}
    for scalar, column in numbers.items():
        saved[scalar.name] = column or saved[scalar.name]
        for x in {*column}:
            shared_state.check_scalar(scalar, x)
    codecs = shared_state.stored_codecs(rule, first) if STEP_COUNT in numbers else []
    arrays = {key: saved[key] for key in shared_state.arrays_of(codecs) if _has_values(first[key])}
    causes = _contradictions(rule, arrays, numbers.get(STEP_COUNT, ()), group, is_ours)
    for cause in dict.fromkeys(causes):
        # Where the user made our own checkpoint so, it opens and warns.
        v = first.get(rule.ratio.v) if rule.ratio else None
        if not is_ours or (v is not None and v.dtype == torch.float16):
            raise ValueError(cause)
        warnings.warn(f"In the checkpoint, {cause}.", stacklevel=1)
    form = storage.format_of(rule, param, None, group, [x for one in codecs for x in one.holds])
    return states.copies(param, saved, form, group, states.home_of_scalars(param, group))


def _contradictions(
    rule: Rule, arrays: Columns, counts: Sequence[float], group: Group, is_ours: bool
) -> Iterator[str]:
    """Check the values of the rule's arrays, and tell where the state contradicts itself."""
    for key, column in arrays.items():
        # The bias correction would blow up or shrink moments that stand beside t = 0.
        if any(states.real_shard(x).any() for x in compress(column, map(not_, counts))):
            yield f"step is 0, and yet {key} is not. Set step to the number of steps taken"
            break
    for slot in rule.slots:
        ratio = rule.ratio if rule.ratio and rule.ratio.v == slot.name else None
        if slot.name not in arrays or (is_ours and slot.signed and not ratio):
            continue
        for stack in alike.stacks(range(len(column := arrays[slot.name])), column[0]):
            values = states.real_shard(alike.stacked([column[n] for n in stack]))
            if not _check_range(slot, values, is_ours) and ratio:
                m = states.real_shard(alike.stacked([arrays[ratio.m][n] for n in stack]))
                yield from _lost_v(rule, ratio, m, values, group)


def _check_range(slot: Slot, values: Tensor, is_ours: bool) -> bool:
    """Check a slot's values in one pass, and tell whether all are finite and above 0."""
    low, high = map(float, values.aminmax())  # both are NaN if any value is
    if not is_ours and not -inf < low <= high < inf:
        raise ValueError(f"{slot.name} holds a NaN or an infinity")
    if not slot.signed and not low >= 0 and (values < 0).any():
        raise ValueError(f"{slot.name} has negative values")
    return low > 0 and high < inf


def _lost_v(rule: Rule, ratio: Ratio, m: Tensor, v: Tensor, group: Group) -> Iterator[str]:
    """Tell of a v that has been through float16, which holds neither a small square nor a large."""
    if v.dtype == torch.float16 and v.isinf().any():
        yield f"{ratio.v} has overflowed float16, so some weights would never move"
    # Where v is 0, ε alone divides m. With no ε, such an element rests.
    if not getattr(s := as_floats(rule.settings(group)), "eps", 0):
        return
    limit = ratio.limit(s) * s.eps
    for _, piece in eager.pieces({"m": m, "v": v}, states.order_of(v), numbered=False):
        m, v = piece.values()
        # Unused rows of an embedding have zeros too, and arithmetic clears them four times as
        # quickly as comparisons do. It is misled by a NaN.
        in_doubt = not float(m.addcmul(m, v.sign(), value=-1).abs_().max()) <= limit
        if in_doubt and ((v == 0) & (m.abs() > limit)).any():
            yield (
                f"{ratio.v} is 0 where {ratio.m} is not, as happens in float16, so the next step "
                f"could be huge. Keep it out of float16, or set {ratio.m} to 0 there"
            )
