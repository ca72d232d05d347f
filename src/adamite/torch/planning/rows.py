"""A row for each place in an optimizer, made or changed one at a time as steps need it.

A row says how a parameter's tensors lie, but not which they are or where. So it serves whatever
parameter stands in its place for as long as that passes the check, and it can be guessed from a
parameter that looked the same. A guess is many times cheaper than an examination, and a wrong one
only fails the check. A layout holds no tensor, so all the optimizers in a process share them.
"""

import contextlib
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from adamite.engines import Row, SettingsTable
from adamite.rules import Rule
from adamite.torch import state as states
from adamite.torch.compat.check_self_test import READER
from adamite.torch.distributed import shards
from adamite.torch.groups import Group, Place
from adamite.torch.planning import examine
from adamite.torch.planning.engine_selection import Preference
from adamite.torch.planning.layout_check import TensorLayout

_MOST_SEEN = 4096  # shapes that keep changing must not fill the memory
_seen: dict[Any, Row[TensorLayout]] = {}
"""A row for each look that parameters have had."""


class Outline(NamedTuple):
    """All that rows rest on, apart from their tensors."""

    preference: Preference
    sizes: list[int]
    structures: list[tuple[Any, ...]]
    """The structural options of each group that the plan reads."""


class Rows:
    """The rows under one outline. It takes over those of `last` that the outline leaves right."""

    def __init__(
        self,
        rule: Rule,
        outline: Outline,
        places: Sequence[Place],
        only: Sequence[int] | None,
        kinds: examine.GradientKinds,
        last: "Rows | None",
    ) -> None:
        self.kinds, self.checks = kinds, {kind.layout: kind.check for kind in kinds.values()}
        self._rule, self.outline, self.places = rule, outline, places
        numbers = range(len(outline.structures)) if only is None else only
        self._lines = {group: line for line, group in enumerate(numbers)}
        """Each group's line in the table of settings."""
        # The rule is there by its identity. A layout keeps it alive, so that is not used again.
        shared = id(rule), READER.get(), outline.preference
        self._options = {g: (*shared, *outline.structures[n]) for g, n in self._lines.items()}
        self.rows: list[Row[TensorLayout] | None] = [None] * len(places)
        if last is not None:
            same = {g for g, options in self._options.items() if last._options.get(g) == options}
            old = {then[:2]: row for then, row in zip(last.places, last.rows, strict=True)}
            for n, now in enumerate(places):
                if now.group in same:
                    self.rows[n] = old.get(now[:2])

    def _looks(self, n: int, param: Tensor, grad: Tensor, settings: SettingsTable) -> Hashable:
        """Sum up how a parameter looks. It raises RuntimeError for a tensor that has no strides.

        Frameworks mark parameters with attributes, and engines ask where settings are kept.
        """
        group = self.places[n].group
        kinds = settings.kinds_of_tensors(self._lines[group]) if settings.tensors else ()
        weights = type(param), param.dtype, param.device, param.shape, param.stride(), *vars(param)
        return self._options[group], kinds, weights, type(grad), grad.dtype, grad.stride()

    def guess(
        self, n: int, param: Tensor, grad: Tensor, keys: Iterable[str], settings: SettingsTable
    ) -> TensorLayout | None:
        """Give place `n` the layout of a parameter that looked the same, if there was one.

        `keys` are those of its state.
        """
        try:
            row = _seen.get((self._looks(n, param, grad, settings), *keys))
        except RuntimeError:
            return None
        if row is None:
            return None
        line = self._lines[self.places[n].group]
        self.rows[n] = row if row.group == line else Row(row.layout, line)
        return row.layout

    def examine(
        self,
        n: int,
        param: Tensor,
        grad: Tensor,
        entry: Mapping[str, Any],
        group: Group,
        settings: SettingsTable,
    ) -> dict[str, Any]:
        """Give place `n` its true layout, and return the entry that the parameter must have."""
        where, preference = self.places[n], self.outline.preference
        layout, new = examine.examine(
            self._rule, param, grad, entry, group, preference, self.kinds[examine.kind_of(grad)]
        )
        self.rows[n] = row = Row(layout, self._lines[where.group])
        # The check sees neither a gradient's placement nor who shares a count.
        if not shards.is_sharded(param) and not states.is_shared_count(new["step"]):
            with contextlib.suppress(RuntimeError):
                looks = self._looks(n, param, grad, settings)
                if len(_seen) >= _MOST_SEEN:
                    _seen.clear()
                _seen[looks, *new] = row
                if not entry:  # so its state is as a new parameter's would be
                    _seen[looks,] = row
        return new
