"""Stepping during backward: each parameter has its own plan, run when its gradient is whole."""

import functools
import threading
import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable
from operator import itemgetter
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from adamite.engines.gpu import streams
from adamite.rules import Rule
from adamite.torch import groups
from adamite.torch.compat import callers, internals
from adamite.torch.distributed import shards
from adamite.torch.distributed.replicas import may_be_replicated
from adamite.torch.groups import Place
from adamite.torch.planning import capture
from adamite.torch.planning.group_settings import GroupSettings
from adamite.torch.planning.plan import Plan
from adamite.torch.protocol import Optimizer
from adamite.torch.stepper import Stepper
from adamite.torch.views import sample

_REFUSAL = "Can't step during backward"


class _NoScaler:
    """Stands where `GradScaler.step` asks its first question of an optimizer."""

    def __bool__(self) -> bool:
        raise RuntimeError(
            f"{_REFUSAL} with a GradScaler: the last backward pass stepped with scaled gradients, "
            "before they could be checked for overflow. Use bfloat16 with no scaler, or the "
            "ordinary step, and start again from the weights that you had."
        )


@internals.outside_compiler
def _call(reference: weakref.WeakMethod[Any], param: Tensor) -> None:
    if method := reference():
        method(param)


def _fingerprint(value: Any) -> Any:
    if isinstance(value, Tensor):  # to read its value would be to wait for the device
        return id(value), None if value.is_inference() else value._version
    return tuple(map(_fingerprint, value)) if isinstance(value, tuple | list) else value


def _is_hybrid(param: Any) -> bool:
    """Whether it is placed as HSDP places parameters: replicated, and then sharded."""
    how = param.placements if shards.is_sharded(param) else []
    return len(how) > 1 and how[0].is_replicate() and not how[1].is_replicate()


