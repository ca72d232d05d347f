"""Algorithm 1 of Kingma and Ba, "Adam: A Method for Stochastic Optimization".

This is the only statement of Adam's arithmetic. Line numbers are those of the manual's listing.
"""

import math
from collections.abc import Mapping
from typing import Literal, TypeAlias, get_args

from adamite.rules.base import Ratio, Rule, Settings, Slot
from adamite.rules.options import Betas, Choice, Flag, Term
from adamite.tracing.ops import Math, Value

EpsMode: TypeAlias = Literal["paper", "keras"]


class Adam(Rule):
    """Adam, and with `amsgrad` the variant that divides by the largest v so far."""

    options = {
        "betas": Betas(0.9, 0.999),
        "eps": Term(1e-8, "epsilon value"),
        "amsgrad": Flag(),
        "eps_mode": Choice(*get_args(EpsMode)),
        "eps_root": Term(),
    }
    state = (  # lines 1 and 2
        Slot("exp_avg"),
        Slot("exp_avg_sq", signed=False),
        Slot("max_exp_avg_sq", signed=False, when="amsgrad", starts_as="exp_avg_sq", lingers=True),
    )
    ratio = Ratio(
        "exp_avg",
        "exp_avg_sq",
        next_bound=lambda bound, s: next_ratio_bound(bound, s.beta1, s.beta2),
        limit=lambda s: ratio_bound(s.beta1, s.beta2),
    )

    def update(
        self, ops: Math, s: Settings, t: Value, theta: Value, g: Value, state: Mapping[str, Value]
    ) -> tuple[Value, Mapping[str, Value]]:
        m, v = moments(s, g, state)  # lines 6 and 7
        new = {"exp_avg": m, "exp_avg_sq": v}
        if "max_exp_avg_sq" in state:
            v = new["max_exp_avg_sq"] = ops.maximum(state["max_exp_avg_sq"], v)
        rate, eps = corrections(s, t)  # lines 8 and 9
        return rate * (m / (root(ops, s, t, v) + eps)), new  # line 10

    def later_steps(
        self, ops: Math, s: Settings, t: Value, state: Mapping[str, Value]
    ) -> tuple[Value, Value]:
        _, eps = corrections(s, t)
        return later_rate(s, t), eps + root(ops, s, t, 0.0)

    def ignores_denormals(self, s: Settings) -> bool:
        """They don't matter where ε hides all that √v can lose, as it does by default."""
        return bool(math.sqrt(2.0**-126 / (1 - s.beta2)) <= s.eps * 2.0**-24)


ADAM = Adam()


def moments(s: Settings, g: Value, state: Mapping[str, Value]) -> tuple[Value, Value]:
    m = s.beta1 * state["exp_avg"] + (1 - s.beta1) * g  # line 6
    v = s.beta2 * state["exp_avg_sq"] + (1 - s.beta2) * g * g  # line 7
    return m, v


def total_weight(beta: Value, t: Value) -> Value:
    """Sum the weights in a moving average that started from zero t steps ago."""
    return 1 - beta**t


def corrected(average: Value, beta: Value, t: Value) -> Value:
    """Make m̂ from m, or v̂ from v, as lines 8 and 9 do."""
    return average / total_weight(beta, t)


def corrections(s: Settings, t: Value) -> tuple[Value, Value]:
    """Give the rate and ε of step t, with lines 8 and 9 folded into them.

    With w = √(1 - β₂ᵗ),  α m̂ / (√v̂ + ε)  =  (α w / (1 - β₁ᵗ)) · m / (√v + w ε),
    which leaves one root and one division for each element. Keras adds ε to √v, with no w.
    `t=math.inf` turns the correction off.
    """
    w = total_weight(s.beta2, t) ** 0.5
    return corrected(s.lr * w, s.beta1, t), s.eps * (s.keras + (1 - s.keras) * w)


def later_rate(s: Settings, t: Value) -> Value:
    """Sum the rates of the steps after t, each times the share of today's m that is left by then.

    Line 8's correction is left out, since it fades as fast as m does.
    """
    return s.lr * total_weight(s.beta2, t) ** 0.5 * s.beta1 / (1 - s.beta1)


def root(ops: Math, s: Settings, t: Value, v: Value) -> Value:
    """Take √v. As in Optax, `eps_root` is added to v̂, since the root's slope at 0 is infinite."""
    return ops.sqrt(v + total_weight(s.beta2, t) * s.eps_root)


def ratio_bound(beta1: float, beta2: float) -> float:
    """Give the most that |m|/√v can ever be. There is no bound once β₁² ≥ β₂."""
    if beta1**2 >= beta2:
        return float("inf")
    return float((1 - beta1) / ((1 - beta2) * (1 - beta1**2 / beta2)) ** 0.5)


def next_ratio_bound(bound: Value, beta1: Value, beta2: Value) -> Value:
    """Bound |m|/√v one step after it was at most `bound`, by the Cauchy-Schwarz inequality."""
    return (bound * bound * beta1 * beta1 / beta2 + (1 - beta1) * (1 - beta1) / (1 - beta2)) ** 0.5
