"""Adam with Nesterov's momentum, as Optax has it. torch's NAdam also has a schedule for β₁."""

from collections.abc import Mapping

from adamite.rules.adam import Adam, total_weight
from adamite.rules.base import Settings
from adamite.tracing.ops import Math, Value


class Nesterov(Adam):
    """In place of m̂ it steps by  β₁ m / (1 - β₁ᵗ⁺¹) + (1 - β₁) g / (1 - β₁ᵗ)."""

    ratio = Adam.ratio  # the state is Adam's

    def update(
        self, ops: Math, s: Settings, t: Value, theta: Value, g: Value, state: Mapping[str, Value]
    ) -> tuple[Value, Mapping[str, Value]]:
        _, new = super().update(ops, s, t, theta, g, state)
        # That is Adam's own step, if it starts from the new m with the next step's correction.
        m = self.slots[0].name
        ahead = new[m] * (total_weight(s.beta1, t) / total_weight(s.beta1, t + 1))
        step, _ = super().update(ops, s, t, theta, g, {**state, m: ahead})
        return step, new

    def later_steps(
        self, ops: Math, s: Settings, t: Value, state: Mapping[str, Value]
    ) -> tuple[Value, Value]:
        rate, eps = super().later_steps(ops, s, t, state)
        return s.beta1 * rate, eps


NESTEROV = Nesterov()
