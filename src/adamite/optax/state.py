"""The types of state, and the layout of a rule's slots in it."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax  # type: ignore[import-untyped]

from adamite import formats
from adamite.formats import ITEMSIZE, Format
from adamite.formats.codec import Plain
from adamite.formats.fallback import fall_back
from adamite.formats.halves import Rounded
from adamite.formats.nibbles import Nibbles
from adamite.frontend import state as shared_state
from adamite.optax.coding import Decoder
from adamite.optax.jax_ops import in_blocks, out_of_blocks
from adamite.optax.step import Step
from adamite.rules.adam import ADAM
from adamite.rules.base import Rule, Slot, cached_for_rule
from adamite.tracing.ops import BLOCK

ADAM_SLOTS = shared_state.narrowable(ADAM)
OPTAX_NAMES = dict(zip((slot.name for slot in ADAM_SLOTS), ("mu", "nu"), strict=True))
"""What Optax calls each of Adam's slots."""

(_WORDS,) = shared_state.arrays_of(formats.state_codecs(ADAM, ADAM_SLOTS, 8, "float32"))
_NIBBLES, _SCALES = Nibbles.arrays
_Arrays = dict[str, jax.Array]


class RuleState(NamedTuple):
    """The state of `from_rule`: a pytree of arrays, which Flax and Orbax save like any other."""

    count: jax.Array  # type: ignore[assignment]  # Optax's name, though tuples have such a method
    """The number of steps taken, as an int32."""
    format_2: dict[str, Any]
    """Each stored array as a tree like the parameters, and each of the rule's scalars as a vector
    with an item for each leaf. The version is in the field's name, since under `jit` a tree's
    structure is known and its values are not."""


class QuantizedAdamState(RuleState):
    """With `state_bits` of 8 or 4, this stands where Optax has its `ScaleByAdamState`.

    It has the fields of a `RuleState`. `mu` and `nu` are worked out from them when they are read.
    """

    __slots__ = ()

    @property
    def mu(self) -> Any:
        """The first moments in float32, as a tree like the parameters."""
        return slots_of(ADAM, self.count, self.format_2)[ADAM_SLOTS[0].name]

    @property
    def nu(self) -> Any:
        """The second moments in float32, as a tree like the parameters."""
        return slots_of(ADAM, self.count, self.format_2)[ADAM_SLOTS[1].name]


class RoundingState(NamedTuple):
    """The state of `stochastic_rounding`."""

    rounding_count: jax.Array
    """The number of steps taken, as an int32. Its name leaves "count" to the optimizer's."""


class AdamState(NamedTuple):
    """Release 0.2.0's pickles name this class here. `upgrade` reads it."""

    count: jax.Array  # type: ignore[assignment]
    format_1: dict[str, Any]
    needs_params: jax.Array | None


def adam_state(count: jax.Array, stored: dict[str, Any]) -> Any:
    """Make Optax's own state of what is stored, if it can hold that."""
    if stored.keys() != OPTAX_NAMES.keys():
        return QuantizedAdamState(count, stored)
    return optax.ScaleByAdamState(count, *(stored[key] for key in OPTAX_NAMES))


def opened(state: Any) -> tuple[jax.Array, Mapping[str, Any]]:
    """Give a state's count, and all else that it stores by key."""
    if isinstance(state, RuleState):
        return jnp.asarray(state.count), state.format_2
    if isinstance(state, optax.ScaleByAdamState):
        return jnp.asarray(state.count), {k: getattr(state, x) for k, x in OPTAX_NAMES.items()}
    raise not_ours(state)


def not_ours(state: Any) -> TypeError:
    return TypeError(
        f"The state is a {type(state).__name__}, and not laid out as init lays it out. Restore a "
        "checkpoint with init(params) as its target, or through adamite.optax.upgrade if release "
        "0.2.0 saved it."
    )


class Layout:
    """How one leaf's slots are stored, and the steps that work on them."""

    def __init__(self, rule: Rule, codecs: list[formats.Codec], compute: str) -> None:
        self.rule, self.codecs, self.compute = rule, codecs, compute
        self.arrays = shared_state.arrays_of(codecs)
        self.scalars = [scalar for codec in codecs for scalar in codec.scalars]
        wide = {slot.name for slot in rule.slots if slot.wide}
        self.usual_key = next((key for key in reversed(self.arrays) if key not in wide), "")
        """The key of an array that has the state's width. It is not m, whose dtype may differ."""
        self._steps: dict[tuple[str, ...], Step] = {}

    def step(self, zeros: tuple[str, ...]) -> Step:
        """Give the step for settings of which those named are known to be 0."""
        if zeros not in self._steps:
            wide = self.compute
            self._steps[zeros] = Step(Format(self.rule, wide, wide, self.codecs, False, idle=zeros))
        return self._steps[zeros]

    def suited_to(self, shape: Sequence[int]) -> "Layout":
        """Give the layout whose codecs store a leaf of this shape."""
        return self

    def expected(self, key: str, shape: Sequence[int]) -> tuple[str, tuple[int, ...]]:
        """Give the dtype and the shape of one of a leaf's arrays."""
        return self.arrays[key], (*shape,)

    def zeros(self, key: str, param: Any) -> jax.Array:
        """Start one of a leaf's arrays, sharded as the parameter is."""
        return jnp.zeros_like(param, self.arrays[key])

    def opened(self, stored: _Arrays) -> tuple["Layout", _Arrays]:
        """Give the layout whose codecs store a leaf, and their arrays."""
        return self, stored

    def closed(self, arrays: _Arrays) -> _Arrays:
        """Undo `opened`."""
        return arrays


