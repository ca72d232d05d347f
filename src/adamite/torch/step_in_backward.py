"""Stepping during backward: each parameter has its own plan, run when its gradient is whole."""

import functools
import threading
import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable
from operator import itemgetter
from typing import Any, NamedTuple, NoReturn, Self

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from adamite.engines.gpu import streams
from adamite.rules import Rule
from adamite.torch import groups
from adamite.torch.compat import callers, internals
from adamite.torch.distributed import shards
from adamite.torch.distributed.replicas import has_several_ranks, may_be_replicated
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
def _call(reference: "weakref.ref[StepInBackward]", param: Tensor) -> None:
    if owner := reference():
        owner._on_gradient(param)


class _Member(NamedTuple):
    """One hooked parameter."""

    param: Tensor
    places: list[Place]
    plan: Plan
    hook: RemovableHandle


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
        self._members: dict[int, _Member] = {}
        """By the ids of their parameters, since a tensor's hash is slow."""
        self._settings = functools.cache(functools.partial(GroupSettings, rule))
        """By the numbers of the groups that a parameter is in."""
        self._values = itemgetter(*groups.declared(rule))
        # Of the iteration in progress: who has been stepped, and with what options.
        self._stepped: dict[int, Tensor] = {}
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
                for member in self._members.values():
                    member.hook.remove()
                self._members, self._stepped = {}, {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    def _follow_groups(self) -> None:
        """Hook the parameters that train now: groups grow, and layers are unfrozen."""
        params, places = {}, defaultdict(list)
        for param, where in groups.places(self._optimizer.param_groups):
            if param.requires_grad:
                params[id(param)] = param
                places[id(param)].append(where)
        members = self._members
        stale = [key for key, member in members.items() if places.get(key) != member.places]
        new = [key for key in places if key not in members or places[key] != members[key].places]
        for key in new:
            self._check(params[key], places[key][0])
        hooks = {key: members.pop(key).hook for key in stale}
        for key in new:
            members[key] = self._new_member(params[key], places[key], hooks.pop(key, None))
        for hook in hooks.values():
            hook.remove()

    def _new_member(
        self, param: Tensor, places: list[Place], hook: RemovableHandle | None
    ) -> _Member:
        settings = self._settings(tuple(sorted({where.group for where in places})))
        plan = type(self._stepper.plan)(self._rule, lambda _: places, settings)
        # Weakly, because the collector can't see a cycle through a hook, and would keep the model.
        call = functools.partial(_call, weakref.ref(self))
        return _Member(param, places, plan, hook or param.register_post_accumulate_grad_hook(call))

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

    def _name(self, where: Place) -> str:
        return groups.name_of(self._optimizer.param_groups, where)

    def _options(self, number: int) -> Any:
        """Give a group's options in a form that differs after any change, even one in place."""
        return _fingerprint(self._values(self._optimizer.param_groups[number]))

    def _member(self, param: Tensor) -> _Member | None:
        """Find where a parameter now stands, if anywhere."""
        param_groups = self._optimizer.param_groups
        try:
            member = self._members[id(param)]
            for group, position, _ in member.places:
                if param_groups[group]["params"][position] is not param:
                    break
            else:
                return member
        except LookupError:
            pass
        self._follow_groups()
        return self._members.get(id(param))

    def _on_gradient(self, param: Tensor) -> None:
        """Step one parameter. Backward has emptied the caches, so each line here costs dearly."""
        optimizer, stepper = self._optimizer, self._stepper
        with self._lock:
            if (
                not self.active
                or (member := self._member(param)) is None
                or (grad := param.grad) is None
            ):
                return
            _, places, plan, _ = member
            if stepper.swap.blocks or id(param) in self._stepped:
                self._refuse_gradient(param, places[0])
            new_groups = [where for where in places if where.group not in self._used]
            for where in new_groups:
                self._check(param, where)
            if not self._stepped:
                self._begin()
            if self._late and (start_average := self._late.pop(param, None)):
                start_average()
            try:
                plan.bind(optimizer, (param,) * len(places), [len(places)])
                if plan.is_guarded:
                    self._check(param, places[0])
                plan.update(optimizer)
            finally:
                plan.release()
            if grad.layout is torch.strided:
                stepper.samples[param] = sample(
                    shards.local(grad.detach() if grad.requires_grad else grad)
                )
            param.grad = None
            self._stepped[id(param)] = param
            for where in new_groups:
                self._used[where.group] = self._options(where.group)

    def _refuse_gradient(self, param: Tensor, where: Place) -> NoReturn:
        param.grad = None  # or the next backward pass would add to it
        self._stepper.swap.forbid("step during backward")
        raise RuntimeError(
            f"{_REFUSAL}: {self._name(where)} has been stepped, and now has a second gradient. "
            "Call optimizer.step() after every backward(). To accumulate gradients, use the "
            "ordinary step. If you checkpoint activations, pass use_reentrant=False."
        )

    def _begin(self) -> None:
        """Make the checks that hold for a whole iteration, before its first weight moves."""
        optimizer, stepper = self._optimizer, self._stepper
        for param, places, *_ in self._members.values() if has_several_ranks() else ():
            self._check(param, places[0])
        if setting := callers.trainers_clipping(optimizer):
            raise RuntimeError(
                f"{_REFUSAL}: the Trainer clips the gradients after backward(), when there are "
                f"none left. Set its {setting} to 0, or use the ordinary step. Nothing was changed."
            )
        if stepper.check_mode is not None:
            stepper.check_mode(optimizer)
        if streams.is_capturing():
            capture.check(optimizer.param_groups, optimizer.state, optimizer.nonfinite)
        if stepper.average.is_on:  # now, while the other averages are all at the same step
            self._late = stepper.average.late(optimizer, lambda param: id(param) in self._members)

    def finish(self) -> None:
        """End an iteration, and step the parameters whose gradients no hook has seen."""
        stepped, used = set(self._stepped.values()), self._used
        self._stepped, self._used, self._late = {}, {}, {}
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
