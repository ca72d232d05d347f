"""The codec: how the weights, a slot of state, or a pair of slots is stored."""

from collections.abc import Mapping
from typing import ClassVar

from adamite.formats.noise import Noise
from adamite.rules.base import Scalar, Settings
from adamite.tracing.ops import Ops, Value

ITEMSIZE = {"float64": 8, "float32": 4, "bfloat16": 2, "float16": 2, "int16": 2, "int8": 1}
"""The dtypes that engines load and store."""
FLOATS = ("float64", "float32", "bfloat16", "float16")


class Codec:
    """Turns stored arrays into the floats that a rule sees, and back.

    An engine loads a float as the format's `compute` dtype, and an integer as a signed int32.
    It narrows what `encode` returns to the array's dtype.
    """

    holds: tuple[str, ...]
    """The names of the slots that it stores, or "weights"."""
    arrays: Mapping[str, str]
    """The dtype of each array that it stores, by its key in the state."""
    per_block: tuple[str, ...] = ()
    """The keys of the arrays that have one item for each block, and not for each element."""
    scalars: ClassVar[tuple[Scalar, ...]] = ()
    """What it keeps for a whole tensor."""
    narrow: bool = True
    """Whether it rounds by itself, to fewer bits than a float32 has."""

    def decode(self, ops: Ops, stored: Mapping[str, Value], compute: str) -> dict[str, Value]:
        """Work out the values that it holds, from its arrays and scalars."""
        raise NotImplementedError

    def encode(
        self, ops: Ops, new: Mapping[str, Value], noise: Noise, nans: bool
    ) -> dict[str, Value]:
        """Work out its arrays, and any scalars that depend on the values, from the new values.

        `new` also has the scalars that `advance` gave. Without `nans`, no value is a NaN.
        """
        raise NotImplementedError

    def correction(self, ops: Ops, s: Settings, new: Mapping[str, Value], noise: Noise) -> Value:
        """Work out what a step adds to the weights to make up for `encode`'s rounding, if any.

        What it shares with `encode` is worked out once. A conversion does not call it.
        """
        return None

    def advance(self, s: Settings, stored: Mapping[str, Value]) -> dict[str, Value]:
        """Work out, one step on, those of its scalars that depend only on the settings."""
        return {}

    def adopt(self, s: Settings) -> dict[str, float]:
        """Give those same scalars for state that comes from another codec."""
        return {}

    def check(self, s: Settings) -> None:
        """Raise ValueError for settings under which it can't follow float32."""


class Plain(Codec):
    """Stores one value as a float32 or a float64."""

    narrow = False

    def __init__(self, name: str, dtype: str) -> None:
        self.holds, self.arrays = (name,), {name: dtype}

    def decode(self, ops: Ops, stored: Mapping[str, Value], compute: str) -> dict[str, Value]:
        return {name: stored[name] for name in self.holds}

    def encode(
        self, ops: Ops, new: Mapping[str, Value], noise: Noise, nans: bool
    ) -> dict[str, Value]:
        return {name: new[name] for name in self.holds}
