"""What can't be honoured is refused by its name."""

import jax
import jax.numpy as jnp
import optax
import pytest

import adamite.optax as ours
from adamite.rules.adamax import Adamax
from tests.optax.support import run
from tests.rules.reducing import LAMB, Blockwise
from tests.support import run_python

ONES = jnp.ones(3)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"learning_rate": "1e-3"}, "learning_rate must be one real number or a schedule"),
        ({"learning_rate": None}, "learning_rate must be"),
        ({"learning_rate": ONES}, r"learning_rate .* shape \(3,\)"),
        ({"learning_rate": -1e-3}, "Invalid learning_rate"),
        ({"b1": (0.9, 0.999)}, "b1 must be one real number"),
        ({"b1": optax.constant_schedule(0.9)}, "b1 must be one real number,"),
        ({"b2": 1}, "Invalid b2"),
        ({"eps": float("nan")}, "Invalid eps"),
        ({"eps_root": -1}, "Invalid eps_root"),
        ({"weight_decay": float("inf")}, "Invalid weight_decay"),
        ({"mu_dtype": jnp.int8}, "Invalid mu_dtype: int8"),
        ({"mu_dtype": "bf16"}, "Invalid mu_dtype: 'bf16'"),
        ({"mu_dtype": "bfloat16", "state_bits": 8}, "mu_dtype can't be combined"),
        ({"state_bits": 2}, "Invalid state_bits"),
        ({"state_bits": 8, "b1": 0.99, "b2": 0.9}, "state_bits=8 .* has no bound"),
        ({"state_bits": 8, "eps": 1e-20}, "eps=1e-20"),
        ({"seed": -1}, "Invalid seed"),
        ({"seed": jax.random.key(0)}, "seed"),
        ({"seed": jax.random.PRNGKey(0)}, "seed must be one whole"),
        ({"master_weights": True}, "master_weights"),
    ],
)
def test_arguments(options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        ours.adamw(**{"learning_rate": 1e-3} | options)


@pytest.mark.parametrize("mask", [{"b": True}, {"a": jnp.array([True, False, True])}, lambda _: []])
def test_masks(mask):
    with pytest.raises(ValueError, match="mask must be"):
        ours.adamw(0.1, mask=mask).init({"a": ONES})


@pytest.mark.parametrize(
    ("params", "gradient", "words"),
    [
        ({"a": ONES}, {"a": jnp.ones((2, 3))}, r"params\['a'\]: its gradient has the shape \(2, 3"),
        ({"a": ONES}, {"a": 1.0}, "its gradient has the shape"),
        ({"a": ONES}, {"b": ONES}, "not the same tree"),
        ({"a": None}, {"a": ONES}, "no array of weights"),
        ([ONES * 1j], [ONES * 1j], "complex64. Wrap .*split_real_and_imaginary"),
        ([ONES], [ONES * 1j], "gradient can't have the dtype complex64"),
        ([jnp.arange(3)], [ONES], "int32. Leave it out"),
        ([ONES.astype(jnp.float8_e4m3fn)], [ONES], "float8_e4m3fn"),
    ],
)
def test_leaves(params, gradient, words):
    optimizer = ours.adam(0.1)
    with pytest.raises(ValueError, match=words):
        optimizer.update(gradient, optimizer.init(params), params)


@pytest.mark.parametrize(
    ("optimizer", "dtype", "words"),
    [
        (ours.adamw(0.1), "float32", "to decay"),
        (ours.adam(0.1, state_bits=32), "bfloat16", "16-bit"),
        (ours.adam(0.1), "float16", "16-bit"),
        (ours.stochastic_rounding(), "bfloat16", "16-bit"),
    ],
)
def test_missing_params(optimizer, dtype, words):
    params = ONES.astype(dtype)
    with pytest.raises(ValueError, match=f"update needs params, .*{words}"):
        jax.jit(optimizer.update)(params, optimizer.init(params))


def test_states_that_are_not_ours_or_not_whole():
    optimizer = ours.adam(0.1, state_bits=8)
    state = optimizer.init(ONES)
    for broken, words in [
        (optax.adamw(0.1).init(ONES), "not laid out as init lays it out"),
        (optax.sgd(0.1, 0.9).init(ONES), "is a TraceState"),
        (state[0]._asdict(), "is a dict"),
        (optax.tree.set(state, format_2={"moments": ONES}), "ratio_bound is missing"),
        (optax.tree.set(state, moments=ONES), "moments can't have the dtype float32"),
        (optimizer.init(jnp.ones(4)), r"its moments \(4,\)"),
    ]:
        with pytest.raises((TypeError, ValueError), match=words):
            optimizer.update(ONES, broken, ONES)


def test_what_inject_hyperparams_would_spoil():
    inject = optax.inject_hyperparams
    with pytest.raises(ValueError, match=r"b1 is a bfloat16.*hyperparam_dtype=jnp\.float32"):
        inject(ours.adam)(0.1).init(ONES.astype("bfloat16"))
    with pytest.raises(ValueError, match='static_args="state_bits"'):
        jax.jit(inject(ours.adam)(0.1, state_bits=8).init)(ONES)
    state = jax.jit(inject(ours.adam, static_args="state_bits")(0.1, state_bits=8).init)(ONES)
    assert isinstance(state.inner_state[0], ours.QuantizedAdamState)


def test_betas_that_8_bits_can_t_follow_are_refused_even_when_traced():
    inject = optax.inject_hyperparams(ours.adam, static_args="state_bits")
    optimizer = inject(0.1, b1=0.99, b2=0.95, state_bits=8)
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match="it has no bound"):
        jax.block_until_ready(jax.jit(optimizer.init)(ONES))

    late = inject(0.1, b1=lambda count: jnp.where(count < 3, 0.5, 0.99), b2=0.8, state_bits=8)
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match="it has no bound"):
        run(late, ONES, jnp.ones((100, 3)))


@pytest.mark.parametrize(
    ("rule", "options", "words"),
    [
        (Adamax, {}, r"pass Adamax\(\)"),
        (Adamax(), {"b1": 0.9}, "Adamax has no option 'b1'"),
        (Adamax(), {"ema_decay": 0.9}, "has no option 'ema_decay'"),
        (Adamax(), {"betas": (0.9, 1.0)}, "Invalid beta"),
        (Adamax(), {"weight_decay": -1}, "Invalid weight_decay"),
        (Blockwise(), {"state_bits": 8}, "declares no such ratio"),
        (Blockwise(), {}, r"params\[0\]: .* multiple of 32"),
        (LAMB(), {}, "needs params"),
    ],
)
def test_rules(rule, options, words):
    def step():
        optimizer = ours.from_rule(rule, 0.1, **options)
        optimizer.update([ONES], optimizer.init([ONES]))

    with pytest.raises((TypeError, ValueError), match=words):
        step()


def test_jax_and_torch_are_imported_only_by_their_own_modules():
    code = """
        import sys, adamite
        print("jax" in sys.modules)
        import adamite.optax
        print("torch" in sys.modules)
    """
    assert run_python(code).split() == ["False", "False"]
