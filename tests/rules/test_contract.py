"""The contract of every rule: those in `adamite.rules`, the manual's, and some awkward ones.

The truth here is the rule's own `update`, run on float64 arrays with nothing traced.
"""

import copy
import dataclasses
import importlib
import math
import pickle
import pkgutil
import re

import numpy as np
import pytest
import torch

import adamite
from adamite import formats, rules
from adamite.frontend import options
from adamite.rules import Amount, Betas, Choice, Flag, Ratio, Rule, Scalar, Slot
from adamite.rules.adamax import Adamax
from adamite.rules.radam import RAdam
from adamite.torch import Adam, RuleOptimizer
from tests.support import FORMATS, ROOT, assert_same, parameters, reals, run_python, snapshot, train

MANUAL = re.search(r"```python\n(.*?)```", (ROOT / "docs/rules.md").read_text(), re.DOTALL)[1]
exec(MANUAL)
AdaBelief = globals()["AdaBelief"]


class Awkward(Rule):
    """Every form that the manual allows, each with a small and continuous effect."""

    options = {"mode": Choice("near", "far"), "twice": Flag(True), "keep": Flag(True)}
    state = [
        Slot("last"),
        Slot("before"),
        Slot("constant"),
        Slot("extra", when="keep"),
        Scalar("n"),
    ]

    def update(self, ops, s, t, theta, g, state):
        sign = (
            (ops.where(g >= 0, 1.0, -1.0) + ops.sign(g)) * ops.minimum(0.5, abs(g)) * 2**70 / 2**71
        )
        chosen = ops.where((g > 0) & (t > 1) | ~(g <= 5), s.lr, s.near) * ops.maximum(0.0, g)
        powers = (
            (-g) ** 3 / 30 + (2 + g * g) ** -2 + abs(g) ** 1.5 / 9 + 0.5 ** abs(g) + 0.0 ** (t - 1)
        )
        back = (theta - state["last"]) / 8 + state["before"] * (g < 0) * g / 9
        step = s.lr * (np.float64(0.5) * sign + chosen + powers + back) * (1 + s.twice) / 8
        new = {"last": theta, "before": state["last"], "constant": 0.25, "n": ops.minimum(t, 2)}
        return step, new | ({"extra": 0.5 * g} if "extra" in state else {})


class Descent(Rule):
    def update(self, ops, s, t, theta, g, state):
        return s.lr * g, {}


def shipped():
    for module in pkgutil.iter_modules(rules.__path__, "adamite.rules."):
        for kind in vars(importlib.import_module(module.name)).values():
            is_rule = isinstance(kind, type) and issubclass(kind, Rule) and kind is not Rule
            if is_rule and kind.__module__ == module.name:
                yield kind


CONTRACTED = [*shipped(), AdaBelief]
every_rule = pytest.mark.parametrize("kind", [*CONTRACTED, Awkward, Descent])


class Reference:
    def __init__(self, rule, theta, **given):
        self.rule, self.theta, self.t = rule, theta, 0
        options = {name: option.default for name, option in rule.all_options.items()} | given
        self.settings = rule.settings(options)
        self.state = {x.name: np.float64(x.start) for x in rule.scalars}
        self.state |= {x.name: 0 * theta for x in rule.slots if not x.when or options[x.when]}

    def step(self, g, clip=1.0):
        self.t += 1
        with np.errstate(all="ignore"):
            new = self.rule.apply(
                np, self.settings, np.float64(self.t), self.theta, g, self.state, clip
            )
        self.theta, self.state = new.theta, new.state
        return self.theta


def suits(rule, options):
    return options.get("state_bits") != 8 or rule.ratio is not None


