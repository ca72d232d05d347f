"""Reads other libraries' checkpoints in torch's terms. What is not recognised is refused."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from adamite.frontend import state as shared_state
from adamite.rules import Rule
from adamite.rules.base import Ratio
from adamite.torch import groups
from adamite.torch.compat import internals
from adamite.torch.distributed import shards
from adamite.torch.groups import Group

_BNB_WRAPPER = "__bnb_optimizer_quant_state__"
_BNB_ARRAYS = ("state", "qmap", "absmax", "max", "new_max")
_BNB_KEYS = {"step", _BNB_WRAPPER, *(name + number for name in _BNB_ARRAYS for number in "12")}
_BNB_BLOCKS = (256, 2048)  # elements that share a scale, since version 0.44 and before it


class Source(NamedTuple):
    """An optimizer whose checkpoints can be recognised."""

    name: str
    rules: Collection[str]
    """The names of the rules that can go on from it."""
    signature: Collection[str]
    """The keys, of a group or of its state, that tell it from the sources after it."""
    own_keys: Collection[str] = ()
    """The keys of its groups that are not options here, and that reading uses up."""
    implied: Mapping[str, Any] = {}
    """The options that its step has, though its groups do not say so."""


_DECOUPLED = {"decoupled_weight_decay": True}
_BITSANDBYTES = Source(
    "bitsandbytes' Adam", ["Adam"], ["betas", "state1"], ["alpha", "t_alpha", "t_beta3"], _DECOUPLED
)
_APEX = Source(
    "Apex's or DeepSpeed's Adam",
    ["Adam"],
    ["betas", "bias_correction"],
    ["bias_correction", "step"],
)
_SCHEDULE_FREE = Source(
    "schedulefree's AdamW",
    ["AdamWScheduleFree"],
    ["betas", "weight_lr_power", "warmup_steps", "train_mode"],
    ["k", "weight_sum", "lr_max", "scheduled_lr"],
)
_SOURCES = (
    # These have no rule here. They are listed only so that a refusal can name them.
    Source("Muon", [], ["ns_steps"]),
    Source("SGD", [], ["nesterov", "dampening"]),
    Source("RMSprop", [], ["centered", "alpha"]),
    Source("Adagrad", [], ["lr_decay", "initial_accumulator_value"]),
    Source("Adafactor", [], ["beta2_decay"]),
    Source("Adadelta", [], ["rho", "acc_delta"]),
    Source("Rprop", [], ["etas"]),
    Source("ASGD", [], ["lambd", "t0"]),
    Source("LBFGS", [], ["history_size", "max_eval"]),
    Source("Apex's or timm's LAMB or NovoGrad", [], ["grad_averaging"]),
    Source("DeepSpeed's LAMB", [], ["max_coeff"]),
    Source("bitsandbytes' LAMB or LARS", [], ["unorm_vec"]),
    _SCHEDULE_FREE,
    _BITSANDBYTES,
    _BITSANDBYTES._replace(signature=["betas", "t_beta3"]),  # before its first step
    _APEX,
    Source(
        "Hugging Face's AdamW",
        ["Adam"],
        ["betas", "correct_bias"],
        ["correct_bias"],
        {**_DECOUPLED, "eps_mode": "keras"},
    ),
    Source("NAdam", ["NAdam"], ["betas", "momentum_decay"]),
    Source("Adam", ["Adam"], ["betas", "amsgrad"]),
    Source("Adamax", ["Adamax"], ["betas", "exp_inf"]),
    Source("RAdam", ["RAdam"], ["betas", "foreach", "decoupled_weight_decay"]),
    Source("Adamax or RAdam", ["Adamax", "RAdam"], ["betas", "foreach", "weight_decay"]),
    Source("SparseAdam", ["Adam"], ["betas", "maximize"]),
    Source("Adadelta", [], ["rho"]),  # before its first step
)
_KNOWN_RULES = {rule for source in _SOURCES for rule in source.rules}
_TORCH_KEYS = {"params", "param_names", "foreach", "fused"}
_SCHEDULER_KEYS = {"initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum", "swa_lr"}


def read_group(
    rule: Rule, saved: Group, entries: Mapping[Any, Any], ours: Group
) -> tuple[dict[str, Any], dict[Any, Any]]:
    """Give a saved group's options, and its parameters' `entries` with their true step counts.

    Raises ValueError unless it is of an optimizer that the rule can go on from. `ours` is the
    group that it is loaded into.
    """
    held = {key for entry in entries.values() if isinstance(entry, Mapping) for key in entry}
    if _BNB_WRAPPER in held:
        held = {key for entry in entries.values() for key in _unwrapped(entry)}
    source = _source(rule, saved.keys() | held)
    if not _is_torchs(saved):
        understood = {*ours, *groups.declared(rule), *source.own_keys, *_TORCH_KEYS}
        understood -= groups.WHOLE_OPTIONS.keys()  # which a load takes only from adamite's
        # Text, such as a group's name, is a label. A number may be a part of another algorithm.
        unknown = {key for key, x in saved.items() if not isinstance(x, str)} - understood
        known_state = _BNB_KEYS if "state1" in held else shared_state.known_keys(rule)
        if unknown := (unknown - _SCHEDULER_KEYS) | (held - known_state):
            raise ValueError(
                f"The checkpoint is like one of {source.name}, but it also has {_listed(unknown)}, "
                "so it may be of another algorithm. If those keys are your own, delete them from "
                "it. Nothing was changed."
            )
    for key in ("bias_correction", "correct_bias"):
        if key in source.own_keys and not saved[key]:
            raise ValueError(
                f"The checkpoint has {key}=False, and {rule.name} always corrects the bias. Set it "
                "to True in the saved groups to go on all the same. Nothing was changed."
            )
    options = {**source.implied, **{k: x for k, x in saved.items() if k not in source.own_keys}}
    if source is _SCHEDULE_FREE:  # which keeps for a group what we keep for each parameter
        shared = {"step": saved["k"], **{key: saved[key] for key in ("weight_sum", "lr_max")}}
        return options, {key: {**x, **shared} if x else x for key, x in entries.items()}
    if source is not _APEX:
        return options, dict(entries)
    decay_is_known = "decoupled_weight_decay" in saved or ours["decoupled_weight_decay"]
    if saved.get("weight_decay") and not decay_is_known:
        raise ValueError(
            f"The checkpoint is of {source.name}, and does not say how it decayed the weights. By "
            "default that is as AdamW does, so load it into AdamW. If it had adam_w_mode=False, "
            "set decoupled_weight_decay to False in the saved groups. Nothing was changed."
        )
    return options, _with_counts(entries, saved.get("step"))


def _source(rule: Rule, keys: Collection[str]) -> Source:
    source = next((x for x in _SOURCES if all(key in keys for key in x.signature)), None)
    if rule.name not in _KNOWN_RULES and not (source and source.rules):
        return Source(rule.name, [rule.name], [])  # a user's rule, which only its keys can match
    if source is None:
        raise ValueError(
            f"The checkpoint is of an optimizer that adamite does not know, with {_listed(keys)}. "
            f"If you know that it computes {rule.name}, put this optimizer's saved param_groups in "
            "the place of its own. Nothing was changed."
        )
    if rule.name in _KNOWN_RULES and rule.name not in source.rules:
        raise ValueError(
            f"The checkpoint is of {source.name}, and this optimizer is {rule.name}. To change "
            "optimizers, load only the model's weights. Nothing was changed."
        )
    return source


def _is_torchs(saved: Group) -> bool:
    """Whether one of torch's own classes saved a group, so that any other key is the user's."""
    is_sparse_adam = "maximize" in saved and "weight_decay" not in saved
    return is_sparse_adam or {"differentiable", "foreach"} <= saved.keys()


def _listed(keys: Collection[Any]) -> str:
    return ", ".join(sorted(map(str, keys)))


def _unwrapped(entry: Any) -> dict[str, Any]:
    return {**entry, **entry.get(_BNB_WRAPPER, {})} if isinstance(entry, Mapping) else {}


def _with_counts(entries: Mapping[Any, Any], start: Any) -> dict[Any, Any]:
    """Give each parameter the step count that Apex or DeepSpeed used for it.

    Apex counts for the whole group, in `start`. DeepSpeed's FusedAdam starts every parameter from
    that count, and then adds each step only to the last one that had a gradient. Under ZeRO stage
    3 it steps one parameter at a time, and so leaves no count behind.
    """
    started = {key: entry for key, entry in entries.items() if _unwrapped(entry)}
    if start is None:
        return dict(entries)
    counts: Sequence[int] = [int(entry.get("step", start)) for entry in started.values()]
    if int(start) not in counts:
        return dict(entries)
    total = int(start) + sum(count - int(start) for count in counts)
    return {**entries, **{key: {**entry, "step": total} for key, entry in started.items()}}


def read_entry(rule: Rule, param: Tensor, saved: Mapping[str, Any], group: Group) -> dict[str, Any]:
    """Give one parameter's state. Raises ValueError for what the rule could not go on from."""
    saved = _unwrapped(saved)
    if "state1" in saved and rule.ratio is not None and rule.ratio.squared:
        saved = _from_bitsandbytes(rule, rule.ratio, param, saved, group)
    arrays = [key for key, x in saved.items() if isinstance(x, Tensor) and x.dim()]
    if arrays and not shared_state.is_started(rule, saved):
        raise ValueError(f"it holds {', '.join(arrays)}, and none of {rule.name}'s state")
    for slot in rule.slots:
        if slot.name in arrays:
            _check_class(slot.name, shards.local(saved[slot.name]), shards.local(param))
        elif arrays and slot.when and group[slot.when]:
            raise ValueError(
                f"it was saved with {slot.when}=True, and lacks {slot.name}. A distributed "
                f"checkpoint reads that only into an optimizer that has {slot.when}=True"
            )
    return saved


