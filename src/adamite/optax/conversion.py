"""State in one format, read or rewritten in another."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax  # type: ignore[import-untyped]

from adamite.formats import packed
from adamite.optax import state as states
from adamite.optax.arguments import seed_word
from adamite.optax.coding import Encoder
from adamite.optax.state import ADAM_SLOTS, Layout, QuantizedAdamState
from adamite.rules.adam import ADAM
from adamite.rules.options import Choice
from adamite.tracing.ops import Value

# The stored ratio of a peak is taken with its rounded value, which may be this much too low.
_ROOM = 1.125


def converted(
    new: Layout, count: jax.Array, stored: Mapping[str, Any], seed: Value
) -> dict[str, Any]:
    """Store a rule's slots under another layout's keys. The rule's scalars stay as they are."""
    rule = new.rule
    slots = states.slots_of(rule, count, stored, new.compute)
    for slot in rule.slots:  # one whose flag has just been turned on
        if slot.name not in slots and slots:
            zeros = optax.tree.zeros_like(next(iter(slots.values())))
            slots[slot.name] = slots.get(slot.starts_as or "", zeros)
    scalars = {scalar.name: _ratio_bound(new, slots) for scalar in new.scalars}

    @functools.cache
    def encoding(own: Layout) -> Any:
        encoder = Encoder(own.codecs, new.compute)
        return functools.partial(encoder, encoder.shared(scalars, count, seed))

    def encoded(slots: Mapping[str, jax.Array]) -> Any:
        return new.closed(encoding(new.suited_to(next(iter(slots.values())).shape))(slots))

    arrays = states.by_leaf(encoded, slots, new.arrays)
    return arrays | scalars | {scalar.name: stored[scalar.name] for scalar in rule.scalars}


def _ratio_bound(layout: Layout, slots: Mapping[str, Any]) -> jax.Array:
    """Measure the largest |m|/√v, so that the betas which led to the state need not be known."""
    ratio, largest = layout.rule.ratio, jnp.float32(1)
    assert ratio is not None
    for m, v in zip(*(jax.tree.leaves(slots[key]) for key in (ratio.m, ratio.v)), strict=True):
        root = jnp.maximum(jnp.sqrt(v) if ratio.squared else v, packed.ROOT_MIN)
        largest = jnp.fmax(largest, jnp.nanmax(abs(m) / root, initial=0).astype("float32"))
    return _ROOM * jnp.minimum(largest, packed.LARGEST_BOUND)


def _is_adam_s(node: Any) -> bool:
    return isinstance(node, optax.ScaleByAdamState | QuantizedAdamState)


def _adam_states(state: Any) -> list[Any]:
    found = [node for node in jax.tree.leaves(state, _is_adam_s) if _is_adam_s(node)]
    if not found:
        raise ValueError(
            f"There is no state of Adam in this {type(state).__name__}. Give what init returns, or "
            "a tree that holds it, such as the opt_state of an nnx.Optimizer."
        )
    return found


def read_moments(state: Any) -> tuple[Any, Any]:
    """Read m and v from the state of `adam`, `adamw` or `scale_by_adam`, in any format.

    Args:
        state: The state, or a tree that holds it once, such as the state of a chain.

    Returns:
        Two trees like the parameters. Those of 8- and 4-bit state are float32.
    """
    found, *others = _adam_states(state)
    if others:
        raise ValueError(f"The state holds {1 + len(others)} states of Adam. Give one of them.")
    return found.mu, found.nu


def to_optax(state: Any) -> Any:
    """Make Optax's own state from 8- or 4-bit state, with the moments in float32.

    Args:
        state: The state of `adam`, `adamw` or `scale_by_adam`, or a tree that holds some. All else
            in it stays as it is.
    """

    def convert(node: Any) -> Any:
        return optax.ScaleByAdamState(node.count, node.mu, node.nu) if _is_adam_s(node) else node

    _adam_states(state)
    return jax.tree.map(convert, state, is_leaf=_is_adam_s)


def from_optax(state: Any, *, state_bits: int = 8, seed: int | None = None) -> Any:
    """Make 8- or 4-bit state from Optax's own.

    Args:
        state: The state of Optax's or adamite's `adam`, `adamw` or `scale_by_adam`, or a tree that
            holds some. All else in it stays as it is.
        state_bits: 8 or 4, as for the transformation that is to take the state.
        seed: Seeds the random rounding. By default it is 0.
    """
    Choice(8, 4).check("state_bits", state_bits)
    word, layout = seed_word(seed), states.layout(ADAM, ADAM_SLOTS, state_bits, None, "float32")

    def convert(node: Any) -> Any:
        if not isinstance(node, optax.ScaleByAdamState):
            return node
        count, stored = states.opened(node)
        return QuantizedAdamState(count, converted(layout, count, stored, word))

    _adam_states(state)
    return jax.tree.map(convert, state, is_leaf=_is_adam_s)