@every_rule
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_every_engine_follows_the_rule_and_clips(kind, dtype, engine):
    given = {"lr": 0.1, "weight_decay": 0.1, "maximize": True}
    params = parameters([(37,), ()], dtype)
    references = [Reference(kind(), reals(p), **given) for p in params]
    optimizer = RuleOptimizer(params, kind(), max_grad_norm=4.0, engine=engine, **given)
    for step in range(4):
        train(optimizer, [step])
        clip = min(1, 4 / (math.hypot(*np.hstack([reals(p.grad) for p in params])) + 1e-6))
        for p, reference in zip(params, references, strict=True):
            # A step rounds weights below 4 twice, and up to 50 terms that are below 1 once each.
            atol = (step + 1) * (8 + 50) * torch.finfo(dtype).eps / 2
            np.testing.assert_allclose(reals(p), reference.step(reals(p.grad), clip), 0, atol)


@every_rule
def test_numpy_follows_the_rule_and_resumes(kind):
    theta, grads = np.linspace(-1, 1, 37), np.random.default_rng(0).normal(size=(4, 37))
    given = {"lr": 0.1, "weight_decay": 0.1, "decoupled_weight_decay": True}
    reference = Reference(kind(), theta.copy(), **given)
    optimizer = adamite.RuleOptimizer(theta, kind(), **given)
    for g in grads:
        optimizer.step(g)
        np.testing.assert_allclose(theta, reference.step(g), rtol=0, atol=4 * 58 * 2.0**-53)
        saved, optimizer = optimizer.state_dict(), adamite.RuleOptimizer(theta, kind())
        optimizer.load_state_dict(saved)


@pytest.mark.parametrize("kind", CONTRACTED)
@pytest.mark.parametrize(("dtype", "options"), FORMATS.values(), ids=FORMATS)
def test_every_format_that_suits_steps_and_resumes_to_the_bit(kind, dtype, options, engine):
    def start():
        params = parameters([(70,)], dtype)
        return params[0], RuleOptimizer(params, kind(), lr=0.25, engine=engine, **options)

    if not suits(kind(), options):
        with pytest.raises(ValueError, match=f"{kind.__name__} declares no such ratio"):
            start()
        return
    p, unbroken = start()
    reference = Reference(kind(), reals(p), lr=0.25)
    train(unbroken, [0])
    # The first step starts from exact state, so only the weights' rounding is left: a gap below 4.
    atol = max(4 * torch.finfo(dtype).eps, 58 * 2.0**-24)
    np.testing.assert_allclose(reals(p), reference.step(reals(p.grad)), rtol=0, atol=atol)
    saved = snapshot(unbroken)
    p, resumed = start()
    p.data.copy_(saved.pop("params")[0])
    resumed.load_state_dict(saved)
    for optimizer in (unbroken, resumed):
        train(optimizer, range(1, 3))
    assert_same(snapshot(resumed), snapshot(unbroken))


@every_rule
def test_vectors_and_lone_elements_agree_in_narrow_state_and_keep_nans(kind):
    """The vector loop is split in two, and looks for NaNs once. A strided view skips it."""
    runs = []
    for stride in (1, 2):
        p = torch.zeros(600 * stride)[::stride].copy_(torch.linspace(-1, 1, 600))
        optimizer = RuleOptimizer([p], kind(), lr=0.1, state_bits=16)
        train(optimizer, range(2))
        p.grad.view(torch.int32)[300] = 0x7FFFFFFF
        optimizer.step()
        runs.append(snapshot(optimizer))
    assert_same(*runs)
    assert p.isnan().nonzero().tolist() == [[300]]


class Signs(Rule):
    """A NaN in its state does not reach the weights."""

    state = [Slot("m")]

    def update(self, ops, s, t, theta, g, state):
        m = 0.5 * state["m"] + g
        return ops.where(m > 0, s.lr, -s.lr), {"m": m}


def test_a_nan_stays_in_narrow_state_that_the_weights_do_not_show(engine):
    p = torch.zeros(64)
    p.grad = torch.ones(64)
    p.grad.view(torch.int32)[5] = 0x7FFFFFFF  # noise added to this would carry it to a number
    optimizer = RuleOptimizer([p], Signs(), state_bits=16, engine=engine)
    optimizer.step()
    assert optimizer.state[p]["m"].isnan().nonzero().tolist() == [[5]]


