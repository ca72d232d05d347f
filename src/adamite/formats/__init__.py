"""Formats: a rule, and the codecs that store its weights and its state."""

import copy
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeAlias

from adamite.formats.average import Average
from adamite.formats.codec import FLOATS, ITEMSIZE, Codec, Plain
from adamite.formats.gradient import CODES, GRADIENT, SUM, ScaledBytes
from adamite.formats.halves import Master, Rounded
from adamite.formats.nibbles import Nibbles
from adamite.formats.packed import Packed
from adamite.formats.program import Program
from adamite.rules.base import Rule, Scalar, Slot, cached_for_rule
from adamite.rules.options import Options
from adamite.tracing.ops import BLOCK

__all__ = [
    "FLOATS",
    "ITEMSIZE",
    "STATE_CODECS",
    "Codec",
    "Format",
    "Program",
    "accumulation",
    "choose",
    "state_codecs",
]

STEP_COUNT = Scalar("step", low=0.0)
"""t, which every rule has."""

_Codecs: TypeAlias = Callable[[Rule, Sequence[Slot]], list[Codec]]
STATE_CODECS: Mapping[int, _Codecs] = {
    64: lambda rule, slots: [Plain(slot.name, "float64") for slot in slots],
    32: lambda rule, slots: [Plain(slot.name, "float32") for slot in slots],
    # Even beside float16 weights: float16 would flush a squared gradient to zero.
    16: lambda rule, slots: [Rounded(slot.name, "bfloat16") for slot in slots],
    8: lambda rule, slots: [Packed(rule, slots)],
    4: lambda rule, slots: [Nibbles(rule, slots)],
}
"""By `state_bits`. Each raises ValueError for slots that it can't store."""


def state_codecs(rule: Rule, slots: Sequence[Slot], bits: int, compute: str) -> list[Codec]:
    """Choose the codecs for some slots. Raises ValueError if they can't have so few bits."""
    narrowed = STATE_CODECS[bits](rule, [slot for slot in slots if not slot.wide])
    return [*narrowed, *(Plain(slot.name, compute) for slot in slots if slot.wide)]


def compute_dtype(weights: str) -> str:
    return "float64" if weights == "float64" else "float32"


class Format:
    """A format is all that a kernel is specialised for. Dtypes go by name, and are real."""

    def __init__(
        self,
        rule: Rule,
        weights: str,
        gradient: str,
        codecs: Sequence[Codec],
        master: bool,
        average: str | None = None,
        idle: tuple[str, ...] = (),
        corrected: bool = True,
    ) -> None:
        """Make a format. `idle` names the options that are unused.

        `average` is the dtype of the weights' average, which may be `corrected` for its start.
        """
        self.rule, self.weights, self.gradient = rule, weights, gradient
        self.compute = compute_dtype(weights)
        self.weight_codec = weight_codec(weights, master)
        self.state_codecs = codecs
        self.average = average
        self._averages = [] if average is None else [Average(average, corrected)]
        self.codecs = every = [*codecs, self.weight_codec, *self._averages]
        self.narrow = any(codec.narrow for codec in every)
        self.idle = idle if self.narrow or average else (*idle, "seed")
        """The names of the options that have no effect."""
        self.arrays = {k: v for codec in every for k, v in codec.arrays.items() if k != "weights"}
        """The dtype of each array of state."""
        self.per_block = [key for codec in every for key in codec.per_block]
        """The keys of those that have one item for each block."""
        self.operands = {"gradient": gradient, "weights": weights, **self.arrays}
        """The dtype of each array that a step reads. It writes all but the gradient's."""
        self.scalars = {x.name: x for x in scalars_of(rule, every)}
        self._programs: dict[bool, Program] = {}

    def program(self, l2: bool = True) -> Program:
        """Trace its step. With `l2=False` the L2 penalty is known to be zero."""
        if l2 not in self._programs:
            codecs = [self.weight_codec, *self.state_codecs, *self._averages]
            zeros = {*self.idle, *([] if l2 else ["l2"])} - {"seed"}
            self._programs[l2] = Program(
                self.rule, codecs, self.operands, tuple(self.scalars), self.compute, zeros
            )
        return self._programs[l2]

    @functools.cached_property
    def with_8_bit_gradient(self) -> "Format":
        """The same format, for a gradient that is `ScaledBytes`. Its scales come last."""
        form = copy.copy(self)
        form.gradient, form._programs = CODES, {}
        form.operands = {**self.operands, **GRADIENT.arrays}
        form.per_block = [*self.per_block, GRADIENT.scales]
        return form

    def check_shape(self, shape: Sequence[int], shards: int = 1) -> None:
        """Raise TypeError unless it suits this real shape, with its last axis in `shards`."""
        if self.program().blocked and (not shape or shape[-1] % (BLOCK * shards)):
            each = f" for each of the {shards} shards of that axis" * (shards > 1)
            raise TypeError(
                f"its step works in blocks, so the length of its last axis must be a multiple of "
                f"{BLOCK}{each}, and its shape is {tuple(shape)}"
            )


def weight_codec(dtype: str, master: bool) -> Codec:
    if dtype == CODES:
        return ScaledBytes("weights")
    if ITEMSIZE[dtype] > 2:
        return Plain("weights", dtype)
    return Master(dtype) if master else Rounded("weights", dtype)


def scalars_of(rule: Rule, codecs: Sequence[Codec]) -> list[Scalar]:
    return [STEP_COUNT, *rule.scalars, *(scalar for codec in codecs for scalar in codec.scalars)]


def choose(
    rule: Rule, weights: str, gradient: str, given: Options, saved: Collection[str] = ()
) -> Format:
    """Find the format that the options call for.

    It keeps a slot that lingers, if that is among the `saved` ones and the codecs can store it.
    """
    bits = given["state_bits"] or 8 * ITEMSIZE[weights]
    master = bool(given["master_weights"]) and ITEMSIZE[weights] == 2
    idle = rule.idle_options(given)
    average = None if "ema_decay" in idle else "float32" if given["ema_bits"] else weights
    storage = (
        weights,
        gradient,
        bits,
        master,
        average,
        idle,
        not average or bool(given["ema_debias"]),
    )
    wanted = rule.slots_under(given)
    kept = tuple(
        slot for slot in rule.slots if slot in wanted or (slot.lingers and slot.name in saved)
    )
    try:
        return _format(rule, kept, *storage)
    except ValueError:
        return _format(rule, wanted, *storage)


@functools.cache
def accumulation(gradient: str) -> Format:
    """Give the format whose step adds a gradient of this dtype to an 8-bit sum, its "weights"."""
    return Format(SUM, CODES, gradient, (), False, idle=(*SUM.idle_options({}), "l2", "decay"))


@cached_for_rule
def _format(
    rule: Rule, slots: tuple[Slot, ...], weights: str, gradient: str, bits: int, *rest: Any
) -> Format:
    codecs = state_codecs(rule, slots, bits, compute_dtype(weights))
    return Format(rule, weights, gradient, codecs, *rest)
