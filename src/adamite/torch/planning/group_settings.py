"""Keeps the engines' table of settings true to the parameter groups, which users edit freely."""

import math
from itertools import chain
from operator import itemgetter
from typing import Any, NamedTuple

from adamite.engines import SettingsTable
from adamite.options import Snapshot
from adamite.rules.base import Rule, Settings
from adamite.torch import groups
from adamite.torch.protocol import Optimizer

_rate = itemgetter("lr")
_PLAIN = {float, int}


class Reading(NamedTuple):
    """The groups' options as they were last read, apart from the rates."""

    table: SettingsTable
    structures: list[tuple[Any, ...]]
    """Each group's structural options."""
    snapshot: Snapshot
    by_group: list[tuple[Snapshot, Settings]]


class GroupSettings:
    def __init__(self, rule: Rule) -> None:
        self._rule = rule
        self._values = itemgetter(*(name for name in groups.declared(rule) if name != "lr"))
        self._structure = itemgetter(*groups.structural(rule))
        self._reading: Reading | None = None

    def read(self, optimizer: Optimizer) -> Reading:
        """Check the options that have changed, and put the present rates in the table."""
        param_groups, reading = optimizer.param_groups, self._reading
        try:
            values = [*chain.from_iterable(map(self._values, param_groups))]
        except KeyError:  # the groups may have come from torch's optimizer
            for group in param_groups:
                group.update({key: x for key, x in optimizer.defaults.items() if key not in group})
            values = [*chain.from_iterable(map(self._values, param_groups))]
        if reading is None or not reading.snapshot.matches(values):
            reading = self._reading = self._read_afresh(optimizer, values)
        rates = [*map(_rate, param_groups)]
        if not ({*map(type, rates)} <= _PLAIN and math.isfinite(sum(rates))):
            groups.check_rates(rates)
        reading.table.set_rates(rates)
        return reading

    def _read_afresh(self, optimizer: Optimizer, values: list[Any]) -> Reading:
        known = dict(enumerate(self._reading.by_group if self._reading else ()))
        by_group = []
        for number, group in enumerate(optimizer.param_groups):
            own = self._values(group)
            if number in known and known[number][0].matches(own):
                by_group.append(known[number])
            else:
                by_group.append((Snapshot(own), groups.settings(self._rule, group)))
        table = SettingsTable(self._rule, [settings for _, settings in by_group])
        structures = [*map(self._structure, optimizer.param_groups)]
        return Reading(table, structures, Snapshot(values), by_group)
