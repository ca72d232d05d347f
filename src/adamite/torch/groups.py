"""What a parameter group's options mean, and whether they can be honoured."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

import torch
from torch import Tensor

from adamite.frontend import checks, options
from adamite.frontend.options import deciding_options
from adamite.rules.base import Rule, Settings
from adamite.rules.options import Betas, Choice, Flag, Option, check_number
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


def check_whole_options(group: Group, optimizer: Optimizer) -> None:
    options.check(WHOLE_OPTIONS, group)
    for name in WHOLE_OPTIONS:
        if group[name] != (first := getattr(optimizer, name)):
            raise ValueError(
                f"{name} can't be set for one group: it is {first!r} in the first and "
                f"{group[name]!r} in another. Set it in every group, or set optimizer.{name}."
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


def structural(rule: Rule) -> list[str]:
    """List the options that choose formats, engines and noise. The rest are only numbers."""
    own = [name for name, option in rule.options.items() if isinstance(option, Choice)]
    return [*own, *_TORCH_FLAGS, "grad_bits", *deciding_options(rule)]


def _tensors(rule: Rule, group: Group) -> Iterator[tuple[str, Tensor]]:
    for name in rule.all_options:
        value = group[name]
        if isinstance(value, Tensor) and not isinstance(rule.all_options[name], Betas):
            yield name, value
        elif isinstance(value, tuple | list | Tensor):
            yield from ((f"{name}[{i}]", x) for i, x in enumerate(value) if isinstance(x, Tensor))


def settings(rule: Rule, group: Group) -> Settings:
    """Check a group's options, all but the rate, which schedulers may take anywhere."""
    options.check(STORAGE, group)
    # To look at a value on an accelerator would be to wait for it.
    at_hand = all(x.is_cpu for name, x in _tensors(rule, group) if name != "lr")
    return checks.checked_settings(rule, group, numbers=at_hand)


def check(rule: Rule, group: Group) -> None:
    """Check all of a group's options, with the exception types that torch uses."""
    for name, value in _tensors(rule, group):
        if value.numel() != 1:
            raise ValueError(f"Tensor {name} must be 1-element, not of shape {tuple(value.shape)}.")
    settings(rule, group)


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