def test_the_manuals_rule_is_adabelief():
    """Algorithm 2 of Zhuang and others, for θ² from 5."""
    theta, expected, m, var = np.array([5.0]), 5.0, 0.0, 0.0
    optimizer = adamite.RuleOptimizer(theta, AdaBelief(), lr=0.1, eps=1e-3)
    for t in range(1, 6):
        optimizer.step(2 * theta)
        m = 0.9 * m + 0.1 * 2 * expected
        var = 0.999 * var + 0.001 * (2 * expected - m) ** 2 + 1e-3
        expected -= 0.1 * m / (1 - 0.9**t) / (math.sqrt(var / (1 - 0.999**t)) + 1e-3)
    assert theta[0] == pytest.approx(expected, abs=1e-13)
    assert len(MANUAL.splitlines()) <= 25


def test_the_cache_on_disk_follows_a_rule_and_what_it_calls(tmp_path):
    rule = """
import helper, numpy as np, adamite
class Mine(adamite.rules.Rule):
    def update(self, ops, s, t, theta, g, state):
        return s.lr * helper.shape(g) * {}, {{}}
x = np.zeros(1)
adamite.RuleOptimizer(x, Mine(), lr=1.0, nonfinite="propagate").step(np.full(1, 3.0))
print(-x[0])
"""
    results = []
    for factor, shape in [(1, "g"), (2, "g"), (2, "g * g"), (1, "g")]:
        (tmp_path / "mine.py").write_text(rule.format(factor))
        (tmp_path / "helper.py").write_text(f"def shape(g): return {shape}")
        environment = {"NUMBA_CACHE_DIR": str(tmp_path / "cache"), "PYTHONDONTWRITEBYTECODE": "1"}
        printed = run_python("import mine", cwd=tmp_path, **environment)
        results.append((float(printed), len(list(tmp_path.rglob("*.kernel")))))
    assert results == [(3, 1), (6, 2), (18, 3), (3, 3)]


@pytest.mark.parametrize("frozen", [False, True])
def test_a_new_optimizer_sees_a_changed_rule(frozen, engine):
    @dataclasses.dataclass(frozen=frozen)  # whose instances are all equal
    class Scaled(Rule):
        def update(self, ops, s, t, theta, g, state):
            return factor * g, {}

    rule, p = Scaled(), torch.zeros(1)
    p.grad = torch.ones(1)
    for factor in (1.0, 10.0):  # noqa: B007
        RuleOptimizer([p], rule, engine=engine).step()
    assert p.item() == -11


def test_options_by_group_and_copies():
    a, b = parameters([(5,), (5,)])
    groups = [{"params": [a]}, {"params": [b], "mode": "far", "keep": False}]
    optimizer = RuleOptimizer(groups, Awkward(), lr=0.1)
    references = [
        Reference(Awkward(), reals(g["params"][0]), lr=0.1, mode=g["mode"]) for g in groups
    ]
    train(optimizer, range(1))
    assert ["extra" in optimizer.state[p] for p in (a, b)] == [True, False]
    for p, reference in zip((a, b), references, strict=True):
        np.testing.assert_allclose(reals(p), reference.step(reals(p.grad)), 0, 58 * 2.0**-24)
    twin = copy.deepcopy(optimizer)
    for stepper in (optimizer, twin):
        train(stepper, range(1, 3))
    assert_same(snapshot(twin), snapshot(optimizer))


def test_one_rule_refuses_anothers_checkpoint():
    adam, radam = Adam(parameters([(3,)])), RuleOptimizer(parameters([(3,)]), RAdam())
    numpys = adamite.Adam(np.ones(3)), adamite.RuleOptimizer(np.ones(3), RAdam())
    for a, b in [(adam, radam), (radam, adam), numpys, numpys[::-1]]:
        with pytest.raises(ValueError, match=r"is of the rule R?Adam, and this optimizer's is"):
            a.load_state_dict(b.state_dict())


def test_a_shipped_rule_pickles():
    theta = np.ones(2)
    optimizer = pickle.loads(pickle.dumps(adamite.RuleOptimizer(theta, rules.adam.Adam(), lr=0.5)))
    optimizer.step(theta)
    assert (optimizer.params < 1).all()


