"""Keeps the engines' table of settings true to the parameter groups, which users edit freely."""

import math
from collections.abc import Sequence
from itertools import chain
from operator import itemgetter
from typing import Any, NamedTuple

from adamite.engines import SettingsTable
from adamite.options import PLAIN_NUMBERS, Snapshot
from adamite.rules.base import Rule, Settings
from adamite.torch import groups
from adamite.torch.groups import Group
from adamite.torch.protocol import Optimizer

_rate, _flat = itemgetter("lr"), chain.from_iterable


class Reading(NamedTuple):
    """The groups' options as they were last read, apart from the rates."""

    table: SettingsTable
    structures: list[tuple[Any, ...]]
    """Each group's structural options."""
    numbers: Snapshot
    """Of the other options, of all the groups."""
    by_group: list[tuple[Snapshot, Settings]]


class GroupSettings:
    def __init__(self, rule: Rule, only: Sequence[int] | None) -> None:
        """It reads the groups with the numbers `only`, or else all."""
        self._only = only
        self._rule, structural = rule, groups.structural(rule)
        self._structure = itemgetter(*structural)
        self._numbers = itemgetter(*(x for x in rule.all_options if x not in ("lr", *structural)))
        self._reading: Reading | None = None

    def read(self, optimizer: Optimizer) -> Reading:
        """Check the options that have changed, and put the present rates in the table."""
        param_groups, reading = optimizer.param_groups, self._reading
        if self._only is not None:
            param_groups = [param_groups[number] for number in self._only]
        try:
            same = (
                reading is not None
                and [*map(self._structure, param_groups)] == reading.structures
                and reading.numbers.matches([*_flat(map(self._numbers, param_groups))])
            )
        except KeyError:
            same = False
        if reading is None or not same:
            reading = self._reading = self._read_afresh(param_groups, optimizer.defaults)
        rates = [*map(_rate, param_groups)]
        plain = PLAIN_NUMBERS.issuperset(map(type, rates))
        if plain and rates == reading.table.plain_rates:
            return reading
        if plain and math.isfinite(sum(rates)):
            reading.table.set_plain_rates(rates)
        else:
            groups.check_rates(rates)
            reading.table.set_rates(rates)
        return reading

    def _read_afresh(self, param_groups: Sequence[dict[str, Any]], defaults: Group) -> Reading:
        by_group = []
        known = dict(enumerate(self._reading.by_group if self._reading else ()))
        for number, group in enumerate(param_groups):
            if missing := defaults.keys() - group.keys():  # as in one of torch's groups
                group.update({key: x for key, x in defaults.items() if key in missing})
            own = (*self._numbers(group), *self._structure(group))
            if number in known and known[number][0].matches(own):
                by_group.append(known[number])
            else:
                by_group.append((Snapshot(own), groups.settings(self._rule, group)))
        table = SettingsTable(self._rule, [settings for _, settings in by_group])
        numbers = Snapshot([*_flat(map(self._numbers, param_groups))])
        return Reading(table, [*map(self._structure, param_groups)], numbers, by_group)
