"""What happens when a step is not like the last: renew the rows that changed, and no others."""

from collections.abc import Mapping, MutableMapping, Sequence
from itertools import compress, count, repeat
from operator import is_, is_not, not_, or_
from typing import Any, NoReturn

from torch import Tensor

from adamite.engines import Schedule, SettingsTable
from adamite.engines.schedule import OverlapError
from adamite.torch import groups
from adamite.torch import state as states
from adamite.torch.distributed import shards
from adamite.torch.groups import Group, Place
from adamite.torch.planning import examine
from adamite.torch.planning.binding import Active, Binding, entries_of
from adamite.torch.planning.rows import Rows
from adamite.torch.protocol import Optimizer


def refuse(param_groups: Sequence[Group], where: Place, cause: object) -> NoReturn:
    name = groups.name_of(param_groups, where)
    raise RuntimeError(f"Can't step {name}: {cause}. Nothing was changed.") from None


class Revision:
    """Finds the binding for one step. State that it starts or converts is held back.

    A member is a parameter that has a gradient, and goes by its number among those.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        rows: Rows,
        active: Active,
        params: Sequence[Tensor],
        gradients: Sequence[Any],
        settings: SettingsTable,
    ) -> None:
        self._param_groups, self._rows, self._settings = optimizer.param_groups, rows, settings
        self._active, self._params, self._gradients = active, params, [*gradients]
        self._entries = [*entries_of(optimizer.state, self._params)]
        self._new: dict[int, dict[str, Any]] = {}
        """Entries by their parameters' ids, so that one that is listed twice has one."""
        self._guessed: set[int] = set()
        self._examined: set[int] = set()

    def bind(self, last: Binding | None) -> Binding:
        """Make the binding, or raise RuntimeError and name a parameter that can't be stepped."""
        binding, rows = last, self._rows.rows
        unknown = map(not_, self._active.pick(rows))
        stateless = map(is_not, map(type, self._entries), repeat(dict))
        doubtful = [*compress(count(), map(or_, unknown, stateless))]
        while True:
            for member in doubtful:
                self._renew(member)
            wanted = self._active.pick(rows)
            if not binding or binding.active is not self._active or binding.schedule.rows != wanted:
                binding = Binding(Schedule(wanted), self._active, self._rows.checks)
            if self._examined and self._new:  # in case one that was converted is listed twice
                self._entries = [*map(self._new.get, map(id, self._params), self._entries)]
            tensors = self._params, self._gradients, self._entries
            if doubtful := binding.mismatches(*tensors):
                continue
            try:
                schedule, aliased = binding.schedule.separated()
            except OverlapError as error:
                self._refuse(error.member, error)
            if schedule is not binding.schedule:
                binding = Binding(schedule, self._active, self._rows.checks)
                binding.mismatches(*tensors)
            if not aliased:
                return binding
            for member in aliased:  # it would change while the step was reading it
                self._gradients[member] = shards.local(self._gradients[member]).clone()
            self._guessed.difference_update(aliased)
            self._examined.difference_update(aliased)

    def _renew(self, member: int) -> None:
        """Guess a member's row the first time that it is in doubt, and examine it the second."""
        n, param, grad = self._active.places[member], self._params[member], self._gradients[member]
        group = self._param_groups[self._rows.places[n].group]
        entry = self._entries[member] = self._new.get(id(param), self._entries[member])
        if member not in self._guessed and (entry is None or isinstance(entry, dict)):
            self._guessed.add(member)
            if layout := self._rows.guess(n, param, grad, entry or (), self._settings):
                if not entry:
                    started = states.started(param, layout.key.format, layout.scalar_device)
                    self._new[id(param)] = self._entries[member] = started
                return
        if member in self._examined:
            self._refuse(member, "its tensors changed while the step was being planned")
        self._examined.add(member)
        try:
            if entry is not None and not isinstance(entry, MutableMapping):
                raise TypeError("its state is not a dict")
            grad = examine.usable_gradient(param, shards.local(grad), self._rows.kinds)
            self._gradients[member] = grad
            new = self._rows.examine(n, param, grad, entry or {}, group, self._settings)
        except (ValueError, TypeError) as error:
            self._refuse(member, error)
        if not _is_same(entry, new):
            self._new[id(param)] = self._entries[member] = new

    def _refuse(self, member: int, cause: object) -> NoReturn:
        refuse(self._param_groups, self._rows.places[self._active.places[member]], cause)

    def commit_calls(self, state: MutableMapping[Tensor, Any]) -> list[tuple[Any, ...]]:
        """Give the calls to C that put the new entries into the optimizer's state."""
        calls: list[tuple[Any, ...]] = []
        added = {}
        for param in compress(self._params, map(self._new.__contains__, map(id, self._params))):
            new = self._new[id(param)]
            if (entry := state.get(param)) is not None:  # which a user may hold
                calls += [(entry.clear,), (entry.update, new)]
            else:
                added[param] = new
        return [*calls, (state.update, added)] if self._new else []


def _is_same(entry: Any, new: Mapping[str, Any]) -> bool:
    return (
        isinstance(entry, dict)
        and entry.keys() == new.keys()
        and all(map(is_, map(entry.get, new), new.values()))
    )