def rule_with(update=Descent.update, **declared):
    return type("Mine", (Rule,), {"update": update, "state": [], **declared})()


M = [Slot("m")]


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (Descent, r"pass Descent\(\)"),
        (Rule(), "no update method"),
        (rule_with(options={"betas": Betas((0.9, 0.99))}), "Betas does not allow the default"),
        (rule_with(settings=lambda _: 1), "every Rule has its own settings"),
        (rule_with(options={"state_dict": Flag()}), "'state_dict' is taken"),
        (rule_with(lambda _, ops, s, t, x, g, old: ((-1) ** t, {})), "can't be negative"),
        (
            rule_with(lambda _, ops, s, t, x, g, old: (g.abs(), {})),
            r"(?s)traced.*test_contract.py, line",
        ),
        (rule_with(options={"eps": 1e-8}), "dict of Amount"),
        (rule_with(state=["m"]), "list of Slot"),
        (rule_with(state=[Slot("step")]), "'step' is taken"),
        (rule_with(options={"seed": Amount(0)}), "'seed' is taken"),
        (rule_with(options={"decay": Amount(0)}), "'decay' is taken"),
        (rule_with(state=[Slot("m", when="on")]), "no such Flag"),
        (rule_with(lambda _, ops, s, t, x, g, old: g), "the step and a dict"),
        (rule_with(lambda _, ops, s, t, x, g, old: (g, {}), state=M), r"where \['m'\] is needed"),
        (
            rule_with(lambda _, ops, s, t, x, g, old: (old["n"], old), state=M),
            "no 'n' in its state",
        ),
        (
            rule_with(lambda _, ops, s, t, x, g, old: (s.eps * g, {})),
            "no s.eps; its settings are s.lr, s.decay\\.",
        ),
        (rule_with(lambda _, ops, s, t, x, g, old: (g if t > 1 else 0, {})), "`if`.*ops.where"),
        (rule_with(lambda _, ops, s, t, x, g, old: (math.sqrt(g), {})), "known number.*ops.sqrt"),
        (rule_with(lambda _, ops, s, t, x, g, old: (np.sqrt(g), {})), "ops.sqrt"),
        (rule_with(lambda _, ops, s, t, x, g, old: (torch.sqrt(g), {})), "ops.sqrt"),
        (rule_with(lambda _, ops, s, t, x, g, old: (ops.tanh(g), {})), "no ops.tanh"),
        (rule_with(lambda _, ops, s, t, x, g, old: (ops.cast(g, "int32") * 0.5, {})), "ops.cast"),
        (rule_with(lambda _, ops, s, t, x, g, old: (ops.cast(g, "int32") * g, {})), "ops.cast"),
        (rule_with(lambda _, ops, s, t, x, g, old: (ops.cast(g, "int32") / 2, {})), "ops.cast"),
        (rule_with(lambda _, ops, s, t, x, g, old: (g * np.ones(3), {})), "a ndarray where"),
        (rule_with(lambda _, ops, s, t, x, g, old: (g, {"n": g}), state=[Scalar("n")]), "Scalar n"),
    ],
)
def test_a_mistake_in_a_rule_is_named_when_the_optimizer_is_made(rule, message):
    with pytest.raises(TypeError, match=message):
        RuleOptimizer(parameters([(3,)]), rule)
    with pytest.raises(TypeError, match=message):
        adamite.RuleOptimizer(np.ones(3), rule)


@pytest.mark.parametrize(
    "factor",
    [
        lambda ops, k, g: ops.where(~(k == 0), 100.0, 1.0),
        lambda ops, k, g: ~(k > 0),
        lambda ops, k, g: ~(abs(2 * k - 1) ** 2 < 0.5) & (g > 0),
        lambda ops, k, g: ~((k != 0) | (k >= 1)) ^ (g < 0),
    ],
)
def test_a_term_that_is_off_acts_as_any_other_zero(factor):
    for kind in (rules.Term, Amount):
        update = lambda _, ops, s, t, x, g, old: (g * factor(ops, s.k, g), {})  # noqa: E731
        theta = np.zeros(2)
        adamite.RuleOptimizer(theta, rule_with(update, options={"k": kind(0.0)})).step(np.ones(2))
        assert theta.tolist() == [-1, -1]


