"""Cuts the trees of gradients, parameters and state into leaves, and checks that they agree."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from adamite.formats import FLOATS
from adamite.optax.jax_ops import is_none
from adamite.optax.state import Layout, width


class Leaf(NamedTuple):
    """One array of the tree of parameters, with what belongs to it."""

    name: str
    gradient: Any
    """None for what is not trained, as Equinox gives it."""
    weights: Any
    """None if they were not given."""
    stored: dict[str, Any]
    width: int
    """The bits of its weights. Where they are not given, its state's floats stand for them."""

    @property
    def dtype(self) -> Any:
        """The dtype of its update. It is the same as in Optax, whose wrappers count on that."""
        if self.weights is None and self.width == 16:
            return self.gradient.dtype
        weights = f"float{self.width}" if self.weights is None else self.weights.dtype
        return jnp.promote_types(self.gradient.dtype, weights)


def gather(
    updates: Any, params: Any, stored: Mapping[str, Any], layout: Layout
) -> tuple[list[Leaf], Any]:
    """Give the leaves and the tree's structure."""
    structure: Any
    gradients, structure = jax.tree.flatten_with_path(updates, is_none)

    def flat(tree: Any, name: str) -> Any:
        try:
            return structure.flatten_up_to(tree)
        except ValueError as error:
            raise ValueError(f"The gradients are not the same tree as {name}. {error}") from None

    weights = [None] * len(gradients) if params is None else flat(params, "params")
    columns = {key: flat(stored[key], "the state") for key in layout.arrays}
    needed = [*["weights"] * (params is not None), "gradient", *layout.arrays]
    leaves = []
    for number, (path, gradient) in enumerate(gradients):
        arrays = {key: column[number] for key, column in columns.items()}
        leaf = Leaf(f"params{jax.tree_util.keystr(path)}", gradient, weights[number], arrays, 32)
        try:
            leaves.append(leaf if gradient is None else _checked(leaf, needed, layout))
        except ValueError as error:
            raise ValueError(f"Can't step {leaf.name}: {error}.") from None
    return leaves, structure


def needs_params(why: str) -> ValueError:
    return ValueError(f"update needs params, {why}: call update(grads, state, params).")


def _checked(leaf: Leaf, needed: list[str], layout: Layout) -> Leaf:
    """Give the leaf with JAX's arrays in place of NumPy's and of numbers."""
    found = {"weights": leaf.weights, "gradient": leaf.gradient, **leaf.stored}
    for key in needed:
        wanted, shape = "float32", jnp.shape(leaf.gradient)
        if key in layout.arrays:
            wanted, shape = layout.expected(key, shape)
        if not jax.tree_util.all_leaves([found[key]]):
            raise ValueError(f"it has a gradient, but no array of {key}")
        dtype = jnp.result_type(found[key])
        if dtype.name not in (FLOATS if wanted in FLOATS else (wanted,)):
            raise ValueError(f"its {key} can't have the dtype {dtype}{_way_out(key, dtype)}")
        found[key] = jnp.asarray(found[key])
        if found[key].shape != shape:
            raise ValueError(
                f"its gradient has the shape {jnp.shape(leaf.gradient)}, and its {key} "
                f"{found[key].shape}"
            )
    gradient, weights = found.pop("gradient"), found.pop("weights")
    like = found.get(layout.usual_key, np.float32(0)) if weights is None else weights
    return Leaf(leaf.name, gradient, weights, found, width(like))


def _way_out(key: str, dtype: Any) -> str:
    if jnp.issubdtype(dtype, jnp.complexfloating):
        return ". Wrap the optimizer in optax.contrib.split_real_and_imaginary"
    return ". Leave it out with optax.partition" if key == "weights" else ""
