"""The arguments, checked as far as they are known, and the rule's settings that they stand for.

`optax.inject_hyperparams` makes every number an array, whose value under `jit` is not known.
"""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from adamite import formats
from adamite.frontend import options
from adamite.optax import state as states
from adamite.optax.jax_ops import OPS, is_narrow, is_none, is_traced
from adamite.rules.adam import ADAM
from adamite.rules.base import Rule, Settings, as_floats
from adamite.rules.options import Choice, Options, check_amount
from adamite.tracing.ops import Value

_SCHEDULED = {"lr": "learning_rate", "weight_decay": "weight_decay"}
"""The options that may be schedules, with their names in Optax."""
_WHOLE = {"state_bits": Choice(None, 32, 16, 8, 4), **options.NOISE}


class Arguments:
    """Raises TypeError or ValueError with the name of the argument at fault."""

    def __init__(
        self, rule: Rule, given: Options, state_bits: Any, seed: Any, mu_dtype: Any = None
    ) -> None:
        self.rule = rule
        self.options = {name: x.default for name, x in rule.all_options.items()} | dict(given)
        for name, label in _SCHEDULED.items():
            if not callable(self.options[name]):
                self.options[name] = number(label, self.options[name])
        self.slots = rule.slots_under(self.options)
        self.state_bits, self.seed = _whole("state_bits", state_bits), seed_word(seed)
        self.mu_dtype = None if mu_dtype is None else _float_name("mu_dtype", mu_dtype)
        if self.state_bits is not None and not is_traced(self.state_bits):
            self._check_codecs()

    def _check_codecs(self) -> None:
        usual = states.layout(self.rule, self.slots, self.state_bits, None, "float32")
        if self.mu_dtype and any(len(codec.holds) > 1 for codec in usual.codecs):
            raise ValueError(
                f"mu_dtype can't be combined with state_bits={self.state_bits}, which stores m and "
                "v together. Leave one of them out."
            )
        if not any(map(is_traced, (numbers := self._unscheduled()).values())):
            _check(usual, numbers)

    def _unscheduled(self) -> dict[str, Value]:
        settings = self.settings(self.options | dict.fromkeys(_SCHEDULED, 0.0))
        return {name: x for name, x in vars(settings).items() if name != "seed"}

    def checked_when_known(
        self, layout: states.Layout, count: jax.Array, scalars: Mapping[str, jax.Array]
    ) -> jax.Array:
        """Give back the count, once traced settings have been found to suit the codecs.

        That takes a call to Python, so it is done only at the start, and if a scalar of theirs has
        left its range.
        """
        numbers = self._unscheduled()
        if not layout.scalars or not any(map(is_traced, numbers.values())):
            return count

        def check(count: Any, numbers: Any) -> Any:
            _check(layout, numbers)
            return count

        def called(count: jax.Array) -> Any:
            known = jax.lax.stop_gradient(numbers)
            return jax.pure_callback(check, count, count, known, vmap_method="sequential")

        fine = jnp.array([count > 0, *(scalars[x.name] <= x.high for x in layout.scalars)]).all()
        checked: jax.Array = jax.lax.cond(fine, lambda count: count, called, count)
        return checked

    def at(self, counts: Mapping[str, jax.Array]) -> dict[str, Any]:
        """Give the options for a step. `counts` has the steps that each schedule has taken."""
        return self.options | {
            name: number(label, self.options[name](counts[name]))
            for name, label in _SCHEDULED.items()
            if callable(self.options[name])
        }

    def settings(self, given: Options) -> Settings:
        numbers = vars(self.rule.settings(given)).items()
        wide = {k: OPS.cast(x, "float64") if is_traced(x) else np.float64(x) for k, x in numbers}
        return SimpleNamespace(**wide | {"seed": self.seed})


def _check(layout: states.Layout, numbers: Mapping[str, Value]) -> None:
    for codec in layout.codecs:
        codec.check(as_floats(SimpleNamespace(**numbers)))


