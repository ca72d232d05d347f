"""What must hold before a step is captured in a CUDA graph, whose replays run no Python."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from adamite.torch import groups
from adamite.torch.groups import Group
from adamite.torch.planning import engine_selection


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
