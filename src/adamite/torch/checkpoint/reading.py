"""Reads a checkpoint: it matches, translates, checks and copies, and changes nothing."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from adamite.frontend import checks, options
from adamite.frontend import state as shared_state
from adamite.rules import Rule
from adamite.torch import alike, groups
from adamite.torch.average.keeper import is_buffer_key
from adamite.torch.average.saving import NAMES
from adamite.torch.checkpoint import entries, foreign, matching, transport
from adamite.torch.groups import Group, Place
from adamite.torch.protocol import Optimizer


def saved_guards(rule: Rule, saved: Mapping[str, Any]) -> dict[str, Any]:
    """Give the guards that a checkpoint had on. Another library's keys may mean other things."""
    first: Group = next(iter(saved.get("param_groups", ())), {})
    (group,) = _unpacked(rule, [first])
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
    theirs = _unpacked(rule, saved["param_groups"])
    merged = []
    for number, group in enumerate(theirs):
        ours = {**groups.completed(param_groups[number], optimizer), **guards}
        if _is_ours(group):
            checks.check_marks(rule, group)
            _check_all_read(rule, group.pop(transport.STATE_KEYS, ()), claimed[number])
        else:
            group, claimed[number] = foreign.read_group(rule, group, claimed[number], ours)
        merged.append(_merged(rule, optimizer, ours, group))
    firsts = alike.first_alike(rule, merged)
    for number in dict.fromkeys(firsts):
        groups.checked(rule, merged[number])
    groups.check_rates(group["lr"] for group in merged)
    kinds = [*zip(firsts, map(_is_ours, theirs), strict=True)]
    state = _state(rule, param_groups, claimed, merged, kinds)
    return {"state": state | unclaimed, "param_groups": merged}


def _is_ours(group: Group) -> bool:
    return "format_version" in group


def _unpacked(rule: Rule, saved: Sequence[Group]) -> list[dict[str, Any]]:
    ours = {*groups.declared(rule), *checks.marks(rule), "rule_name"}
    return [transport.unpacked(group, ours) for group in saved]


def _claimed(
    rule: Rule, state: Mapping[Any, Any], keys: Sequence[Sequence[Any]]
) -> tuple[list[dict[int, Any]], dict[Any, Any]]:
    """Give each group's saved entries by position, and what the user keeps in the state beside."""
    rest = dict(state)
    claimed: list[dict[int, Any]] = [{} for _ in keys]
    for some, group_keys in zip(claimed, keys, strict=True):
        for position, key in enumerate(group_keys):
            if key in rest or (key := str(key)) in rest:  # JSON turns keys into text
                some[position] = rest.pop(key)
    for key, entry in rest.items():
        if isinstance(entry, Mapping) and shared_state.is_started(rule, entry):
            raise ValueError(
                f"The state dict has state under the key {key!r}, which none of its groups lists "
                "among its params, so that state would be lost. Nothing was changed."
            )
    return claimed, rest


def _check_all_read(rule: Rule, listed: Sequence[str], saved: Mapping[int, Any]) -> None:
    """Refuse a distributed checkpoint of which some of the `listed` keys were left in the file."""
    held = {str(key) for entry in saved.values() for key in entry} if listed else set()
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
    kept = (*groups.STORAGE, *groups.WHOLE_OPTIONS, "param_names")
    group |= {key: ours[key] for key in kept if key in ours}
    for key in (checks.AVERAGE_MARK, NAMES):
        group.pop(key, None)
    return group


def _state(
    rule: Rule,
    param_groups: Sequence[Group],
    claimed: Sequence[Mapping[int, Any]],
    merged: Sequence[Group],
    kinds: Sequence[tuple[int, bool]],
) -> dict[Any, Any]:
    """Load the `claimed` entries a cohort at a time, and give them in the parameters' order.

    `kinds` has for each group the number of one that is alike, and whether adamite saved it.
    """
    places = [(number, position) for number, some in enumerate(claimed) for position in some]
    params = [param_groups[number]["params"][position] for number, position in places]
    saved = [entry for some in claimed for entry in some.values()]

    def load(cohort: list[int]) -> list[Any]:
        number, position = places[cohort[0]]
        some, is_ours = [saved[n] for n in cohort], kinds[number][1]
        try:
            return entries.loaded(rule, params[cohort[0]], some, merged[number], is_ours)
        except (ValueError, TypeError) as error:
            if len(cohort) == 1:
                name = groups.name_of(param_groups, Place(number, position, 0))
                raise ValueError(
                    f"The saved state of {name} does not fit: {error}. Nothing was changed."
                ) from None
        return [entry for n in cohort for entry in load([n])]  # to learn which is at fault

    looks = map(alike.look_of_parameter, params), map(alike.look_of_state, saved)
    new: dict[int, Any] = dict.fromkeys(range(len(params)))
    for cohort in alike.cohorts(new, zip((kinds[n] for n, _ in places), *looks, strict=True)):
        new.update(zip(cohort, load(cohort), strict=True))
    return dict(zip(params, new.values(), strict=True))
