"""The NumPy classes."""

import copy
import logging
import math
import os
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.neural_network._stochastic_optimizers import AdamOptimizer

from adamite import Adam, AdamW, NonFiniteGradientError
from tests.oracle import Oracle
from tests.support import assert_same, tolerance


def tree():
    rng = np.random.default_rng(0)
    return {
        "w": rng.normal(size=(5, 7, 2)).transpose(1, 0, 2),
        "layers": [rng.normal(size=40).astype(np.float32), (np.array(1.0), np.ones(3, np.float16))],
        "z": rng.normal(size=3) + 1j,
    }


def gradients(node, rng):
    if isinstance(node, dict):
        return {key: gradients(node[key], rng) for key in sorted(node)}
    if isinstance(node, list | tuple):
        return [gradients(child, rng) for child in node]
    return np.asarray(rng.normal(size=node.shape)).astype(node.dtype)


def train(optimizer, steps):
    for step in steps:
        optimizer.step(gradients(optimizer.params, np.random.default_rng(step)))


def snapshot(optimizer):
    return copy.deepcopy([optimizer.params, optimizer.state_dict()])


def test_worked_example():
    theta = np.array(5.0)
    optimizer = Adam(theta, lr=0.1)
    for expected in (4.9000000001, 4.80005775687, 4.70021329133):
        optimizer.step(2 * theta)
        assert theta == pytest.approx(expected, abs=1e-10, rel=0)
    assert optimizer.t == 3


@settings(max_examples=40)
@given(
    options=st.fixed_dictionaries(
        {
            "lr": st.floats(1e-4, 0.05),
            "betas": st.tuples(st.floats(0, 0.9), st.floats(0.9, 0.9999)),
            "eps": st.sampled_from([0.0, 1e-8, 0.1]),
            "weight_decay": st.sampled_from([0.0, 0.5]),
            "amsgrad": st.booleans(),
            "maximize": st.booleans(),
            "eps_mode": st.sampled_from(["paper", "keras"]),
        }
    ),
    decoupled=st.booleans(),
    dtype=st.sampled_from([np.float32, np.float64]),
)
def test_follows_algorithm_1(options, decoupled, dtype):
    rng = np.random.default_rng(0)
    theta = rng.normal(size=3).astype(dtype)
    oracle = Oracle(theta, decoupled=decoupled, **options)
    optimizer = (AdamW if decoupled else Adam)(theta, **options)
    for _ in range(60):
        g = rng.normal(size=3).astype(dtype)
        optimizer.step(g)
        oracle.step(g)
    np.testing.assert_allclose(theta, oracle.weights, rtol=0, atol=tolerance(dtype, 60, oracle.lr))


@settings(max_examples=150)
@given(data=st.data(), dtype=st.sampled_from(["f4", "f8", "c8"]))
def test_any_layouts_touch_only_their_own_elements(data, dtype):
    shape = data.draw(st.lists(st.sampled_from([0, 1, 2, 3, 19]), max_size=3))

    def strided():
        steps = [data.draw(st.sampled_from([1, 1, -1, 2, -3])) for _ in shape]
        order = data.draw(st.permutations(range(len(shape))))
        sizes = [shape[axis] * abs(steps[axis]) + 1 for axis in order]
        shift = data.draw(st.sampled_from([0, 1]))  # 1 leaves it unaligned
        memory = np.zeros(math.prod(sizes) * np.dtype(dtype).itemsize + shift, np.uint8)
        base = memory[shift:].view(dtype).reshape(sizes).transpose(np.argsort(order))
        view = base[(*(slice(None, None, s) for s in steps), ...)]
        return base, view[(*map(slice, shape), ...)]

    (base, theta), (_, grad) = strided(), strided()
    grad[...] = np.random.default_rng(0).normal(size=shape)
    Adam(theta, lr=0.1, eps=1e-20).step(grad)
    np.testing.assert_allclose(theta, -0.1 * np.sign(grad.real), rtol=1e-6)
    assert np.count_nonzero(base) == theta.size


