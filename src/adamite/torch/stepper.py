"""The course of one ordinary step: bind the plan, ask the guard, update."""

import threading
import warnings
import weakref
from collections.abc import Callable, Collection, Sequence
from functools import partial
from itertools import chain
from operator import attrgetter, itemgetter
from typing import Any

from torch import Tensor

from adamite.engines.gpu import streams
from adamite.frontend.swapping import Swap
from adamite.rules.base import Rule, has_eval_weights
from adamite.torch import groups
from adamite.torch.average import Keeper
from adamite.torch.compat import callers
from adamite.torch.distributed import frameworks, norm, shards
from adamite.torch.gradient_guard import GradientGuard
from adamite.torch.gradients.hooks import Narrower
from adamite.torch.groups import Group, Place
from adamite.torch.planning import capture
from adamite.torch.planning.plan import Plan
from adamite.torch.protocol import Optimizer

_params, _is_meta = itemgetter("params"), attrgetter("is_meta")


def culprits(optimizer: Optimizer) -> list[str]:
    """Name the parameters whose gradients on this rank are not finite."""
    return [
        groups.name_of(optimizer.param_groups, where)
        for param, where in groups.places(optimizer.param_groups)
        if param.grad is not None and not _is_finite(shards.local(param.grad))
    ]


def _has_gradient(param: Tensor) -> bool:
    return param.grad is not None


def _is_finite(gradient: Tensor) -> bool:
    return bool((gradient.coalesce().values() if gradient.is_sparse else gradient).isfinite().all())


def _check_not_meta(optimizer: Optimizer) -> None:
    """Meta parameters that have gradients are a dry run. If none has, they were left behind."""
    places = [*groups.places(optimizer.param_groups)]
    meta = [(param, where) for param, where in places if param.is_meta and param.requires_grad]
    if not meta or any(param.grad is not None for param, _ in meta):
        return
    message = (
        f"Can't step {groups.name_of(optimizer.param_groups, meta[0][1])}: it is on the meta "
        "device, and has no gradient. to_empty() and load_state_dict(assign=True) give a model new "
        "parameters, so make the optimizer after them."
    )
    if all(param.grad is None for param, _ in places):
        raise RuntimeError(f"{message} Nothing was changed.")
    warnings.warn(f"{message} The others are stepped.", stacklevel=2)


def _places(param_groups: Sequence[Group]) -> list[Place]:
    return [where for _, where in groups.places(param_groups)]


class Stepper:
    """This is what an optimizer keeps from one step to the next, apart from its state."""

    def __init__(self, rule: Rule, plan_type: type[Plan], lock: threading.RLock) -> None:
        # Under ZeRO the optimizer has one rank's parameters, but the norm is that of them all.
        zero = callers.zero_in_construction()
        self.zero: Any = None if zero is None else weakref.proxy(zero)
        self._rule, self.guard = rule, GradientGuard()
        self.plan = plan_type(rule, _places)
        self._vetted: tuple[object, ...] = ()
        """The last binding and guards that the framework in charge could honour."""
        self._summed: Any = None
        self.swap = Swap(lock)
        self.check_mode: Callable[[Optimizer], None] | None = None
        """For an optimizer that has modes, this raises in those that allow no step."""
        self.samples: dict[Tensor, Tensor] = {}
        """A `sample` of each gradient that was stepped and freed in backward, for `report`."""
        self.average = Keeper(rule, self.swap)
        self.narrower = Narrower()

    def step(self, optimizer: Optimizer, stepped: Collection[Tensor] = ()) -> None:
        """Step the parameters that have gradients. Others may have been `stepped` in backward."""
        param_groups, plan = optimizer.param_groups, self.plan
        if self.check_mode is not None:
            self.check_mode(optimizer)
        if streams.is_capturing():
            capture.check(param_groups, optimizer.state, optimizer.nonfinite)
        only_state = (self.zero is not None or not optimizer.state) and callers.is_state_request()
        if self.average.is_on:
            self.average.begin(optimizer, _has_gradient)
        guards = optimizer.max_grad_norm is not None, optimizer.nonfinite != "propagate"
        guarded = True in guards and not only_state
        lists = [*map(_params, param_groups)]
        params = tuple(chain.from_iterable(lists))
        try:
            try:
                plan.bind(optimizer, params, [*map(len, lists)])
                if (plan.binding, guards) != self._vetted:
                    self._vet(optimizer, params)
                    self._vetted = plan.binding, guards
            except Exception:
                if guarded:  # other ranks are waiting for this one's sum
                    norm.report_failure(shards.meshes_of(params), self.zero)
                elif not only_state:
                    plan.report_failure(optimizer, params)
                raise
            if only_state:
                plan.commit(optimizer)
                return
            if self.guard.grad_norm is not None:
                self.guard.reset()
            decision = self._decide(optimizer, params) if guarded else (1.0, None)
            if decision is None:
                return
            if self.average.is_on:
                update = partial(plan.update, optimizer, *decision)
                self.average.step(optimizer, update, stepped, decision[1])
            else:
                plan.update(optimizer, *decision)
        finally:
            plan.release()
            if self.narrower.is_on:
                self.narrower.follow(optimizer)

    def _vet(self, optimizer: Optimizer, params: Sequence[Tensor]) -> None:
        in_use = groups.whole_model_options(optimizer)
        self.average.is_on |= "ema_decay" in in_use or has_eval_weights(self._rule)
        self.narrower.is_on |= any(group["grad_bits"] for group in optimizer.param_groups)
        if in_use and (framework := frameworks.in_charge(params, self.zero is not None)):
            frameworks.check(framework, in_use)
        assert self.plan.binding is not None
        programs = [batch.key.format.program() for batch in self.plan.binding.schedule.batches]
        if any(program.phases or program.blocked for program in programs):
            frameworks.check_whole_tensors(self._rule.name, params)
        if not self._vetted and any(map(_is_meta, params)):
            _check_not_meta(optimizer)

    def _decide(self, optimizer: Optimizer, params: Sequence[Tensor]) -> tuple[Any, Any] | None:
        parts, meshes = self.plan.sums_of_squares(), self.plan.meshes(params)
        # A sum over new meshes is worth a wait, because they may not reach every gradient. And a
        # rank that has failed joins no collective after this one.
        summed = meshes, parts.keys()
        wait = summed != self._summed or optimizer.nonfinite == "raise" or bool(self.plan.exchange)
        total, cancel = norm.global_sum(parts, meshes, self.zero, wait)
        self._summed = meshes, set(parts)
        return self.guard.decide(
            total, cancel, optimizer.max_grad_norm, optimizer.nonfinite, lambda: culprits(optimizer)
        )
