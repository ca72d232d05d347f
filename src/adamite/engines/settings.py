"""The settings of every group, in one table that all the engines read."""

import functools
from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np

from adamite.rules.base import Rule, Settings
from adamite.rules.options import PLAIN_NUMBERS, is_constant


class SettingsTable:
    """Numbers may change in place, as long as they call for the same kernels as before."""

    def __init__(self, rule: Rule, groups: Sequence[Settings]) -> None:
        self.names = rule.setting_names
        self.numbers = np.zeros((len(groups), len(self.names)))
        """A line for each group, in the order of a program's `settings`."""
        self.address = self.numbers.ctypes.data
        self.tensors: dict[tuple[int, int], Any] = {}
        """By group and column, the settings that an engine must read afresh at each step."""
        self.plain_rates: Sequence[float] | None = None
        """The present rates, if they were last set as plain numbers."""
        self.cells: Any = self.numbers.reshape(-1).data
        """The same numbers in one row, which is quicker to write to."""
        self.rate_column = self.names.index("lr")
        self._rates: Any = self.numbers[:, self.rate_column].data
        for group, settings in enumerate(groups):
            values = [*vars(settings).values()]
            if PLAIN_NUMBERS.issuperset(map(type, values)):
                self.numbers[group] = values
            else:
                for column, value in enumerate(values):
                    self._set(group, column, value)

    def cell(self, group: int, name: str) -> int:
        return group * len(self.names) + self.names.index(name)

    def kinds_of_tensors(self, group: int) -> tuple[Any, ...]:
        """Say which of a group's settings are tensors, with their devices and dtypes."""
        found = ((n, self.tensors.get((group, n))) for n in range(len(self.names)))
        return tuple((n, x.device, x.dtype) for n, x in found if x is not None)

    def _set(self, group: int, column: int, value: Any) -> None:
        if is_constant(value):
            self.numbers[group, column] = value
            self.tensors.pop((group, column), None)
        else:
            self.tensors[group, column] = value

    def set_rates(self, rates: Sequence[Any]) -> None:
        self.plain_rates = None
        for group, rate in enumerate(rates):
            self._set(group, self.rate_column, rate)

    def set_plain_rates(self, rates: Sequence[float]) -> None:
        """Do as `set_rates` does for Python's own numbers, in less time."""
        self.plain_rates = None
        if self.tensors:  # of which some may be the last rates
            self.set_rates(rates)
        else:
            self._rates[:] = array("d", rates)
        self.plain_rates = rates

    def group(self, group: int) -> dict[str, Any]:
        """Give one group's settings by name: floats, and one-element tensors."""
        numbers = enumerate(zip(self.names, self.numbers[group].tolist(), strict=True))
        return {name: self.tensors.get((group, column), x) for column, (name, x) in numbers}

    def read_tensors(self) -> None:
        """Copy the tensors' values into `numbers`. This waits for their device."""
        for place, tensor in self.tensors.items():
            self.numbers[place] = tensor.item()

    @functools.cached_property
    def apart_from_rates(self) -> frozenset[tuple[float, ...]]:
        """The different lines of `numbers`, with 1 for each rate. It waits for any tensors."""
        self.read_tensors()
        lines = self.numbers.copy()
        lines[:, self.rate_column] = 1.0
        return frozenset(map(tuple, lines.tolist()))
