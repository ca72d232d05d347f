"""`init` and `update` for any rule: from trees to leaves and back."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax  # type: ignore[import-untyped]

from adamite.optax import arguments, callers, coding, conversion
from adamite.optax import state as states
from adamite.optax.arguments import Arguments
from adamite.optax.jax_ops import is_none, is_traced, widest_float
from adamite.optax.leaves import Leaf, gather, needs_params
from adamite.optax.state import Layout
from adamite.optax.step import Shared, Step, Turns
from adamite.rules.base import Settings


class Transformation:
    """It keeps nothing between calls. `packed` makes the state of a count and what is stored.

    Without `rounds`, its updates are not meant to be the last word on 16-bit weights.
    """

    def __init__(
        self, given: Arguments, mask: Any, packed: Callable[..., Any], rounds: bool = True
    ) -> None:
        self._given, self._mask, self._packed, self._rounds = given, mask, packed, rounds

    def init(self, params: Any) -> Any:
        given, bits = self._given, self._given.state_bits
        if is_traced(bits):
            raise ValueError(
                "state_bits decides the state's dtypes, so init must know it, and here it is "
                'traced. Give optax.inject_hyperparams static_args="state_bits".'
            )
        if jax.tree.leaves(params):  # optax.tree.map_params gives a stand-in that has none
            arguments.decayed(self._mask, params)

        def zeros(key: str, param: Any) -> jax.Array:
            return self._layout(bits, states.width(param)).zeros(key, param)

        usual = self._layout(bits, 32)  # the keys are the same for weights of any width
        stored = {x.name: jnp.float32(x.start) for x in usual.scalars}
        count = given.checked_when_known(usual, jnp.zeros((), jnp.int32), stored)
        stored |= {key: jax.tree.map(functools.partial(zeros, key), params) for key in usual.arrays}
        # As a tree like the parameters, optax.tree.map_params would shard these as it does them.
        leaves = len(jax.tree.leaves(params, is_none))
        stored |= {x.name: jnp.full(leaves, x.start, widest_float()) for x in given.rule.scalars}
        return self._packed(count, stored)

    def update(self, updates: Any, state: Any, params: Any = None, **unused: Any) -> Any:
        """As in Optax, keywords are ignored: a chain gives every member those of the others."""
        return self.scheduled_update(updates, state, params, {})

    def scheduled_update(
        self, updates: Any, state: Any, params: Any, counts: Mapping[str, jax.Array]
    ) -> tuple[Any, Any]:
        """`counts` has the steps that a schedule has taken, for any that keeps its own count."""
        given, (count, stored) = self._given, states.opened(state)
        old = states.stored_layout(given.rule, stored)
        bits = _stored_bits(old, stored) if is_traced(given.state_bits) else given.state_bits
        usual = self._layout(bits, 32)
        leaves, structure = gather(updates, params, stored, old)
        if old.arrays.keys() != usual.arrays.keys():
            stored = conversion.converted(usual, count, stored, given.seed)
            leaves, _ = gather(updates, params, stored, usual)
        rounds = self._rounds and _has_to_round(leaves, given.state_bits)
        scalars = {x.name: jnp.asarray(stored[x.name]) for x in usual.scalars}
        own = {x.name: _per_leaf(x.name, stored, len(leaves)) for x in given.rule.scalars}
        count = given.checked_when_known(usual, count, scalars)
        options = given.at({"lr": count, "weight_decay": count, **counts})
        new_scalars = dict(scalars)

        @functools.cache
        def prepared(layout: Layout, decays: bool) -> tuple[Step, Shared]:
            mine = options if decays else options | {"weight_decay": 0.0}
            s = given.settings(mine)
            step = layout.step((*given.rule.idle_options(mine), *_absent_decays(s)))
            if params is None and step.reads_weights:
                raise needs_params("to decay them, or for the rule to read")
            shared = step.shared(s, count, scalars)
            new_scalars.update({key: x.astype("float32") for key, x in shared.scalars.items()})
            return step, shared

        rounding = coding.Rounding(coding.Stream.WEIGHTS, count, given.seed)
        turns = Turns(count)

        def stepped(number: int, leaf: Leaf, decays: bool) -> tuple[Any, dict[str, Any]]:
            mine = {key: x[number] for key, x in own.items()}
            if leaf.gradient is None:
                return None, leaf.stored | mine
            layout = self._layout(bits, leaf.width)
            step, shared = prepared(layout.suited_to(leaf.gradient.shape), decays)
            try:
                step.form.check_shape(leaf.gradient.shape)
            except TypeError as error:
                raise TypeError(f"Can't step {leaf.name}: {error}.") from None
            rounded = rounding.of(leaf.weights.dtype) if rounds and leaf.width == 16 else None

            def taken() -> tuple[Any, dict[str, Any]]:
                operands = leaf.gradient, leaf.weights, layout.opened(leaf.stored)[1], mine
                change, arrays, scalars = step.leaf(shared, *operands)
                if rounded:
                    whole = (x for key, x in arrays.items() if key not in step.form.per_block)
                    first = next(whole, count)  # the old one has been overwritten
                    change = rounded(leaf.weights, change, leaf.gradient, first)
                return change.astype(leaf.dtype), layout.closed(arrays) | scalars

            if not step.form.per_block:
                return taken()
            return turns.take(
                taken, lambda: (jnp.zeros_like(leaf.gradient, leaf.dtype), leaf.stored | mine)
            )

        decays = arguments.decayed(self._mask, updates)
        results = [stepped(number, leaf, decays[number]) for number, leaf in enumerate(leaves)]
        new = {key: structure.unflatten(x[key] for _, x in results) for key in usual.arrays}
        new |= {key: jnp.array([x[key] for _, x in results], own[key].dtype) for key in own}
        new_state = self._packed(optax.safe_increment(count), new | new_scalars)
        return structure.unflatten(update for update, _ in results), new_state

    def _layout(self, bits: int | None, width: int) -> Layout:
        given, compute = self._given, "float64" if width == 64 else "float32"
        return states.layout(given.rule, given.slots, bits or width, given.mu_dtype, compute)


def _stored_bits(layout: Layout, stored: Mapping[str, Any]) -> int | None:
    """What `init` was told of a `state_bits` that is now traced still shows in the state."""
    if isinstance(layout, states.NibbleLayout):
        return 4
    arrays = jax.tree.leaves(stored.get(layout.usual_key))
    slots = max((len(codec.holds) for codec in layout.codecs), default=1)  # that share an array
    return max((8 * x.dtype.itemsize // slots for x in arrays), default=None)


def _absent_decays(s: Settings) -> list[str]:
    """Name the kinds of weight decay that are known to be off, and so need no weights."""
    return [key for key in ("l2", "decay") if not is_traced(x := getattr(s, key)) and x == 0]


def _has_to_round(leaves: list[Leaf], state_bits: Any) -> bool:
    """Whether there are 16-bit weights, whose rounding is left to this transformation."""
    trained = [leaf for leaf in leaves if leaf.gradient is not None]
    if any(leaf.weights is None for leaf in trained):
        # A state that was given its width tells nothing of the weights. Their gradients do.
        widths = (x.width if state_bits is None else states.width(x.gradient) for x in trained)
        if 16 in widths:
            raise needs_params("to round the steps of 16-bit weights")
        return False
    return callers.leave_rounding_to_us(any(leaf.width == 16 for leaf in trained))


def _per_leaf(key: str, stored: Mapping[str, Any], leaves: int) -> jax.Array:
    if (x := jnp.asarray(stored[key])).shape != (leaves,):
        raise ValueError(
            f"Can't use the state: its {key} has the shape {x.shape}, and needs one item for each "
            f"of the {leaves} leaves of the gradients."
        )
    return x
