"""RAdam, from Liu and others, "On the Variance of the Adaptive Learning Rate and Beyond"."""

from collections.abc import Mapping

from adamite.rules.adam import ADAM, corrected, later_rate, moments, root, total_weight
from adamite.rules.base import Rule, Settings, Slot
from adamite.rules.options import Betas, Term
from adamite.tracing.ops import Math, Value

# v is trusted once it averages more than this many gradients. The paper has 4, and torch 5.
_FEWEST = 5.0


class RAdam(Rule):
    """Adam with a warm-up of its own: plain momentum at first, and then a rate that rises to α.

    As in torch, ε is added to √v, before the correction.
    """

    options = {"betas": Betas(0.9, 0.999), "eps": Term(1e-8, "epsilon value"), "eps_root": Term()}
    state = (Slot("exp_avg"), Slot("exp_avg_sq", signed=False))
    ratio, ignores_denormals = ADAM.ratio, ADAM.ignores_denormals  # its moments are Adam's

    def update(
        self, ops: Math, s: Settings, t: Value, theta: Value, g: Value, state: Mapping[str, Value]
    ) -> tuple[Value, Mapping[str, Value]]:
        m, v = moments(s, g, state)
        trusted, r = _rectification(ops, s, t)
        w = total_weight(s.beta2, t) ** 0.5
        rate = corrected(s.lr, s.beta1, t) * ops.where(trusted, r * w, 1.0)
        divisor = ops.where(trusted, root(ops, s, t, v) + s.eps, 1.0)
        return rate * (m / divisor), {"exp_avg": m, "exp_avg_sq": v}

    def later_steps(
        self, ops: Math, s: Settings, t: Value, state: Mapping[str, Value]
    ) -> tuple[Value, Value]:
        trusted, r = _rectification(ops, s, t)
        return later_rate(s, t) * ops.where(trusted, r, 0.0), s.eps + root(ops, s, t, 0.0)


def _rectification(ops: Math, s: Settings, t: Value) -> tuple[Value, Value]:
    """Say whether v is trusted at step t, and give the share of α that is then used."""
    weight, most = total_weight(s.beta2, t), 2 / (1 - s.beta2) - 1
    rho = most - 2 * t * (1 - weight) / weight  # how many gradients v averages, in effect
    return rho > _FEWEST, ops.sqrt(_steadiness(ops, rho) / _steadiness(ops, most))


def _steadiness(ops: Math, rho: Value) -> Value:
    """Give a multiple of one over the variance of 1/√v̂, held positive while v is not used."""
    rho = ops.maximum(rho, _FEWEST)
    return (rho - 4) * (rho - 2) / rho
