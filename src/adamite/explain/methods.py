"""Adam and its classical rivals, run under one stopping rule and one count of costs."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from adamite import by_hand
from adamite.explain.problem import Array, Problem, generator
from adamite.explain.run import Variant

_RUNAWAY = 1e12
"""θ has diverged once it is this many times further from zero than the start, or than 1."""
_ARMIJO = 0.01
"""The share of the slope's promise that a line search demands. The usual 1e-4 accepts a leap to
the far side of a symmetric bowl, such as that of sin(x), and then bounces for thousands of steps.
"""
_HALVINGS = 60
"""Take a trial step below float64's resolution."""


@dataclass(frozen=True, eq=False)
class Run:
    """How one method fared."""

    method: str
    lr: float | None
    outcome: str
    """Converged, out of steps, stalled, no gradient, diverged or left the domain."""
    path: Array
    values: Array
    """f without noise, along the path. These evaluations are not counted."""
    function_evaluations: int
    gradient_evaluations: int
    stored: int
    """The numbers that the method keeps between steps, besides θ."""

    @property
    def steps(self) -> int:
        return len(self.path) - 1

    @property
    def value(self) -> float | None:
        """The final f, or None for a run that diverged or left the domain."""
        return None if self.outcome in ("diverged", "left the domain") else float(self.values[-1])


class _Finished(Exception):
    """Carries the outcome out of a method's loop, SciPy's included."""


class Course:
    """One method's view of the problem. It counts evaluations and calls the end of the run.

    Noise imitates minibatches: each gradient draws a fresh ξ, and until the next one the
    function is f(θ) + ξ·θ. Every run draws the same sequence.
    """

    def __init__(self, problem: Problem, steps: int, tol: float, seed: int) -> None:
        assert problem.value is not None
        assert problem.gradient is not None
        self._value, self._gradient = problem.value, problem.gradient
        self._noise, self._random = problem.noise, generator(seed)
        self._steps, self._tol = steps, tol
        self._reach = _RUNAWAY * max(1.0, abs(problem.start).max())
        self._xi = np.zeros_like(problem.start)
        self._calls = {"value": 0, "gradient": 0}
        self._path, self._values = [problem.start], [problem.value(problem.start)]
        self.start = problem.start

    def value(self, theta: Array) -> float:
        self._calls["value"] += 1
        value = float(self._value(theta) + self._xi @ theta)
        return math.inf if math.isnan(value) else value  # so that a line search backs away

    def gradient(self, theta: Array) -> Array:
        self._calls["gradient"] += 1
        if self._noise:
            self._xi = self._random.normal(0, self._noise, len(theta))
        gradient: Array = self._gradient(theta) + self._xi
        return gradient

    def slope(self, theta: Array) -> Array:
        """The gradient at the latest point of the path, unless it shows that the run is over."""
        gradient = self.gradient(theta)
        self.check(gradient)
        return gradient

    def check(self, gradient: Array) -> None:
        largest = abs(gradient).max()
        if not math.isfinite(largest):
            raise _Finished("no gradient" if math.isnan(largest) else "diverged")
        if largest <= self._tol:
            raise _Finished("converged")
        if len(self._path) > self._steps:
            raise _Finished("out of steps")

    def move(self, theta: Array) -> None:
        if not abs(theta).max() < self._reach:
            raise _Finished("diverged")
        if not math.isfinite(value := self._value(theta)):
            raise _Finished("diverged" if math.isinf(value) else "left the domain")
        self._path.append(theta.copy())
        self._values.append(value)

    def run(self, name: str, lr: float | None, stored: int, method: Callable[..., None]) -> Run:
        outcome = "stalled"  # a method returns only when its line search finds nothing lower
        with np.errstate(all="ignore"):
            try:
                method(self)
            except _Finished as finished:
                outcome = str(finished)
        values = np.array(self._values)
        if outcome == "out of steps" and _growing(values):
            outcome = "diverged"
        calls = self._calls["value"], self._calls["gradient"]
        return Run(name, lr, outcome, np.array(self._path), values, *calls, stored)


def _growing(values: Array) -> bool:
    """Whether f is above its start and rose at every step of the run's second half."""
    rises = np.diff(values[len(values) // 2 :])
    return len(rises) > 1 and bool(values[-1] > values[0] and (rises > 0).all())


def adam(course: Course, settings: by_hand.Settings) -> None:
    variant = Variant(settings)
    last = variant.at_rest(course.start)
    while True:
        last = variant.advance(last, course.slope(last.theta))
        if not np.isfinite(last.v).all():
            raise _Finished("diverged")  # with v overflowed, θ would stand still for ever
        course.move(last.theta)


def descent(course: Course, lr: float, momentum: float = 0.0) -> None:
    """Gradient descent, with the heavy-ball momentum of `torch.optim.SGD`."""
    theta, velocity = course.start, np.zeros_like(course.start)
    while True:
        velocity = momentum * velocity + course.slope(theta)
        course.move(theta := theta - lr * velocity)


def line_search(course: Course, noisy: bool) -> None:
    """Steepest descent that backtracks from twice its last rate until f has fallen enough."""
    theta, rate, value = course.start, 0.5, None
    while True:
        g = course.slope(theta)
        here = course.value(theta) if noisy or value is None else value
        rate *= 2
        for _ in range(_HALVINGS):
            value = course.value(theta - rate * g)
            if value < here - _ARMIJO * rate * (g @ g):
                break
            rate /= 2
        else:
            return
        course.move(theta := theta - rate * g)


def bfgs(course: Course) -> None:
    import scipy.optimize  # slow to load, and only this method needs it

    seen: dict[bytes, Array] = {}

    def both(theta: Any) -> tuple[float, Array]:
        seen[theta.tobytes()] = gradient = course.gradient(theta)
        if len(seen) == 1:
            course.check(gradient)
        return course.value(theta), gradient

    def accept(theta: Any, /) -> None:
        course.move(theta)
        course.check(seen[theta.tobytes()])  # the line search has evaluated every point it accepts

    # The course ends the run, so SciPy's own limits are lifted.
    how: dict[str, Any] = {"callback": accept, "options": {"gtol": 0.0, "maxiter": math.inf}}
    scipy.optimize.minimize(both, course.start, jac=True, method="BFGS", **how)
