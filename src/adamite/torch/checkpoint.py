"""Reads checkpoints of any format, and writes torch's plain one."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from adamite import checks, formats, options
from adamite import state as shared_state
from adamite.rules import Rule
from adamite.torch import groups
from adamite.torch import state as states
from adamite.torch.distributed import shards
from adamite.torch.groups import Group, Place
from adamite.torch.protocol import Optimizer

# An option that is added to a rule is exported only at its default until it is listed here.
_TORCH_HAS = {*options.COMMON, "betas", "eps", "amsgrad"}


def read(rule: Rule, saved: Mapping[str, Any], optimizer: Optimizer) -> dict[str, Any]:
    """A state dict for torch's loader: checked, and copied into the optimizer's own formats.

    The state is keyed by the parameters themselves. The loader then takes it as it is, where under
    their numbers it would cast it to the weights' dtype.
    """
    if missing := [part for part in ("state", "param_groups") if part not in saved]:
        raise ValueError(f"The state dict has no {missing[0]!r}. Nothing was changed.")
    param_groups = optimizer.param_groups
    sizes = [[len(g["params"]) for g in side] for side in (saved["param_groups"], param_groups)]
    if sizes[0] != sizes[1]:
        raise ValueError(
            f"The state dict has parameter groups of the sizes {sizes[0]}, and this optimizer's "
            f"are {sizes[1]}. Nothing was changed."
        )
    merged = [
        _merged(rule, optimizer.defaults, ours, theirs)
        for ours, theirs in zip(param_groups, saved["param_groups"], strict=True)
    ]
    state: dict[Any, Any] = {}
    unclaimed = dict(saved["state"])
    for param, where in groups.places(param_groups):
        key = saved["param_groups"][where.group]["params"][where.position]
        if key not in unclaimed:
            continue
        try:
            state[param] = _copied(rule, param, unclaimed.pop(key), merged[where.group], where)
        except (ValueError, TypeError) as error:
            raise ValueError(
                f"The saved state of {groups.name_of(param_groups, where)} does not fit: {error}. "
                "Nothing was changed."
            ) from None
    return {"state": state | unclaimed, "param_groups": merged}


def _merged(rule: Rule, defaults: Group, ours: Group, theirs: Group) -> dict[str, Any]:
    """A saved group, completed from ours."""
    if "format_version" in theirs:  # or else it is one of torch's, which have no marks
        checks.check_marks(rule, theirs)
    ours = {**defaults, **ours}
    group = {key: ours[key] for key in defaults} | dict(theirs)
    group |= {key: ours[key] for key in options.STORAGE}
    groups.check(rule, group)
    groups.check_rates([group["lr"]])
    return group


def _copied(rule: Rule, param: Tensor, saved: Mapping[str, Any], group: Group, where: Place) -> Any:
    if not isinstance(saved, Mapping):
        raise TypeError("it is not a dict")
    # A lazy module's parameter has no shape yet, so its state is checked at the first step.
    ours = () if torch.nn.parameter.is_lazy(param) else shared_state.known_keys(rule)
    others = {
        key: value.detach().to(param.device, copy=True)
        if isinstance(value, Tensor)
        else copy.deepcopy(value)
        for key, value in saved.items()
        if key not in ours
    }
    if not ours or not shared_state.is_started(rule, saved):
        return others
    saved = {k: shards.as_words(v) if _is_bytes(rule, k, v) else v for k, v in saved.items()}
    for key in shared_state.WEIGHT_ARRAYS:
        if isinstance(saved.get(key), Tensor) and saved[key].is_floating_point():
            del saved[key]  # it has been through torch's loader, whose cast spoilt it
    states.check(rule, param, saved, values=True)
    form = groups.format_of(rule, param, None, group, shared_state.stored_slots(rule, saved))
    # Where t belongs on an accelerator, a CUDA graph captured next could not move it there.
    device = param.device if group["capturable"] else states.CPU
    stream = states.stream_of(param, group, where)
    return states.conformed(param, saved, form, group, stream, device, copy=True) | others


def _has_dtype(rule: Rule, key: str, value: Any, dtype: torch.dtype) -> bool:
    is_ours = key in shared_state.known_keys(rule) and isinstance(value, Tensor)
    return is_ours and value.dtype == dtype


def _is_bytes(rule: Rule, key: str, value: Any) -> bool:
    return _has_dtype(rule, key, value, torch.uint8) and value.shape[-1:] == (2,)


def sendable(rule: Rule, saved: Mapping[str, Any]) -> dict[str, Any]:
    """Our `state_dict()` in dtypes that collectives take. It shares the state's memory."""
    state = {
        name: {
            key: shards.as_bytes(value) if _has_dtype(rule, key, value, torch.int16) else value
            for key, value in entry.items()
        }
        for name, entry in saved["state"].items()
    }
    return {**saved, "state": state}


def plain(rule: Rule, saved: Mapping[str, Any], param_groups: Sequence[Group]) -> dict[str, Any]:
    """Our `state_dict()` as torch's own class would have written it."""
    unknown = {name: x.default for name, x in rule.all_options.items() if name not in _TORCH_HAS}
    for group in param_groups:
        for name, default in unknown.items():
            if group[name] != default:
                raise ValueError(
                    f"torch has no {name}={group[name]!r}. Set it to {default!r} in every "
                    "group first."
                )
    state, known = dict(saved["state"]), shared_state.known_keys(rule)
    for param, where in groups.places(param_groups):
        key = saved["param_groups"][where.group]["params"][where.position]
        old = saved["state"].get(key, {})
        if not shared_state.is_started(rule, old):
            continue
        bits = 32 if param.dtype == torch.float16 else None  # float16 can't hold v
        group = {**param_groups[where.group], "state_bits": bits, "master_weights": False}
        name = groups.real_name(param.dtype)
        form = formats.choose(rule, name, name, group, shared_state.stored_slots(rule, old))
        new = states.conformed(param, old, form, group, 0, states.CPU, copy=True)
        if new["step"] < 2**24:  # torch keeps t in float32, which is exact so far
            new["step"] = new["step"].float()
        state[key] = new | {k: v for k, v in old.items() if k not in known}
    ours = {*unknown, *options.STORAGE, *options.NOISE, *checks.marks(rule)}
    exported = [
        {k: x for k, x in group.items() if k not in ours} for group in saved["param_groups"]
    ]
    return {**saved, "state": state, "param_groups": exported}
