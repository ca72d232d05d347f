"""Formats for steps that reach only some of a tensor's rows. What is stored means what it did.

Two things that a codec may rest on hold only while every element is stepped every time. Its
scalars, such as the bound that scales 8-bit ratios, move at each step, which would change the
meaning of the rows that were left out. And its even noise is even over consecutive steps: a row
that came up at every 21st would be rounded much the same way time after time.
"""

import functools
import math
from collections.abc import Mapping

from adamite.formats import Format
from adamite.formats.codec import Codec
from adamite.formats.halves import Master
from adamite.formats.noise import Noise
from adamite.rules.adam import Adam
from adamite.rules.base import Settings
from adamite.tracing.ops import Ops, Value

SPARSE_ADAM = Adam()
"""Adam for an optimizer whose gradients may be sparse, so that none of its state is in blocks."""


class Held(Codec):
    """Wraps another codec, holds its scalars still, and gives it fresh noise in place of even.

    The scalars are bounds. Before a step they must be `widened` to all that its settings can reach.
    """

    def __init__(self, codec: Codec) -> None:
        self._codec = codec
        self.holds, self.arrays = codec.holds, codec.arrays
        self.scalars, self.narrow = codec.scalars, codec.narrow  # type: ignore[misc]

    def decode(self, ops: Ops, stored: Mapping[str, Value], compute: str) -> dict[str, Value]:
        return self._codec.decode(ops, stored, compute)

    def encode(
        self, ops: Ops, new: Mapping[str, Value], noise: Noise, nans: bool
    ) -> dict[str, Value]:
        return self._codec.encode(ops, new, noise._replace(forgetting=None), nans)

    def advance(self, s: Settings, stored: Mapping[str, Value]) -> dict[str, Value]:
        return {scalar.name: stored[scalar.name] for scalar in self.scalars}

    def adopt(self, s: Settings) -> dict[str, float]:
        return self._codec.adopt(s)


def widened(codec: Codec, bounds: Mapping[str, float], s: Settings) -> dict[str, float]:
    """Give the scalars that a codec needs under some settings: `bounds`, unless one is too low.

    To raise a bound is to encode the whole tensor again, and a schedule may change the betas at
    every step. So a bound at least doubles. One that dense steps led to is its limit but for
    rounding, and stays.
    """
    wider, needed = dict(bounds), codec.adopt(s)
    for name, _, _, high in codec.scalars:
        if bounds[name] < needed[name] and not math.isclose(bounds[name], needed[name]):
            wider[name] = min(max(needed[name], 2 * bounds[name]), high)
    return wider


@functools.lru_cache(256)
def for_some_rows(form: Format) -> Format:
    codecs, master = [*map(Held, form.state_codecs)], isinstance(form.weight_codec, Master)
    return Format(form.rule, form.weights, form.gradient, codecs, master, form.average, form.idle)