def test_agrees_with_scikit_learn_and_torch():
    rng = np.random.default_rng(0)
    keras, paper, theirs = (np.ones(20) for _ in range(3))
    tensor = torch.ones(20, dtype=torch.float64)
    ours = [Adam(keras, 0.01, eps=1e-3, eps_mode="keras"), AdamW(paper, 0.01, eps=1e-3)]
    sklearn = AdamOptimizer([theirs], 0.01, epsilon=1e-3)
    peer = torch.optim.AdamW([tensor], 0.01, eps=1e-3)
    for _ in range(200):
        g = rng.normal(size=20) * 0.01
        tensor.grad = torch.from_numpy(g)
        for optimizer in ours:
            optimizer.step(g)
        sklearn.update_params([theirs], [g])
        peer.step()
    atol = 2 * tolerance(np.float64, 200, 0.01)
    np.testing.assert_allclose(keras, theirs, rtol=0, atol=atol)
    np.testing.assert_allclose(paper, tensor, rtol=0, atol=atol)


def test_complex_converges():
    z = np.zeros(1, complex)
    optimizer = Adam(z, lr=0.05)
    for _ in range(1500):
        optimizer.step(2 * (z - (1 + 3j)))
    assert z[0] == pytest.approx(1 + 3j, abs=1e-6)


def test_rate_is_a_function_of_t_and_options_are_live():
    theta, seen = np.zeros(2), []
    optimizer = Adam(theta, lr=lambda t: seen.append(t) or 0.1 / t)
    oracle = Oracle(theta)
    for t in range(1, 7):
        oracle.lr = 0.1 / t
        if t == 4:
            optimizer.betas = oracle.betas = (0.5, 0.7)
            optimizer.weight_decay = oracle.weight_decay = 0.3
        optimizer.step(np.array([t, -1.0]))
        oracle.step([t, -1.0])
    assert seen == [1, 2, 3, 4, 5, 6]
    np.testing.assert_allclose(theta, oracle.weights, rtol=0, atol=tolerance(np.float64, 6, 0.1))


def test_an_array_put_in_the_tree_later_is_the_one_that_moves():
    params = {"w": np.zeros(3)}
    optimizer, old = Adam(params, lr=0.1), params["w"]
    optimizer.step({"w": np.ones(3)})
    params["w"] = np.ones(6)[::2]
    optimizer.step({"w": np.ones(3)})
    np.testing.assert_allclose([old[0], params["w"][0]], [-0.1, 0.9])


def test_gradients_that_are_parameters_and_parameters_that_overlap():
    x, y = np.array([0.01]), np.array([1.0])
    optimizer = Adam([x, y], lr=0.1)
    optimizer.step([y, x])
    np.testing.assert_allclose([x[0], y[0]], [-0.09, 0.9], rtol=1e-5)
    base = np.zeros(3)
    Adam([base[:2], base[1:]], lr=0.1).step([np.ones(2), np.ones(2)])
    np.testing.assert_allclose(base, [-0.1, -0.2, -0.1])


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda g: g.pop("z"), ValueError, "grads is a dict with the keys"),
        (lambda g: g["layers"].pop(), ValueError, r"grads\['layers'\] is a sequence of 1"),
        (lambda g: g.update(z=None), ValueError, r"grads\['z'\] is None"),
        (lambda g: g.update(z=[1, 2, 3]), ValueError, r"grads\['z'\] is a sequence"),
        (lambda g: g.update(z=g["z"][:1]), ValueError, r"grads\['z'\] has shape \(1,\)"),
        (lambda g: g.update(z=g["z"].real), TypeError, r"grads\['z'\] has the dtype float64"),
        (lambda g: g.update(z=np.ma.array(g["z"])), TypeError, r"grads\['z'\] is masked"),
        (lambda g: g["z"].fill(np.inf), NonFiniteGradientError, r"params\['z'\]"),
        (lambda g: g["layers"][1][1].fill(np.nan), NonFiniteGradientError, r"\[1\]\[1\]"),
    ],
)
def test_a_bad_gradient_is_named_and_changes_nothing(spoil, error, message):
    optimizer = Adam(tree())
    train(optimizer, range(2))
    before, grads = snapshot(optimizer), gradients(optimizer.params, np.random.default_rng(0))
    spoil(grads)
    with pytest.raises(error, match=message):
        optimizer.step(grads)
    assert_same(snapshot(optimizer), before)


