"""`compare`: Adam beside four classical methods, from one start."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from adamite import by_hand
from adamite.explain import methods, worked
from adamite.explain import problem as problems
from adamite.explain.document import Block, Heading, Paragraph, Table, number
from adamite.explain.methods import Course, Run
from adamite.explain.problem import Problem, Source, Start
from adamite.explain.result import Result

if TYPE_CHECKING:
    from matplotlib.figure import Figure

RATES = (1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0)
"""Half decades, as people tune by hand."""


def compare(
    problem: Source,
    start: Start | None = None,
    *,
    lr: float | None = None,
    sweep: bool | str | ArrayLike = False,
    steps: int = 1000,
    tol: float = 1e-6,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    momentum: float = 0.9,
    noise: float | None = None,
    seed: int = 0,
    digits: int = 3,
) -> "Comparison":
    """Run Adam, gradient descent, momentum, descent with line search, and BFGS from one start.

    `problem` is a formula; "quadratic", "badly-scaled", "rosenbrock" or "noisy"; or a pair of a
    function and its gradient. A run ends when no part of the gradient exceeds `tol`, or after
    `steps` steps. Unless `lr` fixes α, each method that has one gets its best from a grid.
    `sweep=True` shows the outcome at every α of that grid, and `sweep=[...]` replaces the grid.

    >>> runs = compare("x^2", start=5, lr=1.1).runs
    >>> runs["gradient descent"].outcome, runs["BFGS"].outcome
    ('diverged', 'converged')
    """
    settings = by_hand.settings(lr=1.0, betas=betas, eps=eps)
    rates = RATES if isinstance(sweep, bool) else problems.finite("sweep", sweep).ravel().tolist()
    if min(rates) <= 0 or (lr is not None and problems.check_size("lr", lr) == 0):
        raise ValueError("lr and every α of a sweep must be above 0")
    if problems.check_size("momentum", momentum) >= 1:
        raise ValueError(f"momentum must be below 1; got {momentum}")
    steps, tol = problems.check_count("steps", steps), problems.check_size("tol", tol)
    digits = problems.check_digits(digits)
    posed = problems.pose(problem, start, noise)
    if posed.value is None or posed.gradient is None:
        raise ValueError("line searches need the function too: pass a pair (function, gradient)")
    if not np.isfinite(posed.gradient(posed.start)).all():
        raise problems.outside_domain(posed, "gradient")

    n = len(posed.start)
    rated: dict[str, tuple[int, Callable[[Course, float], None]]] = {
        "Adam": (2 * n, lambda course, a: methods.adam(course, settings._replace(lr=a))),
        "gradient descent": (0, methods.descent),
        "momentum": (n, lambda course, a: methods.descent(course, a, momentum)),
    }
    fresh = functools.partial(Course, posed, steps, tol, seed)

    def at(name: str, rate: float) -> Run:
        stored, method = rated[name]
        return fresh().run(name, rate, stored, lambda course: method(course, rate))

    grid = sorted(set(rates)) if lr is None or sweep is not False else []
    swept = {name: [at(name, rate) for rate in grid] for name in rated}
    if lr is None:
        runs = [_best(tried, tol) or tried[0] for tried in swept.values()]
    else:
        runs = [at(name, lr) for name in rated]
    search = functools.partial(methods.line_search, noisy=posed.noise > 0)
    runs += [
        fresh().run("line search", None, 1, search),
        fresh().run("BFGS", None, n * n, methods.bfgs),
    ]
    return Comparison(
        posed,
        runs={run.method: run for run in runs},
        sweep={} if sweep is False else swept,
        tuned=tuple(grid) if lr is None else (),
        tol=tol,
        digits=digits,
    )


def _best(runs: list[Run], tol: float) -> Run | None:
    """The cheapest run that converged at the lowest f that any reached, or else the lowest.

    Convergence alone would reward a run that leapt onto a plateau or into a poorer minimum.
    """
    ended = {run: run.value for run in runs if run.value is not None}
    if not ended:
        return None
    lowest = min(ended.values())
    level = lowest + tol * max(1.0, abs(lowest))
    arrived = [run for run, f in ended.items() if run.outcome == "converged" and f <= level]
    return min(arrived, key=_cost) if arrived else min(ended, key=ended.__getitem__)


def _cost(run: Run) -> int:
    return run.function_evaluations + run.gradient_evaluations


@dataclass(frozen=True, repr=False, eq=False)
class Comparison(Result):
    """The outcome of `compare`: a `Run` for each method by name, and one for each α if swept."""

    problem: Problem
    runs: dict[str, Run]
    sweep: dict[str, list[Run]]
    tuned: tuple[float, ...]
    """The rates from which each method got its best; empty where one α was given."""
    tol: float
    digits: int

    @property
    def winner(self) -> Run | None:
        """The run that ended lowest, or the cheapest to converge there. None if f has no floor."""
        # Without noise these two only ever go down, so they diverge only where f has no floor.
        searches = (self.runs["line search"], self.runs["BFGS"])
        if not self.problem.noise and any(run.value is None for run in searches):
            return None
        return _best([*self.runs.values()], self.tol)

    def blocks(self) -> list[Block]:
        header = ["method", "α", "outcome", "final f", "steps", "f evals", "∇f evals", "stored"]
        rows = [
            [
                run.method,
                "" if run.lr is None else number(run.lr),
                run.outcome,
                "" if run.value is None else number(run.value, self.digits),
                *map(str, (run.steps, run.function_evaluations, run.gradient_evaluations)),
                str(run.stored),
            ]
            for run in self.runs.values()
        ]
        legend = (
            f"Converged means that no part of the gradient exceeds {number(self.tol)}. Stored "
            "counts the numbers kept between steps besides θ: 2n for Adam and n² for BFGS."
        )
        if any(run.outcome == "stalled" for run in self.runs.values()):
            legend += " Stalled means that the line search found no acceptable step."
        if self.problem.noise:
            legend += " With noise the final f is partly luck, so try other seeds."
        if self.tuned:
            legend += (
                f" Each α is that method's best of {len(self.tuned)} from {number(self.tuned[0])} "
                f"to {number(self.tuned[-1])}; the cost of finding it is not counted."
            )
        return [
            *worked.statement(self.problem),
            Heading("Five methods"),
            Table(header, rows, words=(0, 2)),
            Paragraph(self._verdict()),
            Paragraph(legend),
            *self._swept(),
        ]

    def data(self) -> dict[str, Any]:
        def described(run: Run) -> dict[str, Any]:
            return _record(run) | {"theta": run.path[-1].tolist()}

        return {
            "variables": list(self.problem.variables),
            "methods": [described(run) for run in self.runs.values()],
            "sweep": [described(run) for runs in self.sweep.values() for run in runs],
        }

    def records(self) -> list[dict[str, Any]]:
        chosen = [_record(run) | {"sweep": False} for run in self.runs.values()]
        return chosen + [_record(r) | {"sweep": True} for runs in self.sweep.values() for r in runs]

    def _draw(self, figure: "Figure") -> None:
        from adamite.explain import figures

        figures.comparison(figure, self.problem, [*self.runs.values()], self.sweep)

    def _verdict(self) -> str:
        best = self.winner
        if best is None:
            return "No winner: runs diverged in a way that suggests that f has no minimum."
        if best.outcome == "converged":
            return (
                f"Best: {best.method}, which converged to the lowest f in the fewest evaluations."
            )
        return f"Best: {best.method}, which ended lowest, though it did not converge."

    def _swept(self) -> list[Block]:
        def cell(run: Run) -> str:
            if run.value is None:
                return run.outcome
            value = number(run.value, self.digits)
            return f"{value} (t = {run.steps})" if run.outcome == "converged" else value

        rows = [
            [number(runs[0].lr or math.nan), *map(cell, runs)]
            for runs in zip(*self.sweep.values(), strict=True)
        ]
        title = "Final f at each α, and the step at which a run converged"
        return [Heading(title), Table(["α", *self.sweep], rows)] if rows else []


def _record(run: Run) -> dict[str, Any]:
    names = ("method", "lr", "outcome", "value", "steps")
    costs = ("function_evaluations", "gradient_evaluations", "stored")
    return {name: getattr(run, name) for name in (*names, *costs)}
