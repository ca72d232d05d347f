"""The kinds of option, and the options that every rule has."""

import math
import numbers
from collections.abc import Mapping, Sized
from typing import Any, TypeAlias

import numpy as np

Options: TypeAlias = Mapping[str, Any]
"""Values by the options' names, as in one of torch's parameter groups."""

PLAIN_NUMBERS = {float, int}
_USUAL_CONSTANTS = {*PLAIN_NUMBERS, bool, str, type(None)}


class _WrongKindError(TypeError, ValueError):
    """An option's value is not of the kind that it needs."""


class Option:
    """A default, the values that are allowed, and the numbers that a rule gets for a value."""

    def __init__(self, default: Any) -> None:
        self.default = default

    def check(self, name: str, value: Any) -> None:
        """Raise ValueError for a value that is not allowed."""
        raise NotImplementedError

    def numbers(self, name: str, value: Any) -> dict[str, Any]:
        return {name: value}

    def is_idle(self, value: Any) -> bool:
        """Whether kernels can be built without it, and its number taken for 0."""
        return False


class Amount(Option):
    """An option that is a finite number of at least 0.

    Args:
        default: Its value where the user gives none.
        label: What error messages call it. By default they use its name.
    """

    def __init__(self, default: float, label: str | None = None) -> None:
        super().__init__(default)
        self._label = label

    def check(self, name: str, value: Any) -> None:
        check_number(name, value)
        check_amount(self._label or name, value)


class Term(Amount):
    """An `Amount` that costs nothing while it is 0: its products are then left out of kernels.

    Args:
        default: Its value where the user gives none.
        label: What error messages call it. By default they use its name.
    """

    def __init__(self, default: float = 0.0, label: str | None = None) -> None:
        super().__init__(default, label)

    def is_idle(self, value: Any) -> bool:
        return is_constant(value) and bool(value == 0)


class Betas(Option):
    """An option that holds decay rates, each at least 0 and below 1.

    Under the name "betas", a rule reads them as `s.beta1`, `s.beta2` and so on.

    Args:
        *defaults: One for each rate.
    """

    def __init__(self, *defaults: float) -> None:
        super().__init__(defaults)

    def check(self, name: str, value: Any) -> None:
        if (
            isinstance(value, str)
            or not isinstance(value, Sized)
            or len(value) != len(self.default)
        ):
            raise _WrongKindError(
                f"Invalid {name}: {value!r}. Give {len(self.default)} numbers, such as "
                f"{self.default}."
            )
        betas: Any = value
        for index, beta in enumerate(betas):
            check_number(f"{name}[{index}]", beta)
            if not 0 <= beta < 1:
                raise ValueError(
                    f"Invalid beta parameter at index {index}: {beta}. "
                    "It must be at least 0 and below 1."
                )

    def numbers(self, name: str, value: Any) -> dict[str, Any]:
        return {f"{name.removesuffix('s')}{n}": beta for n, beta in enumerate(value, 1)}


class Flag(Option):
    """An option that is True or False, which a rule reads as 1 or 0.

    Args:
        default: Its value where the user gives none.
    """

    def __init__(self, default: bool = False) -> None:
        super().__init__(default)

    def check(self, name: str, value: Any) -> None:
        """As in torch, a value counts by its truth. But by that, "false" would be true."""
        if isinstance(value, str) and value.lower() not in ("", "true", "yes", "on", "1"):
            raise _WrongKindError(f"Invalid {name}: the text {value!r}. Give True or False.")

    def numbers(self, name: str, value: Any) -> dict[str, Any]:
        return {name: float(bool(value))}


class _Switch(Flag):
    def is_idle(self, value: Any) -> bool:
        return not value


class Choice(Option):
    """An option that is one of a few values. A rule reads 1 or 0 under each value's name.

    Args:
        *choices: The values. The first is the default.
    """

    def __init__(self, *choices: Any) -> None:
        super().__init__(choices[0])
        self.choices = choices

    def check(self, name: str, value: Any) -> None:
        if value not in self.choices:
            listed = ", ".join(map(repr, self.choices))
            raise ValueError(f"Invalid {name}: {value!r}. Choose from {listed}.")

    def numbers(self, name: str, value: Any) -> dict[str, Any]:
        return {str(choice): float(value == choice) for choice in self.choices}


class _AverageDecay(Option):
    def check(self, name: str, value: Any) -> None:
        if value is not None and (
            isinstance(value, bool) or not 0 <= check_number(name, value) <= 1
        ):
            raise ValueError(
                f"Invalid {name}: {value}. It must be from 0 to 1, such as 0.999, or None for no "
                "average."
            )

    def numbers(self, name: str, value: Any) -> dict[str, Any]:
        return {name: 0.0 if value is None else value}

    def is_idle(self, value: Any) -> bool:
        return value is None


COMMON: Mapping[str, Option] = {
    "lr": Amount(1e-3, "learning rate"),
    "weight_decay": Amount(0.0, "weight_decay value"),
    "decoupled_weight_decay": Flag(),
    "maximize": Flag(),
    "ema_decay": _AverageDecay(None),
    "cautious": _Switch(),
    "cautious_decay": _Switch(),
}
"""Every rule has these beside its own."""


def check_number(name: str, value: Any) -> Any:
    """The value, if it is a real number, or an array or a tensor that holds one."""
    if type(value) in PLAIN_NUMBERS:
        return value
    if isinstance(value, str):
        raise _WrongKindError(
            f"Invalid {name}: {value!r} is text, not a number. Convert it with float(). "
            "(YAML reads 1e-3 as text, and 1.0e-3 as a number.)"
        )
    shape = tuple(getattr(value, "shape", ()))
    if math.prod(shape) != 1:
        raise _WrongKindError(f"Tensor {name} must be 1-element, not of shape {shape}.")
    if not hasattr(value, "__float__") or isinstance(value, np.complexfloating):
        raise _WrongKindError(f"Invalid {name}: {value!r}. It must be a number.")
    return value


def check_amount(what: str, value: Any) -> None:
    if not 0 <= value < math.inf:
        raise ValueError(f"Invalid {what}: {value}. It must be finite and at least 0.")


def is_constant(value: Any) -> bool:
    """False for what can be changed in place, such as a tensor or a list."""
    if isinstance(value, tuple):
        return all(is_constant(x) for x in value if type(x) not in _USUAL_CONSTANTS)
    return value is None or isinstance(value, int | float | str | np.generic | numbers.Number)
