"""4-bit state: both moments of a parameter in one byte, and two bytes of scales for each block.

    nibbles        bits 7-4    m/√v, from -7 to 7 sevenths of the block's range; -8 marks a NaN
                   bits 3-0    √v, as a number of gaps below the block's top
    nibble_scales  bits 15-10  the range, in quarter octaves below the tensor's `ratio_bound`
                   bits 9-8    the gap: an eighth, a quarter or a half of an octave, or a whole one
                   bits 7-0    the top, in quarter octaves above 2⁻⁴⁰

An octave is divided evenly, as a float32's bits divide it. So √v is rounded by adding noise to its
bits, and a value that was on a block's grid still is when the top moves or the gap narrows.

Both fields are rounded at random, without bias. But an error in m goes on moving the weight for as
long as m remembers it. So the step moves the weight the other way, at once, by the sum of all that.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from adamite.formats.noise import Noise
from adamite.formats.packed import ROOT_BASE, ROOT_MAX, ROOT_MIN, Packed
from adamite.rules.base import Rule, Settings, Slot
from adamite.tracing.ops import Ops, Value

_LEVELS, _NAN_LEVEL, _LAST_CODE = 7, -8, 15
# These count steps of a float32, of which an octave has 2²³.
_FINEST = 20  # the finest gap is 2 to this power
_QUARTER = 1 << 21
_ONE = 0x3F800000
_LEAST_RANGE = _ONE - 63 * _QUARTER

# Gaps of a whole octave let √v stray by a factor of 4. They are worth that when an outlier would
# hold back most of its block, whose mean is then this far down, but not for a few idle weights.
_DEEP = 18 * _QUARTER
# A correction is scaled down to at most the rate, and to this share of Adam's longest step. A usual
# one at β₁ = 0.9 is up to 0.7 times the rate.
_SHARE_OF_BOUND = 0.4
# The errors that m remembers widen its block's range, and so the next errors. At this β₁ they make
# a third of its variance, and from 0.99 on they grow until they reach the bound.
_LARGEST_BETA1 = 0.97


class _Rounding(NamedTuple):
    arrays: dict[str, Value]
    root: Value
    unit: Value
    """The ratio that one level stands for in each block."""
    excess: Value
    """The stored ratio less the true one, in levels."""


class Nibbles(Packed):
    """Stores what `Packed` does in half the room. Raises ValueError for a rule that it can't."""

    bits = 4
    arrays = {"nibbles": "int8", "nibble_scales": "int16"}
    per_block = ("nibble_scales",)

    def __init__(self, rule: Rule, slots: Sequence[Slot]) -> None:
        super().__init__(rule, slots)
        if self._ratio.peak or type(rule).later_steps is Rule.later_steps:
            cause = "keeps a running maximum" if self._ratio.peak else "has no later_steps method"
            raise ValueError(
                f"state_bits=4 can't be combined with {rule.name}, which {cause}. Use state_bits=8."
            )
        self._rule = rule

    def decode(self, ops: Ops, stored: Mapping[str, Value], compute: str) -> dict[str, Value]:
        byte, scales = stored["nibbles"], stored["nibble_scales"]
        top, shift = (scales & 0xFF) * _QUARTER + ROOT_BASE, ((scales >> 8) & 3) + _FINEST
        root = ops.from_bits(top - ((byte & _LAST_CODE) << shift))
        share = ops.from_bits(_ONE - ((scales >> 10) & 63) * _QUARTER)
        unit = share * ops.cast(stored["ratio_bound"] / _LEVELS, "float32")
        root = ops.where(byte >> 4 > _NAN_LEVEL, root, math.nan)
        m = ops.cast(byte >> 4, "float32") * unit * root
        moments = m, root * root if self._ratio.squared else root
        return {name: ops.cast(x, compute) for name, x in zip(self.holds, moments, strict=True)}

    def encode(
        self, ops: Ops, new: Mapping[str, Value], noise: Noise, nans: bool
    ) -> dict[str, Value]:
        return self._round(ops, new, noise).arrays

    def correction(self, ops: Ops, s: Settings, new: Mapping[str, Value], noise: Noise) -> Value:
        _, root, unit, excess = self._round(ops, new, noise)
        rate, eps = self._rule.later_steps(ops, s, new["step"], new)
        # The limit is on a factor that the noise does not touch, so the mean stays zero.
        most = s.lr * ops.minimum(_SHARE_OF_BOUND * new["ratio_bound"], 1.0)
        paid = excess * ops.minimum(unit * rate, most) * (root / (root + eps))
        return ops.cast(paid, new["weights"].dtype)

    def check(self, s: Settings) -> None:
        super().check(s)
        if getattr(s, "beta1", 0.0) > _LARGEST_BETA1:
            raise ValueError(
                f"state_bits=4 needs a β₁ of at most {_LARGEST_BETA1}, and at {s.beta1} its "
                "rounding errors would swamp m. Use state_bits=8."
            )

    def _round(self, ops: Ops, new: Mapping[str, Value], noise: Noise) -> _Rounding:
        m, root, _ = self._narrowed(ops, new)
        root = ops.where(root < ROOT_MIN, ROOT_MIN, root)
        ratio = m / root
        # A NaN is kept out of the scales, so it harms no neighbour.
        sound = ratio == ratio
        ratio = ops.where(sound, ratio, 0.0)
        root = ops.where(sound, ops.where(root < ROOT_MAX, root, ROOT_MAX), ROOT_MIN)

        bound = ops.cast(new["ratio_bound"], "float32")
        largest = ops.max(ops.bits(abs(ratio)), over="block")  # integers need no care for NaNs
        share = ops.bits(ops.from_bits(largest) / bound)
        share = ops.where(share < _ONE, ops.where(share > _LEAST_RANGE, share, _LEAST_RANGE), _ONE)
        share = _up_to_quarter(share)
        unit = ops.from_bits(share) * (bound / _LEVELS)
        # With 16 bits of fraction, adding the noise and shifting rounds exactly.
        exact, most = ratio * (2.0**16 / unit), _LEVELS * 2.0**16
        exact = ops.where(exact < most, exact, most)
        exact = ops.where(exact > -most, exact, -most)
        level = (ops.cast(exact, "int32") + noise.fresh(1)) >> 16

        code, root_scales = _round_root(ops, ops.bits(root), noise.fresh(2))
        arrays = {
            "nibbles": (ops.where(sound, level, _NAN_LEVEL) << 4) | code,
            "nibble_scales": (((_ONE - share) << 5) >> 16) | root_scales,
        }
        return _Rounding(arrays, root, unit, ops.cast(level, "float32") + exact * -(2.0**-16))


