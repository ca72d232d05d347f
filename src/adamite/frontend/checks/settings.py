"""Whether a set of options can be honoured together."""

from adamite import formats
from adamite.frontend import options
from adamite.rules.base import Rule, Settings, as_floats, has_eval_weights
from adamite.rules.options import Choice, Options


def checked_settings(rule: Rule, given: Options, numbers: bool = True) -> Settings:
    """Check all a rule's options but the rate, and those of storage, and give its settings.

    Without `numbers` no number is looked at, because that would wait for an accelerator.
    """
    for name, option in rule.all_options.items():
        if name != "lr" and (numbers or isinstance(option, Choice)):
            option.check(name, given[name])
    options.check(options.STORAGE, given)
    options.check(options.NOISE, given)
    _check_caution(rule, given, numbers)
    if numbers:
        check_together(rule, given, as_floats(rule.settings({**given, "lr": 0.0})))
    else:
        _codecs(rule, given)
    return rule.settings(given)


def check_together(rule: Rule, given: Options, s: Settings) -> None:
    """Raise ValueError for settings that are each allowed, but not by the rule or by its codecs."""
    rule.check(s)
    for codec in _codecs(rule, given):
        codec.check(s)


def _codecs(rule: Rule, given: Options) -> list[formats.Codec]:
    bits = given["state_bits"]
    return formats.state_codecs(rule, rule.slots_under(given), bits, "float32") if bits else []


def _check_caution(rule: Rule, given: Options, numbers: bool) -> None:
    for name in ("cautious", "cautious_decay"):
        if (
            given[name]
            and name not in rule.options
            and (rule.applies_decay or has_eval_weights(rule))
        ):
            raise ValueError(
                f"{name}=True can't be combined with {rule.name}, whose step holds more than its "
                "update, such as the weight decay. Leaving out a part of it would spoil the rule."
            )
    is_l2 = numbers and given["weight_decay"] and not given["decoupled_weight_decay"]
    if is_l2 and given["cautious_decay"] and "cautious_decay" not in rule.options:
        raise ValueError(
            "cautious_decay=True needs decoupled weight decay, since an L2 penalty is part of the "
            "gradient. Use AdamW, or decoupled_weight_decay=True."
        )