def _check_class(key: str, values: Tensor, weights: Tensor) -> None:
    if internals.dispatches(values) and type(values) is not type(weights):
        raise ValueError(
            f"{key} is a {type(values).__name__} of {type(values).__module__}, which adamite "
            "can't read. Replace it by a plain tensor, such as its dequantize()"
        )


def _from_bitsandbytes(
    rule: Rule, ratio: Ratio, param: Tensor, saved: Mapping[str, Any], group: Group
) -> dict[str, Any]:
    if "state2" not in saved or saved["state1"].numel() != param.numel():
        raise ValueError("it is bitsandbytes' state, but not the two moments of this parameter")
    if not saved["state1"].is_contiguous():
        raise ValueError(
            "it is bitsandbytes' state for weights that are not contiguous, as with channels_last. "
            "The order of its elements then depends on that library's version and on the device"
        )
    m, v = _dequantized(saved, 1), _dequantized(saved, 2)
    if saved["state2"].dtype == torch.uint8:
        # Beside a large neighbour v is rounded to 0 sooner than m is. It is raised to the least
        # that could have gone with m, or the next step would divide by ε alone.
        defaults = {name: option.default for name, option in rule.all_options.items()}
        limit = ratio.limit(rule.settings(defaults | {"betas": group["betas"]}))
        v = v.where(v > 0, (m / (limit if limit < math.inf else 1.0)).square())
    return {"step": saved.get("step"), ratio.m: m, ratio.v: v}


def _dequantized(saved: Mapping[str, Any], number: int) -> Tensor:
    """Each byte is a place in a table of values, which are scaled for a block or for the tensor."""
    codes: Tensor = saved[f"state{number}"]
    if codes.dtype != torch.uint8:
        return codes
    table, scales = saved.get(f"qmap{number}"), saved.get(f"absmax{number}")
    scales = saved.get(f"max{number}") if scales is None else scales
    count = codes.numel()
    for block in (*_BNB_BLOCKS, count):
        if table is not None and scales is not None and -(-count // block) == scales.numel():
            values: Tensor = table.to(codes.device).float()[codes.flatten().int()]
            values *= scales.float().repeat_interleave(block)[:count]
            return values.view(codes.shape)
    raise ValueError(f"bitsandbytes' state{number} lacks its qmap, or its absmax has an odd size")
