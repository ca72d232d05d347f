"""One parameter's state, for any front end: recognising, checking and converting it."""

import contextlib
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Protocol

from adamite import formats
from adamite.formats import Codec, Format, average
from adamite.formats.noise import Noise
from adamite.rules.base import Rule, Scalar, Settings, Slot, as_floats, cached_for_rule
from adamite.tracing.ops import Ops, Value

_MASTER = formats.weight_codec("bfloat16", master=True)
WEIGHT_ARRAYS = {key: dtype for key, dtype in _MASTER.arrays.items() if key != "weights"}
"""The state that belongs to the weights, not to the rule. Where it is missing it starts at zero."""
_AVERAGE = average.Average("float32")
AVERAGE_SCALARS = tuple(scalar.name for scalar in _AVERAGE.scalars)
AVERAGE_KEYS = (average.KEY, *AVERAGE_SCALARS)
"""A state has all or none, and where they are missing the average starts. It needs no others."""


class Inspector(Protocol):
    """What a front end can say of the values in one parameter's state."""

    def is_number(self, value: Any) -> bool: ...

    def dtype(self, key: str, value: Any, per_block: bool) -> str:
        """Give an array's real dtype, or raise ValueError if its shape is wrong."""


class ValueInspector(Inspector, Protocol):
    """An inspector that reads the values too."""

    def number(self, value: Any) -> float: ...

    def has_negative(self, value: Any) -> bool: ...


@cached_for_rule
def encodings(rule: Rule, slots: tuple[Slot, ...]) -> list[Sequence[Codec]]:
    """List the ways to store some slots, one for each set of keys. The first uses their names."""
    found: dict[tuple[str, ...], Sequence[Codec]] = {}
    for make in formats.STATE_CODECS.values():
        with contextlib.suppress(ValueError):
            codecs = make(rule, slots)
            found.setdefault(tuple(arrays_of(codecs)), codecs)
    return list(found.values())


def narrowable(rule: Rule) -> tuple[Slot, ...]:
    """Give the slots that a rule always keeps, and that `state_bits` applies to."""
    return tuple(slot for slot in rule.slots if slot.when is None and not slot.wide)


def _parts(rule: Rule) -> list[tuple[list[Sequence[Codec]], bool]]:
    """List the encodings of those slots and then of each other one, and if it may be absent."""
    joint = narrowable(rule)
    alone = [(encodings(rule, (x,)), x.when is not None) for x in rule.slots if x not in joint]
    return [(encodings(rule, joint), False), *alone]


def arrays_of(codecs: Sequence[Codec]) -> dict[str, str]:
    return {key: dtype for codec in codecs for key, dtype in codec.arrays.items()}


def keys_of(codecs: Sequence[Codec]) -> list[str]:
    return [*(scalar.name for codec in codecs for scalar in codec.scalars), *arrays_of(codecs)]


@cached_for_rule
def known_keys(rule: Rule) -> frozenset[str]:
    """Give the keys of a parameter's state that are ours, in any format. Users may add others."""
    keys = [key for part, _ in _parts(rule) for codecs in part for key in keys_of(codecs)]
    keys += [scalar.name for scalar in formats.scalars_of(rule, [])]
    return frozenset([*keys, *WEIGHT_ARRAYS, *AVERAGE_KEYS])


def is_started(rule: Rule, state: Collection[str]) -> bool:
    """Whether a state has any key of ours, apart from the average's."""
    return not known_keys(rule).intersection(state).issubset(AVERAGE_KEYS)


def stored_codecs(rule: Rule, state: Collection[str]) -> list[Codec]:
    """Find the codecs that decode a started state. Raises ValueError if its keys are not whole."""
    return _stored_codecs(rule, known_keys(rule).intersection(state))


@cached_for_rule
def _stored_codecs(rule: Rule, state: frozenset[str]) -> list[Codec]:
    codecs: list[Codec] = []
    for part, optional in _parts(rule):
        found = [one for one in part if not arrays_of(one).keys().isdisjoint(state)]
        if len(found) > 1:
            both = " and ".join(
                next(key for key in arrays_of(one) if key in state) for one in found
            )
            raise ValueError(f"it holds both {both}, which belong to different formats")
        codecs += found[0] if found else () if optional else part[0]
    for key in (*(scalar.name for scalar in formats.scalars_of(rule, [])), *keys_of(codecs)):
        if key not in state:
            raise ValueError(f"{key} is missing")
    return codecs


def stored_slots(rule: Rule, state: Collection[str]) -> list[str]:
    return [name for codec in stored_codecs(rule, state) for name in codec.holds]


def _stored_average(state: Collection[str]) -> list[Codec]:
    missing = [key for key in AVERAGE_KEYS if key not in state]
    if 0 < len(missing) < len(AVERAGE_KEYS):
        raise ValueError(f"{missing[0]} is missing")
    return [] if missing else [_AVERAGE]


