"""Keeps the engines' table of settings true to the parameter groups, which users edit freely.

Schedulers change numbers at every step. A number that stays in its range is written straight into
the table. Any other change has the groups read afresh, with every check.
"""

import math
import sys
from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, compress, count
from operator import is_, is_not, itemgetter
from typing import Any

import numpy as np

from adamite.engines import SettingsTable
from adamite.frontend import checks
from adamite.rules.base import Rule, cached_for_rule
from adamite.rules.options import PLAIN_NUMBERS, Amount, Betas, Term
from adamite.torch import groups
from adamite.torch.compat.handoff import allowed
from adamite.torch.groups import Group
from adamite.torch.protocol import Optimizer

_rate, _limit, _flat = itemgetter("lr"), itemgetter("max_grad_norm"), chain.from_iterable
_seed = itemgetter("seed")
_REALS = {*PLAIN_NUMBERS, np.float64, np.float32}
_LIMITS = {*_REALS, str, type(None)}  # of the norm, that can't change in place
# The tops of the ranges. An option's own check, whether it is idle, and whether torch's steps can
# take it, are each the same throughout a range. A NaN falls into the lowest.
_TOPS = sorted(
    {-math.ulp(0), 0, math.nextafter(1, 0), 1, sys.float_info.max, *allowed.LIMITS.values()}
)


class _Pickers:
    """Takes a rule's options from the groups, apart from the rate and the limit of the norm."""

    def __init__(self, rule: Rule) -> None:
        rest = {k: x for k, x in groups.declared(rule).items() if k not in ("lr", "max_grad_norm")}
        self._singles = [k for k, x in rest.items() if type(x) in (Amount, Term)] + ["ema_decay"]
        self._tuples = {k: [*x.numbers(k, x.default)] for k, x in rest.items() if type(x) is Betas}
        self._pick_singles = itemgetter(*self._singles)
        self.others = itemgetter(
            *(k for k in rest if k not in (*self._singles, *self._tuples, "seed"))
        )

    def numbers(self, param_groups: Sequence[Group]) -> list[Any]:
        numbers = [*_flat(map(self._pick_singles, param_groups))]
        for name in self._tuples:
            tuples = [*map(itemgetter(name), param_groups)]
            numbers += _flat(tuples)
            numbers += map(len, tuples)
        numbers += map(_seed, param_groups)  # here, because 1.0 equals 1 and is no seed
        return numbers

    def places(self, param_groups: Sequence[Group]) -> Iterable[tuple[int, str]]:
        """Give the group and the setting of each of the `numbers`. Lengths and seeds have none."""
        for n, group in enumerate(param_groups):
            decay = "decay" if group["decoupled_weight_decay"] else "l2"
            yield from ((n, decay if name == "weight_decay" else name) for name in self._singles)
        for names in self._tuples.values():
            yield from ((n, name) for n in range(len(param_groups)) for name in names)
            yield from [(0, "")] * len(param_groups)
        yield from [(0, "")] * len(param_groups)


_pickers = cached_for_rule(_Pickers)


class _Watched:
    """Settings that note which of them are read."""

    def __init__(self, numbers: Mapping[str, float], read: set[str]) -> None:
        self._numbers, self._read = numbers, read

    def __getattr__(self, name: str) -> float:
        if name not in self._numbers:
            raise AttributeError(name)
        self._read.add(name)
        return self._numbers[name]


