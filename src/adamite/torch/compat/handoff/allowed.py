"""What may be handed to torch, and in which words. Whatever is not listed here stays with us."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.adamax import adamax
from torch.optim.nadam import nadam
from torch.optim.radam import radam

from adamite.engines import Request
from adamite.formats import Format
from adamite.formats.program import LEAST_EPS
from adamite.rules import Rule
from adamite.rules.adam import Adam
from adamite.rules.adamax import Adamax
from adamite.rules.nadam import NAdam
from adamite.rules.radam import RAdam


class Counterpart(NamedTuple):
    """This describes torch's function for one of our rules."""

    step: Callable[..., None]
    state: Sequence[str]
    """These name the lists that it takes between the gradients and the counts."""
    settings: Sequence[str] = ()
    """These are the settings that it honours besides the common ones."""


_COMMON = ("lr", "beta1", "beta2", "eps", "l2", "decay", "sign")
_MOMENTS = ("exp_avg", "exp_avg_sq")
# A rule is looked up by its exact type, since a subclass of a rule may have other arithmetic.
COUNTERPARTS: Mapping[type[Rule], Counterpart] = {
    Adam: Counterpart(adam, (*_MOMENTS, "max_exp_avg_sq"), ("amsgrad", "paper", "keras")),
    Adamax: Counterpart(adamax, ("exp_avg", "exp_inf")),
    NAdam: Counterpart(nadam, (*_MOMENTS, "mu_product"), ("momentum_decay",)),
    RAdam: Counterpart(radam, _MOMENTS),
}
# Torch's CUDA kernel rounds each β to float32 before it takes 1 - β, which is then 0 for a β within
# 3·10⁻⁸ of 1, and gives NaN. Up to this limit, which admits 0.9999, 1 - β is within 0.05%.
_LARGEST_BETA = 1 - 2.0**-14
LIMITS = {"beta1": _LARGEST_BETA, "beta2": _LARGEST_BETA} | dict.fromkeys(
    ("eps", "l2", "decay"), torch.finfo(torch.float32).max
)


def fit_float32(settings: Mapping[str, Any]) -> bool:
    """Tell whether the settings keep their meaning when torch rounds them to float32.

    Those on a device can't be read without a wait, and are never handed to torch in any case.
    """
    for name, limit in LIMITS.items():
        value = settings.get(name, 0)
        if (not isinstance(value, Tensor) or value.is_cpu) and value > limit:
            return False
    return True


def obstacle(request: Request) -> str | None:
    """Say what keeps a parameter from every step of torch's, or return None.

    No such step serves an optimizer that has a guard. Torch would clip by scaling the gradients.
    And its CUDA kernel takes β₂g² from g², which is NaN for a float32 gradient above 1.8·10¹⁹, so a
    finite norm would not keep the weights finite.
    """
    form, settings = request.format, request.settings
    counterpart = COUNTERPARTS.get(type(form.rule))
    if (
        counterpart is None
        or settings.keys() - {*form.idle, *_COMMON, *counterpart.settings}
        or "eps" in form.idle  # it is 0, and torch would divide 0 by 0
        or settings.get("keras")
    ):
        return "arithmetic other than torch's"
    if request.guarded or request.differentiable:
        return "max_grad_norm, nonfinite or differentiable=True"
    if request.shared_count is not None:
        return "a step count in shared memory"
    if {*form.operands.values()} not in ({"float32"}, {"float64"}):
        return "tensors that are not all float32, or all float64"
    if form.compute == "float32" and not fit_float32(settings):
        return "a beta too near 1 for float32, or a setting too large for it"
    return None


def host_obstacle(request: Request) -> str | None:
    """Say what keeps a parameter from a step for which the host reads the count and settings."""
    if request.device.type == "meta":
        return "the device meta"
    if request.capturable:
        return "capturable=True"
    if any(isinstance(x, Tensor) and not x.is_cpu for x in request.settings.values()):
        return "a setting on the device"
    return None


def keywords(form: Format, s: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings under torch's names, apart from the rate and the decay."""
    named: dict[str, Any] = {name: float(s[name]) for name in ("beta1", "beta2")}
    named |= {"eps": max(float(s["eps"]), LEAST_EPS[form.compute]), "maximize": s["sign"] < 0}
    if "amsgrad" in s:
        named["amsgrad"] = "max_exp_avg_sq" in form.arrays
    if "momentum_decay" in s:
        named["momentum_decay"] = float(s["momentum_decay"])
    return named
