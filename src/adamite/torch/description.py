"""`describe()` for tensors: what the next step would do, found without taking it."""

from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch import Tensor

from adamite import shortcuts
from adamite.engines import Engine, Request
from adamite.engines.description import Description, Member, layout_reasons, title_of
from adamite.formats.gradient import CODES
from adamite.frontend import state as shared_state
from adamite.rules import Rule
from adamite.torch import alike, groups, storage
from adamite.torch import state as states
from adamite.torch.compat import internals, tensor_fields, threads
from adamite.torch.compat.check_self_test import READER
from adamite.torch.distributed import shards
from adamite.torch.gradients import hooks
from adamite.torch.gradients.layout import ByteLayout
from adamite.torch.groups import Group, Place
from adamite.torch.planning import engine_selection, examine
from adamite.torch.planning.engine_selection import Preference, label
from adamite.torch.planning.layout_check import TensorLayout
from adamite.torch.protocol import Optimizer
from adamite.torch.stepper import Stepper
from adamite.torch.views import fits_storage, view_of


def describe(optimizer: Optimizer, rule: Rule, stepper: Stepper) -> Description:
    """It makes no state and changes nothing, and it reports a refusal where a step would raise."""
    groups.WHOLE_OPTIONS["engine"].check("engine", optimizer.engine)
    describer, binding = _Describer(optimizer, rule, stepper), stepper.plan.binding
    rows = zip(binding.active.places, binding.schedule.rows, strict=True) if binding else ()
    last = {number: row.layout for number, row in rows}
    param_groups = [{**optimizer.defaults, **group} for group in optimizer.param_groups]
    firsts = alike.first_alike(rule, param_groups)
    members, left_out, known = [], [], dict[Hashable, Member]()
    for param, where in groups.places(param_groups):
        name = _name(param_groups[where.group], where)
        if torch.nn.parameter.is_lazy(param):
            left_out.append((name, "its module is lazy, and has not run yet"))
        elif param.grad is None and not param.requires_grad:
            left_out.append((name, "it has no gradient, and requires none"))
        else:
            first, layout = firsts[where.group], last.get(where.number)
            key = first, id(layout), _look(param, optimizer.state.get(param, {}))
            try:
                if key not in known:
                    known[key] = describer.member(name, param, param_groups[first], layout)
                members.append(Member(name, *known[key][1:]))
            except (ValueError, TypeError) as error:
                left_out.append((name, f"step() will raise: {error}"))
    return Description.of(title_of(optimizer, rule), members, left_out)


def _look(param: Tensor, entry: Any) -> Hashable:
    """Sum up all that a parameter's description rests on. An unusual one is only like itself."""
    if not isinstance(entry, dict) or states.is_shared_count(entry.get("step")):
        return id(param)
    for x in (param, *alike.stored(param.grad), *entry.values()):
        if isinstance(x, Tensor) and not (internals.is_ordinary(x) and fits_storage(x)):
            return id(param)
    looks = alike.look_of_parameter(param), alike.look_of_gradient(param.grad)
    return looks, alike.look_of_state(entry), param.is_leaf and param.requires_grad


def _name(group: Group, where: Place) -> str:
    if len(names := group.get("param_names", ())) == len(group["params"]):
        return str(names[where.position])
    return f"group {where.group} parameter {where.position}"


