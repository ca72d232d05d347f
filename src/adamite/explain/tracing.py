"""`trace`: Adam by hand, on the user's own problem."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from adamite import by_hand, options
from adamite.explain import problem as problems
from adamite.explain import render, worked
from adamite.explain.document import Block, Heading, Listing, Paragraph, Table, abridged, number
from adamite.explain.problem import Array, Problem, Source, Start
from adamite.explain.result import Result
from adamite.explain.run import Step, Variant
from adamite.rules import adam

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FIELDS = ("gradient", "m", "v", "v_max", "m_hat", "v_hat", "step", "theta")
_HEADER = ("<θ:θ>", "<g:g>", "<m:m>", "<v:v>", "<m:m̂>", "<v:v̂>", "step", "step/α", "<θ:new θ>")

# More than anybody would follow by hand.
_WORKED_STEPS = 10
_WORKED_LISTINGS = 30

_SLACK = 1e-9
"""Rounding errors alone, of about 1e-16 / (1 − β₂), should neither make nor hide a remark."""


def trace(
    problem: Source | None = None,
    start: Start | None = None,
    *,
    steps: int | None = None,
    gradients: str | ArrayLike | None = None,
    lr: float = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    eps_mode: str = "paper",
    weight_decay: float = 0.0,
    decoupled: bool = False,
    amsgrad: bool = False,
    maximize: bool = False,
    max_grad_norm: float | None = None,
    bias_correction: bool = True,
    noise: float | None = None,
    seed: int = 0,
    digits: int = 6,
) -> "Trace":
    """Run Adam for a few steps, and show every number that it works out.

    `problem` is a formula, the name of a problem, a gradient function, or a pair of a function
    and its gradient. Or pass `gradients`, one for each step. `start` fills a formula's variables
    in the order of `f(x, y) =`, else of the alphabet; it may also name them, in a dict or as
    "x=1,y=-2". `steps` is 3, or as many as there are `gradients`. `noise` is the standard
    deviation of normal noise on each gradient. `digits` affects only what is shown.

    >>> run = trace("x^2", start=5, lr=0.1)
    >>> run.steps[1].m.round(6), run.steps[-1].theta.round(6)
    (array([1.88]), array([4.700213]))
    >>> trace(lambda theta: 2 * theta, start=[5, -1], lr=0.1, steps=1).steps[0].theta.round(6)
    array([ 4.9, -0.9])
    """
    settings = by_hand.settings(
        lr=lr,
        betas=betas,
        eps=eps,
        weight_decay=weight_decay,
        decoupled_weight_decay=decoupled,
        maximize=maximize,
        eps_mode=eps_mode,
    )
    if lr == 0:
        raise ValueError("lr must be above 0, or there is no step to show")
    options.check(options.GUARD, {"max_grad_norm": max_grad_norm})
    variant = Variant(settings, amsgrad, bias_correction, max_grad_norm)
    digits, random = problems.check_digits(digits), problems.generator(seed)

    rows = None
    if problem is not None and gradients is None:
        posed = problems.pose(problem, start, noise)
    elif problem is None and gradients is not None:
        posed, rows = problems.of_gradients(gradients, start, noise)
    else:
        raise ValueError("give either a formula, such as x^2, or gradients, such as 1,0,0")
    if steps is None:
        steps = 3 if rows is None else len(rows)
    steps = problems.check_count("steps", steps)
    if rows is not None and steps > len(rows):
        raise ValueError(f"{steps} steps need {steps} gradients; got {len(rows)}")

    def gradient(last: Step) -> Array:
        exact: Array = posed.gradient(last.theta) if posed.gradient else np.asarray(rows)[last.t]
        return exact + random.normal(0, posed.noise, len(exact)) if posed.noise else exact

    return Trace(posed, variant, *_run(posed, variant, gradient, steps), digits)


def _run(
    problem: Problem, variant: Variant, gradient: Callable[[Step], Array], count: int
) -> tuple[list[Step], str | None]:
    """The steps, and why they ended early if they did."""
    last, steps = variant.at_rest(problem.start), list[Step]()
    for t in range(1, count + 1):
        now = variant.advance(last, gradient(last))
        if not np.isfinite(now.raw).all():
            if not steps:
                raise problems.outside_domain(problem, "gradient")
            cause = f"there is no finite gradient at {problem.at(last.theta)}. Try a smaller α."
        elif not np.isfinite(now.v_hat).all():
            cause = "the gradient's square overflows float64. Scale the problem down."
        elif not np.isfinite(now.theta).all():
            cause = "line 10 has no finite result. Try an ε above 0, or a smaller α."
        else:
            steps.append(last := now)
            if problem.defined(now.theta):
                continue
            return steps, (
                f"Step {t} left the function's domain: there is no finite value at "
                f"{problem.at(now.theta)}. Try a smaller α."
            )
        if not steps:
            raise ValueError(f"step 1 can't be taken: {cause}")
        return steps, f"Step {t} can't be taken: {cause}"
    return steps, None


@dataclass(frozen=True, repr=False, eq=False)
class Trace(Result):
    """The outcome of `trace`. `steps[0]` is t = 1; `stopped` says why a run ended early."""

    problem: Problem
    variant: Variant
    steps: list[Step]
    stopped: str | None
    digits: int

    @property
    def path(self) -> Array:
        """θ at t = 0, 1, ..., one row for each."""
        return np.array([self.problem.start, *(step.theta for step in self.steps)])

    @property
    def ratios(self) -> Array:
        """step/α, one row for each step."""
        return np.array([step.step for step in self.steps]) / float(self.variant.settings.lr)

    @property
    def remarks(self) -> list[str]:
        """Where the textbook account of Adam fails on these numbers."""
        return [text for _, text in self._findings()]

    def html(self, path: str | os.PathLike[str] | None = None) -> str:
        """A self-contained page with a step slider, also written to `path` if that is given."""
        from adamite.explain import page  # Matplotlib is slow to load

        text = page.write(
            self.problem,
            self.path,
            header=[render.tinted(title) for title in _HEADER],
            cells=[[self._cells(step, i) for step in self.steps] for i in self._shown()],
            statement=self._statement(),
            algorithm=worked.algorithm(self.variant),
            remarks=self._remarks(),
        )
        if path is not None:
            Path(path).write_text(text, encoding="utf-8")
        return text

    def blocks(self) -> list[Block]:
        count, variables = len(self.steps), self.problem.variables
        if count > _WORKED_STEPS or count * len(variables) > _WORKED_LISTINGS:
            return [*self._statement(), *self._table(), *self._remarks()]
        blocks = [*worked.algorithm(self.variant), *self._statement()]
        rest = self.variant.at_rest(self.problem.start)
        for last, now in zip([rest, *self.steps], self.steps, strict=False):
            for i, name in enumerate(variables):
                lines = worked.iteration(self.variant, self.problem, last, now, i, self.digits)
                which = f", for {name}" if len(variables) > 1 else ""
                blocks += [Heading(f"Iteration {now.t}{which}"), Listing(lines)]
        return [*blocks, *self._table(), *self._remarks()]

    def data(self) -> dict[str, Any]:
        steps = [
            {"t": step.t, **{name: x.tolist() for name, x in _fields(step)}} for step in self.steps
        ]
        return {"steps": steps} | ({"stopped": self.stopped} if self.stopped else {})

    def records(self) -> list[dict[str, Any]]:
        return [
            {"t": step.t, "variable": variable, "theta_before": float(step.before[i])}
            | {name: float(x[i]) for name, x in _fields(step)}
            | {"step_over_lr": float(ratios[i])}
            for step, ratios in zip(self.steps, self.ratios, strict=True)
            for i, variable in enumerate(self.problem.variables)
        ]

    def _draw(self, figure: "Figure") -> None:
        from adamite.explain import figures

        figures.trace(figure, self.problem, self.variant, self.path, self.ratios)

    def _shown(self) -> range:
        return range(min(len(self.problem.variables), problems.SHOWN_VARIABLES))

    def _statement(self) -> list[Block]:
        return worked.statement(self.problem, maximize=self.variant.settings.sign < 0)

    def _cells(self, s: Step, i: int) -> list[str]:
        ratio = s.step / self.variant.settings.lr
        columns = (s.before, s.gradient, s.m, s.v, s.m_hat, s.v_hat, s.step, ratio, s.theta)
        return [number(column[i], self.digits) for column in columns]

    def _table(self) -> list[Block]:
        variables = self.problem.variables
        several = len(variables) > 1
        header = ["t", *["of"] * several, *_HEADER]
        rows = []
        for index in abridged(len(self.steps), keep=[index for index, _ in self._findings()]):
            if index is None:
                rows.append(["…"] + [""] * (len(header) - 1))
                continue
            for i in self._shown():
                cells = self._cells(self.steps[index], i)
                rows.append([str(index + 1), *[variables[i]] * several, *cells])
        blocks: list[Block] = [Heading("Summary"), Table(header, rows, words=[1] * several)]
        if (shown := len(self._shown())) < len(variables):
            blocks.append(Paragraph(f"Shown: {shown} of {len(variables)} variables. CSV has all."))
        return blocks

    def _remarks(self) -> list[Block]:
        texts = [*self.remarks, *filter(None, [self.stopped])]
        return [Heading("Remarks"), *map(Paragraph, texts)] if texts else []

    def _findings(self) -> list[tuple[int, str]]:
        """Each remark, with the index of the step that shows it best."""
        return [finding for finding in (self._long_step(), self._large_eps()) if finding]

    def _when(self, happens: Any, index: int, i: int) -> tuple[str, str]:
        variables = self.problem.variables
        return (
            f"in {happens.any(axis=1).sum()} of {len(self.steps)} steps",
            f"t = {index + 1}" + (f" for {variables[i]}" if len(variables) > 1 else ""),
        )

    def _long_step(self) -> tuple[int, str] | None:
        sizes, s = abs(self.ratios), self.variant.settings
        if not (exceeds := sizes > 1 + _SLACK).any():
            return None
        index, i = divmod(int(sizes.argmax()), sizes.shape[1])
        often, when = self._when(exceeds, index, i)
        largest = 1 + float(number(sizes.max() - 1, 2)) if sizes.max() < 1.1 else None
        text = f"The step exceeds α {often}, most at {when}: "
        text += f"{number(largest) if largest else number(sizes.max(), 3)} α. "
        if self.variant.bias_correction:
            text += "m follows recent gradients faster than v does, so α is no strict limit. "
        else:
            text += "Without the correction, m and v are too small by different factors. "
        if np.isfinite(bound := adam.ratio_bound(s.beta1, s.beta2)):
            return index, text + f"At these betas |m|/√v never exceeds {bound:.3g}."
        return index, text + "As β₁² ≥ β₂, no bound on |m|/√v holds for all t."

    def _large_eps(self) -> tuple[int, str] | None:
        eps = np.array([[self.variant.coefficients(step.t).eps] for step in self.steps])
        roots = np.sqrt([step.v if step.v_max is None else step.v_max for step in self.steps])
        moving = np.array([step.m != 0 for step in self.steps])
        if not (dominates := moving & (eps >= roots * (1 - _SLACK))).any():
            return None
        index, i = divmod(int(dominates.argmax()), dominates.shape[1])
        often, when = self._when(dominates, index, i)
        share = roots[index, i] / (roots[index, i] + eps[index, 0])
        return index, (
            f"ε dominates the divisor of line 10 {often}, first at {when}, where it cuts the step "
            f"to {share:.3g} of its length. There the step depends on the gradient's scale; "
            "lower ε or scale the problem up."
        )


def _fields(step: Step) -> list[tuple[str, Array]]:
    return [(name, x) for name in _FIELDS if (x := getattr(step, name)) is not None]
