"""Checks a user's rule when an optimizer is made, so that no mistake waits for the first step."""

import copy

from adamite import formats, options, state
from adamite.options import Flag, Option
from adamite.rules import Rule, Scalar, Slot

# Options become attributes of the NumPy optimizer, and keys of torch's groups.
_ATTRIBUTES = "params", "rule", "engine", "t", "step", "grad_norm", "capturable", "differentiable"
_TAKEN_OPTIONS = {*options.STORAGE, *options.NOISE, *options.GUARD, *_ATTRIBUTES}
_TAKEN_KEYS = {"weights", "gradient", formats.STEP.name, *state.WEIGHT_ARRAYS, *formats.CODEC_KEYS}


def accept(rule: Rule) -> Rule:
    """A copy for one optimizer, which traces it afresh. Raises TypeError if it can't be used."""
    if not isinstance(rule, Rule):
        hint = f": pass {rule.__name__}()" if isinstance(rule, type) else f", not {rule!r}"
        raise TypeError(f"rule must be an instance of adamite.rules.Rule{hint}.")
    rule = copy.copy(rule)
    if problem := _wrong_kinds(rule) or _wrong_names(rule):
        raise TypeError(f"Can't use the rule {rule.name}: {problem}.")
    for flags in (False, True):
        given = {slot.when: flags for slot in rule.slots if slot.when}
        plain = {**given, "state_bits": None, "master_weights": False}
        formats.choose(rule, "float32", "float32", plain).program()
    return rule


def _wrong_kinds(rule: Rule) -> str | None:
    if not isinstance(rule.options, dict) or not all(
        isinstance(option, Option) for option in rule.options.values()
    ):
        return "its options must be a dict of Amount, Betas, Flag and Choice objects"
    if not all(isinstance(part, Slot | Scalar) for part in rule.state):
        return "its state must be a list of Slot and Scalar objects"
    return None


def _wrong_names(rule: Rule) -> str | None:
    settings = ["l2", "decay", "sign"]
    for name, option in rule.all_options.items():
        settings += option.numbers(name, option.default)
    keys = [*_TAKEN_KEYS, *(part.name for part in rule.state)]
    for names in ([*_TAKEN_OPTIONS, *rule.options], settings, keys):
        for name in names:
            if names.count(name) > 1:
                return f"the name {name!r} is taken"
    if odd := [name for name in keys if not name.isidentifier()]:
        return f"the name {odd[0]!r} is not a Python identifier"
    lasting = [slot.name for slot in rule.slots if slot.when is None]
    for slot in rule.slots:
        if slot.when is not None and not isinstance(rule.options.get(slot.when), Flag):
            return f"{slot.name} is kept when {slot.when!r} is on, but it has no such Flag"
        if slot.starts_as not in (None, *lasting):
            return f"{slot.name} starts as {slot.starts_as!r}, which is not a slot that it keeps"
    if rule.ratio is not None and not {rule.ratio.m, rule.ratio.v} <= {*lasting}:
        return "its ratio must name two slots that it always keeps"
    return None
