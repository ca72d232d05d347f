"""4-bit state in torch and NumPy, against Adam in float64 and the manual's account of its bits."""

import copy
import itertools
import math
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import adamite
import adamite.torch
from adamite.rules.adam import Adam as AdamRule
from adamite.torch import Adam, AdamW
from tests.support import ROOT, assert_same, moments_of_nibbles, parameters, reals, snapshot, train

SHAPE = (32, 128)  # the smallest that takes 4 bits


def zeros(shape=SHAPE, dtype=torch.float32):
    return torch.zeros(shape, dtype=dtype, requires_grad=True)


def gradients(steps, scale=lambda rng: 1.0, mean=0.3):
    """Noise of size 1 round a mean of each weight's own, times a scale."""
    rng = np.random.default_rng(0)
    means = mean * rng.normal(size=SHAPE)
    return [(means + rng.normal(size=SHAPE)) * scale(rng) for _ in range(steps)]


def exact_steps(stream, betas=(0.9, 0.999), eps=1e-8):
    """Algorithm 1 at a rate of 1."""
    (b1, b2), m, v, steps = betas, 0.0, 0.0, []
    for t, g in enumerate(stream, 1):
        m, v = b1 * m + (1 - b1) * g, b2 * v + (1 - b2) * g * g
        steps.append(-m / (1 - b1**t) / (np.sqrt(v / (1 - b2**t)) + eps))
    return np.array(steps)


def steps_taken(stream, kind=Adam, state_bits=4, **options):
    p, path = zeros(), [np.zeros(SHAPE)]
    optimizer = kind([p], lr=1.0, weight_decay=0, state_bits=state_bits, **options)
    for g in stream:
        p.grad = torch.from_numpy(g).float()
        optimizer.step()
        path.append(reals(p))
    return np.diff(path, axis=0)


def compared(ours, exact):
    """How far the weights went along the exact path, and how far off it, for its length."""
    ours, exact = ours.sum(0).ravel(), exact.sum(0).ravel()
    return ours @ exact / (exact @ exact), np.linalg.norm(ours - exact) / np.linalg.norm(exact)


def moments(optimizer):
    (state,) = optimizer.torch_state_dict()["state"].values()
    return reals(state["exp_avg"]), reals(state["exp_avg_sq"])


_OUTLIERS = np.where(np.arange(SHAPE[1]) % 32, 1.0, 1e4)
STREAMS = {
    "steady": lambda rng: 1.0,
    "rare": lambda rng: rng.random(SHAPE) < 0.02,
    "rows of an embedding": lambda rng: rng.random((SHAPE[0], 1)) < 0.05,
    "outliers": lambda rng: _OUTLIERS,
    "idle neighbours": lambda rng: np.arange(SHAPE[1]) % 4 > 0,
    "rows of any size": lambda rng: np.logspace(-9, 6, SHAPE[0])[:, None],
}


@pytest.mark.parametrize("betas", [(0.9, 0.999), (0.9, 0.95)])
@pytest.mark.parametrize("name", STREAMS)
def test_it_follows_adam_and_keeps_its_bound(name, betas):
    stream = gradients(300, STREAMS[name])
    ours, exact = steps_taken(stream, betas=betas), exact_steps(stream, betas)
    along, off = compared(ours, exact)
    # A √v that is up to a gap too high or too low changes its weight's rate by as much.
    assert along == pytest.approx(1, abs=0.06)
    assert off < 0.3
    b1, b2 = betas
    bound = (1 - b1) / math.sqrt((1 - b2) * (1 - b1**2 / b2))
    assert abs(ours).max() <= bound + min(1, 0.4 * bound)
    assert not ours[:, ~np.any(stream, axis=0)].any()


@pytest.mark.parametrize("kind", ["Adam", "NAdam", "RAdam", "StableAdamW"])
def test_the_error_of_m_does_not_build_up(kind):
    """These gradients lead back to the start. Uncorrected, the weights stray by 3 or more."""
    rounds = np.sign(gradients(400, mean=0)).reshape(-1, 10, *SHAPE)
    stream = np.concatenate([rounds, -rounds], axis=1).reshape(-1, *SHAPE)
    kind, betas = getattr(adamite.torch, kind), (0.9, 0.99)
    ours, exact = (steps_taken(stream, kind, bits, betas=betas).sum(0) for bits in (4, 32))
    assert np.std(ours - exact) < 1.5


