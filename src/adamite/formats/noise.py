"""The noise for stochastic rounding: a pure function of the seed, the step and the element.

Hashing is done once for a tensor and a step. The elements of each period then get evenly spaced
values, in an order and with an offset that are drawn from the hash. So a kernel can look them up.

Nothing depends on which parameter an element belongs to, so replicas agree in any order.
"""

from typing import NamedTuple

from adamite.tracing.ops import Ops, Value

PERIOD = 256
"""Elements this far apart have the same noise, apart from their salt."""

_WORD = 0xFFFFFFFF
_GOLDEN = 0x61C88647  # 2³² times 1 - 1/φ, whose multiples lie far apart
# From one element's stride to the next's, by field. A period's strides then cover the whole range.
_STRIDES_APART = (0x01003A51, 0x0300B9E3)
# So many turns pass in the 1/(1 - β₂) steps that v remembers. Fewer build a bias, and more lose
# the evenness. It is no round number, so that no turn ends exactly on a step.
_TURNS = 4.8713
# A moment made of 16-bit values has few patterns in its low bits, until it is multiplied by this.
_IRREGULAR = 0.7548776662


def _mix(x: Value) -> Value:
    """Scramble the low 32 bits of an integer. No product overflows a signed 64-bit one."""
    x = x & _WORD
    x = ((x ^ (x >> 16)) * 0x21F0AAAD) & _WORD
    x = ((x ^ (x >> 15)) * 0x735A2D97) & _WORD
    return x ^ (x >> 15)


class Noise(NamedTuple):
    """Draws uniform whole numbers for some elements. Only what a codec asks for is worked out."""

    ops: Ops
    seed: Value
    t: Value
    index: Value
    """Each element's int32 number within its tensor."""
    salt: Value
    """A float for each element that replicas share, and that a later run does not repeat.

    It is the rule's first slot, or else the gradient. The weight would not do: one that had come
    to a value whose draws all failed would stay there.
    """
    forgetting: Value = None
    """1 - β₂, if the elements are rounded at every step."""

    def fresh(self, field: int = 0) -> Value:
        """Draw 16 bits that are new at every step, for 16-bit weights and moments.

        Each rounding is unbiased whatever the others did, so they can share them. The salt keeps
        them new when t is not, as in an optimizer that is made again or rewound. Roundings
        that feed one another in a step must each name a `field` of their own.
        """
        order, offset = (self._key(n - 2 * field) for n in (1, 2))
        return (self._spread(order, offset, 16) + self._salt(_IRREGULAR)) & 0xFFFF

    def even(self, field: int, bits: int, stride: Value = None) -> Value:
        """Draw bits that advance by a fixed stride at each step, for one field of 8-bit state.

        A field moves by a small part of a gap each time. With this noise it does so at nearly
        regular intervals, where fresh noise would let it wander further. But a gradient whose
        period suits the stride is rounded alike time after time, which biases the steps. So each
        element draws a stride of its own, and keeps it for one turn. Or the caller gives a
        `stride` for them all, as a share of the range.
        """
        ops, forgetting = self.ops, self.forgetting
        turn = None if forgetting is None else ops.cast(self.t * (forgetting * _TURNS), "int64")
        order, offset, shared = (self._key(3 * field + n, turn) for n in (3, 4, 5))
        if forgetting is None:  # no stride can be kept, and too few steps may come for few draws
            salt = self._salt(_IRREGULAR ** (2 + field))
            return ((self._spread(order, offset, 16) + salt) & 0xFFFF) << (bits - 16)
        apart = _STRIDES_APART[field]
        if stride is not None:
            shared, apart = (ops.cast(stride * 2.0**16, "int64") << 16) & _WORD, 0
        t = ops.cast(self.t, "int64") & (_WORD >> 1)
        return self._spread(order, offset + (t * shared & _WORD), bits, t * apart & _WORD)

    def place(self) -> Value:
        """Say where each element is in its period."""
        return self.index & (PERIOD - 1)

    def _key(self, number: int, at: Value = None) -> Value:
        """Hash the seed and the step, in one of several independent ways."""
        at = self.ops.cast(self.t if at is None else at, "int64") & _WORD
        return _mix(_mix(self.ops.cast(self.seed, "int64") + (number * _GOLDEN & _WORD)) + _mix(at))

    def _spread(self, order: Value, offset: Value, bits: int, drift: Value = 0) -> Value:
        """Spread a period's elements over so many bits: evenly, unless their spacing drifts."""
        spacing = ((order | 1) & (PERIOD - 1)) * (2**32 // PERIOD) + drift
        step, start = (
            self.ops.cast((x & _WORD) >> (32 - bits), "int32") for x in (spacing, offset)
        )
        return (self.place() * step + start) & (2**bits - 1)

    def _salt(self, factor: float) -> Value:
        """Scramble the salt's low bits. Where engines differ in its last bit, so does the noise."""
        return self.ops.bits(self.ops.cast(self.salt, "float32") * factor)
