"""4-bit state, whose tree has 8-bit words for the leaves that blocks don't suit."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization
from jax.sharding import NamedSharding, PartitionSpec

import adamite.optax as ours
from tests.optax.support import flat, run
from tests.support import ROOT, moments_of_nibbles

SHAPES = {"kernel": (32, 128), "bias": (128,)}


def zeros(dtype="float32"):
    return {name: jnp.zeros(shape, dtype) for name, shape in SHAPES.items()}


def gradients(steps, dtype="float32"):
    rng = np.random.default_rng(0)
    return {k: rng.normal(0.3, 1, (steps, *shape)).astype(dtype) for k, shape in SHAPES.items()}


def distance(x, y):
    return np.linalg.norm(flat(x) - flat(y)) / np.linalg.norm(flat(y))


def test_the_error_of_m_does_not_build_up():
    """These gradients lead back to the start. Uncorrected, the weights stray by 5 or more."""
    rounds = {k: np.sign(x - 0.3).reshape(-1, 10, *SHAPES[k]) for k, x in gradients(400).items()}
    stream = {k: np.concatenate([x, -x], 1).reshape(-1, *SHAPES[k]) for k, x in rounds.items()}
    four, _, _ = run(ours.adam(1.0, b2=0.99, state_bits=4), zeros(), stream)
    exact, _, _ = run(optax.adam(1.0, b2=0.99), zeros(), stream)
    assert np.std(flat(four) - flat(exact)) < 1.5


def test_it_follows_optax_and_converts_both_ways():
    options = {"learning_rate": 0.01, "weight_decay": 0.1, "nesterov": True}
    four, theirs = ours.adamw(**options, state_bits=4), optax.adamw(**options)
    params, state, _ = run(four, zeros("bfloat16"), gradients(60, "bfloat16"))
    exact, their_state, _ = run(theirs, zeros(), gradients(60))
    assert distance(params, exact) < 0.15
    # The ratio remembers errors of about a quarter of its size, and √v has a sixth of its own.
    assert distance(ours.to_optax(state)[0][1:], their_state[0][1:]) < 0.4

    stored = state[0].format_2
    assert {k: x.nbytes for k, x in stored["nibbles"].items()} == {"kernel": 4352, "bias": 256}
    blocks = np.asarray(stored["nibbles"]["kernel"]).reshape(32, 4, 34)
    scales = blocks[..., 32:].copy().view("<i2")[..., 0]
    arrays = {"nibbles": blocks[..., :32].reshape(32, 128), "nibble_scales": scales}
    decoded = state[0].mu["kernel"], state[0].nu["kernel"]
    np.testing.assert_allclose(decoded, moments_of_nibbles(stored | arrays), rtol=1e-6)

    converted = ours.from_optax(their_state, state_bits=4)
    assert jax.tree.map(jnp.shape, converted) == jax.tree.map(jnp.shape, state)
    assert distance(ours.read_moments(converted), their_state[0][1:]) < 0.2


def test_update_reads_any_other_format_and_a_nan_stays_in_its_element():
    gradient = {k: x[0] for k, x in gradients(1).items()}
    gradient["kernel"][0, 0] = np.nan
    state = ours.adam(1.0).init(zeros())
    for bits in (4, 8, 4, 32):
        updates, state = jax.jit(ours.adam(1.0, state_bits=bits).update)(gradient, state, zeros())
        assert np.isnan(flat(updates)).sum() == np.isnan(updates["kernel"][0, 0]) == 1
        assert np.nanmean(flat(updates) * -np.sign(flat(gradient))) == pytest.approx(1, abs=0.03)
        gradient["kernel"][0, 0] = 1.0


@pytest.mark.parametrize("spec", [PartitionSpec("x"), PartitionSpec(None, "x")])
def test_it_is_sharded_as_the_parameter_is(spec):
    sharding = NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), spec)
    optimizer, param = ours.adam(1.0, state_bits=4), jax.device_put(zeros()["kernel"], sharding)
    state = optimizer.init(param)
    _, after = jax.jit(optimizer.update)(param + 1, state, param)
    for one in (state, after):
        assert one[0].format_2["nibbles"].sharding.is_equivalent_to(sharding, 2)
    mapped = optax.tree.map_params(optimizer, lambda _, x: x, state, spec)
    assert mapped[0].format_2["nibbles"] == spec


def test_a_saved_state_opens():
    """The file has the state after 20 steps, and some moments that were read from it then."""
    saved = serialization.msgpack_restore((ROOT / "tests/data/optax-4-bit-v2.msgpack").read_bytes())
    target = ours.adam(1.0, state_bits=4).init(zeros())
    state = serialization.from_state_dict(target, saved["state"])
    for name in ("mu", "nu"):
        read = getattr(state[0], name)
        np.testing.assert_allclose([read["kernel"][0], read["bias"]], saved[name], rtol=1e-6)