def test_a_step_stores_each_moment_within_a_gap_and_without_bias(engine):
    p, (g,) = zeros(), gradients(1)
    optimizer = Adam([p], state_bits=32, engine=engine)
    train(optimizer, range(20))
    optimizer.param_groups[0]["state_bits"] = 4
    train(optimizer, [20])
    m, v = moments_of_nibbles(optimizer.state[p])
    np.testing.assert_allclose(moments(optimizer), (m, v), rtol=1e-6)
    p.grad = torch.from_numpy(g).float()
    optimizer.step()
    m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
    new_m, new_v = moments_of_nibbles(optimizer.state[p])
    ratios = (m / v**0.5).reshape(-1, 32)
    errors = ((new_m / new_v**0.5).reshape(-1, 32) - ratios) / abs(ratios).max(1, keepdims=True)
    assert abs(errors).max() < 1.25 / 7
    assert abs(errors.mean()) < 0.004
    assert abs(np.log(new_v / v)).max() < 2 * np.log(1.5)
    assert np.mean((new_v / v) ** 0.5) == pytest.approx(1, abs=0.003)


def test_a_nan_stays_in_its_own_element(engine):
    p = zeros()
    optimizer = Adam([p], lr=1.0, state_bits=4, engine=engine)
    for first in ([math.nan, math.inf], [1.0, 1.0]):
        p.detach().nan_to_num_()  # the state alone must remember it
        p.grad = torch.ones(SHAPE)
        p.grad[:2, 0] = torch.tensor(first)
        optimizer.step()
    for x in (reals(p), *moments(optimizer)):
        assert np.argwhere(~np.isfinite(x)).tolist() == [[0, 0], [1, 0]]
    np.testing.assert_allclose(reals(p)[:2, 1:32], -2, atol=0.5)


@settings(max_examples=25)
@given(st.integers(0, 2**32), st.floats(0, 12), st.floats(-8, 0), st.floats(0, 1))
def test_no_step_passes_the_bound_whatever_the_scales(seed, spread, least, share):
    rng = np.random.default_rng(seed)
    scales = 10 ** (least + spread * rng.random(SHAPE))
    stream = gradients(30, lambda _: scales * (rng.random(SHAPE) < share))
    assert abs(steps_taken(stream)).max() <= 7.27 + 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("size", [1e-30, 1e-12, 1e15, 1e30])
def test_gradients_of_any_size_give_steps_no_longer_than_adams_bound(size, dtype):
    p = zeros(dtype=dtype)
    optimizer = Adam([p], lr=1.0, state_bits=4)
    for g in gradients(5):
        before, p.grad = reals(p), torch.from_numpy(g * size).to(dtype)
        optimizer.step()
        assert abs(reals(p) - before).max() <= min(7.27 + 1, 10 * size / 1e-8)


@pytest.mark.parametrize(("old", "new"), [(4, 32), (4, 16), (4, 8), (32, 4), (16, 4), (8, 4)])
def test_a_conversion_keeps_the_moments_and_leaves_the_weights(old, new):
    (p,) = parameters([SHAPE])
    optimizer, weights = Adam([p], state_bits=old), reals(p)
    train(optimizer, range(30))
    weights, loading = reals(p), Adam([p], state_bits=new)
    loading.load_state_dict(optimizer.state_dict())
    assert ("nibbles" in loading.state[p]) == (new == 4)
    np.testing.assert_array_equal(reals(p), weights)
    for ours, theirs in zip(moments(loading), moments(optimizer), strict=True):
        along, off = compared(ours[None], theirs[None])
        assert along == pytest.approx(1, abs=0.02)
        assert off < 0.2


def test_at_a_rate_of_zero_nothing_is_paid():
    (p,) = parameters([SHAPE])
    before = reals(p)
    train(AdamW([p], lr=0.0, state_bits=4), range(3))
    np.testing.assert_array_equal(reals(p), before)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.bfloat16, {"ema_decay": 0.9}),
        (torch.float16, {"master_weights": True}),
        (torch.float32, {"cautious": True, "max_grad_norm": 1.0}),
    ],
)
def test_with_other_options_it_follows_float32_and_resumes_to_the_bit(dtype, options):
    ours, exact = zeros(dtype=dtype), zeros()
    optimizer = AdamW([ours], lr=0.01, weight_decay=5.0, state_bits=4, **options)
    for one in (optimizer, AdamW([exact], lr=0.01, weight_decay=5.0, **options)):
        for g in gradients(40, mean=1):
            (p,) = one.param_groups[0]["params"]
            p.grad = torch.from_numpy(g).to(p.dtype)
            one.step()
    along, off = compared(reals(ours)[None], reals(exact)[None])
    assert along == pytest.approx(1, abs=0.03)
    assert off < 0.2
    resumed = copy.deepcopy(optimizer)
    resumed.load_state_dict(optimizer.state_dict())
    for one in (optimizer, resumed):
        train(one, [0])
    assert_same(snapshot(optimizer), snapshot(resumed))


def test_numpy_takes_the_same_steps_in_any_layout():
    stream = gradients(5)
    arrays = [np.zeros(SHAPE, np.float32, order) for order in "CF"]
    optimizer = adamite.Adam(arrays, lr=1.0, state_bits=4)
    for g in stream:
        optimizer.step([g.astype(np.float32)] * 2)
    np.testing.assert_array_equal(*arrays)  # though one goes in strips, and one block by block
    np.testing.assert_allclose(arrays[0], steps_taken(stream).sum(0), atol=1e-6)


