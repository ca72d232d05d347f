"""Reads a checkpoint: it matches, translates, checks and copies, and changes nothing."""

import copy
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from adamite.formats import average
from adamite.frontend import checks, options
from adamite.frontend import state as shared_state
from adamite.rules import Rule
from adamite.rules.base import as_floats
from adamite.torch import groups, storage
from adamite.torch import state as states
from adamite.torch.average.keeper import is_buffer_key
from adamite.torch.average.saving import NAMES
from adamite.torch.checkpoint import foreign, matching, transport
from adamite.torch.distributed import shards
from adamite.torch.groups import Group
from adamite.torch.protocol import Optimizer


def saved_guards(rule: Rule, saved: Mapping[str, Any]) -> dict[str, Any]:
    """Give the guards that a checkpoint had on. Another library's keys may mean other things."""
    first: Group = next(iter(saved.get("param_groups", ())), {})
    group = _unpacked(rule, first)
    return {name: group[name] for name in options.GUARD if name in group and _is_ours(group)}


def read(
    rule: Rule, saved: Mapping[str, Any], optimizer: Optimizer, guards: Mapping[str, Any]
) -> dict[str, Any]:
    """Give a state dict for torch's loader, checked and copied into the optimizer's own formats.

    The state is keyed by the parameters themselves. The loader then takes it as it is, where under
    their numbers it would cast it to the weights' dtype. `guards` replace the optimizer's.
    """
    if missing := [part for part in ("state", "param_groups") if part not in saved]:
        raise ValueError(f"The state dict has no {missing[0]!r}. Nothing was changed.")
    options.check(options.GUARD, guards)
    param_groups = optimizer.param_groups
    keys = matching.saved_keys(param_groups, saved["param_groups"])
    claimed, unclaimed = _claimed(rule, saved["state"], keys)
    theirs = [_unpacked(rule, group) for group in saved["param_groups"]]
    merged = []
    for number, group in enumerate(theirs):
        ours = {**groups.completed(param_groups[number], optimizer), **guards}
        if _is_ours(group):
            checks.check_marks(rule, group)
            _check_all_read(rule, group.pop(transport.STATE_KEYS, ()), claimed[number])
        else:
            group, claimed[number] = foreign.read_group(rule, group, claimed[number], ours)
        merged.append(_merged(rule, optimizer, ours, group))
    state: dict[Any, Any] = {}
    for param, where in groups.places(param_groups):
        if where.position not in claimed[where.group]:
            continue
        group, is_ours = merged[where.group], _is_ours(theirs[where.group])
        try:
            entry = _translated(rule, param, claimed[where.group][where.position], group, is_ours)
            state[param] = _copied(rule, param, entry, group)
            _check_consistent(rule, param, entry, group, is_ours)
        except (ValueError, TypeError) as error:
            raise ValueError(
                f"The saved state of {groups.name_of(param_groups, where)} does not fit: {error}. "
                "Nothing was changed."
            ) from None
    return {"state": state | unclaimed, "param_groups": merged}


def _is_ours(group: Group) -> bool:
    return "format_version" in group


def _unpacked(rule: Rule, group: Group) -> dict[str, Any]:
    return transport.unpacked(group, {*groups.declared(rule), *checks.marks(rule), "rule_name"})


def _claimed(
    rule: Rule, state: Mapping[Any, Any], keys: Sequence[Sequence[Any]]
) -> tuple[list[dict[int, Any]], dict[Any, Any]]:
    """Give each group's saved entries by position, and what the user keeps in the state beside."""
    rest = dict(state)
    claimed: list[dict[int, Any]] = [{} for _ in keys]
    for entries, group_keys in zip(claimed, keys, strict=True):
        for position, key in enumerate(group_keys):
            if key in rest or (key := str(key)) in rest:  # JSON turns keys into text
                entries[position] = rest.pop(key)
    for key, entry in rest.items():
        if isinstance(entry, Mapping) and shared_state.is_started(rule, entry):
            raise ValueError(
                f"The state dict has state under the key {key!r}, which none of its groups lists "
                "among its params, so that state would be lost. Nothing was changed."
            )
    return claimed, rest


def _check_all_read(rule: Rule, listed: Sequence[str], entries: Mapping[int, Any]) -> None:
    """Refuse a distributed checkpoint of which some of the `listed` keys were left in the file."""
    held = {str(key) for entry in entries.values() for key in entry} if listed else set()
    unread = {*listed} - held - {key.removesuffix(transport.WIDENED) for key in held}
    if not held or not unread:
        return
    cause = (
        f"The distributed checkpoint holds {', '.join(sorted(unread))}, which was not read: torch "
        "reads only the keys that an optimizer's state already has"
    )
    if unread & shared_state.known_keys(rule) or any(map(is_buffer_key, unread)):
        raise ValueError(
            f"{cause}. Make the optimizer with the options that it was saved with, such as "
            "ema_decay, model, master_weights and amsgrad. Nothing was changed."
        )
    warnings.warn(f"{cause}.", stacklevel=1)  # they are the user's own, and no step needs them


