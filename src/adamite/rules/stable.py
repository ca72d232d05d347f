"""StableAdamW, from Wortsman and others, "Stable and low-precision training for large-scale
vision-language models", with the options of optimi's class."""

from collections.abc import Mapping

from adamite.rules.adam import ADAM, corrected, later_rate, moments, total_weight
from adamite.rules.base import Rule, Scalar, Settings, Slot
from adamite.rules.options import Amount, Betas, Flag, Term
from adamite.tracing.ops import Math, Value


class StableAdamW(Rule):
    """AdamW whose rate is lowered, for each tensor, while the RMS of g/√v̂ is above 1."""

    options = {
        "betas": Betas(0.9, 0.99),
        "eps": Term(1e-6, "epsilon value"),
        "weight_decay": Amount(1e-2, "weight_decay value"),
        "decoupled_weight_decay": Flag(True),
        "decouple_lr": Flag(),
        "max_lr": Amount(1e-3, "maximum learning rate"),
    }
    state = (
        Slot("exp_avg"),
        Slot("exp_avg_sq", signed=False),
        Scalar("rate_share", start=1.0, low=0.0, high=1.0),
    )
    ratio = ADAM.ratio

    def update(
        self, ops: Math, s: Settings, t: Value, theta: Value, g: Value, state: Mapping[str, Value]
    ) -> tuple[Value, Mapping[str, Value]]:
        m, v = moments(s, g, state)
        w = total_weight(s.beta2, t) ** 0.5  # see `adam.corrections`
        # Where v is 0, so is g. The least float32 keeps that 0/0 out of the mean when ε is 0.
        floor = ops.maximum((w * s.eps) ** 2, 2.0**-126)
        rms = w * ops.sqrt(ops.mean(g * g / ops.maximum(v, floor)))
        share = 1 / ops.where(rms > 1, rms, 1.0)  # so that a NaN stays in its own element
        step = corrected(s.lr * share * w, s.beta1, t) * (m / (ops.sqrt(v) + w * s.eps))
        return step, {"exp_avg": m, "exp_avg_sq": v, "rate_share": share}

    def later_steps(
        self, ops: Math, s: Settings, t: Value, state: Mapping[str, Value]
    ) -> tuple[Value, Value]:
        return later_rate(s, t) * state["rate_share"], total_weight(s.beta2, t) ** 0.5 * s.eps

    def decay_rate(self, ops: Math, s: Settings, state: Mapping[str, Value]) -> Value:
        unit = ops.where((s.decouple_lr > 0) & (s.max_lr > 0), s.max_lr, 1.0)
        return s.lr * state["rate_share"] / unit

    def ignores_denormals(self, s: Settings) -> bool:
        return ADAM.ignores_denormals(s)