def test_options_are_checked_by_name():
    with pytest.raises(TypeError, match="AdaBelief has no option 'epsilon'"):
        RuleOptimizer(parameters([(3,)]), AdaBelief(), epsilon=1.0)
    with pytest.raises(ValueError, match="Invalid eps: -1"):
        adamite.RuleOptimizer(np.ones(3), AdaBelief(), eps=-1)


def test_what_was_proved_of_adam_is_not_inherited_by_another_update():
    class Mine(rules.adam.Adam):
        def update(self, ops, s, t, theta, g, state):
            return super().update(ops, s, t, theta, g * g, state)

    class Mixed(Descent, rules.adam.Adam):
        pass

    class Retuned(rules.adam.Adam):
        options = {**rules.adam.Adam.options, "lr": Amount(0.5)}

    assert (Mine.ratio, Mixed.ratio, Retuned.ratio) == (None, None, rules.adam.Adam.ratio)
    assert Mine.ignores_denormals is Rule.ignores_denormals


def test_a_class_of_ones_own_loads_its_checkpoints():
    class Mine(RuleOptimizer):
        def __init__(self, params, **given):
            super().__init__(params, Adamax(), **given)

    optimizer = Mine(parameters([(3,)]), lr=0.1)
    train(optimizer, range(2))
    before = snapshot(optimizer)
    optimizer.load_state_dict(optimizer.state_dict())
    assert_same(snapshot(optimizer), before)


def test_a_slot_is_dropped_while_its_flag_is_off():
    (p,) = parameters([(3,)])
    optimizer = RuleOptimizer([p], Awkward())
    for keep in (True, False, True):
        optimizer.param_groups[0]["keep"] = keep
        train(optimizer, range(1))
        assert ("extra" in optimizer.state[p]) == keep


def test_a_constant_bound_serves_8_bit_state(engine):
    class Steady(Rule):
        state = [Slot("m"), Slot("v", signed=False)]
        ratio = Ratio("m", "v", lambda bound, s: 2.0, lambda s: 2.0)

        def update(self, ops, s, t, theta, g, state):
            return s.lr * state["m"], {"m": g, "v": g * g}

    p = torch.zeros(40)
    p.grad, optimizer = (
        torch.ones(40),
        RuleOptimizer([p], Steady(), lr=1.0, state_bits=8, engine=engine),
    )
    optimizer.step()
    optimizer.step()
    torch.testing.assert_close(p, -torch.ones(40), rtol=1 / 8, atol=0)  # a gap of the ratio


class Halves(formats.Codec):
    """A float32 as two int16s, as a new codec would be written."""

    def __init__(self, name):
        self.holds, self.arrays = (name,), {f"{name}_high": "int16", f"{name}_low": "int16"}

    def decode(self, ops, stored, compute):
        high, low = map(stored.get, self.arrays)
        return {self.holds[0]: ops.cast(ops.from_bits((high << 16) | (low & 0xFFFF)), compute)}

    def encode(self, ops, new, noise, nans):
        bits = ops.bits(ops.cast(new[self.holds[0]], "float32"))
        return dict(zip(self.arrays, (bits >> 16, (bits << 16) >> 16), strict=True))


def test_a_new_codec_needs_only_to_be_listed(engine, monkeypatch):
    monkeypatch.setitem(formats.STATE_CODECS, 31, lambda _, slots: [Halves(x.name) for x in slots])
    monkeypatch.setattr(options.STORAGE["state_bits"], "choices", (None, 32, 31))
    runs = []
    for widths in ([32] * 5, [31, 31, 32, 31, 32]):
        optimizer = RuleOptimizer(
            parameters([(40,)]), rules.adam.Adam(), amsgrad=True, engine=engine
        )
        for step, optimizer.param_groups[0]["state_bits"] in enumerate(widths):
            train(optimizer, [step])
            optimizer.load_state_dict(optimizer.state_dict())
        runs.append(snapshot(optimizer))
    assert_same(*runs)
