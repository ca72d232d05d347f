"""Under JAX's transformations, and inside Optax's."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import adamite.optax as ours
from tests.optax.support import assert_same_bits, flat, run, scanned, stepper, tree

FORMATS = [("float32", None), ("bfloat16", 8)]
EIGHT_BITS = functools.partial(ours.adamw, state_bits=8)
CHAIN = optax.chain(ours.scale_by_adam(), optax.scale(-0.01), ours.stochastic_rounding())


@pytest.mark.parametrize(("dtype", "bits"), FORMATS)
def test_donated_steps_reuse_their_buffers_and_compile_once(dtype, bits):
    optimizer, traces = ours.adamw(optax.constant_schedule(0.1), state_bits=bits), []

    @functools.partial(jax.jit, donate_argnums=0)
    def step(carry, gradient):
        traces.append(None)
        return stepper(optimizer)(carry, gradient)[0]

    gradients = tree(1, dtype, steps=3)
    carry = tree(0, dtype), optimizer.init(tree(0, dtype))
    for t in range(3):
        old, carry = carry, step(carry, jax.tree.map(lambda x, t=t: x[t], gradients))
        assert all(x.is_deleted() for x in jax.tree.leaves(old))
    assert len(traces) == 1
    np.testing.assert_allclose(
        flat(carry), flat(run(optimizer, tree(0, dtype), gradients)[:2]), 1e-5, 1e-6
    )


@pytest.mark.parametrize(
    ("optimizer", "dtype", "peak"),
    [
        (ours.adamw(0.1), "bfloat16", 8),
        (CHAIN, "bfloat16", 8),
        (EIGHT_BITS(0.1), "bfloat16", 6),
        (EIGHT_BITS(0.1), "float32", 10),
    ],
)
def test_a_step_needs_no_memory_beyond_its_arguments(optimizer, dtype, peak):
    params = jax.ShapeDtypeStruct((512, 512), dtype)
    step = jax.jit(lambda carry, g: stepper(optimizer)(carry, g)[0], donate_argnums=0)
    carry = params, jax.eval_shape(optimizer.init, params)
    plan = step.lower(carry, params).compile().memory_analysis()
    held = plan.argument_size_in_bytes + plan.output_size_in_bytes - plan.alias_size_in_bytes
    assert (held + plan.temp_size_in_bytes) / params.size == pytest.approx(peak, abs=0.02)


def test_under_jax_s_strictest_settings():
    params = jnp.ones((2, 3), "bfloat16")
    optimizer = EIGHT_BITS(optax.linear_schedule(0.1, 0, 5), nesterov=True)
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        updates, _ = jax.eval_shape(optimizer.update, params, optimizer.init(params), params)
    assert (updates.shape, updates.dtype) == (params.shape, params.dtype)


@pytest.mark.parametrize("axes", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize(("dtype", "bits"), FORMATS)
def test_sharding_changes_no_bit_and_sends_nothing(dtype, bits, axes):
    optimizer, params, gradient = ours.adamw(0.1, state_bits=bits), tree(0, dtype), tree(1, dtype)
    step = jax.jit(lambda carry, g: stepper(optimizer)(carry, g)[0])
    expected = step(step((params, optimizer.init(params)), gradient), gradient)

    mesh = jax.make_mesh((2, 2), ("x", "y"), (axes, axes))
    with jax.set_mesh(mesh):
        specs = jax.tree.map(lambda x: NamedSharding(mesh, PartitionSpec(*"xy"[: x.ndim])), params)
        params, gradient = jax.device_put((params, gradient), (specs, specs))
        carry = params, optimizer.init(params)
        compiled = step.lower(carry, gradient).compile()
        found = compiled(carry, gradient)
        found = step(found, gradient)
    assert not any(x in compiled.as_text() for x in ("all-", "collective-"))
    assert_same_bits(found, expected)
    for state in (carry[1], found[1]):
        matrices = [x for x in jax.tree.leaves(state) if x.ndim == 2]
        assert {x.sharding.shard_shape(x.shape) for x in matrices} == {(4, 6)}


def test_a_chain_s_rounding_is_the_same_when_sharded_and_with_a_state_that_is_not():
    """The gradient is float32, since XLA is free to skip a chain's own roundings to 16 bits."""
    params, gradient = tree(0, "bfloat16")["dense"]["kernel"], tree(1)["dense"]["kernel"]
    step = jax.jit(stepper(CHAIN))
    state = jax.device_get(CHAIN.init(params))  # as Flax restores it
    expected = step((params, state), gradient)
    with jax.set_mesh(jax.make_mesh((2, 2), ("x", "y"), (AxisType.Explicit,) * 2)):
        params, gradient = jax.device_put((params, gradient), PartitionSpec("x", "y"))
        assert_same_bits(step((params, state), gradient), expected)


def meta_loss(make, dtype="float32"):
    """The loss after three steps, as a function of the options and the starting point."""

    def loss(params):
        return jnp.sum((params.astype("float32") * jnp.array([1.0, 3.0, 0.0]) - 0.5) ** 2)

    def after(options, start):
        optimizer = make(**options)
        params = start.astype(dtype)

        def step(carry, _):
            return stepper(optimizer)(carry, jax.grad(loss)(carry[0]))[0], None

        return loss(jax.lax.scan(step, (params, optimizer.init(params)), length=3)[0][0])

    return after


