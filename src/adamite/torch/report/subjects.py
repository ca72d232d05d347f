"""The parameters that a report covers, each with its name and what the optimizer holds for it."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from adamite.engines import eager
from adamite.frontend import guard
from adamite.frontend import state as shared_state
from adamite.rules.base import Rule, Settings, as_floats
from adamite.torch import alike, groups
from adamite.torch import state as states
from adamite.torch.distributed import norm, shards
from adamite.torch.groups import Group
from adamite.torch.planning import examine
from adamite.torch.report import optimizers
from adamite.torch.report.optimizers import Traits
from adamite.torch.rule_optimizer import RuleOptimizer


class Subject(NamedTuple):
    """One parameter, as this rank sees it."""

    name: str
    param: Tensor
    traits: Traits
    settings: Settings = None
    """As plain numbers. None if the optimizer does not hold the parameter."""
    gradient: Tensor | None = None
    """This rank's part. Of a sparse gradient, it is the values of the rows that are named."""
    state: Mapping[str, Any] = {}
    slots: Sequence[str] = ()
    """Those that are stored and in use."""
    clip: float = 1.0
    """What its optimizer multiplies the gradient by."""
    sample: Tensor | None = None
    """Some elements of a gradient that was freed during backward."""
    has_other_optimizer: bool = False

    @property
    def compute(self) -> str:
        return "float64" if self.param.dtype.to_real() == torch.float64 else "float32"

    @property
    def resolution(self) -> str:
        """The type whose rounding a step has to get past."""
        return groups.real_name(self.param.dtype) if self.traits.to_nearest else self.compute


def gather(every: Sequence[torch.optim.Optimizer], model: torch.nn.Module) -> list[Subject]:
    """List the model's parameters in its order, then any others that the optimizers hold."""
    if not every:
        raise ValueError("report needs at least one optimizer.")
    readable = [*filter(optimizers.is_adam, every)] or every
    traits = [*map(optimizers.traits, readable)]
    if not isinstance(model, torch.nn.Module):
        raise TypeError(
            f"report(optimizer, model) needs the torch.nn.Module, not a {type(model).__name__}. "
            "Put several modules in a ModuleDict, or loose parameters in a ParameterDict."
        )
    names: dict[Tensor, str] = {param: name for name, param in model.named_parameters()}
    held = {param: where for x in every for param, where in groups.places(x.param_groups)}
    strays = {
        param: f"param_groups[{where.group}][{where.position}]"
        for param, where in held.items()
        if param not in names
    }
    optimizers.check_whole(names, held)
    found = {
        param: Subject(name, param, traits[0], has_other_optimizer=param in held)
        for param, name in (names | strays).items()
    }
    for optimizer, own in zip(readable, traits, strict=True):
        its = [*_held(optimizer, own, found)]
        clip = _clip_factor(optimizer, its)
        found |= {x.param: x if clip == 1 else x._replace(clip=clip) for x in its}
    return [_with_gradient(x) if x.has_other_optimizer else x for x in found.values()]


def _with_gradient(subject: Subject) -> Subject:
    gradient = shards.local_gradient(subject.param, subject.param.grad)
    is_dense = gradient is not None and gradient.layout == torch.strided
    return subject._replace(gradient=gradient.detach() if is_dense else None)


def _held(
    optimizer: torch.optim.Optimizer, traits: Traits, found: Mapping[Tensor, Subject]
) -> Iterator[Subject]:
    """Make a subject of each parameter that an optimizer holds, by the name that was `found`."""
    rule, param_groups = traits.rule, [{**traits.defaults, **x} for x in optimizer.param_groups]
    settings = [as_floats(groups.settings(rule, group)) for group in param_groups]
    samples = optimizer._stepper.samples if isinstance(optimizer, RuleOptimizer) else {}
    firsts, slots_by_look = alike.first_alike(rule, param_groups), dict[Hashable, list[str]]()
    for param, where in dict(groups.places(param_groups)).items():
        state = optimizer.state.get(param, {})  # indexing a defaultdict would add an entry
        name, look = found[param].name, (alike.look(param), alike.look_of_state(state))
        try:
            gradient = _gradient(param, traits)
            if (slots := slots_by_look.get(key := (firsts[where.group], look))) is None:
                slots = slots_by_look[key] = _slots(rule, param, state, param_groups[where.group])
        except ValueError as error:
            raise ValueError(f"Can't report on parameter {name!r}: {error}.") from None
        sample = samples.get(param) if gradient is None else None
        yield Subject(
            name, param, traits, settings[where.group], gradient, state, slots, 1.0, sample
        )


def _gradient(param: Tensor, traits: Traits) -> Tensor | None:
    if (gradient := shards.local_gradient(param, param.grad)) is None:
        return None
    if gradient.layout != torch.strided and traits.by_rows:
        return gradient.detach().to_sparse().coalesce().values()  # type: ignore[no-any-return]
    return examine.usable_gradient(param, gradient.detach())


def _slots(rule: Rule, param: Tensor, state: Mapping[str, Any], group: Group) -> list[str]:
    """Check a parameter's state, and name the slots that are stored and in use."""
    if not shared_state.is_started(rule, state):
        return []
    states.check(rule, param, state)
    stored = shared_state.stored_slots(rule, state)
    return [slot.name for slot in rule.slots_under(group) if slot.name in stored]


def _clip_factor(optimizer: torch.optim.Optimizer, subjects: Sequence[Subject]) -> float:
    """Work out what a step multiplies the gradients by. Our clipping never writes to them."""
    if not isinstance(optimizer, RuleOptimizer) or optimizer.max_grad_norm is None:
        return 1.0
    if isinstance(optimizer.max_grad_norm, str):  # which depends on the norms before this one
        return float(optimizer._guard.clip)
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
