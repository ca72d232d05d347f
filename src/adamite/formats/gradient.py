"""8-bit gradients, version 1: a signed byte for each element, times a bfloat16 for each block.

That scale is 1/126 of the block's largest finite magnitude, rounded up. The codes 127 and -127 are
the infinities and -128 is a NaN, so none of these harms a neighbour.
"""

import math
from collections.abc import Mapping

from adamite.formats.codec import Codec
from adamite.formats.halves import round_bfloat16
from adamite.formats.noise import Noise
from adamite.rules.base import Rule, Settings
from adamite.tracing.ops import Math, Ops, Value

CODES = "int8"
"""The dtype by which a format knows this codec, for its gradient or for its weights."""

LARGEST_CODE, _INFINITY, _NAN = 126, 127, -128
_LEAST_SCALE = 2.0**-110  # 2¹⁶ divided by it is finite
# As noise, this rounds up all but the last bits of a float32. A block that is encoded again
# then keeps its scale and its codes, as the rows of an embedding do while they get no gradient.
_UPWARD = 0xFFFF - 4
# In fixed point with 16 bits of fraction, adding the noise and shifting rounds exactly.
_UNIT = 2.0**16
_MARGIN = 1 - 2.0**-20  # so that those last bits can't carry the largest code up to infinity's


class ScaledBytes(Codec):
    """Stores one value, rounded at random so as to keep the mean."""

    def __init__(self, name: str) -> None:
        self._name, self.scales = name, f"{name}_scales"
        self.holds, self.per_block = (name,), (self.scales,)
        self.arrays = {name: CODES, self.scales: "bfloat16"}

    def decode(self, ops: Ops, stored: Mapping[str, Value], compute: str) -> dict[str, Value]:
        code = ops.cast(stored[self._name], compute)
        code = ops.where(abs(code) > LARGEST_CODE, code * (code - _NAN) * math.inf, code)
        return {self._name: code * stored[self.scales]}

    def encode(
        self, ops: Ops, new: Mapping[str, Value], noise: Noise, nans: bool
    ) -> dict[str, Value]:
        x = new[self._name]
        # Magnitudes are in the order of their bits, and integers are quicker to compare.
        largest = ops.max(ops.bits(ops.where(abs(x) < math.inf, abs(x), 0.0)), over="block")
        least = ops.from_bits(largest) * (1 / LARGEST_CODE)
        scale = round_bfloat16(ops, ops.where(least > _LEAST_SCALE, least, _LEAST_SCALE), _UPWARD)
        fixed, top = x * (_UNIT * _MARGIN / scale), _INFINITY * _UNIT
        fixed = ops.where(fixed > -top, fixed, -top)
        fixed = ops.where(x != x, _NAN * _UNIT, ops.where(fixed < top, fixed, top))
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