def read_only():
    array = np.ones(3)
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("leaf", "error", "message"),
    [
        (np.arange(3), TypeError, "int64"),
        (np.ones(3, ">f8"), TypeError, ">f8"),
        (1.0, TypeError, "float"),
        (read_only(), ValueError, "read-only"),
        (np.lib.stride_tricks.as_strided(np.ones(3), (2, 2), (8, 8)), ValueError, "share memory"),
    ],
)
def test_a_bad_parameter_is_refused_by_name(leaf, error, message):
    with pytest.raises(error, match=rf"params\['b'\].*{message}"):
        Adam({"a": np.ones(2), "b": leaf})


@pytest.mark.parametrize(
    "change", [lambda a: a.setflags(write=False), lambda a: a.resize(9, refcheck=False)]
)
def test_a_parameter_that_changes_under_the_optimizer_is_refused(change):
    theta = np.ones(4)
    optimizer = Adam(theta)
    optimizer.step(np.ones(4))
    change(theta)
    with pytest.raises(ValueError, match="params"):
        optimizer.step(np.ones(4))
    assert optimizer.t == 1


@pytest.mark.parametrize(
    "options",
    [
        *({"lr": -1}, {"lr": math.nan}, {"betas": (1, 0.9)}, {"betas": (0.9,)}, {"eps": -1}),
        *({"eps_mode": "tf"}, {"nonfinite": "no"}, {"max_grad_norm": 0}, {"state_bits": 2}),
        *({"seed": 1.5}, {"state_bits": 8, "amsgrad": True}),
    ],
    ids=str,
)
def test_bad_options_are_refused(options):
    with pytest.raises(ValueError, match=r"Invalid|can't be combined"):
        Adam(np.ones(1), **options)


def test_clip_skip_and_propagate(caplog):
    theta = np.zeros(2)
    optimizer = Adam(theta, lr=1.0, eps=1.0, max_grad_norm=1.0, nonfinite="skip")
    with caplog.at_level(logging.WARNING):
        optimizer.step(np.array([np.nan, 1.0]))
    assert (optimizer.t, optimizer.skipped_steps, optimizer.nonfinite_names) == (0, 1, ["params"])
    assert "skipped" in caplog.text
    optimizer.step(np.array([30.0, 40.0]))
    assert optimizer.grad_norm == 50
    np.testing.assert_allclose(theta, [-0.6 / 1.6, -0.8 / 1.8], rtol=1e-7)  # the 1e-6 in the norm
    optimizer.max_grad_norm, optimizer.nonfinite = None, "propagate"
    optimizer.step(np.array([np.nan, 1.0]))
    assert np.isnan(theta).tolist() == [True, False]


@pytest.mark.parametrize("bits", [None, 32, 16, 8])
def test_state_dict_and_pickle_resume_bit_for_bit(bits):
    unbroken = AdamW(tree(), lr=0.01, state_bits=bits, seed=3)
    train(unbroken, range(3))
    params, saved = snapshot(unbroken)
    unpickled = pickle.loads(pickle.dumps(unbroken))
    loaded = AdamW(params, state_bits=bits)
    loaded.load_state_dict(saved)
    kept = copy.deepcopy(saved)
    for optimizer in (unbroken, unpickled, loaded):
        train(optimizer, range(3, 6))
        assert_same(snapshot(optimizer), snapshot(unbroken))
    assert_same(saved, kept)


