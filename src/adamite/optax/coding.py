"""Codecs on their own, outside a `Program`: reading state, converting it, and rounding weights."""

import enum
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import jax
import numpy as np

from adamite import formats
from adamite.formats import FLOATS, Codec, noise
from adamite.formats.program import INDEX
from adamite.frontend import state as shared_state
from adamite.optax.jax_ops import (
    OPS,
    element_numbers,
    in_blocks,
    out_of_blocks,
    widened,
    with_derivative_of,
)
from adamite.optax.replay import Replay
from adamite.tracing import Scope, Symbol, Tracer
from adamite.tracing.ops import BLOCK, Value

_STREAM_GAP = 0x9E3779B9  # so far apart that no two seeds in use share a stream
SCRAMBLER = 0x21F0AAAD
"""A product with this odd number has all of the other factor's bits mixed into its high ones."""


class Stream(enum.IntEnum):
    """One rounding may feed another, so each kind has noise of its own. A `Program` has 0."""

    CONVERSION = 1
    WEIGHTS = 2
    CHAIN = 3


def _noise(ops: Tracer, stream: Stream, salt: Symbol) -> noise.Noise:
    seed = ops.input("seed", "int64") + stream * _STREAM_GAP % 2**32
    index = ops.input(INDEX, "int32", Scope.ELEMENT)
    return noise.Noise(ops, seed, ops.input("count", "int64"), index, salt)


def _scalars(ops: Tracer, codecs: Sequence[Codec]) -> dict[str, Symbol]:
    return {x.name: ops.input(x.name, "float64") for codec in codecs for x in codec.scalars}


class _Coder:
    """Its `shared` takes the codecs' scalars, and its result is for all the leaves."""

    def __init__(
        self, ops: Tracer, results: Mapping[str, Symbol], per_block: Sequence[str] = ()
    ) -> None:
        self._per_block = per_block
        self._names = {key: x.name for key, x in results.items()}
        self._replay = Replay(ops.graph(), self._names.values())

    def shared(
        self, scalars: Mapping[str, Value], count: jax.Array, seed: Value = 0
    ) -> dict[str, Value]:
        numbers = {key: OPS.cast(x, "float64") for key, x in scalars.items()}
        return self._replay.shared(
            numbers | {"seed": seed, "count": count.astype(np.uint32)}, count
        )

    def _run(self, shared: Mapping[str, Value], arrays: Mapping[str, Value]) -> dict[str, Value]:
        if not self._per_block:
            return self._replay({**shared, **arrays}, self._names)
        blocks = {k: in_blocks(x, 1 if k in self._per_block else BLOCK) for k, x in arrays.items()}
        results = self._replay({**shared, **blocks}, self._names)
        return {key: out_of_blocks(x) for key, x in results.items()}


def _per_block(codecs: Sequence[Codec]) -> list[str]:
    return [key for codec in codecs for key in codec.per_block]


class Decoder(_Coder):
    """Works out the slots that some codecs hold."""

    def __init__(self, codecs: Sequence[Codec], compute: str) -> None:
        ops, self._compute = Tracer(), compute
        stored = _scalars(ops, codecs)
        for key, dtype in shared_state.arrays_of(codecs).items():
            scope = Scope.BLOCK if key in _per_block(codecs) else Scope.ELEMENT
            stored[key] = ops.input(key, compute if dtype in FLOATS else "int32", scope)
        super().__init__(
            ops, shared_state.decoded(ops, codecs, stored, compute), _per_block(codecs)
        )

    def __call__(
        self, shared: Mapping[str, Value], arrays: Mapping[str, jax.Array]
    ) -> dict[str, jax.Array]:
        return self._run(shared, {key: widened(x, self._compute) for key, x in arrays.items()})


class Encoder(_Coder):
    """Stores slots that come from another format."""

    def __init__(self, codecs: Sequence[Codec], compute: str) -> None:
        ops, self._codecs = Tracer(), codecs
        new = {x: ops.input(x, compute, Scope.ELEMENT) for codec in codecs for x in codec.holds}
        random = _noise(ops, Stream.CONVERSION, next(iter(new.values())))
        new |= _scalars(ops, codecs)
        parts = [codec.encode(ops, new, random, nans=True) for codec in codecs]
        super().__init__(
            ops, {key: x for part in parts for key, x in part.items()}, _per_block(codecs)
        )

    def __call__(
        self, shared: Mapping[str, Value], slots: Mapping[str, jax.Array]
    ) -> dict[str, jax.Array]:
        index = element_numbers(next(iter(slots.values())).shape)
        encoded = self._run(shared, {**slots, INDEX: index})
        return narrowed(self._codecs, encoded, slots)