def _round_root(ops: Ops, root: Value, noise: Value) -> tuple[Value, Value]:
    """Give each element's code, and the block's gap and top, from the bits of √v."""
    highest = ops.max(root, over="block")
    span = highest + ops.max(0 - root, over="block")
    depth = highest - ops.cast(ops.sum(root >> 5, over="block"), "int32")  # of the mean
    # Take the finest gap whose codes reach the lowest, though rounding the top may use up two.
    width = _exceeds(span, 13 << _FINEST) + _exceeds(span, 14 << (_FINEST + 1))
    width = width + (_exceeds(span, 14 << (_FINEST + 2)) & _exceeds(depth, _DEEP))
    shift = width + _FINEST
    top = _up_to_quarter((((highest - 1) >> shift) + 1) << shift)
    # The distance is rounded to the nearest 2¹⁶th of a gap, which a slow β₂ could otherwise feel.
    start = ((top >> (shift - 17)) + 1) << (shift - 17)
    code = (((start - root) >> (shift - 16)) + noise) >> 16
    return ops.where(code < _LAST_CODE, code, _LAST_CODE), (width << 8) | ((top - ROOT_BASE) >> 21)


def _exceeds(x: Value, limit: int) -> Value:
    """Give the integer 1 where x is above the limit, and 0 elsewhere."""
    return ((limit - x) >> 31) & 1


def _up_to_quarter(bits: Value) -> Value:
    return (bits + (_QUARTER - 1)) & -_QUARTER