def test_unpickled_arrays_move():
    theta = np.ones(3)
    copied, optimizer = pickle.loads(pickle.dumps((theta, Adam(theta, lr=0.1))))
    optimizer.step(np.ones(3))
    np.testing.assert_allclose([copied[0], theta[0]], [0.9, 1])


@pytest.mark.parametrize("old", [None, 16, 8])
@pytest.mark.parametrize("new", [None, 16, 8])
def test_one_format_loads_into_another(old, new):
    g = np.linspace(1, 2, 4000)
    source, target = (Adam(np.zeros(4000), lr=1.0, state_bits=bits) for bits in (old, new))
    for _ in range(5):
        source.step(g)
    target.load_state_dict(source.state_dict())
    target.step(g)
    assert target.t == 6
    np.testing.assert_allclose(target.params, -1, atol=0.25)  # a gap in both √v and the ratio
    assert target.params.mean() == pytest.approx(-1, abs=0.01)  # and no bias


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda s: s.update(format_version=3), "version 3"),
        (lambda s: s.pop("state"), "no 'state'"),
        (lambda s: s["state"].pop("['z']"), r"params\['z'\]"),
        (lambda s: s["state"]["['z']"].pop("exp_avg"), r"\['z'\].*exp_avg is missing"),
        (lambda s: s["state"]["['z']"].update(exp_avg=np.ones(2)), r"\['z'\].*shape"),
        (lambda s: s["state"]["['z']"].update(step=-1), r"\['z'\].*step is -1"),
        (lambda s: s["state"]["['z']"]["exp_avg_sq"].fill(-1), "negative"),
        (lambda s: s["options"].update(betas=(2, 2)), "beta"),
    ],
)
def test_a_damaged_state_dict_changes_nothing(spoil, message):
    optimizer = Adam(tree())
    saved = optimizer.state_dict()
    train(optimizer, range(2))
    before = snapshot(optimizer)
    spoil(saved)
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(saved)
    assert_same(snapshot(optimizer), before)


@pytest.mark.skipif("ADAMITE_HUGE" not in os.environ, reason="needs 9 GB: set ADAMITE_HUGE=1")
def test_more_than_2_to_the_31_elements():
    theta = np.zeros(2**31 + 100, np.float16)
    Adam(theta, lr=0.5, state_bits=8).step(np.broadcast_to(np.float16(1), theta.shape))
    assert theta.min() == pytest.approx(-0.5, abs=1e-3)
    assert theta.max() == pytest.approx(-0.5, abs=1e-3)


def test_unpickled_state_is_never_someone_elses_memory():
    buffers = []
    data = pickle.dumps(Adam(np.ones(50)), protocol=5, buffer_callback=buffers.append)
    frozen = [bytes(buffer.raw()) for buffer in buffers]
    optimizer = pickle.loads(data, buffers=frozen)
    optimizer.params = np.ones(50)
    optimizer.step(np.ones(50))
    assert frozen == [bytes(buffer.raw()) for buffer in buffers]


def test_a_change_of_format_reaches_every_leaf_but_only_with_a_step():
    params = [np.ones(3, np.float32), np.ones(3, np.float16)]
    optimizer = Adam(params)
    train(optimizer, range(1))
    before, optimizer.state_bits = snapshot(optimizer), 32
    with pytest.raises(NonFiniteGradientError, match="gradient"):
        optimizer.step([p * np.nan for p in params])
    assert_same(snapshot(optimizer), before)
    train(optimizer, range(1))
    assert optimizer.state_dict()["state"]["[1]"]["exp_avg"].dtype == np.float32


def test_8_bit_state_keeps_the_sign_of_a_gradient_beyond_float32():
    theta = np.zeros(20)
    optimizer = Adam(theta, state_bits=8)
    for g in (1e45, 0.0, 0.0):
        before = theta.copy()
        optimizer.step(np.full(20, g))
        assert (theta < before).all()