class _Rounder(_Coder):
    def __init__(self, dtype: str, stream: Stream) -> None:
        ops = Tracer()
        theta, change, gradient = (
            ops.input(key, "float32", Scope.ELEMENT) for key in ("theta", "change", "gradient")
        )
        # The salt is made of stored bits alone, which do not depend on how a step was compiled.
        bits = ops.bits(gradient) ^ ops.input("state", "int32", Scope.ELEMENT)
        salt = ops.cast((bits * SCRAMBLER) >> 8, "float32")
        codec = formats.weight_codec(dtype, master=False)
        new = codec.encode(ops, {"weights": theta + change}, _noise(ops, stream, salt), nans=True)
        target = new["weights"]
        super().__init__(ops, {"change": ops.where(target == theta, 0.0, target - theta)})
        self.leaf = jax.jit(self._leaf, inline=True)  # leaves of one shape are traced once

    def _leaf(self, shared: Any, theta: Any, change: Any, gradient: Any, state: jax.Array) -> Any:
        floats = {"theta": theta, "change": change, "gradient": gradient}
        given = {key: x.astype("float32") for key, x in floats.items()}
        given |= {**shared, INDEX: element_numbers(given["theta"].shape), "state": integers(state)}
        return with_derivative_of(self._replay(given, self._names)["change"], given["change"])


_rounder = functools.cache(_Rounder)


class Rounding:
    """Turns a step's changes of 16-bit weights into ones that lead to values which they can hold.

    `optax.apply_updates` adds and rounds to nearest, and then has nothing left to round.
    """

    def __init__(self, stream: Stream, count: jax.Array, seed: Value) -> None:
        self._stream = stream
        self._shared = functools.cache(lambda rounder: rounder.shared({}, count, seed))

    def of(self, dtype: Any) -> Callable[..., Any]:
        """Give the function of weights of this dtype, their change, a gradient and some state.

        The last two salt the noise. Together they should not repeat when a run is restarted.
        """
        rounder = _rounder(dtype.name, self._stream)
        return functools.partial(rounder.leaf, self._shared(rounder))


def integers(x: jax.Array) -> jax.Array:
    """Give int32s that tell a stored array's values apart."""
    return x.view(f"int{8 * x.dtype.itemsize}").astype(np.int32)


def narrowed(
    codecs: Sequence[Codec],
    encoded: Mapping[str, jax.Array],
    exact: Mapping[str, jax.Array],
    zero: Value = 0,
) -> dict[str, jax.Array]:
    """Give encoded arrays their stored dtypes, and the derivatives of the `exact` slots.

    A `zero` that LLVM can't see through keeps it from narrowing the test for NaNs to 16 bits too,
    which makes the whole loop take twice as long.
    """
    arrays = {}
    for codec in codecs:
        for key, dtype in codec.arrays.items():
            x = _stored_as(encoded[key], dtype, zero)
            if dtype not in FLOATS:
                x = _without_derivative(x, [exact[name] for name in codec.holds])
            elif codec.narrow:
                x = with_derivative_of(x, exact[key])
            arrays[key] = x
    return arrays


def _stored_as(x: jax.Array, dtype: str, zero: Value) -> jax.Array:
    """A value that is exact in bfloat16 is its high half. A cast would spend time on rounding."""
    if dtype == "bfloat16":
        high: jax.Array = (OPS.bits(x) >> 16) ^ zero
        return high.astype(np.int16).view(dtype)
    return x.astype(dtype)


@jax.custom_jvp
def _without_derivative(codes: jax.Array, exact: list[jax.Array]) -> jax.Array:
    return codes


@_without_derivative.defjvp
def _refuse(values: Any, tangents: Any) -> NoReturn:
    raise TypeError(
        "state_bits=8 or 4 can't be differentiated: the state is integers, so every derivative "
        "through it would be zero. Use state_bits=16 or 32."
    )
