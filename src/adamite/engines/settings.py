"""The settings of every group, in one table that all the engines read."""

import functools
from array import array
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np

from adamite.rules.base import Rule, Settings
from adamite.rules.options import PLAIN_NUMBERS, is_constant


class SettingsTable:
    """Numbers may change in place, as long as they call for the same kernels as before."""

    def __init__(self, rule: Rule, groups: Sequence[Settings]) -> None:
        self.names = tuple(vars(groups[0])) if groups else rule.setting_names
        self.cells = array("d", bytes(8 * len(groups) * len(self.names)))
        """A line for each group, in the order of a program's `settings`."""
        self.numbers: np.ndarray = np.ndarray((len(groups), len(self.names)), float, self.cells)
        """The same memory, as a matrix."""
        self.address = self.cells.buffer_info()[0]
        self.tensors: dict[tuple[int, int], Any] = {}
        """By group and column, the settings that an engine must read afresh at each step."""
        self.plain_rates: Sequence[float] | None = None
        """The present rates, if they were last set as plain numbers."""
        self.rate_column = self.names.index("lr")
        values = [*chain.from_iterable(vars(settings).values() for settings in groups)]
        if PLAIN_NUMBERS.issuperset(map(type, values)):
            self.cells[:] = array("d", values)
        else:
            for cell, value in enumerate(values):
                self._set(*divmod(cell, len(self.names)), value)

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
            self.cells[self.rate_column :: len(self.names)] = array("d", rates)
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
        cells, width = self.cells[:], len(self.names)
        cells[self.rate_column :: width] = array("d", [1.0]) * len(self.numbers)
        return frozenset(zip(*[iter(cells)] * width, strict=True))