@pytest.mark.parametrize(
    ("shape", "dtype", "cause"),
    [
        ((64, 64), "float32", None),
        ((65536,), "float32", None),
        ((32, 96), "float32", "it has fewer than 4,096 elements"),
        ((), "float32", "it has fewer than 4,096 elements"),
        ((8192,), "float32", "it is a vector of fewer than 65,536 elements"),
        ((64, 64, 3, 3), "float32", "the length of its last axis is not a multiple of 32"),
        ((64, 64), "complex64", "the length of its last axis (a complex tensor's is 2) is not"),
    ],
)
def test_what_blocks_do_not_suit_takes_8_bits_and_says_so(shape, dtype, cause):
    p, array = zeros(shape, getattr(torch, dtype)), np.zeros(shape, dtype)
    optimizers = Adam([p], state_bits=4), adamite.Adam([array], state_bits=4)
    train(optimizers[0], [0])
    optimizers[1].step([p.grad.numpy()])
    held = sum(x.nbytes for x in optimizers[0].state[p].values())
    assert held == 16 + reals(p).size * (2 if cause else 1 + 1 / 16)
    for optimizer in optimizers:
        (batch,) = optimizer.describe().batches
        assert batch.state_bytes == held
        assert f"{8 if cause else 4}-bit state" in batch.format
        assert not cause or f"8-bit state, not 4-bit, because {cause}" in batch.reasons[-1]


def test_sparse_gradients_get_8_bits_through_a_checkpoint_too():
    tables = [torch.nn.Embedding(*SHAPE, sparse=True, _weight=zeros()) for _ in range(2)]
    four, eight = (
        adamite.torch.SparseAdam(table.parameters(), state_bits=bits)
        for table, bits in zip(tables, (4, 8), strict=True)
    )
    for _, (table, optimizer) in itertools.product(
        range(2), zip(tables, (four, eight), strict=True)
    ):
        table(torch.tensor([1, 5])).sum().backward()
        optimizer.step()
        optimizer.load_state_dict(optimizer.state_dict())
    assert_same(four.state_dict()["state"], eight.state_dict()["state"])
    assert "because SparseAdam steps some rows alone" in four.describe()


@pytest.mark.parametrize("name", ["torch-4-bit-v2.pt", "numpy-4-bit-v2.pickle"])
def test_a_saved_state_opens(name):
    """The file has the state after 20 steps, and the moments that its first row stood for."""
    path = ROOT / "tests/data" / name
    if name.startswith("torch"):
        saved, optimizer = torch.load(path), Adam([zeros()], state_bits=32)
    else:
        saved = pickle.loads(path.read_bytes())
        optimizer = adamite.Adam([np.zeros(SHAPE, np.float32)], state_bits=32)
    optimizer.load_state_dict(saved["state_dict"])
    (state,) = optimizer.state_dict()["state"].values()
    for key in ("exp_avg", "exp_avg_sq"):
        np.testing.assert_allclose(state[key][0], saved[key], rtol=1e-6)


def test_a_report_reads_it_as_it_does_float32():
    found = []
    for bits in (4, 32):
        model = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(2)))
        optimizer = AdamW(model.parameters(), state_bits=bits)
        train(optimizer, range(30))
        found.append(adamite.torch.report(optimizer, model))
    ours, exact = (report.rows["1.weight"] for report in found)
    assert ours.state_bytes == 4096 + 256
    assert ours.step_vs_lr == pytest.approx(exact.step_vs_lr, rel=0.1)
    assert ours.grad_ratio == pytest.approx(exact.grad_ratio, rel=0.05)


class Doubled(AdamRule):
    ratio = AdamRule.ratio

    def update(self, *arguments):
        step, state = super().update(*arguments)
        return 2 * step, state


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("Adamax", {}, "state_bits=4 can't be combined with Adamax, which keeps a running maximum"),
        ("Adam", {"amsgrad": True}, "state_bits=4 can't be combined with amsgrad"),
        ("Adam", {"betas": (0.99, 0.95)}, "state_bits=4 stores m/√v up to 128"),
        ("Adam", {"betas": (0.99, 0.999)}, "state_bits=4 needs a β₁ of at most 0.97"),
        ("Adam", {"eps": 0.0}, "state_bits=4 stores √v from"),
        ("AdamWScheduleFree", {}, "state_bits=4 stores .* AdamWScheduleFree declares no such"),
        ("RuleOptimizer", {"rule": Doubled()}, "Doubled, which has no later_steps method"),
    ],
)
def test_what_it_cannot_follow_is_refused_by_name(kind, options, message):
    with pytest.raises(ValueError, match=message):
        getattr(adamite.torch, kind)([zeros()], state_bits=4, **options)
