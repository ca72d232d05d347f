"""One leaf's step: the rule's `Program`, replayed in the order that lets XLA work in place."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from adamite.formats import FLOATS, Format
from adamite.formats.program import INDEX
from adamite.optax import coding
from adamite.optax.jax_ops import (
    OPS,
    element_numbers,
    in_blocks,
    is_traced,
    out_of_blocks,
    widened,
    with_derivative_of,
)
from adamite.optax.replay import Replay
from adamite.rules.base import Settings
from adamite.tracing.graph import Node
from adamite.tracing.ops import BLOCK, Value

_Arrays = dict[str, jax.Array]
T = TypeVar("T")


class Shared(NamedTuple):
    """What is the same for all the leaves that take one kind of step."""

    count: jax.Array  # type: ignore[assignment]  # Optax's name, though tuples have such a method
    coefficients: Mapping[str, Value]
    scalars: Mapping[str, Value]
    """The codecs' scalars after the step."""
    decoding: Mapping[str, Value]


class Step:
    """The format's weights are wide. Those of 16 bits are rounded afterwards, by a `Rounding`."""

    def __init__(self, form: Format) -> None:
        self.form, self._program = form, form.program()
        program, nodes = self._program, self._program.graph.nodes
        # Given every value as its own name, the program tells the names of the new scalars.
        scalars = program.advance(OPS, {name: name for name in nodes})
        t = scalars.pop("step")
        self._whole_t = [name for name, node in nodes.items() if node.arguments == (t, "int64")]
        self._own = {x.name: scalars.pop(x.name) for x in form.rule.scalars}
        self._of_codecs = scalars
        self._arrays = {key: program.results()[key] for key in form.arrays}
        self._slots = {key: x for key, x in program.unrounded.items() if key != "weights"}
        # One array's noise may read only that array, or XLA could overwrite none before the rest.
        # The state's rounding errors are thrown away with it, so the gradient is salt enough.
        draws = (name for name, x in nodes.items() if x.per_element and _is_draw(x))
        apart = len(form.arrays) > 1 and not form.per_block
        self._noise = {str(name): name for name in draws if apart}
        wanted = self._own, scalars, self._arrays, self._slots, self._noise
        names = [program.change, *(name for part in wanted for name in part.values())]
        self._replay = Replay(program.graph, names, self._own)
        self._decoder = coding.Decoder(form.state_codecs, form.compute)

        # If the change is made from the stored moments, nothing reads the old ones after they are
        # overwritten, and XLA needs no copy. That suits a step by their ratio. But integers hold
        # √v only within a range, so a step that also takes the gradient would lose its bound.
        reads = set(program.graph.sources([program.change], self._slots.values()))
        reads -= {*self._slots.values()}
        clamped = not {*form.arrays.values()} <= {*FLOATS}
        # Scales for each block need all its old values, and may correct the change for the new.
        self._stores_first = form.narrow and not form.per_block
        self._from_stored = (
            self._stores_first
            and form.rule.ratio is not None
            and reads.isdisjoint([*form.arrays, *["gradient"] * clamped])
        )
        self.leaf = jax.jit(self._leaf, inline=True)  # leaves of one shape are traced once

    def shared(self, s: Settings, count: jax.Array, scalars: Mapping[str, Value]) -> Shared:
        """`count` and the codecs' `scalars` are as they were before the step."""
        old = {key: OPS.cast(x, "float64") for key, x in {**scalars, "step": count}.items()}
        inputs = self._program.shared(vars(s), old, np.float64(1))
        inputs |= dict.fromkeys(self._whole_t, count.astype(np.uint32) + 1)  # exact beyond 2²⁴
        values = self._replay.shared(inputs, count if self.form.narrow else None)
        new = {key: values[name] for key, name in self._of_codecs.items()}
        return Shared(count, values, new, self._decoder.shared(new, count))

    @functools.cached_property
    def reads_weights(self) -> bool:
        wanted = [self._program.change, *self._slots.values(), *self._own.values()]
        return "weights" in self._replay.graph.sources(wanted)

    def _leaf(
        self, shared: Shared, gradient: jax.Array, weights: Any, arrays: _Arrays, scalars: _Arrays
    ) -> tuple[jax.Array, _Arrays, _Arrays]:
        """Give the weights' change, the new arrays and the rule's new scalars."""
        shape, form, blocked = gradient.shape, self.form, self._program.blocked

        def split(key: str, x: jax.Array) -> jax.Array:
            return in_blocks(x, 1 if key in form.per_block else BLOCK) if blocked else x

        def joined(x: jax.Array) -> jax.Array:
            return out_of_blocks(x) if blocked else x

        def loaded(arrays: _Arrays) -> dict[str, Value]:
            operands = {"gradient": gradient, "weights": weights, **arrays}
            wide = {k: widened(x, form.compute) for k, x in operands.items() if x is not None}
            wide[INDEX] = element_numbers(shape)
            given = {key: split(key, x) for key, x in wide.items()}
            given |= {key: OPS.cast(x, "float64") for key, x in scalars.items()}
            return {**shared.coefficients, **given}

        def written(arrays: _Arrays) -> _Arrays:
            given = loaded(arrays)
            exact = self._replay(given, self._slots)
            salts = dict.fromkeys(self._slots.values(), given["gradient"])
            given |= self._replay(given | salts, self._noise)
            given |= {self._slots[key]: x for key, x in exact.items()}
            encoded = self._replay(given, self._arrays)
            new = coding.narrowed(form.state_codecs, encoded, exact, zero=shared.count >> 31)
            return {key: joined(x) for key, x in new.items()}

        def kept(arrays: _Arrays) -> _Arrays:
            """Give the old arrays the dtypes and the sharding that `written` would."""
            zeros = {key: jnp.zeros_like(gradient, dtype) for key, dtype in form.arrays.items()}
            return {key: x + arrays[key].astype(x.dtype) for key, x in zeros.items()}

        # XLA's CPU compiler would work the new state out again in its loop over the weights, but it
        # fuses nothing across a branch. A GPU would have to wait for the condition, which is true.
        if self._stores_first and jax.default_backend() == "cpu":
            new = jax.lax.cond(shared.count >= 0, written, kept, arrays)
        else:
            new = written(arrays)
        given = loaded(arrays)
        new_scalars, wanted = self._replay(given, self._own), {"change": self._program.change}
        change = self._replay(given, wanted)["change"]
        if self._from_stored:
            slots = self._decoder(shared.decoding, new)
            given |= {self._slots[key]: split(key, x) for key, x in slots.items()}
            # The derivative by a beta is what is left of two large terms, and needs exact moments.
            change = with_derivative_of(self._replay(given, wanted)["change"], change)
        return joined(change), new, new_scalars


class Turns:
    """Has XLA's CPU compiler step some leaves one after another.

    A step that reduces blocks needs float32 temporaries, which that compiler would make for all
    the leaves at once. But it keeps a branch whole, and each branch here waits for the last.
    """

    def __init__(self, count: jax.Array) -> None:
        self._ready = count >= 0

    def take(self, step: Callable[[], T], alike: Callable[[], T]) -> T:
        """Run `step`. `alike` is never run, and gives results of the same shapes and dtypes."""
        if jax.default_backend() != "cpu" or not is_traced(self._ready):
            return step()
        results: T
        results, self._ready = jax.lax.cond(
            self._ready, lambda: (step(), True), lambda: (alike(), False)
        )
        return results


def _is_draw(node: Node) -> bool:
    """Whether it ends a draw of 16 bits of noise, whose salt is one of the new slots."""
    return node.operation == "and_" and node.arguments[1] == 0xFFFF
