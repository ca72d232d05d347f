"""4-bit state: both moments of a parameter in one byte, and two bytes of scales for each block.

    nibbles  bits 7-4    m/√v, from -7 to 7 sevenths of the block's range; -8 marks a NaN
             bits 3-0    √v, as a number of gaps below the block's top
    scales   bits 15-10  the range, as a number of quarter octaves below the tensor's `ratio_bound`
             bits 9-8    the gap: an eighth, a quarter or a half of an octave, or a whole one
             bits 7-0    the top, as a number of quarter octaves above 2⁻⁴⁰

Octaves are divided evenly, as a float32's bits divide them. So √v is rounded by adding noise to its
bits, and a value that is on one block's grid stays put when the top moves or the gap narrows.

Both fields are rounded at random. An error in m would go on moving the weight for as long as m
remembers it, so the weight is at once moved the other way by the sum of all that.
"""

import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from adamite.formats.noise import Noise
from adamite.formats.packed import ROOT_BASE, ROOT_MAX, ROOT_MIN, Packed
from adamite.rules.base import Rule, Settings, Slot
from adamite.tracing.ops import Ops, Value

_LEVELS, _NAN = 7, -8
_LAST_CODE = 15
# Sizes in steps of a float32, of which an octave has 2²³.
_QUARTER = 1 << 21
_FINEST = 20  # the finest gap is 2 to this power
_ONE = 0x3F800000  # the bits of 1.0
_LEAST_RANGE = _ONE - 63 * _QUARTER
# Gaps of a whole octave let √v stray by a factor of 4. They are worth that only when an outlier
# would hold back most of its block, whose mean is then this far down, and not for a few idle weights.
_DEEP = 18 * _QUARTER
# In units of the rate. The payment is scaled down to keep within this, so that no step is much
# longer than Adam's own could be.
_LARGEST_PAYMENT = float(os.environ.get("CAP", 0.5))


class _Rounding(NamedTuple):
    arrays: dict[str, Value]
    gap: Value
    """The m that lies between two neighbouring codes."""
    lost: Value
    """The true m less the stored one, in gaps."""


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
        unit = ops.from_bits(_ONE - ((scales >> 10) & 63) * _QUARTER)
        unit = unit * ops.cast(stored["ratio_bound"] / _LEVELS, "float32")
        level = ops.cast(byte >> 4, "float32")
        root = ops.where(level > _NAN, root, float("nan"))
        moments = level * unit * root, root * root if self._ratio.squared else root
        return {name: ops.cast(x, compute) for name, x in zip(self.holds, moments, strict=True)}

    def encode(
        self, ops: Ops, new: Mapping[str, Value], noise: Noise, nans: bool
    ) -> dict[str, Value]:
        return self._round(ops, new, noise).arrays

    def correction(self, ops: Ops, s: Settings, new: Mapping[str, Value], noise: Noise) -> Value:
        _, gap, lost = self._round(ops, new, noise)
        gap = ops.cast(gap, new[self._ratio.m].dtype)
        worth, most = self._rule.later_steps(ops, s, new["step"], gap, new), _LARGEST_PAYMENT * s.lr
        return ops.cast(lost, gap.dtype) * ops.where(worth < most, worth, most)

    def _round(self, ops: Ops, new: Mapping[str, Value], noise: Noise) -> _Rounding:
        # Noise that keeps a stride can stay high for many steps, and lift a field by a gap in each.
        noise = noise._replace(forgetting=None)
        m, root, check = self._narrowed(ops, new)
        sound = check == check
        # A NaN is kept out of the scales, so it harms no neighbour.
        root = ops.where(sound, root, 0.0)
        root = ops.where(root > ROOT_MIN, root, ROOT_MIN)
        bound = new["ratio_bound"]
        share = ops.where(sound, m / root, 0.0) * ops.cast(1 / bound, "float32")
        share = ops.where(share < 1.0, share, 1.0)
        share = ops.where(share > -1.0, share, -1.0)
        root = ops.where(root < ROOT_MAX, root, ROOT_MAX)

        largest = ops.max(ops.bits(abs(share)), over="block")
        largest = _up_to_quarter(ops.where(largest > _LEAST_RANGE, largest, _LEAST_RANGE))
        exact = share * (_LEVELS * 2.0**16 / ops.from_bits(largest))
        level = (ops.cast(exact, "int32") + noise.even(1, 16)) >> 16
        lost = exact * 2.0**-16 - ops.cast(level, "float32")
        gap = root * (ops.from_bits(largest) * ops.cast(bound / _LEVELS, "float32"))

        code, root_scales = _round_root(ops, ops.bits(root), noise)
        arrays = {
            "nibbles": (ops.where(sound, level, _NAN) << 4) | code,
            "nibble_scales": (((_ONE - largest) << 5) >> 16) | root_scales,
        }
        return _Rounding(arrays, gap, lost)


def _round_root(ops: Ops, root: Value, noise: Noise) -> tuple[Value, Value]:
    """Give each element's code, and the block's gap and top, from the bits of √v."""
    highest = ops.max(root, over="block")
    span = highest + ops.max(0 - root, over="block")
    depth = highest - ops.cast(ops.sum(root >> 5, over="block"), "int32")  # of the mean
    # Take the finest gap whose codes reach the lowest, though rounding the top may use up two.
    width = _exceeds(span, 13 << _FINEST) + _exceeds(span, 14 << _FINEST + 1)
    width = width + (_exceeds(span, 14 << _FINEST + 2) & _exceeds(depth, _DEEP))
    shift = width + _FINEST
    top = _up_to_quarter((((highest - 1) >> shift) + 1) << shift)
    random = (noise.even(0, _FINEST + 3) + 64) >> (3 - width)  # 64 is half of its last bit
    code = (top - root + random) >> shift
    return ops.where(code < _LAST_CODE, code, _LAST_CODE), (width << 8) | ((top - ROOT_BASE) >> 21)


def _exceeds(x: Value, limit: int) -> Value:
    """Give the integer 1 where x is above the limit, and 0 elsewhere."""
    return ((limit - x) >> 31) & 1


def _up_to_quarter(bits: Value) -> Value:
    return (bits + (_QUARTER - 1)) & -_QUARTER
