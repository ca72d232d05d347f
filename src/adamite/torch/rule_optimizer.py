"""Torch's optimizer interface, for any rule."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim.optimizer import ParamsT

from adamite.engines.description import Description
from adamite.engines.tensor_kinds import all_plain
from adamite.frontend import checks, locks, options, spikes
from adamite.frontend.saved_guards import TakesSavedGuards
from adamite.rules import Rule
from adamite.rules.options import COMMON, Options
from adamite.torch import average, checkpoint, description, groups, stepper, storage
from adamite.torch.attributes import Readout, WholeOption, WrapperOptions
from adamite.torch.compat import callers, fsdp, internals
from adamite.torch.groups import Place
from adamite.torch.planning import capture
from adamite.torch.planning.plan import Plan
from adamite.torch.step_in_backward import StepInBackward


class RuleOptimizer(TakesSavedGuards, internals.QuickToStart):
    """An optimizer for a rule of your own, with the engines, formats and methods of `Adam`.

    Args:
        params: Parameters or groups, as for any of torch's optimizers.
        rule: An instance of a subclass of `adamite.rules.Rule`.
        model: The module that the parameters belong to, as for `Adam`.
        **given: The rule's own options, and these of `Adam`'s: `lr`, `weight_decay`,
            `decoupled_weight_decay`, `maximize`, `cautious`, `cautious_decay`,
            `capturable`, `differentiable`, `ema_decay`,
            `ema_bits`, `ema_debias`, `state_bits`, `grad_bits`, `master_weights`, `seed`,
            `max_grad_norm`, `nonfinite` and `engine`.

    Examples:
        >>> from adamite.rules import Rule
        >>> class Descent(Rule):
        ...     def update(self, ops, s, t, theta, g, state):
        ...         return s.lr * g, {}
        >>> theta = torch.tensor([5.0], requires_grad=True)
        >>> theta.square().sum().backward()
        >>> RuleOptimizer([theta], Descent(), lr=0.1).step()
        >>> theta.item()
        4.0
    """

    _rule: Rule
    _members: set[int] | None = None
    """While the constructor runs, the ids of the parameters so far."""
    _plan_type = Plan
    max_grad_norm: WholeOption[options.NormLimit] = WholeOption()
    nonfinite: WholeOption[options.Nonfinite] = WholeOption()
    engine: WholeOption[groups.EngineName] = WholeOption()

    def __init__(
        self, params: ParamsT, rule: Rule, *, model: Module | None = None, **given: Any
    ) -> None:
        self._rule = checks.accept_rule(rule)
        self._take_options(params, model, **given)

    def _take_options(self, params: ParamsT, model: Module | None = None, **given: Any) -> None:
        rule = self._rule
        self._set_up(params, options.with_defaults(groups.declared(rule), given, rule.name), model)

    def _set_up(self, params: ParamsT, given: Mapping[str, Any], model: Module | None) -> None:
        """Start the optimizer. `given` has a value for every option."""
        groups.checked(self._rule, given)
        COMMON["lr"].check("lr", given["lr"])
        options.check(groups.WHOLE_OPTIONS, given)
        self._members = set()
        # By name, because torch's Adam may be a base too, only so that `isinstance` says yes.
        torch.optim.Optimizer.__init__(self, params, dict(given))
        del self._members
        self._start()
        self._average.start(self, model)
        self._stepper.narrower.follow(self)
        self._watch_fsdp()

    def _watch_fsdp(self) -> None:
        if groups.whole_model_options(self):
            fsdp.learn_strategy(param for param, _ in groups.places(self.param_groups))

    def _start(self) -> None:
        self._lock = locks.new_lock()
        self._stepper = stepper.Stepper(self._rule, self._plan_type, self._lock)
        self._in_backward: StepInBackward | None = None
        self._guard, self._average = self._stepper.guard, self._stepper.average
        self._wrapper: WrapperOptions | None = None
        self._has_stepped = False

    def _follow_wrapper(self, search: bool = False) -> None:
        """Take the options set on Accelerate's wrapper. With `search`, look for a new wrapper."""
        wrapper = callers.accelerate_wrapper(self) if search else None
        if wrapper is not None and not (self._wrapper and self._wrapper.wrapper() is wrapper):
            self._wrapper = WrapperOptions(wrapper)
            for name in ("ema_weights", "ema_model"):  # it forwards only torch's methods
                vars(wrapper).setdefault(name, getattr(self, name))
        if self._wrapper is not None:
            self._wrapper.pass_to(self)

    def _extras(self) -> Options:
        """Give the options that torch's class lacks, at the values that make ours act alike."""
        return checkpoint.extras_of(type(self), self._rule)

    @Readout
    def grad_norm(self) -> Tensor | None:
        """The global norm of the last step's gradients before clipping, as a 0-d tensor.

        It is None unless `max_grad_norm` or `nonfinite` needed the norm.
        """
        norm = self._guard.grad_norm
        if norm is None or isinstance(norm, Tensor):
            return norm
        return torch.tensor(norm, dtype=torch.float64, device="cpu")

    @Readout
    def skipped_steps(self) -> int:
        """How many steps `nonfinite="skip"` has left out."""
        return int(self._guard.skipped_steps)

    @Readout
    def nonfinite_names(self) -> list[str]:
        """The parameters whose gradients stopped the last step, if any did.

        Where an accelerator took the decision, read this before the gradients are cleared.
        """
        return stepper.culprits(self) if self._guard.undecided else self._guard.nonfinite_names

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):
            now = self.param_groups[0] if hasattr(self, "_stepper") and self.param_groups else {}
            groups.adopt_whole_options(param_group, {**self.defaults, **now})
        if self._members is None:
            super().add_param_group(param_group)
        else:  # torch would go through all the earlier groups again for each one
            earlier, self.param_groups = self.param_groups, self.param_groups[:1]
            try:
                super().add_param_group(param_group)
            finally:
                self.param_groups = earlier
            if not self._members.isdisjoint(ids := [*map(id, param_group["params"])]):
                raise ValueError("some parameters appear in more than one parameter group")
            self._members.update(ids)
            earlier.append(param_group)
        try:
            self._check_group(len(self.param_groups) - 1)
        except Exception:
            self.param_groups.pop()
            raise
        # Here because some of torch's tools save the groups as they stand.
        param_group.update(checks.marks(self._rule))
        if param_group["grad_bits"] and hasattr(self, "_stepper"):
            self._stepper.narrower.follow(self)

    def _check_group(self, number: int) -> None:
        group = self.param_groups[number]
        checks.check_spelling(group, groups.declared(self._rule), self.defaults)
        served = groups.checked(self._rule, group).served
        groups.check_rates([group["lr"]])
        groups.check_whole_options([group], self)
        for position, param in enumerate(group["params"]):
            try:
                if param.requires_grad and (kind := (type(param), param.dtype)) not in served:
                    form = storage.format_of(self._rule, param, None, group)
                    if all_plain([param]) and not form.program().blocked:
                        served.add(kind)
            except TypeError as error:
                name = groups.name_of(self.param_groups, Place(number, position, 0))
                raise ValueError(f"Can't optimize {name}: {error}.") from None

    @internals.as_step
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one step. A step that is refused changes nothing.

        Args:
            closure: A function that computes the loss and its gradients. It is called first.

        Returns:
            What `closure` returned, or None.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with self._lock:
            self._stepper.swap.forbid("step")
            if self._wrapper is not None or not self._has_stepped:
                self._follow_wrapper(search=not self._has_stepped)
                self._has_stepped = True
            hooks = self._in_backward
            if hooks is None or not hooks.active:
                self._stepper.step(self)
            else:
                hooks.finish()
        return loss

    def step_in_backward(self) -> StepInBackward:
        """From now on, step each parameter as soon as its gradient is whole, and free the gradient.

        A full set of gradients then never exists, and the weights are those of the ordinary step.
        Keep the loop as it is: `step()` ends an iteration. The result's `remove()`, or the end of
        its `with` block, goes back to the ordinary step.

        Examples:
            >>> from adamite.torch import Adam
            >>> theta = torch.tensor([5.0], requires_grad=True)
            >>> opt = Adam([theta], lr=0.1)
            >>> with opt.step_in_backward():
            ...     theta.square().sum().backward()
            ...     print(theta.grad, round(theta.item(), 4))
            ...     opt.step()
            None 4.9
        """
        with self._lock:
            if self._in_backward is None or not self._in_backward.active:
                self._in_backward = StepInBackward(self, self._rule, self._stepper, self._lock)
            return self._in_backward

    def ema_weights(self) -> AbstractContextManager[None]:
        """Inside a `with` block, the parameters hold their average. Then they get their own back.

        Evaluate or save the model there. The optimizer can't step, save or load until it ends. The
        buffers of its `model` hold their average too, and what the block does to them is undone.

        Examples:
            >>> from adamite.torch import Adam
            >>> theta = torch.tensor([5.0], requires_grad=True)
            >>> theta.grad = torch.ones(1)
            >>> opt = Adam([theta], lr=0.1, ema_decay=0.5)
            >>> for _ in range(2):
            ...     opt.step()
            >>> with opt.ema_weights():
            ...     print(round(theta.item(), 4))  # (4.9 + 2 × 4.8) / 3
            4.8333
        """
        return self._stepper.swap.block(partial(average.exchange, self._average, self))

    def ema_model(self, into: Module | None = None) -> Module:
        """Give a second module that holds the average, and stays current through steps and loads.

        It is a copy of the optimizer's `model`, made at the first call, in eval mode and with no
        gradients. Its parameters are the average's own memory wherever their dtypes agree.

        Args:
            into: A module built as `model` was, to use in place of a copy. A model that is sharded
                with `fully_shard` needs one, sharded in the same way. It keeps its own memory.

        Examples:
            >>> from adamite.torch import Adam
            >>> model = torch.nn.Linear(1, 1, bias=False)
            >>> model.weight.data.fill_(5.0).item()
            5.0
            >>> opt = Adam(model.parameters(), lr=0.1, ema_decay=0.5, model=model)
            >>> teacher, model.weight.grad = opt.ema_model(), torch.ones(1, 1)
            >>> for _ in range(2):
            ...     opt.step()
            >>> round(teacher.weight.item(), 4)
            4.8333
        """
        with self._lock:
            return average.teacher_of(self._average, self, into)

    def attach_model(self, model: Module) -> None:
        """Do what `model=model` does, for an optimizer that other code has made."""
        with self._lock:
            self._stepper.swap.forbid("attach a model")
            self._average.attach(self, model)

    def describe(self) -> Description:
        """Tell each batch of tensors' engine, format and bytes, and why it has no faster engine.

        It tells what the next step would do, so it works before the first. It changes nothing.

        Examples:
            >>> from adamite.torch import Adam
            >>> Adam(torch.nn.Linear(8, 4).named_parameters(), state_bits=8).describe()
            Adam: 2 parameters in 1 batch, with 104 bytes of state
            <BLANKLINE>
            Batch 1: weight, bias
              engine    numba, on cpu
              format    float32 weights, 8-bit state (moments, step, ratio_bound)
              elements  36
              bytes     144 of weights, 144 of gradients, 104 of state
        """
        with self._lock:
            return description.describe(self, self._rule, self._stepper)

    def state_dict(self) -> dict[str, Any]:
        """Give the state and the groups' options, in torch's layout, for `torch.save`.

        As in torch, the moments are not copies, so save or copy the result before the next step.
        """
        with self._lock:
            self._stepper.swap.forbid("save the optimizer")
            self._follow_wrapper()
            if distributed := callers.is_distributed_state_dict():
                self._average.begin(self, lambda param: param.requires_grad)
                checkpoint.start_missing(self._rule, self)
            if groups.any_average(self.param_groups):
                self._average.take_in(self)
            saved = super(RuleOptimizer, checkpoint.without_strays(self)).state_dict()
            saved = average.added(self._average, self, saved, distributed)
            if self.max_grad_norm == spikes.AUTO:
                saved["param_groups"][0][spikes.KEY] = [*self._guard.statistics]
            return checkpoint.written(self._rule, saved, self, self._extras())

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Go on from a checkpoint of the same rule.

        The state is copied, and converted to this optimizer's `state_bits` and `master_weights`.
        The saved `max_grad_norm` and `nonfinite` are taken unless you have set your own. A load
        that fails or is interrupted leaves the old state or the new, whole.

        Args:
            state_dict: What adamite's, torch's, Apex's, DeepSpeed's or bitsandbytes' class saved.
        """
        self._stepper.swap.forbid("load")
        self._follow_wrapper(search=True)  # a new wrapper loads the optimizer's own state
        with self._lock, internals.last_load_hook(self, RuleOptimizer._read_checkpoint):
            super().load_state_dict(state_dict)  # which ends in one call of __setstate__
            self._stepper.narrower.follow(self)
        self._watch_fsdp()

    def _read_checkpoint(self, saved: dict[str, Any]) -> dict[str, Any]:
        guards = self._guards_to_take(checkpoint.saved_guards(self._rule, saved))
        loaded = checkpoint.read(self._rule, saved, self, guards)
        first = loaded["param_groups"][0]
        first[spikes.KEY] = spikes.restored(first.get(spikes.KEY, (0, 0, 0)))
        capture.prepare(self._rule, self, loaded["param_groups"], self._guard)
        self._unset_guards = {**self._unset_guards, **guards}
        return loaded

    def __getstate__(self) -> dict[str, Any]:
        self._stepper.swap.forbid("save the optimizer")
        kept: dict[str, Any] = {"_rule": self._rule} if "_rule" in vars(self) else {}
        with self._lock:
            kept |= self._average.pickled(self)
        if self.max_grad_norm == spikes.AUTO:
            kept[spikes.KEY] = [*self._guard.statistics]
        if callers.is_torch_save():
            kept["state"] = defaultdict(dict, checkpoint.portable(self._rule, self.state))
        return {**super().__getstate__(), **kept, "skipped_steps": int(self._guard.skipped_steps)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Take the groups and the state from `load_state_dict`, or everything from a pickle."""
        for group in state.get("param_groups", ()):
            checks.check_version(group.get("format_version", checks.VERSION))
        if hasattr(self, "_guard") and state.keys() == {"state", "param_groups"}:
            norms = state["param_groups"][0].pop(spikes.KEY, spikes.Statistics())
            checkpoint.refill(self, state, self._average.loading(state["state"]))
            self._guard.statistics = norms
            return
        if "_rule" in state:
            self._rule = state["_rule"]
        if not hasattr(self, "_guard"):
            self._start()
        state = checkpoint.upgraded(self._rule, state)
        self._guard.skipped_steps = state.pop("skipped_steps", 0)
        self._guard.statistics = spikes.Statistics(*state.pop(spikes.KEY, ()))
        self._average.unpickle(state)
        torch.optim.Optimizer.__setstate__(self, state)
        self._stepper.narrower.follow(self)
