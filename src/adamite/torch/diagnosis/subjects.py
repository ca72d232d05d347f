"""The parameters that a report covers, each with its name and what the optimizer holds for it."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from adamite import guard
from adamite import state as shared_state
from adamite.engines import eager
from adamite.rules.adam import ADAM
from adamite.rules.base import Settings, as_floats
from adamite.torch import groups
from adamite.torch import state as states
from adamite.torch.distributed import norm, shards
from adamite.torch.optimizer import Adam
from adamite.torch.planning import examine

# Our options at their defaults describe one of torch's groups.
_DEFAULTS = {name: option.default for name, option in groups.declared(ADAM).items()}


class Subject(NamedTuple):
    """One parameter, as this rank sees it."""

    name: str
    param: Tensor
    settings: Settings = None
    """As plain numbers. None if the optimizer does not hold the parameter."""
    gradient: Tensor | None = None
    """This rank's part."""
    state: Mapping[str, Any] = {}
    to_nearest: bool = False
    """Whether new weights are rounded to the nearest of their dtype, as torch's are."""

    @property
    def compute(self) -> str:
        return "float64" if self.param.dtype.to_real() == torch.float64 else "float32"

    @property
    def resolution(self) -> str:
        """The type whose rounding a step has to get past."""
        return groups.real_name(self.param.dtype) if self.to_nearest else self.compute


def unwrap(optimizer: Any) -> torch.optim.Optimizer:
    """The Adam inside the wrappers of accelerate, Lightning and Fabric."""
    while isinstance(getattr(optimizer, "optimizer", None), torch.optim.Optimizer):
        optimizer = optimizer.optimizer
    if not isinstance(optimizer, Adam | torch.optim.Adam):
        kind = type(optimizer)
        raise TypeError(
            "report(optimizer, model) reads the state of adamite's or torch's Adam or AdamW, but "
            f"its first argument is a {kind.__module__}.{kind.__qualname__}."
        )
    return optimizer


def gather(optimizer: torch.optim.Optimizer, model: torch.nn.Module) -> list[Subject]:
    """The model's parameters in its order, then any others that the optimizer holds."""
    if not isinstance(model, torch.nn.Module):
        raise TypeError(
            f"report(optimizer, model) needs the torch.nn.Module, not a {type(model).__name__}. "
            "Put several modules in a ModuleDict, or loose parameters in a ParameterDict."
        )
    names: dict[Tensor, str] = {param: name for name, param in model.named_parameters()}
    held = dict(groups.places(optimizer.param_groups))
    strays = {
        param: f"param_groups[{where.group}][{where.position}]"
        for param, where in held.items()
        if param not in names
    }
    _check_resharded({p: name for p, name in names.items() if p not in held}, list(strays))
    return [
        _held(name, param, optimizer, held[param].group) if param in held else Subject(name, param)
        for param, name in (names | strays).items()
    ]


def _check_resharded(left_out: Mapping[Tensor, str], strays: Sequence[Tensor]) -> None:
    shapes = {param.shape for param in strays if shards.is_sharded(param)}
    for param, name in left_out.items():
        if param.requires_grad and param.shape in shapes and not shards.is_sharded(param):
            raise ValueError(
                f"The model holds a gathered copy of {name!r} in place of the optimizer's shard, "
                "as FSDP2 leaves it after a forward pass with no backward. Call model.reshard() "
                "first, or report straight after step()."
            )


def _held(name: str, param: Tensor, optimizer: torch.optim.Optimizer, number: int) -> Subject:
    group, theirs = optimizer.param_groups[number], not isinstance(optimizer, Adam)
    settings = as_floats(groups.settings(ADAM, _DEFAULTS | group))
    state = optimizer.state.get(param, {})  # indexing a defaultdict would add an entry
    gradient = shards.local_gradient(param, param.grad)
    try:
        if gradient is not None:
            gradient = examine.usable_gradient(param, gradient.detach())
        if shared_state.is_started(ADAM, state):
            states.check(ADAM, param, state)
    except ValueError as error:
        raise ValueError(f"Can't report on parameter {name!r}: {error}.") from None
    return Subject(name, param, settings, gradient, state, theirs)


def clip_factor(optimizer: torch.optim.Optimizer, subjects: Sequence[Subject]) -> float:
    """What a step multiplies the present gradients by. Our clipping never writes to them."""
    if not isinstance(optimizer, Adam) or optimizer.max_grad_norm is None:
        return 1.0
    parts: dict[shards.ShardLayout, float] = defaultdict(float)
    for subject in subjects:
        if subject.gradient is not None:
            parts[shards.shard_layout(subject.param)] += float(
                eager.sum_of_squares([subject.gradient])
            )
    total = float(norm.global_sum(parts, meshes(subjects))[0]) ** 0.5
    # One bad gradient has its own finding, and should not spoil the figures of the rest.
    return guard.clip_factor(total, optimizer.max_grad_norm) if math.isfinite(total) else 1.0


def meshes(subjects: Sequence[Subject]) -> list[Any]:
    return shards.meshes_of([subject.param for subject in subjects])
