"""Checks a user's rule when an optimizer is made, so that no mistake waits for the first step."""

import contextlib
import copy

from adamite import formats
from adamite.formats.rule_trace import TracedState, blamed_on, traced_settings
from adamite.frontend import options, state
from adamite.rules import Rule, Scalar, Slot
from adamite.rules.options import Flag, Option
from adamite.tracing import Scope, Tracer

_FOR_SUBCLASSES = {
    "options",
    "state",
    "ratio",
    "applies_decay",
    "update",
    "later_steps",
    "decay_rate",
    "check",
    "eval_weights",
    "ignores_denormals",
    "name",
}
_NOT_FOR_SUBCLASSES = {name for name in vars(Rule) if not name.startswith("_")} - _FOR_SUBCLASSES
# Options become keys of torch's groups, and attributes of the NumPy optimizer.
_TAKEN_OPTIONS = {
    *(*options.STORAGE, *options.NOISE, *options.GUARD, "engine", "capturable", "differentiable"),
    "grad_bits",
    *("params", "param_names", "rule", "rule_name", "format_version", "ema_version"),
    *("model", "ema_names"),
    *(
        "t",
        "step",
        "describe",
        "ema_weights",
        "state_dict",
        "load_state_dict",
        "grad_norm",
        "skipped_steps",
        "nonfinite_names",
    ),
}
_TAKEN_KEYS = {
    "weights",
    "gradient",
    "gradient_scales",
    formats.STEP_COUNT.name,
    *state.WEIGHT_ARRAYS,
    *state.AVERAGE_KEYS,
}


def accept_rule(rule: Rule) -> Rule:
    """A copy for one optimizer, which traces it afresh. Raises TypeError if it can't be used."""
    if not isinstance(rule, Rule):
        hint = f": pass {rule.__name__}()" if isinstance(rule, type) else f", not {rule!r}"
        raise TypeError(f"rule must be an instance of adamite.rules.Rule{hint}.")
    rule = copy.copy(rule)
    if problem := _wrong_kinds(rule) or _wrong_references(rule) or _clash(rule):
        raise TypeError(f"Can't use the rule {rule.name}: {problem}.")
    _check_eval_weights(rule)
    for flags, bits in [(False, 32), (True, 32), (False, 8), (False, 4)]:
        given = {slot.when: flags for slot in rule.slots if slot.when}
        with contextlib.suppress(ValueError):  # the codec does not suit the rule
            storage = {"state_bits": bits, "master_weights": False}
            formats.choose(rule, "float32", "float32", given | storage).program()
    return rule


def _check_eval_weights(rule: Rule) -> None:
    """Trace it, since it is later run on pieces of tensors, and at times when `lr` is unknown."""
    ops = Tracer()
    s, theta = traced_settings(ops, rule), ops.input("theta", "float32", Scope.ELEMENT)
    old = {x.name: ops.input(f"old.{x.name}", "float32", Scope.ELEMENT) for x in rule.slots}
    old |= {x.name: ops.input(f"old.{x.name}", "float64") for x in rule.scalars}
    del s.lr
    with blamed_on(rule):
        rule.eval_weights(ops, s, theta, TracedState(old))
        if any(node.operation == "reduce" for node in ops.graph().nodes.values()):
            raise TypeError("its eval_weights can't use ops.sum, ops.mean or ops.max")


def _wrong_kinds(rule: Rule) -> str | None:
    for name in sorted(_NOT_FOR_SUBCLASSES):
        if getattr(type(rule), name) is not vars(Rule)[name]:
            return f"every Rule has its own {name}, so give yours another name"
    if type(rule).update is Rule.update:
        return "it has no update method"
    if not isinstance(rule.options, dict) or not all(
        isinstance(option, Option) for option in rule.options.values()
    ):
        return "its options must be a dict of Amount, Betas, Flag and Choice objects"
    for name, option in rule.options.items():
        try:
            option.check(name, option.default)
        except (TypeError, ValueError):
            return f"{type(option).__name__} does not allow the default of its option {name}"
    if not all(isinstance(part, Slot | Scalar) for part in rule.state):
        return "its state must be a list of Slot and Scalar objects"
    return None


def _wrong_references(rule: Rule) -> str | None:
    lasting = [slot.name for slot in rule.slots if slot.when is None]
    for slot in rule.slots:
        if slot.when is not None and not isinstance(rule.options.get(slot.when), Flag):
            return f"{slot.name} is kept when {slot.when!r} is on, but it has no such Flag"
        if slot.starts_as not in (None, *lasting):
            return f"{slot.name} starts as {slot.starts_as!r}, which is not a slot that it keeps"
    if rule.ratio is not None and not {rule.ratio.m, rule.ratio.v} <= {*lasting}:
        return "its ratio must name two slots that it always keeps"
    if rule.ratio is not None and any(x.wide for x in rule.slots if x.name in rule.ratio[:2]):
        return "its ratio is there for 8-bit state, so it can't name a slot that is wide"
    return None


def _clash(rule: Rule) -> str | None:
    settings = ["l2", "decay", "sign", "seed"]  # which `Rule.settings` makes of the common options
    for name, option in rule.all_options.items():
        settings += option.numbers(name, option.default)
    _, *narrower = state.encodings(rule, state.narrowable(rule))
    of_codecs = {key for codecs in narrower for key in state.keys_of(codecs)}
    keys = [*_TAKEN_KEYS, *of_codecs, *(part.name for part in rule.state)]
    for names in ([*_TAKEN_OPTIONS, *rule.options], settings, keys):
        for name in names:
            if names.count(name) > 1:
                return f"the name {name!r} is taken, by adamite or by another part of the rule"
    if odd := [name for name in keys if not name.isidentifier()]:
        return f"the name {odd[0]!r} is not a Python identifier"
    return None