class NibbleLayout(Layout):
    """4-bit state, as one tree that has one array for each leaf, as Optax's tools expect.

    Each block's 32 bytes are followed by the two of its scales, the low one first. A leaf that
    blocks don't suit has the int16 words of 8-bit state instead.
    """

    def __init__(self, rule: Rule, codecs: list[formats.Codec], compute: str) -> None:
        super().__init__(rule, codecs, compute)
        nibbles, *wide = codecs
        slots = [slot for slot in rule.slots if slot.name in nibbles.holds]
        self._four = Layout(rule, codecs, compute)
        self._eight = Layout(rule, [*formats.state_codecs(rule, slots, 8, compute), *wide], compute)
        del self.arrays[_SCALES]
        self.usual_key = _NIBBLES

    def suited_to(self, shape: Sequence[int]) -> Layout:
        return self._eight if fall_back({"state_bits": 4}, shape)[1] else self._four

    def expected(self, key: str, shape: Sequence[int]) -> tuple[str, tuple[int, ...]]:
        if key != _NIBBLES:
            return super().expected(key, shape)
        if self.suited_to(shape) is self._eight:
            return self._eight.expected(_WORDS, shape)
        return "int8", (*shape[:-1], shape[-1] // BLOCK * (BLOCK + 2))

    def zeros(self, key: str, param: Any) -> jax.Array:
        dtype, shape = self.expected(key, jnp.shape(param))
        zeros = jnp.zeros_like(param, dtype)
        if shape == zeros.shape:
            return zeros
        return self.closed({_NIBBLES: zeros, _SCALES: in_blocks(zeros)[..., 0]})[_NIBBLES]

    def opened(self, stored: _Arrays) -> tuple[Layout, _Arrays]:
        rest = {key: x for key, x in stored.items() if key != _NIBBLES}
        if (x := stored[_NIBBLES]).dtype != "int8":
            return self._eight, rest | {_WORDS: x}
        blocks = in_blocks(x, BLOCK + 2)
        low, high = (blocks[..., BLOCK + n].astype("int16") for n in (0, 1))
        own = {_NIBBLES: out_of_blocks(blocks[..., :BLOCK]), _SCALES: (low & 0xFF) | (high << 8)}
        return self._four, rest | own

    def closed(self, arrays: _Arrays) -> _Arrays:
        rest = {key: x for key, x in arrays.items() if key not in (_WORDS, _NIBBLES, _SCALES)}
        if _WORDS in arrays:
            return rest | {_NIBBLES: arrays[_WORDS]}
        scales = [(arrays[_SCALES][..., None] >> n).astype("int8") for n in (0, 8)]
        blocks = jnp.concatenate([in_blocks(arrays[_NIBBLES]), *scales], axis=-1)
        return rest | {_NIBBLES: out_of_blocks(blocks)}


def _layout_of(rule: Rule, codecs: list[formats.Codec], compute: str) -> Layout:
    in_nibbles = any(isinstance(codec, Nibbles) for codec in codecs)
    return (NibbleLayout if in_nibbles else Layout)(rule, codecs, compute)


@cached_for_rule
def layout(
    rule: Rule, slots: tuple[Slot, ...], bits: int, mu_dtype: str | None, compute: str
) -> Layout:
    """Give the layout for state of some width. `mu_dtype` overrules that for the first slot."""
    if mu_dtype is None:
        return _layout_of(rule, formats.state_codecs(rule, slots, bits, compute), compute)
    m = (Rounded if ITEMSIZE[mu_dtype] == 2 else Plain)(slots[0].name, mu_dtype)
    return Layout(rule, [m, *formats.state_codecs(rule, slots[1:], bits, compute)], compute)


def stored_layout(rule: Rule, stored: Mapping[str, Any]) -> Layout:
    """Give a layout that has a state's keys. Raises ValueError unless the state is whole."""
    try:
        codecs = shared_state.stored_codecs(
            rule, ["step", *stored, *[_SCALES] * (_NIBBLES in stored)]
        )
    except ValueError as error:
        raise ValueError(f"Can't use the state: {error}.") from None
    return _layout_of(rule, codecs, "float32")


def slots_of(
    rule: Rule, count: jax.Array, stored: Mapping[str, Any], compute: str = "float32"
) -> dict[str, Any]:
    """Decode each slot, as a tree like the parameters."""
    old = stored_layout(rule, stored)
    scalars = {x.name: jnp.asarray(stored[x.name]) for x in old.scalars}

    @functools.cache
    def decoding(own: Layout) -> Any:
        decoder = Decoder(own.codecs, compute)
        return functools.partial(decoder, decoder.shared(scalars, jnp.asarray(count)))

    def decoded(stored: _Arrays) -> Any:
        own, arrays = old.opened(stored)
        return decoding(own)(arrays)

    return by_leaf(
        decoded,
        {key: stored[key] for key in old.arrays},
        [name for codec in old.codecs for name in codec.holds],
    )


def by_leaf(function: Any, trees: Mapping[str, Any], keys: Any) -> dict[str, Any]:
    """Map a function from a dict to a dict with these `keys` over trees of the same structure."""
    if not trees:
        return {}
    structure: Any = jax.tree.structure(next(iter(trees.values())))
    rows = zip(*map(structure.flatten_up_to, trees.values()), strict=True)
    results = [function(dict(zip(trees, map(jnp.asarray, row), strict=True))) for row in rows]
    return {key: structure.unflatten(result[key] for result in results) for key in keys}


def width(array: Any) -> int:
    """The bits of a float. Other leaves can't be stepped, but may be there without a gradient."""
    name = jnp.result_type(array).name
    return 8 * ITEMSIZE[name] if name in formats.FLOATS else 32