class StepInBackward:
    """`step_in_backward` returns this. `remove()`, or the end of a `with` block, ends it."""

    def __init__(
        self, optimizer: Optimizer, rule: Rule, stepper: Stepper, lock: threading.RLock
    ) -> None:
        self._optimizer, self._rule, self._stepper, self._lock = optimizer, rule, stepper, lock
        self._hooks: dict[Tensor, RemovableHandle] = {}
        self._places: dict[Tensor, list[Place]] = {}
        self._plans: dict[Tensor, Plan] = {}
        self._settings = functools.cache(functools.partial(GroupSettings, rule))
        """By the numbers of the groups that a parameter is in."""
        self._values = itemgetter(*groups.declared(rule))
        # Of the iteration in progress: who has been stepped, and with what options.
        self._stepped: set[Tensor] = set()
        self._used: dict[int, Any] = {}
        self._late: dict[Tensor, Callable[[], None]] = {}
        self.active = True
        if any(_is_hybrid(param) for param, _ in groups.places(optimizer.param_groups)):
            warnings.warn(
                "Under HSDP, stepping during backward saves no memory: torch keeps every reduced "
                "gradient until the backward pass ends. The steps are right. To save the "
                "gradients' memory, give fully_shard a mesh of one axis.",
                RuntimeWarning,
                stacklevel=3,
            )
        self._follow_groups()
        internals.answer_scaler(optimizer, _NoScaler())
        self._pause_narrowing(True)

    def _pause_narrowing(self, paused: bool) -> None:
        """A gradient that is freed at once has no need of `grad_bits`."""
        self._stepper.narrower.paused = paused
        self._stepper.narrower.follow(self._optimizer)

    def remove(self) -> None:
        """Go back to the ordinary step."""
        with self._lock:
            if self.active:
                self.active, self._stepper.samples = False, {}
                internals.answer_scaler(self._optimizer, False)
                self._pause_narrowing(False)
                for hook in self._hooks.values():
                    hook.remove()
                self._hooks, self._places, self._plans, self._stepped = {}, {}, {}, set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    def _follow_groups(self) -> None:
        """Hook the parameters that train now: groups grow, and layers are unfrozen."""
        places = defaultdict(list)
        for param, where in groups.places(self._optimizer.param_groups):
            if param.requires_grad:
                places[param].append(where)
        if places == self._places:
            return
        for param, (where, *_) in places.items():
            self._check(param, where)
        for param in self._hooks.keys() - places.keys():
            self._hooks.pop(param).remove()
        # Weakly, because the collector can't see a cycle through a hook, and would keep the model.
        hook = functools.partial(_call, weakref.WeakMethod(self._on_gradient))
        for param in places.keys() - self._hooks.keys():
            self._hooks[param] = param.register_post_accumulate_grad_hook(hook)
        kept = {p: plan for p, plan in self._plans.items() if places.get(p) == self._places[p]}
        self._places, self._plans = dict(places), kept

    def _check(self, param: Tensor, where: Place) -> None:
        optimizer = self._optimizer
        if optimizer.max_grad_norm is not None:
            cause = "max_grad_norm needs every gradient before the first update; set it to None"
        elif optimizer.nonfinite != "propagate":
            cause = (
                f'nonfinite="{optimizer.nonfinite}" needs every gradient before the first update; '
                'set it to "propagate"'
            )
        elif optimizer.param_groups[where.group]["differentiable"]:
            cause = "differentiable=True steps tensors that backward does not give a gradient to"
        elif may_be_replicated(param):
            cause = (
                f"{self._name(where)} is a plain tensor in a job of several ranks, so it would be "
                "stepped before DDP or your own code had reduced its gradient; shard it with "
                "fully_shard"
            )
        else:
            return
        raise RuntimeError(f"{_REFUSAL}: {cause}, or use the ordinary step.")

    def _check_trainer(self) -> None:
        if setting := callers.trainers_clipping(self._optimizer):
            raise RuntimeError(
                f"{_REFUSAL}: the Trainer clips the gradients after backward(), when there are "
                f"none left. Set its {setting} to 0, or use the ordinary step. Nothing was changed."
            )

    def _name(self, where: Place) -> str:
        return groups.name_of(self._optimizer.param_groups, where)

    def _options(self, number: int) -> Any:
        """Give a group's options in a form that differs after any change, even one in place."""
        return _fingerprint(self._values(self._optimizer.param_groups[number]))

    def _is_at(self, param: Tensor, where: Place) -> bool:
        try:
            return self._optimizer.param_groups[where.group]["params"][where.position] is param
        except IndexError:
            return False

    def _on_gradient(self, param: Tensor) -> None:
        with self._lock:
            if not all(self._is_at(param, where) for where in self._places[param]):
                self._follow_groups()
            if param.grad is None or param not in self._places:
                return
            places = self._places[param]
            self._check(param, places[0])
            if not self._stepped:
                self._check_trainer()
            if self._stepper.swap.blocks:
                param.grad = None  # or the next backward pass would add to it
                self._stepper.swap.forbid("step during backward")
            if param in self._stepped:
                param.grad = None
                raise RuntimeError(
                    f"{_REFUSAL}: {self._name(places[0])} has been stepped, and now has a second "
                    "gradient. Call optimizer.step() after every backward(). To accumulate "
                    "gradients, use the ordinary step. If you checkpoint activations, pass "
                    "use_reentrant=False."
                )
            if not self._stepped and self._stepper.average.is_on:
                # Now, while the other averages are all at the same step.
                self._late = self._stepper.average.late(self._optimizer, self._places.__contains__)
            if start_average := self._late.pop(param, None):
                start_average()
            if self._stepper.check_mode is not None:
                self._stepper.check_mode(self._optimizer)
            self._step(param, places)
            if param.grad is not None and param.grad.layout == torch.strided:
                self._stepper.samples[param] = sample(shards.local(param.grad).detach())
            param.grad = None
            self._stepped.add(param)
            for where in places:
                if where.group not in self._used:
                    self._used[where.group] = self._options(where.group)

    def _step(self, param: Tensor, places: list[Place]) -> None:
        optimizer = self._optimizer
        param_groups, params = optimizer.param_groups, (param,) * len(places)
        if streams.is_capturing():
            capture.check(param_groups, optimizer.state, optimizer.nonfinite)
        if param not in self._plans:
            settings = self._settings(tuple(sorted({where.group for where in places})))
            kind = type(self._stepper.plan)
            self._plans[param] = kind(self._rule, lambda _: places, settings)
        plan = self._plans[param]
        try:
            plan.bind(optimizer, params, [len(places)])
            plan.update(optimizer)
        finally:
            plan.release()

    def finish(self) -> None:
        """End an iteration, and step the parameters whose gradients no hook has seen."""
        stepped, used = self._stepped, self._used
        self._stepped, self._used, self._late = set(), {}, {}
        if any(then != self._options(number) for number, then in used.items()):
            raise RuntimeError(
                f"{_REFUSAL}: the learning rate or another option changed between backward() and "
                "step(), when the weights had already moved. Set it before backward()."
            )
        left = [x for x in groups.places(self._optimizer.param_groups) if x[0].grad is not None]
        for param, where in left:
            if param in stepped:
                raise RuntimeError(
                    f"{_REFUSAL}: {self._name(where)} has been stepped, and has since been given "
                    "another gradient, as DDP does. Use the ordinary step."
                )
        self._follow_groups()
        if left:
            self._stepper.step(self._optimizer, stepped)
        elif groups.any_average(self._optimizer.param_groups) or self._stepper.average.is_on:
            self._stepper.average.step(self._optimizer, lambda: None, stepped, None)
