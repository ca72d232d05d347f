"""Chooses the format in which a torch parameter and its state are stored."""

from collections.abc import Collection

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from adamite import formats
from adamite.formats import Format
from adamite.formats.fallback import fall_back
from adamite.formats.sparse import SPARSE_ADAM
from adamite.rules.base import Rule
from adamite.rules.options import Options
from adamite.torch.compat import internals
from adamite.torch.distributed import frameworks, shards
from adamite.torch.groups import Group, real_name


def _try_operations(x: Tensor) -> None:
    """A subclass that defines its own operations may lack some that a step needs."""
    try:
        torch.empty_like(x, dtype=x.dtype).zero_().permute([*range(x.dim())]).copy_(x * 1 + x)
    except (NotImplementedError, RuntimeError, TypeError) as error:
        raise TypeError(
            f"its type, {type(x).__name__}, lacks tensor operations that a step needs; give it to "
            f"an optimizer from its own library ({str(error).partition(', types=')[0]})"
        ) from None


def _real_shape(param: Tensor) -> tuple[int, ...]:
    return (*param.shape, *[2] * param.is_complex())


def options_of(rule: Rule, param: Tensor, group: Group) -> tuple[Options, list[str]]:
    """Give the options that a parameter is stored under, and why they are not its group's."""
    if group["state_bits"] != 4 or is_lazy(param):
        return group, []
    framework = frameworks.flattener(param)
    obstacle = framework and f"{framework.name} has flattened it"
    if rule is SPARSE_ADAM:
        obstacle = "SparseAdam steps some rows alone"
    return fall_back(group, _real_shape(param), shards.of_last_axis(param), obstacle)


def format_of(
    rule: Rule, param: Tensor, grad: Tensor | None, group: Group, saved: Collection[str] = ()
) -> Format:
    """Choose a parameter's format. Raises TypeError if the group's options can't step it."""
    weights, gradient = real_name(param.dtype), real_name((param if grad is None else grad).dtype)
    for name in (weights, gradient):
        if name not in formats.FLOATS:
            raise TypeError(f"{rule.name} can't step {name} values; use a float of 16 bits or more")
    if internals.dispatches(local := shards.local(param)):
        _try_operations(local.detach())
    form = formats.choose(rule, weights, gradient, options_of(rule, param, group)[0], saved)
    if not is_lazy(param):
        form.check_shape(_real_shape(param), shards.of_last_axis(param))
    if group["differentiable"] and form.narrow:
        raise TypeError(
            "differentiable=True can't pass through the stochastic rounding of 16-bit weights or "
            "of narrow state; use float32 or float64"
        )
    return form