def stored_arrays(rule: Rule, state: Collection[str]) -> dict[str, str]:
    """Give the dtype of each array of a started state. Any float dtype may stand for another."""
    of_weights = {key: dtype for key, dtype in WEIGHT_ARRAYS.items() if key in state}
    return arrays_of(stored_codecs(rule, state) + _stored_average(state)) | of_weights


def check_layout(rule: Rule, state: Mapping[str, Any], inspector: Inspector) -> list[Scalar]:
    """Raise ValueError unless a started state, or an average alone, is whole and fits.

    It reads no values, and gives the scalars that the state has.
    """
    codecs = _stored_average(state)
    if codecs and not is_started(rule, state):
        scalars, arrays = list(_AVERAGE.scalars), _AVERAGE.arrays
    else:
        codecs = stored_codecs(rule, state) + codecs
        scalars, arrays = formats.scalars_of(rule, codecs), stored_arrays(rule, state)
    for scalar in scalars:
        if not inspector.is_number(state[scalar.name]):
            raise ValueError(f"{scalar.name} is not one number")
    per_block = [key for codec in codecs for key in codec.per_block]
    for key, needed in arrays.items():
        dtype = inspector.dtype(key, state[key], key in per_block)
        if dtype not in (formats.FLOATS if needed in formats.FLOATS else (needed,)):
            raise ValueError(f"{key} can't have the dtype {dtype}")
    return scalars


def check_scalar(scalar: Scalar, x: float) -> None:
    """Raise ValueError unless steps could have led to this value."""
    # As in a slot, an infinite gradient may have left a NaN in one that has no limit.
    in_range = scalar.low <= x <= scalar.high or (math.isnan(x) and scalar.high == math.inf)
    if not in_range or (scalar is formats.STEP_COUNT and x % 1):
        raise ValueError(f"{scalar.name} is {x}")


def check(rule: Rule, state: Mapping[str, Any], inspector: ValueInspector) -> None:
    """Check a state's layout, and that steps could have led to its numbers."""
    for scalar in check_layout(rule, state, inspector):
        check_scalar(scalar, inspector.number(state[scalar.name]))
    for slot in rule.slots:
        if not slot.signed and slot.name in state and inspector.has_negative(state[slot.name]):
            raise ValueError(f"{slot.name} has negative values")


def stale_keys(form: Format, state: Collection[str]) -> list[str]:
    """List what another format left in a checked `state`, apart from slots that linger."""
    rule, kept = form.rule, {*form.arrays, *form.scalars}
    held = [codec.holds for codec in form.state_codecs]
    # Beside slots that are stored jointly, a lingering one would have no place to be converted to.
    if is_started(rule, state) and all(len(names) == 1 for names in held):
        idle = {(slot.name,) for slot in rule.slots if slot.lingers} - {*held}
        kept.update(keys_of([x for x in stored_codecs(rule, state) if x.holds in idle]))
    return [key for key in state if key in known_keys(rule) and key not in kept]


def decoded(
    ops: Ops, codecs: Sequence[Codec], stored: Mapping[str, Value], compute: str
) -> dict[str, Value]:
    """Work out the values that some codecs hold, from widened arrays and scalars."""
    return {k: x for codec in codecs for k, x in codec.decode(ops, stored, compute).items()}


class Conversion:
    """Re-encodes the slots of a checked state in another format, a piece at a time."""

    def __init__(self, form: Format, state: Mapping[str, Any], s: Settings) -> None:
        self._form, self._seed = form, ~int(s.seed)  # whose noise the last step did not use
        self._codecs = stored_codecs(form.rule, state)
        self.reads = list(arrays_of(self._codecs))
        names = [scalar.name for scalar in formats.scalars_of(form.rule, self._codecs)]
        self._scalars = {name: float(state[name]) for name in names}
        self.new_scalars: dict[str, float] = {}
        """Those of the new codecs. The others stay as they are."""
        for codec in form.state_codecs:
            self.new_scalars |= codec.adopt(as_floats(s))
        self._totals = {x.name for c in form.state_codecs for x in c.scalars} - {*self.new_scalars}
        self.whole = bool(self._totals)
        """Whether some of those are totals, so that the tensor must be converted in one piece."""
        self.blocked = form.program().blocked or any(codec.per_block for codec in self._codecs)
        """Whether it must be given arrays that have their blocks along a last axis."""

    def __call__(self, ops: Ops, arrays: Mapping[str, Value], index: Value) -> dict[str, Value]:
        """Make the new arrays from the widened ones that it `reads`, and the elements' numbers."""
        form = self._form
        values = decoded(ops, self._codecs, {**arrays, **self._scalars}, form.compute)
        zero = ops.cast(index * 0, form.compute)
        for slot in form.rule.slots:
            values.setdefault(slot.name, values.get(slot.starts_as or "", zero))
        salt = next((values[slot.name] for slot in form.rule.slots), zero)
        noise = Noise(ops, self._seed, self._scalars["step"], index, salt)
        values |= self.new_scalars
        parts = [codec.encode(ops, values, noise, nans=True) for codec in form.state_codecs]
        new = {key: x for part in parts for key, x in part.items()}
        self.new_scalars |= {name: float(new.pop(name)) for name in self._totals}
        return new
