"""The transformations that round 16-bit weights at random for any other optimizer."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax  # type: ignore[import-untyped]

from adamite.optax import callers, coding
from adamite.optax.arguments import seed_word
from adamite.optax.jax_ops import is_narrow, is_none
from adamite.optax.leaves import needs_params
from adamite.optax.state import RoundingState


def stochastic_rounding(*, seed: int | None = None) -> optax.GradientTransformationExtraArgs:
    """Round 16-bit weights up or down at random, so as to keep their mean. It ends a chain.

    Each update is changed so that `optax.apply_updates` has nothing left to round. The updates of
    wider weights pass through unchanged. `update` needs `params`.

    Args:
        seed: Seeds the rounding, so that `update` needs no key. By default it is 0.

    Examples:
        >>> params = jnp.ones(10_000, jnp.bfloat16)
        >>> optimizer = optax.chain(optax.sgd(1e-4), stochastic_rounding())
        >>> updates, _ = optimizer.update(jnp.ones_like(params), optimizer.init(params), params)
        >>> round(float(optax.apply_updates(params, updates).mean(dtype=jnp.float32)), 4)
        0.9999
    """
    word = seed_word(seed)

    def init(params: Any) -> RoundingState:
        return RoundingState(jnp.zeros((), jnp.int32))

    def update(updates: Any, state: RoundingState, params: Any = None, **unused: Any) -> Any:
        if params is None:
            raise needs_params("to round the steps of 16-bit weights")
        count = jnp.asarray(state.rounding_count)
        rounding = coding.Rounding(coding.Stream.CHAIN, count, word)
        last = callers.leave_rounding_to_us(any(map(is_narrow, jax.tree.leaves(params))))

        def rounded(change: Any, weights: Any) -> Any:
            if change is None or not (last and is_narrow(weights)):
                return change
            weights, change = jnp.asarray(weights), jnp.asarray(change)
            # The last bits of a float32 depend on how it was compiled, so they make no salt.
            salts = change.astype("bfloat16"), _checksum(weights)
            new = rounding.of(weights.dtype)(weights, change, *salts)
            return new.astype(jnp.promote_types(change.dtype, weights.dtype))

        new = jax.tree.map(rounded, updates, params, is_leaf=is_none)
        return new, RoundingState(optax.safe_increment(count))

    return optax.GradientTransformationExtraArgs(init, update)


def in_float32(
    inner: optax.GradientTransformation, *, seed: int | None = None
) -> optax.GradientTransformationExtraArgs:
    """Run any optimizer as if 16-bit weights were float32, and round its result at random.

    This is for wrappers that work out new weights themselves, such as `schedule_free`. The
    optimizer sees float32 gradients and parameters, so by default its state is float32 too. No
    float32 copy of the weights is kept.

    Args:
        inner: The optimizer, with all of its wrappers.
        seed: Seeds the rounding. By default it is 0.
    """
    inner, rounding = optax.with_extra_args_support(inner), stochastic_rounding(seed=seed)

    def init(params: Any) -> Any:
        return inner.init(_widened(params)), rounding.init(params)

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> Any:
        changes, first = inner.update(_widened(updates), state[0], _widened(params), **extra)
        changes, second = rounding.update(changes, state[1], params)
        return changes, (first, second)

    return optax.GradientTransformationExtraArgs(init, update)


def _checksum(weights: jax.Array) -> jax.Array:
    """Give a number that changes as soon as any one of the weights moves.

    No gradient comes this far, and a restarted run's first updates may be the same every time.
    """
    # XLA's CPU compiler would store the integers for a plain sum, but not for a pair of them.
    bits, zero = coding.integers(weights), np.int32(0)
    total, parity = jax.lax.reduce(
        (bits, bits), (zero, zero), lambda x, y: (x[0] + y[0], x[1] ^ y[1]), range(bits.ndim)
    )
    # The noise is nearly linear in its salt, and a sum that fell steadily would lock into step.
    mixed: jax.Array = (total + (parity << 16)) * coding.SCRAMBLER
    return mixed ^ (mixed >> 16)


def _widened(tree: Any) -> Any:
    return jax.tree.map(lambda x: x.astype("float32") if is_narrow(x) else x, tree)
