"""Writes our checkpoints, and torch's plain ones."""

import functools
import inspect
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from adamite import formats
from adamite.formats import average
from adamite.frontend import checks, options, spikes
from adamite.frontend import state as shared_state
from adamite.rules import Rule
from adamite.rules.options import Options
from adamite.torch import alike, groups, storage
from adamite.torch import state as states
from adamite.torch.average.keeper import is_buffer_key
from adamite.torch.average.saving import NAMES
from adamite.torch.checkpoint import scalars, transport
from adamite.torch.compat import callers, fsdp
from adamite.torch.groups import Group
from adamite.torch.protocol import Optimizer


def extras_of(kind: type, rule: Rule) -> dict[str, Any]:
    """Give the defaults of the options that `kind` has and its class in torch lacks."""
    peers = [base for base in kind.__mro__ if base.__module__.startswith("torch.optim.")]
    has = {name for peer in peers for name in _parameters(peer)}
    declared = groups.declared(rule).items() if "lr" in has else ()
    return {name: option.default for name, option in declared if name not in has}


@functools.cache
def _parameters(peer: type) -> list[str]:
    return [*inspect.signature(peer).parameters]


def without_strays(optimizer: Any) -> Any:
    """Give the optimizer, or a stand-in without the state of parameters that left its groups."""
    members = {id(param) for group in optimizer.param_groups for param in group["params"]}
    state = optimizer.state
    if members.issuperset(id(key) for key in state if isinstance(key, Tensor)):
        return optimizer
    kept = {k: x for k, x in state.items() if id(k) in members or not isinstance(k, Tensor)}
    if any(entry for key, entry in state.items() if key not in kept):
        warnings.warn(
            "optimizer.state holds state for a parameter that is in no group, which is not "
            "saved. If you replaced it, move its state: state[new] = state.pop(old).",
            stacklevel=3,
        )
    stand_in = object.__new__(type(optimizer))
    vars(stand_in).update(vars(optimizer), state=kept)
    return stand_in


def start_missing(rule: Rule, optimizer: Optimizer) -> None:
    """Start the state of trained parameters that have had no gradient yet.

    A distributed checkpoint does this for an optimizer that has no state at all. So a new one asks
    the file for every parameter's, and fails if one is missing.
    """
    places = [*groups.places(optimizer.param_groups)]
    if fsdp.flattened(param for param, _ in places):  # a rank may have no part of a parameter
        return
    for param, where in places:
        entry = optimizer.state.get(param) or {}
        if param.requires_grad and entry.keys() <= {*shared_state.AVERAGE_KEYS}:
            group = groups.completed(optimizer.param_groups[where.group], optimizer)
            form = storage.format_of(rule, param, None, group)
            device = states.home_of_scalars(param, group)
            optimizer.state[param] = states.started(param, form, device) | entry


def written(
    rule: Rule, saved: Mapping[str, Any], optimizer: Optimizer, extras: Options
) -> dict[str, Any]:
    """Give what `state_dict` returns, from what torch's would."""
    state, distributed = saved["state"], callers.is_distributed_state_dict()
    param_groups = optimizer.param_groups
    # Shards are read in place from a folder, which holds the scalars as tensors.
    if fsdp.flattened(param for group in param_groups for param in group["params"]):
        state = transport.in_one_dtype(rule, state)
    else:
        if distributed:
            state = transport.in_bytes(rule, state)
        if not distributed or callers.is_full_state_dict():
            # Given a float32 t, torch's SparseAdam would correct the bias in float32.
            state = scalars.portable(rule, state, isinstance(optimizer, torch.optim.SparseAdam))
    stored, declared = [], groups.declared(rule)
    for group, live in zip(saved["param_groups"], param_groups, strict=True):
        group = checks.plain_group(group, declared) | checks.marks(rule, group)
        if extras and any(param.dtype == torch.float16 for param in live["params"]):
            group = transport.safe_in_float16(group)
        if not distributed:
            group = _without(group, _unsaved(rule, group))
        elif callers.is_distributed_load():
            group |= {checks.AVERAGE_MARK: average.VERSION}
        else:
            group = _as_request(rule, group, extras, saved["state"])
        stored.append(group)
    return {**saved, "state": state, "param_groups": stored}


def _without(group: Group, keys: Collection[str]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in keys}


def _changed(group: Group, defaults: Options) -> dict[str, Any]:
    return {key: group[key] for key, x in defaults.items() if group.get(key, x) != x}


