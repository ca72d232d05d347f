"""What a parameter group's options mean, and whether they can be honoured."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from operator import itemgetter
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

import torch
from torch import Tensor

from adamite.frontend import checks, options
from adamite.rules.base import Rule, Settings, cached_for_rule
from adamite.rules.options import Betas, Choice, Flag, Option, check_number, is_constant
from adamite.torch.compat.handoff import allowed
from adamite.torch.protocol import Optimizer

Group: TypeAlias = Mapping[str, Any]
EngineName: TypeAlias = Literal["auto", "numba", "triton", "torch"]

_TORCH_FLAGS = {"capturable": Flag(), "differentiable": Flag()}
STORAGE = {**options.STORAGE, "grad_bits": Choice(None, 8)}
WHOLE_OPTIONS = {**options.GUARD, "engine": Choice(*get_args(EngineName))}
"""These hold for the whole optimizer. They stand in every group, since wrappers forward groups."""

# What DDP, `torch.compile`, FSDP1 and activation checkpointing put into a parameter's name.
_WRAPPERS = {"module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}
# A schedule that ends at zero may miss it by rounding.
_LOWEST_RATE = -1e-12


class Place(NamedTuple):
    """Where a parameter stands in an optimizer."""

    group: int
    position: int
    number: int
    """Counted over all the groups."""


def places(param_groups: Sequence[Group]) -> Iterator[tuple[Tensor, Place]]:
    number = 0
    for group_number, group in enumerate(param_groups):
        for position, param in enumerate(group["params"]):
            yield param, Place(group_number, position, number)
            number += 1


def name_of(param_groups: Sequence[Group], where: Place) -> str:
    group = param_groups[where.group]
    names = group.get("param_names", ())
    if len(names) == len(group["params"]):
        return f"parameter {names[where.position]!r}"
    shape = tuple(group["params"][where.position].shape)
    return f"parameter {where.position} of group {where.group} (shape {shape})"


def bare_name(name: object) -> str:
    """Give a tensor's name in a model without the parts that wrappers have added."""
    return ".".join(part for part in str(name).split(".") if part not in _WRAPPERS)


@cached_for_rule
def declared(rule: Rule) -> Mapping[str, Option]:
    """Give the options that every group has."""
    return {**rule.all_options, **_TORCH_FLAGS, **STORAGE, **options.NOISE, **WHOLE_OPTIONS}


def completed(group: Group, optimizer: Optimizer) -> dict[str, Any]:
    """Give a group with the options that it lacks, as one that torch made does."""
    whole = {name: getattr(optimizer, name) for name in WHOLE_OPTIONS}
    return {**optimizer.defaults, **whole, **group}


def adopt_whole_options(group: dict[str, Any], present: Group) -> None:
    """Give a new group the optimizer's whole options, over any that an earlier optimizer left."""
    was_used = "format_version" in group
    for name, option in WHOLE_OPTIONS.items():
        if name not in group or (was_used and present[name] != option.default):
            group[name] = present[name]


def check_whole_options(param_groups: Sequence[Group], optimizer: Optimizer) -> None:
    for name, option in WHOLE_OPTIONS.items():
        first = getattr(optimizer, name)
        option.check(name, first)
        for value in map(itemgetter(name), param_groups):
            if value is first:
                continue
            option.check(name, value)
            if value != first:
                raise ValueError(
                    f"{name} can't be set for one group: it is {first!r} in the first and "
                    f"{value!r} in another. Set it in every group, or set optimizer.{name}."
                )


def any_average(param_groups: Iterable[Group]) -> bool:
    return any(group.get("ema_decay") is not None for group in param_groups)


def whole_model_options(optimizer: Optimizer) -> list[str]:
    """List the options that are on and that need the whole model, not only one rank's part."""
    on = {
        "max_grad_norm": optimizer.max_grad_norm is not None,
        "nonfinite": optimizer.nonfinite != "propagate",
        "ema_decay": any_average(optimizer.param_groups),
    }
    return [name for name, is_on in on.items() if is_on]


def _tensors(rule: Rule, group: Group) -> Iterator[tuple[str, Tensor]]:
    for name in rule.all_options:
        value = group[name]
        if isinstance(value, Tensor) and not isinstance(rule.all_options[name], Betas):
            yield name, value
        elif isinstance(value, tuple | list | Tensor):
            yield from ((f"{name}[{i}]", x) for i, x in enumerate(value) if isinstance(x, Tensor))


class Checked(NamedTuple):
    """What a group's options come to, apart from the rate and those of the whole optimizer."""

    settings: Settings
    """With 0 for the rate. Groups share them, so they must not be changed."""
    structure: tuple[Any, ...]
    """All of them that bears on formats and engines. The rest are only numbers."""
    is_constant: bool
    """False if some are tensors or arrays."""
    served: set[tuple[type, torch.dtype]]
    """The kinds of parameter that they are known to suit, whatever the shape."""


@cached_for_rule
def _own_options(rule: Rule) -> tuple[list[str], Callable[[Group], tuple[Any, ...]]]:
    names = [name for name in declared(rule) if name not in ("lr", *WHOLE_OPTIONS)]
    return names, itemgetter(*names)


def checked(rule: Rule, group: Group) -> Checked:
    """Check those options, with torch's types of exception. Equal ones are checked once."""
    values = _own_options(rule)[1](group)
    types = [*map(type, values)]
    if list in types:
        values = tuple([tuple(x) if type(x) is list else x for x in values])
    if is_constant(values):
        return _checked_constants(rule, values, *types)
    return _checked(rule, values, False)


@cached_for_rule
def _checked_constants(rule: Rule, values: tuple[Any, ...], *types: type) -> Checked:
    """It takes the types because 1.0 equals 1, and yet is no seed."""
    return _checked(rule, values, True)


def _checked(rule: Rule, values: Sequence[Any], constant: bool) -> Checked:
    group = dict(zip(_own_options(rule)[0], values, strict=True), lr=0.0)
    for name, value in _tensors(rule, group):
        if value.numel() != 1:
            raise ValueError(f"Tensor {name} must be 1-element, not of shape {tuple(value.shape)}.")
    options.check(STORAGE, group)
    # To look at a value on an accelerator would be to wait for it.
    at_hand = all(x.is_cpu for _, x in _tensors(rule, group))
    s = checks.checked_settings(rule, group, numbers=at_hand)
    choices = [name for name, option in rule.options.items() if isinstance(option, Choice)]
    flags = [*_TORCH_FLAGS, *(slot.when for slot in rule.slots if slot.when)]
    chosen = *(group[name] for name in (*choices, *STORAGE)), *(bool(group[x]) for x in flags)
    structure = *chosen, rule.idle_options(group), allowed.fit_float32(vars(s))
    return Checked(s, structure, constant, set())


def settings(rule: Rule, group: Group) -> Settings:
    """Check a group's options, all but the rate, which schedulers may take anywhere."""
    return SimpleNamespace(**vars(checked(rule, group).settings) | {"lr": group["lr"]})


def check_rates(rates: Iterable[Any]) -> None:
    """Check learning rates, apart from the values of those that are on an accelerator."""
    for lr in rates:
        check_number("lr", lr)
        if (not isinstance(lr, Tensor) or lr.is_cpu) and not _LOWEST_RATE <= lr < math.inf:
            raise ValueError(
                f"Invalid learning rate: {lr}. It must be finite and at least 0; a schedule may "
                "have run past its end. Nothing was changed."
            )


def real_name(dtype: torch.dtype) -> str:
    return str(dtype.to_real()).removeprefix("torch.")
