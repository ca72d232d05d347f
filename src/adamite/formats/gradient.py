"""8-bit gradients: a signed byte for each element, times a bfloat16 scale for each block.

The scale is 1/127 of the block's largest magnitude, rounded up. A NaN or an infinity goes into
the scale, so its whole block reads as not finite.
"""

from collections.abc import Mapping

from adamite.formats.codec import Codec
from adamite.formats.halves import keep_nan, round_bfloat16
from adamite.formats.noise import Noise
from adamite.rules.base import Rule, Settings
from adamite.tracing.ops import Math, Ops, Value

CODES = "int8"
"""The dtype by which a format knows this codec, for its gradient or for its weights."""

_LARGEST_CODE = 127
_LEAST_SCALE = 2.0**-110  # 2¹⁶ divided by it is finite
# As noise, this rounds up all but the last bits of a float32. A block that is encoded again
# then keeps its scale and its codes, as the rows of an embedding do while they get no gradient.
_UPWARD = 0xFFFF - 4


class ScaledBytes(Codec):
    """Stores one value, rounded at random so as to keep the mean."""

    def __init__(self, name: str) -> None:
        self._name, self.scales = name, f"{name}_scales"
        self.holds, self.per_block = (name,), (self.scales,)
        self.arrays = {name: CODES, self.scales: "bfloat16"}

    def decode(self, ops: Ops, stored: Mapping[str, Value], compute: str) -> dict[str, Value]:
        return {self._name: ops.cast(stored[self._name], compute) * stored[self.scales]}

    def encode(
        self, ops: Ops, new: Mapping[str, Value], noise: Noise, nans: bool
    ) -> dict[str, Value]:
        x = new[self._name]
        # Magnitudes are in the order of their bits, with NaNs on top, and integers compare quickly.
        least = ops.from_bits(ops.max(ops.bits(abs(x)), over="block")) * (1 / _LARGEST_CODE)
        least = ops.where(least < _LEAST_SCALE, _LEAST_SCALE, least)
        scale = keep_nan(ops, least, round_bfloat16(ops, least, _UPWARD))
        # In fixed point with 16 bits of fraction, adding the noise and shifting rounds exactly.
        fixed = x * (2.0**16 / scale)
        top = _LARGEST_CODE * 2.0**16
        fixed = ops.where(fixed > -top, fixed, -top)  # which also gives a NaN some code
        fixed = ops.where(fixed < top, fixed, top)
        return {self._name: (ops.cast(fixed, "int32") + noise.fresh()) >> 16, self.scales: scale}


GRADIENT = ScaledBytes("gradient")


class _Sum(Rule):
    """θ ← θ + g. With weights that are `ScaledBytes`, any engine can accumulate a gradient."""

    def update(
        self, ops: Math, s: Settings, t: Value, theta: Value, g: Value, state: Mapping[str, Value]
    ) -> tuple[Value, Mapping[str, Value]]:
        return -g, {}

    def ignores_denormals(self, s: Settings) -> bool:
        return True


SUM = _Sum()
