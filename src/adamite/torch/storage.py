"""Chooses the format in which a torch parameter and its state are stored."""

from collections.abc import Collection

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from adamite import formats
from adamite.formats import Format
from adamite.rules.base import Rule
from adamite.torch.compat import internals
from adamite.torch.distributed import shards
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
    form = formats.choose(rule, weights, gradient, group, saved)
    if not is_lazy(param):
        form.check_shape((*param.shape, *[2] * param.is_complex()), shards.of_last_axis(param))
    if group["differentiable"] and form.narrow:
        raise TypeError(
            "differentiable=True can't pass through the stochastic rounding of 16-bit weights or "
            "of 16- or 8-bit state; use float32 or float64"
        )
    return form