def adam_options(b1: Any, b2: Any, eps: Any, eps_root: Any) -> dict[str, Any]:
    """Check Optax's arguments under their own names, and give the rule's options for them."""
    betas = _beta("b1", b1), _beta("b2", b2)
    terms = {"eps": number("eps", eps), "eps_root": number("eps_root", eps_root)}
    return {"betas": betas, "decoupled_weight_decay": True, **terms}


def rule_options(rule: Rule, given: Options) -> Options:
    """Check the options that a rule is given by keyword."""
    declared = {k: x for k, x in rule.all_options.items() if k not in ("lr", "ema_decay")}
    options.with_defaults(declared, given, f"The transformation of {rule.name}")
    for name, value in given.items():
        for x in jax.tree.leaves(value):
            _check_width(name, x)
        if name not in _SCHEDULED and not any(map(is_traced, jax.tree.leaves(value))):
            declared[name].check(name, value)
    return given


def number(name: str, value: Any) -> Value:
    """Give an amount as a float where it is known, and otherwise as a traced scalar."""
    x = value if is_traced(value) else np.asarray(value)
    real = jnp.issubdtype(x.dtype, jnp.floating) or jnp.issubdtype(x.dtype, jnp.integer)
    if not real or x.size != 1:
        wanted = "one real number" + " or a schedule" * (name in _SCHEDULED.values())
        found = f"an array of shape {x.shape}" if real else repr(value)
        raise TypeError(f"{name} must be {wanted}, not {found}.")
    if is_traced(x):
        return x.reshape(())
    check_amount(name, float(x.item()))
    return float(x.item())


def _beta(name: str, value: Any) -> Value:
    _check_width(name, value)
    if not is_traced(x := number(name, value)) and x >= 1:
        raise ValueError(f"Invalid {name}: {x}. It must be at least 0 and below 1.")
    return x


def _check_width(name: str, x: Any) -> None:
    if name not in _SCHEDULED and is_narrow(x):
        raise ValueError(
            f"{name} is a {x.dtype}, which is too coarse: in bfloat16, 0.999 is 1. "
            "optax.inject_hyperparams casts it to the weights' dtype, unless it is given "
            "hyperparam_dtype=jnp.float32."
        )


def _whole(name: str, value: Any) -> Any:
    if isinstance(value, jax.Array | np.ndarray | np.generic):
        if value.shape or not jnp.issubdtype(value.dtype, jnp.integer):
            raise TypeError(f"{name} must be one whole number, not a {jax.typeof(value)}.")
        if is_traced(value):
            return value
        value = value.item()
    options.check(_WHOLE, {name: value})
    return value


def seed_word(seed: Any) -> Value:
    """Check a seed, and give the uint32 that the noise takes from it."""
    if is_traced(seed := _whole("seed", 0 if seed is None else seed)):
        return seed.astype(np.uint32)
    defaults = {name: option.default for name, option in ADAM.all_options.items()}
    return np.uint32(ADAM.settings(defaults | {"seed": seed}).seed)


def _float_name(name: str, dtype: Any) -> str:
    try:
        found: str = jax.dtypes.canonicalize_dtype(dtype).name
    except TypeError:
        found = repr(dtype)
    if found not in formats.FLOATS:
        raise ValueError(f"Invalid {name}: {found}. Choose from {', '.join(formats.FLOATS)}.")
    return found


def decayed(mask: Any, tree: Any) -> list[bool]:
    """Whether each leaf, or None, decays. The mask is a prefix of the tree, or makes one."""
    parts = jax.tree.leaves(mask)
    if parts and all(map(callable, parts)):  # a model that is a tree of flags is callable too
        mask = mask(tree)
    try:
        branches: Any
        flags, branches = jax.tree.flatten(True if mask is None else mask, is_none)
        sizes = [len(jax.tree.leaves(x, is_none)) for x in branches.flatten_up_to(tree)]
        return [bool(flag) for flag, size in zip(flags, sizes, strict=True) for _ in range(size)]
    except (TypeError, ValueError) as error:
        raise ValueError(
            "mask must be True or False for each parameter or branch, in a tree like the "
            f"parameters, or be a function that returns such a tree. {error}"
        ) from None
