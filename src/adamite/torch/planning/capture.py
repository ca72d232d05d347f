"""What must hold before a step is captured in a CUDA graph, whose replays run no Python."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from adamite.engines import Request
from adamite.frontend import spikes
from adamite.rules import Rule
from adamite.torch import groups, storage
from adamite.torch.gradient_guard import GradientGuard
from adamite.torch.groups import Group
from adamite.torch.planning import engine_selection, engine_trial
from adamite.torch.protocol import Optimizer


def prepare(
    rule: Rule, optimizer: Optimizer, loaded: Sequence[Group], guard: GradientGuard
) -> None:
    """Do at a load what a first step would, and a capture that comes next could not.

    `loaded` has the groups' options as they will be after the load.
    """
    requests = {}
    for group, ours in zip(loaded, optimizer.param_groups, strict=True):
        for param in filter(engine_selection.on_gpu, ours["params"] if group["capturable"] else ()):
            guard.count_on(param.device)  # or every replay would start the count afresh
            if group["max_grad_norm"] == spikes.AUTO:
                guard.keep_norms_on(param.device)
            with contextlib.suppress(TypeError):  # it is frozen, or a step will refuse it
                form = storage.format_of(rule, param, param.grad, group)
                requests[form, param.device] = vars(rule.settings(group))
    # Which engine a step takes depends on gradients and settings that may be yet to come.
    for (form, device), settings in requests.items():
        for engine in engine_selection.on_trial(optimizer.engine):
            engine_trial.fault(engine, Request(form, device, settings=settings))


def check(param_groups: Sequence[Group], state: Mapping[Tensor, Any], nonfinite: str) -> None:
    """Raise RuntimeError where a replay would not be a step."""
    if cause := _obstacle(param_groups, state, nonfinite):
        raise RuntimeError(f"Can't capture step() in a CUDA graph: {cause}. Nothing was changed.")


def _obstacle(
    param_groups: Sequence[Group], state: Mapping[Tensor, Any], nonfinite: str
) -> str | None:
    if not all(group["capturable"] for group in param_groups):
        return "param_groups' capturable is False; pass capturable=True"
    if nonfinite == "raise":
        return 'nonfinite="raise" has to wait for the device; use "skip"'
    params = (param for group in param_groups for param in group["params"])
    trained = (param for param in params if param.requires_grad or param.grad is not None)
    gpus = sorted({str(param.device) for param in trained if engine_selection.on_gpu(param)})
    if len(gpus) > 1:
        return (
            f"a graph replays on one device, and the parameters are on {' and '.join(gpus)}; give "
            "each device an optimizer and a graph of its own"
        )
    for param, where in groups.places(param_groups):
        if param.grad is None:
            continue
        name, step = groups.name_of(param_groups, where), state.get(param, {}).get("step")
        if not engine_selection.on_gpu(param):
            return f"{name} is on {param.device}; give it an optimizer of its own"
        if not isinstance(step, Tensor) or step.device != param.device:
            return (
                f"every replay would start the state of {name} afresh; take one step, or load a "
                "checkpoint, before capturing"
            )
    return None
