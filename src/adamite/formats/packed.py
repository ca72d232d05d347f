"""8-bit state: both moments of a parameter in one 16-bit word.

    bit 15      the sign of m
    bits 14-6   √v: 6 bits of exponent, 3 of mantissa, from 2⁻⁴⁰; the top exponent marks a NaN
    bits 5-0    |m|/√v: 3 bits of exponent, 3 of mantissa, scaled to the tensor's `ratio_bound`

Both fields are slices of a float32's bits, so adding noise below the slice rounds them without
bias. No element's code depends on another element, so outliers and sharding do no harm.
For a rule whose second slot is not a square, such as Adamax, read that slot for √v.
"""

import math
from collections.abc import Mapping, Sequence

from adamite.formats.codec import Codec
from adamite.formats.noise import Noise
from adamite.rules.base import Rule, Scalar, Settings, Slot
from adamite.tracing.ops import Ops, Value

ROOT_MIN = 2.0**-40
ROOT_MAX = 1.875 * 2.0**22
NAN = 0x7FC0
ROOT_BASE = (127 - 40) << 23  # the bits of ROOT_MIN
# To decode, the field is laid over the top 64 exponents of a float32, where its own top exponent
# is a NaN at no cost. This factor brings the rest down.
_ROOT_SCALE = ROOT_MIN / 2.0**65

# The ratio's field is a slice of the float 2 + |ratio| · scale, which runs from 2 to 480.
# Adding 2 gives the code an exact zero, and even steps near it.
_RATIO_ZERO, _RATIO_TOP = 2.0, 480.0
_RATIO_BASE = 0x40000000  # the bits of 2.0
_SIGN = -0x80000000

# The finest step of the ratio is 1/1912 of its bound. At this bound that is 0.07, which is
# already as coarse as a usual ratio can bear.
LARGEST_BOUND = 128.0
_WIDEST_GAP = 1.125  # between neighbouring values of √v
# √v wanders round its true value, which makes its reciprocal, and so a step, too large on average.
# Letting it fade more slowly by this share makes up for that.
_SLOWER_FADING = 0.01


class Packed(Codec):
    """Stores the two slots of a rule's `ratio`. Raises ValueError if there are others."""

    bits = 8
    """The value of `state_bits` that chooses it."""
    arrays = {"moments": "int16"}
    scalars = (Scalar("ratio_bound", low=0.0, high=1.01 * _WIDEST_GAP * LARGEST_BOUND),)

    def __init__(self, rule: Rule, slots: Sequence[Slot]) -> None:
        if rule.ratio is None:
            raise ValueError(
                f"state_bits={self.bits} stores √v and the ratio m/√v, which must be bounded, and "
                f"{rule.name} declares no such ratio. Use state_bits=16."
            )
        self._ratio = rule.ratio
        # A peak's ratio is taken with the rounded value, which may be a gap too low.
        self._room = _WIDEST_GAP if rule.ratio.peak else 1.0
        self.holds = rule.ratio.m, rule.ratio.v
        for slot in slots:
            if slot.name not in self.holds:
                raise ValueError(
                    f"state_bits={self.bits} can't be combined with {slot.when or rule.name}: "
                    f"it stores two slots, and has no room for {slot.name}. Use state_bits=16."
                )

    def decode(self, ops: Ops, stored: Mapping[str, Value], compute: str) -> dict[str, Value]:
        unit = ops.cast(ratio_unit(stored["ratio_bound"]), "float32")
        moments = decode(ops, stored["moments"], unit, self._ratio.squared)
        return {name: ops.cast(x, compute) for name, x in zip(self.holds, moments, strict=True)}

    def encode(
        self, ops: Ops, new: Mapping[str, Value], noise: Noise, nans: bool
    ) -> dict[str, Value]:
        m, root, check = self._narrowed(ops, new)
        per_unit = ops.cast(1 / ratio_unit(new["ratio_bound"]), "float32")
        # Noise that the two fields shared would bias their product m, 1/(1 - β₁) times over.
        m_noise, root_noise = noise.even(1, 16), self._root_noise(noise)
        word = encode(ops, m, root, per_unit, m_noise, root_noise, self._ratio.peak)
        return {"moments": ops.where(check != check, NAN, word) if nans else word}

    def _narrowed(self, ops: Ops, new: Mapping[str, Value]) -> tuple[Value, Value, Value]:
        """Give m and √v as float32 values, and a value that is NaN just where the step was."""
        m, v = new[self._ratio.m], new[self._ratio.v]
        root = ops.sqrt(v) if self._ratio.squared else v
        check = m * 0.0 + root
        if str(m.dtype).endswith("float64"):  # keep the ratio of values that float32 can't hold
            m = ops.where(root > ROOT_MAX, m / root * ROOT_MAX, m)
            root = ops.where(root > ROOT_MAX, ROOT_MAX, root)
            m, root = ops.cast(m, "float32"), ops.cast(root, "float32")
        return m, root, check

    def _root_noise(self, noise: Noise) -> Value:
        ops, forgetting = noise.ops, noise.forgetting
        if forgetting is None:
            return noise.even(0, 20)
        # A float32 that is halfway through its octave grows by 3 · 2²² units when it doubles.
        lift = ops.cast(forgetting * (_SLOWER_FADING * 3 * 2**22), "int32")
        if not self._ratio.peak:
            return noise.even(0, 20) + lift
        # With new noise each time that it was reached, a peak would end up rounded upward. So its
        # noise moves only as fast as it fades, which is 8 to 16 gaps times 1 - β₂. The least of
        # these never misses a gap's end. A peak that fades fast does better with the mean.
        bits = noise.even(0, 20, ops.minimum(8.1 + 64 * forgetting, 11.5) * forgetting)
        # A steady gradient makes up for a peak that was rounded down, but not for one rounded up.
        # So that is made a little rarer, apart from the low noise by which a slow peak fades.
        rarer = ops.cast(ops.where(forgetting < 0.01, 2.0**16, 0.0), "int32")
        return ops.where(bits > 2**18, bits - rarer, bits) + lift

    def advance(self, s: Settings, stored: Mapping[str, Value]) -> dict[str, Value]:
        bound = self._ratio.next_bound(stored["ratio_bound"] / self._room, s)
        return {"ratio_bound": bound * self._room}

    def adopt(self, s: Settings) -> dict[str, float]:
        return {"ratio_bound": self._ratio.limit(s) * self._room}

    def check(self, s: Settings) -> None:
        if (bound := self._ratio.limit(s)) > LARGEST_BOUND:
            reach = "has no bound" if math.isinf(bound) else f"can reach {bound:.0f}"
            raise ValueError(
                f"state_bits={self.bits} stores m/√v up to {LARGEST_BOUND:.0f}, and with these "
                f"settings it {reach}. Use state_bits=16, or change the betas."
            )
        if getattr(s, "eps", ROOT_MIN) < ROOT_MIN:
            raise ValueError(
                f"state_bits={self.bits} stores √v from 2**-40 (9.1e-13) up, so eps={s.eps} "
                "would act as a larger one. Use state_bits=16, or a larger eps."
            )


