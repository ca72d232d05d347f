"""Formats: a rule, and the codecs that store its weights and its state."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from types import SimpleNamespace
from typing import TypeAlias

from adamite import options
from adamite.formats.codec import FLOATS, ITEMSIZE, Codec, Plain
from adamite.formats.halves import Master, Rounded
from adamite.formats.packed import Packed
from adamite.formats.program import Program
from adamite.options import Options
from adamite.rules.base import Rule, Scalar, Settings, Slot

__all__ = ["FLOATS", "ITEMSIZE", "STATE_CODECS", "VERSION", "Codec", "Format", "Program", "choose"]

VERSION = 1
"""Of the stored formats and the checkpoints that hold them."""

STEP = Scalar("step", low=0.0)
"""t, which every rule has."""

_Codecs: TypeAlias = Callable[[Rule, Sequence[Slot]], list[Codec]]
STATE_CODECS: Mapping[int, _Codecs] = {
    64: lambda rule, slots: [Plain(slot.name, "float64") for slot in slots],
    32: lambda rule, slots: [Plain(slot.name, "float32") for slot in slots],
    # Even beside float16 weights: float16 would flush a squared gradient to zero.
    16: lambda rule, slots: [Rounded(slot.name, "bfloat16") for slot in slots],
    8: lambda rule, slots: [Packed(rule, slots)],
}
"""By `state_bits`. Each raises ValueError for slots that it can't store."""
CODEC_KEYS = (*Packed.arrays, *(scalar.name for scalar in Packed.scalars))
"""The keys that codecs add to a parameter's state, which a rule therefore can't use."""


class Format:
    """Everything that a kernel is specialised for. Dtypes go by name, and are real."""

    def __init__(
        self, rule: Rule, weights: str, gradient: str, codecs: Sequence[Codec], master: bool
    ) -> None:
        self.rule, self.weights, self.gradient = rule, weights, gradient
        self.compute = "float64" if weights == "float64" else "float32"
        self.weight_codec = weight_codec(weights, master)
        self.state_codecs = codecs
        every = [*codecs, self.weight_codec]
        self.narrow = any(codec.narrow for codec in every)
        self.arrays = {k: v for codec in every for k, v in codec.arrays.items() if k != "weights"}
        """The dtype of each array of state."""
        self.operands = {"gradient": gradient, "weights": weights, **self.arrays}
        """The dtype of each array that a step reads. It writes all but the first."""
        self.scalars = {x.name: x for x in scalars_of(rule, codecs)}
        self._programs: dict[bool, Program] = {}

    def program(self, l2: bool = True) -> Program:
        if l2 not in self._programs:
            codecs = [self.weight_codec, *self.state_codecs]
            self._programs[l2] = Program(
                self.rule, codecs, self.operands, tuple(self.scalars), self.compute, l2
            )
        return self._programs[l2]


def weight_codec(dtype: str, master: bool) -> Codec:
    if ITEMSIZE[dtype] > 2:
        return Plain("weights", dtype)
    return Master(dtype) if master else Rounded("weights", dtype)


def scalars_of(rule: Rule, codecs: Sequence[Codec]) -> list[Scalar]:
    return [STEP, *rule.scalars, *(scalar for codec in codecs for scalar in codec.scalars)]


def choose(
    rule: Rule, weights: str, gradient: str, given: Options, saved: Collection[str] = ()
) -> Format:
    """The format that the options call for.

    A slot whose flag is off is kept if it is in `saved` and the codecs can store it, as torch
    keeps AMSGrad's maximum.
    """
    bits = given["state_bits"] or 8 * ITEMSIZE[weights]
    storage = weights, gradient, bits, bool(given["master_weights"]) and ITEMSIZE[weights] == 2
    wanted = _slots(rule, given)
    kept = tuple(slot for slot in rule.slots if slot in wanted or slot.name in saved)
    try:
        return _format(rule, kept, *storage)
    except ValueError:
        return _format(rule, wanted, *storage)


def _slots(rule: Rule, given: Options) -> tuple[Slot, ...]:
    return tuple(slot for slot in rule.slots if slot.when is None or given[slot.when])


# So that a rule is traced once for each format. The limit lets go of rules that are not in use.
@functools.lru_cache(256)
def _format(
    rule: Rule, slots: tuple[Slot, ...], weights: str, gradient: str, bits: int, master: bool
) -> Format:
    return Format(rule, weights, gradient, STATE_CODECS[bits](rule, slots), master)


def checked_settings(rule: Rule, given: Options, numbers: bool = True) -> Settings:
    """A rule's settings, after checking its options, all but the rate, and that they can be stored.

    Without `numbers` no number is looked at, because that would wait for an accelerator.
    """
    for name, option in rule.all_options.items():
        if name != "lr" and (numbers or isinstance(option, options.Choice)):
            option.check(name, given[name])
    options.check(options.STORAGE, given)
    options.check(options.NOISE, given)
    settings = rule.settings(given)
    if given["state_bits"]:
        for codec in STATE_CODECS[given["state_bits"]](rule, _slots(rule, given)):
            if numbers:
                codec.check(as_floats(rule.settings({**given, "lr": 0.0})))
    return settings


def as_floats(settings: Settings) -> Settings:
    """Settings with each one-element tensor replaced by its value."""
    numbers = vars(settings).items()
    return SimpleNamespace(**{k: float(x.item() if hasattr(x, "item") else x) for k, x in numbers})


def check_version(version: object) -> None:
    if version != VERSION:
        raise ValueError(
            f"The checkpoint has format version {version!r}, and this adamite reads version "
            f"{VERSION}. If a newer adamite wrote it, upgrade. Nothing was changed."
        )


def check_rule(rule: Rule, saved: Options) -> None:
    """Refuse another rule's checkpoint. Of ours, only Adam's has no "rule_name"."""
    name = saved.get("rule_name", "Adam" if "format_version" in saved else rule.name)
    if name != rule.name:
        raise ValueError(
            f"The checkpoint is of the rule {name}, and this optimizer's is {rule.name}. If their "
            f'state means the same, set its "rule_name" to "{rule.name}". Nothing was changed.'
        )
