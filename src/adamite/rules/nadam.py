"""NAdam, from Dozat, "Incorporating Nesterov Momentum into Adam", with torch's schedule."""

from collections.abc import Mapping

from adamite.rules.adam import ADAM, later_rate, moments, root, total_weight
from adamite.rules.base import Rule, Scalar, Settings, Slot
from adamite.rules.options import Amount, Betas, Term
from adamite.tracing.ops import Math, Value


class NAdam(Rule):
    """Adam that looks ahead: it steps along the next step's momentum, mixed with the gradient."""

    options = {
        "lr": Amount(2e-3, "learning rate"),
        "betas": Betas(0.9, 0.999),
        "eps": Term(1e-8, "epsilon value"),
        "momentum_decay": Amount(4e-3, "momentum_decay value"),
        "eps_root": Term(),
    }
    state = (
        Slot("exp_avg"),
        Slot("exp_avg_sq", signed=False),
        Scalar("mu_product", start=1.0, low=0.0, high=1.0),
    )
    ratio, ignores_denormals = ADAM.ratio, ADAM.ignores_denormals  # its moments are Adam's

    def update(
        self, ops: Math, s: Settings, t: Value, theta: Value, g: Value, state: Mapping[str, Value]
    ) -> tuple[Value, Mapping[str, Value]]:
        m, v = moments(s, g, state)
        mu, mu_next = momentum(s, t), momentum(s, t + 1)
        product = state["mu_product"] * mu
        w = total_weight(s.beta2, t) ** 0.5  # see `adam.corrections`
        of_g = s.lr * w * (1 - mu) / (1 - product)
        of_m = s.lr * w * mu_next / (1 - product * mu_next)
        step = (of_g * g + of_m * m) / (root(ops, s, t, v) + w * s.eps)
        return step, {"exp_avg": m, "exp_avg_sq": v, "mu_product": product}

    def later_steps(
        self, ops: Math, s: Settings, t: Value, state: Mapping[str, Value]
    ) -> tuple[Value, Value]:
        eps = total_weight(s.beta2, t) ** 0.5 * s.eps + root(ops, s, t, 0.0)
        return later_rate(s, t) * momentum(s, t + 1), eps


def momentum(s: Settings, t: Value) -> Value:
    """μₜ, which rises from β₁/2 to β₁."""
    return s.beta1 * (1 - 0.5 * 0.96 ** (t * s.momentum_decay))