def ratio_unit(bound: Value) -> Value:
    """Give the ratio that one unit of the field's float stands for."""
    return bound / (_RATIO_TOP - _RATIO_ZERO)


def decode(ops: Ops, word: Value, unit: Value, squared: bool = True) -> tuple[Value, Value]:
    """Work out m and v from a sign-extended word."""
    signed_root = ops.from_bits(((word << 14) & -0x100000) | 0x60000000) * _ROOT_SCALE
    lifted = ops.from_bits(((word << 20) & 0x3F00000) | _RATIO_BASE)
    m = (lifted * unit - _RATIO_ZERO * unit) * signed_root
    return m, signed_root * signed_root if squared else abs(signed_root)


def encode(
    ops: Ops,
    m: Value,
    root: Value,
    per_unit: Value,
    m_noise: Value,
    root_noise: Value,
    peak: bool = False,
) -> Value:
    """Make the word for m and √v, given 16 and 20 bits of noise, unless m/√v is NaN.

    Past its range √v is held at the end, and the ratio is kept, so the next step stays bounded.
    A `peak` is rounded the same way for many steps, so there the ratio makes up for its error.
    """
    root = ops.where(root > ROOT_MIN, root, ROOT_MIN)
    ratio = m / (ops.from_bits((ops.bits(root) + root_noise) & -0x100000) if peak else root)
    lifted = abs(ratio) * per_unit + _RATIO_ZERO
    lifted = ops.where(lifted < _RATIO_TOP, lifted, _RATIO_TOP)
    root = ops.where(root < ROOT_MAX, root, ROOT_MAX)
    # The word is put together in the high half. Both bases come off with the root's noise, which
    # a kernel works out ahead of its loop.
    offset = root_noise - (ROOT_BASE + (_RATIO_BASE >> 6))
    root_field = ((ops.bits(root) + offset) << 2) & -0x400000
    ratio_field = (ops.bits(lifted) >> 4) + m_noise
    # The ratio's sign is taken from m: reading the quotient twice would make XLA store it.
    return ((root_field + ratio_field) | (ops.bits(m) & _SIGN)) >> 16
