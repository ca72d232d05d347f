"""A row for each place in an optimizer, made or changed one at a time as steps need it.

A row says how a parameter's tensors lie, but not which they are or where. So it serves whatever
parameter stands in its place for as long as that passes the check, and it can be guessed from a
parameter that looked the same. A guess is many times cheaper than an examination, and a wrong one
only fails the check.
"""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from adamite.engines import Row
from adamite.formats import noise
from adamite.rules import Rule
from adamite.torch import state as states
from adamite.torch.distributed import shards
from adamite.torch.groups import Group, Place
from adamite.torch.planning import examine
from adamite.torch.planning.engine_selection import Preference
from adamite.torch.planning.layout_check import TensorLayout

# Shapes that keep changing, as in Gaussian splatting, must not fill the memory with their layouts.
_MOST_LOOKS = 1024


class Outline(NamedTuple):
    """All that rows rest on, apart from their tensors."""

    preference: Preference
    sizes: list[int]
    structures: list[tuple[Any, ...]]
    """Each group's structural options."""


class Rows:
    """The rows under one outline. It takes over those of `last` that the outline leaves right."""

    def __init__(
        self, rule: Rule, outline: Outline, places: Sequence[Place], last: "Rows | None"
    ) -> None:
        self._rule, self.outline, self.places = rule, outline, places
        self.rows: list[Row[TensorLayout] | None] = [None] * len(places)
        self._seen: dict[Any, Row[TensorLayout]] = {}
        """By the looks of the parameters that had them."""
        if last is not None and last.outline.preference == outline.preference:
            self._seen = last._seen
            old, new = last.outline.structures, outline.structures
            for n, (then, now) in enumerate(zip(last.places, places, strict=False)):
                if then == now and old[now.group] == new[now.group]:
                    self.rows[n] = last.rows[n]

    def _looks(self, n: int, param: Tensor, grad: Tensor, by_group: bool) -> Any:
        """Raises RuntimeError for a tensor that has no strides."""
        group = self.places[n].group
        options = self.outline.structures[group], group if by_group else None
        kind = type(param), param.dtype, param.device
        return options, kind, param.shape, param.stride(), grad.stride()

    def guess(
        self, n: int, param: Tensor, grad: Tensor, group: Group, by_group: bool
    ) -> TensorLayout | None:
        """Give place `n` the layout of a parameter that looked the same, if there was one.

        `by_group` says that settings are tensors, whose devices may matter to the engines.
        """
        try:
            row = self._seen.get(self._looks(n, param, grad, by_group))
        except RuntimeError:
            return None
        if row is None:
            return None
        where, layout = self.places[n], row.layout
        if layout.key.format.narrow:
            row = Row(layout, where.group, noise.stream(group["seed"], where.number))
        elif row.group != where.group:  # with no noise, a group's like parameters share a row
            row = Row(layout, where.group, 0)
        self.rows[n] = row
        return layout

    def examine(
        self,
        n: int,
        param: Tensor,
        grad: Tensor,
        entry: Mapping[str, Any],
        group: Group,
        by_group: bool,
    ) -> dict[str, Any]:
        """Give place `n` its true layout, and return the entry that the parameter must have."""
        where, preference = self.places[n], self.outline.preference
        stream = states.stream_of(param, group, where)
        layout, new = examine.examine(self._rule, param, grad, entry, group, stream, preference)
        form = layout.key.format
        self.rows[n] = row = Row(layout, where.group, stream)
        # The check does not see a shard's number, which keys are extra, or who shares a count.
        usual = len(new) == len(form.arrays) + len(form.scalars)
        if usual and not shards.is_sharded(param) and not states.is_shared_count(new["step"]):
            if len(self._seen) >= _MOST_LOOKS:
                self._seen.clear()
            with contextlib.suppress(RuntimeError):
                self._seen[self._looks(n, param, grad, by_group)] = row
        return new
