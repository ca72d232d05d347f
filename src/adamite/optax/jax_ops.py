"""The back end of JAX arrays. It needs no 64-bit type, since by default JAX has none."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from adamite.formats import FLOATS
from adamite.tracing.ops import BLOCK, Kind, Ops, Over, Value, identity


def is_traced(x: Value) -> bool:
    """Whether its value is unknown, as under `jit`, or is being differentiated."""
    return isinstance(x, jax.core.Tracer)


def is_none(x: Value) -> bool:
    """As a tree's `is_leaf`, it gives None a place among the leaves."""
    return x is None


def is_narrow(x: Value) -> bool:
    """Whether it is an array of 16-bit floats."""
    return getattr(x, "dtype", None) in (jnp.bfloat16, jnp.float16)


def widest_float() -> Any:
    return jax.dtypes.canonicalize_dtype("float64")


def _library(*values: Value) -> Any:
    """Known numbers stay NumPy's, so that 1 - β and its like are worked out in float64."""
    return jnp if any(isinstance(x, jax.Array) for x in values) else np


class JaxOps(Ops):
    """Its further methods are operations that only a `Replay` puts into a graph."""

    def sqrt(self, x: Value) -> Value:
        return _library(x).sqrt(x)

    def log(self, x: Value) -> Value:
        return _library(x).log(x)

    def exp(self, x: Value) -> Value:
        return _library(x).exp(x)

    def atan2(self, y: Value, x: Value) -> Value:
        return _library(y, x).arctan2(y, x)

    def maximum(self, x: Value, y: Value) -> Value:
        return _library(x, y).maximum(x, y)

    def where(self, condition: Value, x: Value, y: Value) -> Value:
        return _library(condition, x, y).where(condition, x, y)

    def full_like(self, x: Value, value: Value) -> Value:
        return jnp.full_like(x, value)

    def bits(self, x: Value) -> Value:
        return x.view(np.int32)

    def from_bits(self, x: Value) -> Value:
        return x.view(np.float32)

    def cast(self, x: Value, dtype: str) -> Value:
        return x.astype(jax.dtypes.canonicalize_dtype(dtype) if _library(x) is jnp else dtype)

    def reduce(self, x: Value, kind: Kind, over: Over) -> Value:
        if over == "block":
            return (jnp.max if kind == "max" else jnp.sum)(x, -1, keepdims=True)
        x = self.cast(x, "float64")
        if kind == "count":
            return jnp.asarray(float(x.size), x.dtype)
        if kind == "max":
            return jnp.max(x, initial=identity(kind))
        return jnp.sum(x * x if kind == "squares" else x)

    def constant(self, x: float) -> Value:
        return np.float64(x)

    def ungrouped_product(self, x: Value, factor: float) -> Value:
        """XLA may turn (c x)² into c² x², which is 0 × ∞ where a codec's c brings x into range."""
        product = x * factor
        return jnp.where(product == product, product, np.nan)

    def power(self, base: Value, exponent: Value) -> Value:
        """A known base keeps its digits, which float32 would lose t times over in βᵗ."""
        if isinstance(base, jax.Array):
            return base**exponent
        return self.exp(self._log_of_power(base, exponent))

    def one_less_power(self, base: Value, exponent: Value) -> Value:
        """In float32, 1 - βᵗ would lose three of its seven digits at β = 0.999."""
        return -_library(base, exponent).expm1(self._log_of_power(base, exponent))

    def _log_of_power(self, base: Value, exponent: Value) -> Value:
        safe = self.where(base == 0, 1.0, base)  # or the derivative would be NaN
        return self.where((base == 0) & (exponent != 0), -np.inf, exponent * self.log(safe))


OPS = JaxOps()


def widened(array: jax.Array, compute: str) -> jax.Array:
    """Load a stored array as a codec expects it."""
    return array.astype(compute if array.dtype.name in FLOATS else "int32")


def in_blocks(x: jax.Array, size: int = BLOCK) -> jax.Array:
    """Give the blocks a last axis of their own."""
    return x.reshape(*x.shape[:-1], x.shape[-1] // size, size)


def out_of_blocks(x: jax.Array) -> jax.Array:
    return jax.lax.collapse(x, x.ndim - 2, x.ndim)


def element_numbers(shape: Sequence[int]) -> jax.Array:
    """Number the elements in row-major order, by axis so that any sharding suits. They wrap."""
    numbers = jnp.zeros((), jnp.int32)
    for length in shape:
        along = jnp.arange(length, dtype=jnp.int32).reshape((1,) * numbers.ndim + (length,))
        numbers = numbers[..., None] * length + along
    return numbers


@jax.custom_jvp
def with_derivative_of(rounded: jax.Array, exact: jax.Array) -> jax.Array:
    """Rounding at random keeps the mean, so on average it has the exact value's derivative."""
    return rounded


@with_derivative_of.defjvp
def _pass_on(values: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    return with_derivative_of(*values), tangents[1].astype(values[0].dtype)