OPTIONS = {"learning_rate": 0.2, "b1": 0.8, "b2": 0.9, "eps_root": 1e-2, "weight_decay": 0.1}
START = np.array([2.0, -1.0, 1.0], np.float32)


@pytest.mark.parametrize(
    ("extra", "dtype", "tolerance"),
    [({"nesterov": True}, "float32", 1e-4), ({}, "bfloat16", 0.05)],
)
def test_derivatives_are_optax_s(extra, dtype, tolerance):
    """The last weight has no gradient, so without eps_root they would be NaN."""
    mine, theirs = (
        jax.jit(jax.grad(meta_loss(functools.partial(make, **extra), kind), (0, 1)))(OPTIONS, START)
        for make, kind in ((ours.adamw, dtype), (optax.adamw, "float32"))
    )
    assert np.isfinite(flat(mine)).all()
    np.testing.assert_allclose(flat(mine), flat(theirs), tolerance, tolerance)


def test_derivatives_through_8_bit_state_are_refused():
    after = meta_loss(EIGHT_BITS)
    with pytest.raises(TypeError, match="state_bits=8 or 4 can't be differentiated"):
        jax.grad(after, 1)(OPTIONS, START)


def test_vmap_over_rates_and_seeds():
    params, gradients = jnp.ones(64, "bfloat16"), jnp.ones((3, 64), "bfloat16")

    def train(lr, seed):
        return scanned(ours.adam(lr, state_bits=8, seed=seed), params, gradients)[0][0]

    found = jax.jit(jax.vmap(train))(jnp.array([2.0**-9, 2.0**-7]), jnp.array([4, 5]))
    assert_same_bits(list(found), jax.jit(lambda: [train(2.0**-9, 4), train(2.0**-7, 5)])())


WRAPPERS = {
    "chain": lambda make: optax.chain(optax.clip_by_global_norm(1.0), make(0.1)),
    "MultiSteps": lambda make: optax.MultiSteps(make(optax.linear_schedule(0.1, 0, 4)), 3),
    "inject": lambda make: optax.inject_hyperparams(make, hyperparam_dtype=jnp.float32)(
        optax.linear_schedule(0.1, 0, 9), b1=optax.linear_schedule(0.9, 0.5, 9)
    ),
    "apply_if_finite": lambda make: optax.apply_if_finite(make(0.1), 3),
    "partition": lambda make: optax.partition(
        {"train": make(0.1), "keep": optax.set_to_zero()}, {"dense": "train", "scale": "keep"}
    ),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_inside_optax_s_wrappers(wrapper):
    def moves(make, dtype):
        params, gradients = (
            {"dense": x["dense"]["kernel"].astype(dtype), "scale": x["scale"].astype(dtype)}
            for x in (tree(0, "bfloat16"), tree(1, "bfloat16", steps=9))
        )
        optimizer = WRAPPERS[wrapper](make)
        return flat(run(optimizer, params, gradients, optimizer.init(params))[0]) - flat(params)

    theirs = moves(optax.adamw, "float32")
    wide, narrow = moves(ours.adamw, "float32"), moves(EIGHT_BITS, "bfloat16")
    assert np.linalg.norm(wide - theirs) < 3e-5 * np.linalg.norm(theirs)  # Optax's 1 - β₂ᵗ
    # 8-bit state has gaps of up to 1/8, so a few steps err by about half of that.
    assert np.linalg.norm(narrow - theirs) < 0.07 * np.linalg.norm(theirs)


def test_an_injected_rate_can_be_changed_between_steps():
    optimizer = optax.inject_hyperparams(ours.adam)(0.1, state_bits=8, seed=3)
    state = optimizer.init(jnp.ones(3))
    state.hyperparams["learning_rate"] = jnp.float32(0.5)
    for update in (optimizer.update, jax.jit(optimizer.update)):
        updates, new = update(jnp.ones(3), state)
        np.testing.assert_allclose(updates, -0.5, rtol=1e-6)
        assert new.inner_state[0].format_2["moments"].dtype == jnp.int16


def test_keywords_for_the_rest_of_a_chain_are_let_through():
    optimizer = optax.chain(ours.adam(0.1), optax.contrib.reduce_on_plateau())
    updates, _ = optimizer.update(jnp.ones(2), optimizer.init(jnp.ones(2)), value=1.0)
    np.testing.assert_allclose(updates, -0.1, rtol=1e-6)


def test_odd_leaves():
    """As Equinox gives them, a model has functions and integers, with None for their gradients."""
    params = {"a": 1.0, "b": np.ones(2), "empty": jnp.ones((0, 3)), "f": None, "n": jnp.arange(2)}
    optimizer = ours.adamw(0.5, weight_decay=1.0, state_bits=8)
    state = optimizer.init(params)
    updates, new = jax.jit(
        lambda: optimizer.update(params | {"n": None}, state, params | {"f": jnp.tanh})
    )()
    assert (updates["f"], updates["n"], updates["empty"].shape) == (None, None, (0, 3))
    np.testing.assert_allclose(flat(updates), [-1, -1, -1], rtol=1e-6)
    assert jax.tree.structure(new) == jax.tree.structure(state)
    assert optimizer.update({}, optimizer.init({}), {})[1][0].count == 1


def test_complex_weights_can_be_split():
    optimizer, params = optax.contrib.split_real_and_imaginary(ours.adam(0.1)), jnp.array([1 + 2j])
    updates, _ = optimizer.update(params, optimizer.init(params), params)
    np.testing.assert_allclose(updates, [-0.1 - 0.1j], rtol=1e-6)