def _merged(rule: Rule, optimizer: Optimizer, ours: Group, theirs: Group) -> dict[str, Any]:
    """Complete a saved group from ours."""
    group = {key: ours[key] for key in optimizer.defaults} | dict(theirs) | checks.marks(rule)
    kept = (*options.STORAGE, *groups.WHOLE_OPTIONS, "param_names")
    group |= {key: ours[key] for key in kept if key in ours}
    for key in (checks.AVERAGE_MARK, NAMES):
        group.pop(key, None)
    groups.check(rule, group)
    groups.check_rates([group["lr"]])
    return group


def _translated(
    rule: Rule, param: Tensor, saved: Any, group: Group, is_ours: bool
) -> Mapping[str, Any]:
    """Give one parameter's saved state under our keys."""
    if not isinstance(saved, Mapping):
        raise TypeError("it is not a dict")
    saved = transport.received(rule, saved)
    return (
        saved | average.missing_scalars(saved)
        if is_ours
        else foreign.read_entry(rule, param, saved, group)
    )


def _copied(rule: Rule, param: Tensor, saved: Mapping[str, Any], group: Group) -> Any:
    # A lazy module's parameter has no shape yet, so its state is checked at the first step.
    ours = () if is_lazy(param) else shared_state.known_keys(rule)
    others = {
        key: states.moved(value.detach(), param.device).clone()
        if isinstance(value, Tensor)
        else copy.deepcopy(value)
        for key, value in saved.items()
        if key not in ours
    }
    if saved.keys().isdisjoint(ours):
        return others
    saved = dict(saved)
    for key in shared_state.WEIGHT_ARRAYS:
        if isinstance(saved.get(key), Tensor) and saved[key].is_floating_point():
            del saved[key]  # it has been through torch's loader, whose cast spoilt it
    states.check(rule, param, saved, values=True)
    slots = shared_state.stored_slots(rule, saved) if shared_state.is_started(rule, saved) else ()
    form = storage.format_of(rule, param, None, group, slots)
    device = states.home_of_scalars(param, group)
    return states.conformed(param, saved, form, group, device, copy=True) | others


def _check_consistent(
    rule: Rule, param: Tensor, saved: Mapping[str, Any], group: Group, is_ours: bool
) -> None:
    """Refuse state that contradicts itself. Where the user made ours so, it opens and warns."""
    if is_lazy(param) or not shared_state.is_started(rule, saved):
        return
    if cause := _uncounted(rule, saved) or _lost_v(rule, saved, group):
        half = rule.ratio and getattr(saved.get(rule.ratio.v), "dtype", None) == torch.float16
        if half or not is_ours:
            raise ValueError(cause)
        warnings.warn(f"In the checkpoint, {cause}.", stacklevel=1)


def _uncounted(rule: Rule, saved: Mapping[str, Any]) -> str | None:
    """Tell of moments beside t = 0, which the bias correction would blow up or shrink."""
    t = saved["step"]
    if (isinstance(t, Tensor) and t.is_meta) or float(shards.local(t)):
        return None
    for key in shared_state.arrays_of(shared_state.stored_codecs(rule, saved)):
        if not saved[key].is_meta and states.real_shard(saved[key]).any():
            return f"step is 0, and yet {key} is not. Set step to the number of steps taken"
    return None


def _lost_v(rule: Rule, saved: Mapping[str, Any], group: Group) -> str | None:
    """Tell of a v that has been through float16, which holds neither a small square nor a large."""
    ratio = rule.ratio
    if ratio is None or ratio.v not in saved or saved[ratio.v].is_meta:
        return None
    m, v = (states.real_shard(saved[key]) for key in (ratio.m, ratio.v))
    if v.dtype == torch.float16 and v.isinf().any():
        return f"{ratio.v} has overflowed float16, so some weights would never move"
    if v.all():
        return None
    s = as_floats(rule.settings(group))
    # Where v is 0, ε alone divides m. With no ε, such an element rests.
    if getattr(s, "eps", 0) and ((v == 0) & (m.abs() > ratio.limit(s) * s.eps)).any():
        return (
            f"{ratio.v} is 0 where {ratio.m} is not, as happens in float16, so the next step could "
            f"be huge. Keep it out of float16, or set {ratio.m} to 0 there"
        )
    return None
