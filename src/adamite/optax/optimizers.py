"""The optimizers. Those that Optax has too have its signatures."""

import operator
from typing import Any

import jax
import optax  # type: ignore[import-untyped]
from jax.typing import ArrayLike, DTypeLike

from adamite.frontend.checks import accept_rule
from adamite.optax import state as states
from adamite.optax.arguments import Arguments, adam_options, rule_options
from adamite.optax.nesterov import NESTEROV
from adamite.optax.transformation import Transformation
from adamite.rules import Rule
from adamite.rules.adam import ADAM


def adam(
    learning_rate: optax.ScalarOrSchedule,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    eps_root: ArrayLike = 0.0,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = False,
    state_bits: int | None = None,
    seed: int | None = None,
) -> optax.GradientTransformationExtraArgs:
    """`optax.adam`, with 16-bit weights that still move, and narrow state.

    16-bit weights are rounded up or down at random, so as to keep their mean. For that, `update`
    needs `params`, and a chain that goes on after it must end in `stochastic_rounding`. Unless
    `state_bits` is 8 or 4, the state is that of `optax.adam`.

    Args:
        learning_rate: α, or a function that gives it from the number of steps already taken.
        b1: How much of m, the average of the gradients, a step keeps.
        b2: The same for v, the average of their squares.
        eps: Is added to √v̂.
        eps_root: Is added to v̂ under the root, which keeps derivatives finite where v̂ is zero.
        mu_dtype: The dtype of m alone. By default it is stored as v is.
        nesterov: Whether to use Nesterov's momentum, as `optax.nadam` does.
        state_bits: 32, 16, 8 or 4 bits for each of m and v. By default, the weights' width.
        seed: Seeds the random rounding, so that `update` needs no key. By default it is 0.

    Examples:
        >>> import jax.numpy as jnp
        >>> params = jnp.ones(10_000, jnp.bfloat16)
        >>> optimizer = adam(1e-4, state_bits=8)
        >>> state = optimizer.init(params)
        >>> updates, state = optimizer.update(jnp.ones_like(params), state, params)
        >>> round(float(optax.apply_updates(params, updates).mean(dtype=jnp.float32)), 4)
        0.9999
    """
    options = adam_options(b1, b2, eps, eps_root) | {"lr": learning_rate}
    given = Arguments(NESTEROV if nesterov else ADAM, options, state_bits, seed, mu_dtype)
    return _as_chain(given, None, lr=optax.scale_by_learning_rate(learning_rate))


def adamw(
    learning_rate: optax.ScalarOrSchedule,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    eps_root: ArrayLike = 0.0,
    mu_dtype: DTypeLike | None = None,
    weight_decay: optax.ScalarOrSchedule = 1e-4,
    mask: Any = None,
    *,
    nesterov: bool = False,
    state_bits: int | None = None,
    seed: int | None = None,
) -> optax.GradientTransformationExtraArgs:
    """`optax.adamw`: `adam` with decoupled weight decay. Its `update` needs `params`.

    The other arguments are those of `adam`.

    Args:
        weight_decay: λ, or a schedule of it. Each step also takes αλ times the weights.
        mask: Which parameters decay, by default all. It is a tree of True and False, in which one
            flag may stand for a whole branch; or a function from the parameters to such a tree.
    """
    rates = {"lr": learning_rate, "weight_decay": weight_decay}
    options = adam_options(b1, b2, eps, eps_root) | rates
    given = Arguments(NESTEROV if nesterov else ADAM, options, state_bits, seed, mu_dtype)
    return _as_chain(
        given,
        mask,
        weight_decay=optax.add_decayed_weights(weight_decay, mask),
        lr=optax.scale_by_learning_rate(learning_rate),
    )


def scale_by_adam(
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    eps_root: ArrayLike = 0.0,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = False,
    state_bits: int | None = None,
    seed: int | None = None,
) -> optax.GradientTransformationExtraArgs:
    """`optax.scale_by_adam`, with narrow state that is rounded at random.

    It gives m̂/(√v̂ + ε), and leaves the weights to the rest of a chain. If they have 16 bits, end
    that chain with `stochastic_rounding`. The arguments are those of `adam`.
    """
    options = adam_options(b1, b2, eps, eps_root) | {"lr": 1.0}
    given = Arguments(NESTEROV if nesterov else ADAM, options, state_bits, seed, mu_dtype)
    descent = Transformation(given, None, states.adam_state, rounds=False)

    def update(updates: Any, state: Any, params: Any = None, **unused: Any) -> tuple[Any, Any]:
        changes, state = descent.update(updates, state, params)
        return jax.tree.map(operator.neg, changes), state

    return optax.GradientTransformationExtraArgs(descent.init, update)


def from_rule(
    rule: Rule,
    learning_rate: optax.ScalarOrSchedule,
    *,
    mask: Any = None,
    state_bits: int | None = None,
    seed: int | None = None,
    **options: Any,
) -> optax.GradientTransformationExtraArgs:
    """Make a transformation of any rule. It rounds 16-bit weights and state as `adam` does.

    Args:
        rule: An instance of `adamite.rules.Rule`.
        learning_rate: The rule's `s.lr`, or a schedule of it.
        mask: Which parameters `weight_decay` applies to, as for `adamw`.
        state_bits: 32, 16, 8 or 4 bits for each slot. By default they have the weights' width.
        seed: Seeds the random rounding. By default it is 0.
        **options: The rule's own options, `weight_decay` (a number or a schedule),
            `decoupled_weight_decay` and `maximize`.
    """
    rule = accept_rule(rule)
    given = Arguments(rule, {**rule_options(rule, options), "lr": learning_rate}, state_bits, seed)
    both = Transformation(given, mask, states.RuleState)
    return optax.GradientTransformationExtraArgs(both.init, both.update)


def _as_chain(
    given: Arguments, mask: Any, **links: optax.GradientTransformation
) -> optax.GradientTransformationExtraArgs:
    """Take a whole step at once, but keep the state that Optax's chain of these `links` has.

    Each link is named after the option that it would apply. Its state is its schedule's count.
    """
    first = Transformation(given, mask, states.adam_state)

    def init(params: Any) -> tuple[Any, ...]:
        return first.init(params), *(link.init(params) for link in links.values())

    def update(updates: Any, state: Any, params: Any = None, **unused: Any) -> tuple[Any, Any]:
        if type(state) not in (tuple, list) or len(state) != 1 + len(links):
            raise states.not_ours(state)
        own, *rest = state
        counts = {key: n for key, x in zip(links, rest, strict=True) for n in jax.tree.leaves(x)}
        updates, own = first.scheduled_update(updates, own, params, counts)
        return updates, (own, *jax.tree.map(optax.safe_increment, rest))

    return optax.GradientTransformationExtraArgs(init, update)