class _Describer:
    def __init__(self, optimizer: Optimizer, rule: Rule, stepper: Stepper) -> None:
        self._rule, self._kinds, self._state = rule, stepper.plan.kinds, optimizer.state
        self._narrows = not stepper.narrower.paused
        guarded = optimizer.max_grad_norm is not None or optimizer.nonfinite != "propagate"
        self._preference = Preference(optimizer.engine, guarded)

    def member(self, name: str, param: Tensor, group: Group, last: TensorLayout | None) -> Member:
        """`last` is the layout of its place in the last step."""
        groups.settings(self._rule, group)
        request, asked = self._request(param, group, last), self._preference.engine
        layout = request.tensors["gradient"].layout
        form, weights = self._kinds[layout].format(request.format), request.tensors["weights"]
        if param.grad is None and last is not None and type(last) not in (TensorLayout, ByteLayout):
            engine, form, reasons = last.key.engine, last.key.format, ["its gradient was sparse"]
        elif layout == torch.strided:
            engine, reasons = _selection(asked, request)
            reasons += _slowdowns(engine, request, param)
        else:
            engine, reasons = self._kinds[layout].engine(asked, request), ["its gradient is sparse"]
        reasons += storage.options_of(self._rule, param, group)[1]
        is_wide = param.grad is not None and form.gradient != CODES
        left = is_wide and "a wider tensor stands in its .grad, until that is set to None"
        if group["grad_bits"] and (cause := hooks.obstacle(param) or left):
            reasons.append(f"its gradient is not kept in 8 bits, because {cause}")
        elements = weights.numel() * (1 + weights.is_complex())
        return Member(name, label(engine), str(weights.device), form, elements, reasons)

    def _request(self, param: Tensor, group: Group, last: TensorLayout | None) -> Request:
        """With no gradient at hand, it expects one like the last, or else like the weights."""
        weights = shards.local(param).detach()
        # Not `shards.local_gradient`, which may be a collective: one rank alone can describe.
        at_hand = param.grad is not None and shards.placement(param.grad) == shards.placement(param)
        grad = shards.local(param.grad) if at_hand and param.grad is not None else weights
        grad = examine.usable_gradient(param, grad, self._kinds)
        entry: Mapping[str, Any] = self._state.get(param, {})
        if shared_state.is_started(self._rule, entry):
            states.check(self._rule, param, entry)
        request = examine.request_of(self._rule, param, grad, entry, group, self._preference)
        if at_hand or weights.is_complex():
            return request
        if self._narrows and group["grad_bits"] and hooks.obstacle(param) is None:
            return request._replace(format=request.format.with_8_bit_gradient)
        if last is None or type(last) is ByteLayout:
            return request
        if (last.views[0].shape, last.key.format.weights) != (
            weights.shape,
            request.format.weights,
        ):
            return request
        _, shape, strides, itemsize = last.views[0]
        dtype = getattr(torch, last.key.format.gradient)
        grad = torch.empty_strided(
            shape, [x // itemsize for x in strides], dtype=dtype, device="meta"
        )
        form = storage.format_of(self._rule, param, grad, group)
        return request._replace(format=form, tensors={**request.tensors, "gradient": grad})


def _selection(asked: str, request: Request) -> tuple[type[Engine], list[str]]:
    """Choose the engine, and say why it is not one that "auto" prefers."""
    engine, passed_over, _ = engine_selection.select(asked, request)
    by_cause: dict[str, list[str]] = {}
    for other, cause in passed_over.items():
        by_cause.setdefault(cause, []).append(label(other))
    reasons = [f"{' and '.join(names)} can't serve {cause}" for cause, names in by_cause.items()]
    if asked != "auto" and (best := engine_selection.select("auto", request).engine) is not engine:
        reasons.append(f'engine="{asked}" was asked for, where "auto" would take {label(best)}')
    return engine, reasons


def _slowdowns(engine: type[Engine], request: Request, param: Tensor) -> list[str]:
    """List what keeps an engine that runs kernels from its full speed."""
    if not engine.compiled:
        return []
    operands = [x for key, x in request.tensors.items() if key not in request.format.per_block]
    reasons = layout_reasons([*map(view_of, operands)], states.order_of(param))
    if param.dim() > tensor_fields.MAX_AXES:
        reasons.append(f"with over {tensor_fields.MAX_AXES} axes, each step checks it in Python")
    on_threads = issubclass(engine, threads.TorchCpuEngine)
    return reasons + shortcuts.complaints([READER, *[threads.PARALLEL_FOR] * on_threads])
