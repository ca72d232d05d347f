"""Drive the library's rule one step at a time, and keep what it works out."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from adamite import by_hand, guard
from adamite.explain.problem import Array
from adamite.rules import adam


class Step(NamedTuple):
    """One iteration. Each array has a number for each variable."""

    t: int
    before: Array
    """θ as the step found it."""
    raw: Array
    """The gradient as it came, with its noise."""
    gradient: Array
    """What the moments saw: after `maximize`, clipping and the L2 penalty."""
    m: Array
    v: Array
    v_max: Array | None
    m_hat: Array
    v_hat: Array
    step: Array
    theta: Array
    """The new θ."""
    clip: float
    """What clipping multiplied the gradient by."""


@dataclass(frozen=True)
class Variant:
    """The hyperparameters, and the switches that are not numbers."""

    settings: by_hand.Settings
    amsgrad: bool = False
    bias_correction: bool = True
    max_grad_norm: float | None = None

    def age(self, t: int) -> float:
        """An average of endless age has nothing to correct."""
        return t if self.bias_correction else math.inf

    def coefficients(self, t: int, clip: float = 1.0) -> by_hand.Coefficients:
        return by_hand.coefficients(self.settings, self.age(t), clip)

    def at_rest(self, theta: Array) -> Step:
        """Lines 1 to 3."""
        zero = np.zeros_like(theta)
        v_max = zero if self.amsgrad else None
        return Step(0, theta, zero, zero, zero, zero, v_max, zero, zero, zero, theta, 1.0)

    def advance(self, last: Step, gradient: Array) -> Step:
        """Lines 4 and 6 to 10."""
        s, t = self.settings, last.t + 1
        with np.errstate(all="ignore"):  # callers look for NaN and say what it means
            clip = guard.clip_factor(np.hypot.reduce(gradient, initial=0), self.max_grad_norm)
            c = self.coefficients(t, clip)
            new = by_hand.update(np, c, last.theta, gradient, last.m, last.v, last.v_max)
            m_hat = adam.corrected(new.m, s.beta1, self.age(t))
            v_hat = adam.corrected(new.v_max if self.amsgrad else new.v, s.beta2, self.age(t))
        moments = (new.m, new.v, new.v_max, m_hat, v_hat)
        return Step(t, last.theta, gradient, new.g, *moments, new.step, new.theta, clip)


def step_limits(variant: Variant, steps: int) -> Array:
    """The most that |step|/α can be at t = 1, 2, ..., whatever the gradients. NaN if unbounded."""
    s, limits, bound = variant.settings, np.empty(steps), np.float64(0)
    with np.errstate(all="ignore"):
        for t in range(1, steps + 1):
            bound = adam.next_ratio_bound(bound, s.beta1, s.beta2)
            limits[t - 1] = bound * variant.coefficients(t).rate / s.lr
    return np.where(np.isfinite(limits), limits, np.nan)