class Reading:
    """Some groups' options, checked and put into a table."""

    def __init__(self, rule: Rule, param_groups: Sequence[Group]) -> None:
        self._rule, self._pick = rule, _pickers(rule)
        checked = [groups.checked(rule, group) for group in param_groups]
        self.table = SettingsTable(rule, [x.settings for x in checked])
        self.structures = [x.structure for x in checked]
        self._numbers = self._pick.numbers(param_groups)
        self._others = [*map(self._pick.others, param_groups)]
        # A tensor may change with no sign.
        self._is_constant = all(x.is_constant for x in checked)
        self._cells: list[tuple[int, str, int]] = []
        """For each of the numbers, its group, its setting and its place in the table."""
        self._judged: set[str] = set()
        """The settings that the rule's and the codecs' own tests have read."""
        self._flushes: list[bool] = []

    def follow(self, param_groups: Sequence[Group]) -> bool:
        """Bring the table up to date. After False, or an exception, it is of no more use."""
        if not self._is_constant:
            return False
        try:
            new, old = self._pick.numbers(param_groups), self._numbers
            if [*map(self._pick.others, param_groups)] != self._others or len(new) != len(old):
                return False
        except (KeyError, TypeError, ValueError, RuntimeError):  # the checks will say why
            return False
        return all(map(is_, new, old)) or self._take(new, param_groups)

    def _take(self, new: list[Any], param_groups: Sequence[Group]) -> bool:
        if not self._cells:
            self._flushes = self._verdicts(range(len(param_groups)), param_groups)
            places = self._pick.places(param_groups)
            self._cells = [(n, name, self.table.cell(n, name) if name else 0) for n, name in places]
        old, cells, judged, doubted = self._numbers, self.table.cells, self._judged, set()
        for n in compress(count(), map(is_not, new, old)):
            value, (group, name, cell) = new[n], self._cells[n]
            if not name or type(value) not in _REALS or old[n] is None:
                return False
            value = float(value)
            if bisect_left(_TOPS, value) != bisect_left(_TOPS, cells[cell]):
                return False
            cells[cell] = value
            if name in judged:
                doubted.add(group)
        self._numbers = new
        return self._verdicts(doubted, param_groups) == [*map(self._flushes.__getitem__, doubted)]

    def _verdicts(self, numbers: Iterable[int], param_groups: Sequence[Group]) -> list[bool]:
        """Check some groups' settings together, and say whether each may flush denormals."""
        verdicts, known = [], dict[Any, bool]()
        for n in numbers:
            line = self.table.numbers[n].tolist()
            line[self.table.rate_column] = 0.0
            if (key := (*line, self.structures[n])) not in known:
                settings = dict(zip(self.table.names, line, strict=True))
                watched = _Watched(settings, self._judged)
                checks.check_together(self._rule, param_groups[n], watched)
                settings["lr"] = 1.0
                known[key] = self._rule.ignores_denormals(watched)
            verdicts.append(known[key])
        return verdicts


class GroupSettings:
    def __init__(self, rule: Rule, only: Sequence[int] | None = None) -> None:
        """It reads the groups with the numbers `only`, or else all."""
        self._rule, self.only = rule, only
        self._reading: Reading | None = None
        self._limits: list[Any] = []

    def read(self, optimizer: Optimizer) -> Reading:
        """Check the options that have changed, and put them in the table."""
        param_groups = optimizer.param_groups
        if self.only is not None:
            param_groups = [param_groups[number] for number in self.only]
        reading, self._reading = self._reading, None
        if reading is None or not reading.follow(param_groups):
            self._complete(optimizer, param_groups)
            reading = Reading(self._rule, param_groups)
        self._reading = reading
        try:
            rates, limits = [*map(_rate, param_groups)], [*map(_limit, param_groups)]
        except KeyError:
            self._complete(optimizer, param_groups)
            return self.read(optimizer)
        if limits != self._limits or (limits and type(limits[0]) not in _LIMITS):
            groups.check_whole_options(param_groups, optimizer)
            optimizer.defaults["max_grad_norm"], self._limits = optimizer.max_grad_norm, limits
        plain = _REALS.issuperset(map(type, rates))
        if plain and rates == reading.table.plain_rates:
            return reading
        if plain and math.isfinite(sum(rates)) and min(rates) >= 0:
            reading.table.set_plain_rates(rates)
        else:
            groups.check_rates(rates)
            reading.table.set_rates(rates)
        return reading

    @staticmethod
    def _complete(optimizer: Optimizer, param_groups: Sequence[dict[str, Any]]) -> None:
        """Give each group the options that it lacks, and check those of the whole optimizer."""
        for group in param_groups:
            if not optimizer.defaults.keys() <= group.keys():
                group.update(groups.completed(group, optimizer))
        groups.check_whole_options(param_groups, optimizer)
        for name in groups.WHOLE_OPTIONS:  # so that an optimizer rebuilt from these has them too
            optimizer.defaults[name] = getattr(optimizer, name)