def _guards(group: Group) -> dict[str, Any]:
    """Give those of a group's guards that are on."""
    return _changed(group, {name: option.default for name, option in options.GUARD.items()})


def _unsaved(rule: Rule, group: Group) -> set[str]:
    return {*groups.WHOLE_OPTIONS, *checks.unsaved_options(rule, group)} - _guards(group).keys()


def _as_request(
    rule: Rule, group: Group, extras: Options, state: Mapping[Any, Any]
) -> dict[str, Any]:
    """Give a group that, while the state is as in torch, asks for no key that torch's lacks."""
    unsaved = {*_unsaved(rule, group), *options.STORAGE}
    # An `ema_decay` is of no use without the average's tensors.
    carried = _without(_changed(group, extras) | _guards(group), {*unsaved, "ema_decay"})
    only_saved = [key for key in (transport.EXACT_EPS, spikes.KEY) if key in group]
    carried |= {key: group[key] for key in only_saved}
    group = _without(group, only_saved)
    held = {key for number in group["params"] for key in state.get(number, ())}
    torchs = {"step", *(part.name for part in rule.state)}
    if held - torchs or any(slot.when and slot.name in held for slot in rule.slots):
        carried[transport.STATE_KEYS] = sorted(map(str, held))
    only_ours = shared_state.known_keys(rule) - torchs
    if extras and all(map(only_ours.isdisjoint, state.values())):
        unsaved.update(checks.marks(rule), extras)
    omitted = {*unsaved, *options.GUARD}
    return transport.as_request(group, omitted, carried and carried | checks.marks(rule))


def for_torch(
    rule: Rule, saved: Mapping[str, Any], param_groups: Sequence[Group], extras: Options
) -> dict[str, Any]:
    """Give our `state_dict()` as torch's own class would have written it, with no average."""
    for group in param_groups:
        for name in extras.keys() & rule.all_options.keys() - {"ema_decay"}:
            if group.get(name, extras[name]) != extras[name]:
                raise ValueError(
                    f"torch has no {name}={group[name]!r}. Set it to {extras[name]!r} in every "
                    "group first."
                )
    state, members, looks = dict(saved["state"]), [], []
    firsts = alike.first_alike(rule, param_groups)
    for param, (number, position, _) in groups.places(param_groups):
        key = saved["param_groups"][number]["params"][position]
        old = transport.received(rule, saved["state"].get(key, {}))
        if shared_state.is_started(rule, old):
            members.append((key, old, param, param_groups[number]))
            looks.append((firsts[number], alike.look(param), alike.look_of_state(old)))
        elif average.KEY in old:
            del state[key]
    for cohort in alike.cohorts(members, looks):
        keys, entries, (param, *_), (group, *_) = zip(*cohort, strict=True)
        state.update(zip(keys, _as_in_torch(rule, param, entries, group), strict=True))
    if any(param.dtype == torch.float16 for param, _ in groups.places(param_groups)):
        warnings.warn(
            "Torch's class keeps the moments of float16 weights in float16, where a small v "
            "becomes 0 and a step can be infinite. Give it float32 or bfloat16 weights.",
            stacklevel=3,
        )
    ours = {*extras, *checks.marks(rule), checks.AVERAGE_MARK, spikes.KEY, NAMES}
    exported = [_without(transport.unpacked(group, ()), ours) for group in saved["param_groups"]]
    return {**saved, "state": state, "param_groups": exported}


def _as_in_torch(
    rule: Rule, param: Tensor, entries: Sequence[states.State], group: Group
) -> list[states.State]:
    """Copy the state of a cohort that looks like `param` into torch's format."""
    bits = 32 if param.dtype == torch.float16 else None  # float16 can't hold v
    group = {**group, "state_bits": bits, "master_weights": False, "ema_decay": None}
    name, old = groups.real_name(param.dtype), alike.columns(entries)
    form = formats.choose(rule, name, name, group, shared_state.stored_slots(rule, old))
    states.check(rule, param, entries[0])
    new: dict[str, Sequence[Any]] = states.copies(param, old, form, group, states.CPU)
    new |= {scalar.name: [x.float() for x in new[scalar.name]] for scalar in rule.scalars}
    new["step"] = scalars.counts([t.item() for t in new["step"]])
    known = shared_state.known_keys(rule)
    return alike.rows(
        new | {k: x for k, x in old.items() if k not in known and not is_buffer_key(k)}
    )
