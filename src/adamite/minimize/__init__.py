"""Adam repeated until it converges, in the conventions of `scipy.optimize.minimize`."""

import inspect
import math
import numbers
import warnings
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from adamite import options
from adamite.arrays import Adam, AdamW, Rate
from adamite.minimize.box import Box, box_for, starting_point
from adamite.minimize.feed import Feed
from adamite.minimize.objective import Objective, Point
from adamite.minimize.stopping import Goal, Settled, Stationary, Status, Verdict
from adamite.rules.adam import EpsMode

if TYPE_CHECKING:
    from scipy.optimize import OptimizeResult

_GTOL = 1e-5  # that of SciPy's BFGS and L-BFGS-B
_FTOL = 1e-6  # ten roundings of a loss that was computed in float32
_MAXITER = 10_000  # at the default lr, enough to travel about 10 in each variable
_RAN_OUT = "The batches ran out: an iterator is used once, where a list would be repeated."


def minimize(
    fun: Callable[..., Any],
    x0: Any,
    args: Any = (),
    *,
    jac: Callable[..., Any] | bool | str | None = None,
    bounds: Any = None,
    batches: Iterable[Any] | None = None,
    callback: Callable[..., Any] | None = None,
    lr: Rate = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    decoupled_weight_decay: bool = False,
    amsgrad: bool = False,
    eps_mode: EpsMode = "paper",
    max_grad_norm: float | None = None,
    maxiter: int | None = None,
    tol: float | None = None,
    gtol: float | None = None,
    ftol: float | None = None,
    patience: int = 5,
    finite_diff_rel_step: float | None = None,
    disp: bool = False,
    **others: Any,
) -> "OptimizeResult":
    """Minimise `fun(x, *args)` with Adam, alone or as the `method` of SciPy's `minimize`.

    Success means that no component of the projected gradient at the returned x is above `gtol`.
    With `batches` it means that the loss is level, that the mean gradient is within its noise,
    and that the steps add less to the loss than the batches differ by.

    `lr`, `betas`, `eps`, `weight_decay`, `amsgrad`, `eps_mode` and `max_grad_norm` are those of
    `Adam`. With an L2 `weight_decay` λ, convergence is judged on fun + λ|x|²/2.

    Args:
        fun: Returns one real number.
        x0: Real numbers in any shape. It is copied, and moved into the bounds.
        args: Further arguments of `fun` and `jac`.
        jac: The gradient's function; True if `fun` returns (value, gradient); None or "3-point"
            for central differences; "2-point" for forward ones.
        bounds: A `scipy.optimize.Bounds`, or (low, high) pairs with None for an open side.
        batches: Minibatches, one a step, passed as `fun(x, batch, *args)`. A list is repeated.
        callback: `callback(xk)` or `callback(intermediate_result)`, called after each step. It
            may raise StopIteration.
        decoupled_weight_decay: Step with `AdamW`.
        maxiter: The most steps to take; 10,000 by default.
        tol: The default of both `gtol` and `ftol`.
        gtol: The largest gradient that counts as zero; 1e-5 by default.
        ftol: With `batches`, the largest change that counts as level, as a fraction of
            max(1, |loss|); 1e-6 by default.
        patience: With `batches`, how many rounds of 100 steps or more must be level.
        finite_diff_rel_step: The differences' step, as a fraction of max(1, |x|).
        disp: Show a progress bar, and print the outcome.
        others: What else SciPy passes. Constraints are refused; the rest draws a warning.

    Returns:
        `x`, with `fun` and `jac` at that point (on the last batch, if any); `success`, `status`
        and `message`; `nit`, `nfev` and `njev`. After a NaN, `x` is the last good point.

    >>> result = minimize(lambda x: ((x - 3) ** 2).sum(), [0, 0], lr=0.1, bounds=[(0, 2), (0, 5)])
    >>> result.success, result.x.round(4)
    (True, array([2., 3.]))
    """
    from tqdm.auto import tqdm

    _check_others(others)
    gtol, ftol = _tolerance("gtol", gtol, tol, _GTOL), _tolerance("ftol", ftol, tol, _FTOL)
    maxiter = _count("maxiter", _MAXITER if maxiter is None else maxiter, least=0)
    patience = _count("patience", patience, least=1)
    notify = _listener(callback)
    x = starting_point(x0)
    box = box_for(x, bounds)
    box.project(x)
    optimizer = (AdamW if decoupled_weight_decay else Adam)(
        x, lr, betas, eps, weight_decay, amsgrad, eps_mode=eps_mode, max_grad_norm=max_grad_norm
    )
    objective = Objective(fun, jac, finite_diff_rel_step, box)
    feed = Feed(batches, args if isinstance(args, tuple) else (args,))
    goal = Goal(objective, box, 0.0 if decoupled_weight_decay else weight_decay, gtol)
    test = Stationary(goal) if batches is None else Settled(goal, ftol, patience, feed.epoch)

    nit, point, fed = 0, objective.at(x, feed.args), True
    verdict = None
    if flaw := point.flaw():
        verdict = Verdict(Status.NONFINITE, f"At x0, {flaw} is NaN or infinite. Start elsewhere.")
    bar = tqdm(total=maxiter, desc="Adam", unit="step") if disp else None
    try:
        while not (verdict := verdict or test.judge(point, feed.args)):
            if nit == maxiter:
                verdict = Verdict(Status.MAXITER, f"Reached maxiter. {test.shortfall()}")
            elif not fed:
                verdict = Verdict(Status.EXHAUSTED, f"{_RAN_OUT} {test.shortfall()}")
            elif flaw := _step(optimizer, point, box):
                verdict = _nonfinite(flaw, nit + 1)
            else:
                # The last point is valued on the last batch, so that none is drawn and wasted.
                fed = nit + 1 < maxiter and feed.advance()
                reached = objective.at(x, feed.args)
                if flaw := reached.flaw():
                    verdict = _nonfinite(flaw, nit + 1)
                    break
                nit, point = nit + 1, reached
                if bar is not None:
                    bar.set_postfix_str(f"fun={point.fun:.6g}", refresh=False)
                    bar.update()
                verdict = notify(point, nit)
    finally:
        if bar is not None:
            bar.close()

    if disp:
        print(f"{verdict.message}\nfun = {point.fun:.6g}, nit = {nit}, nfev = {objective.nfev}")
    return _result(
        point,
        success=verdict.status == Status.CONVERGED,
        status=int(verdict.status),
        message=verdict.message,
        nit=nit,
        nfev=objective.nfev,
        njev=objective.njev,
    )


def _result(point: Point, **fields: Any) -> "OptimizeResult":
    from scipy.optimize import OptimizeResult

    fields |= {"x": point.x.copy(), "fun": point.fun, "jac": point.jac.copy()}
    return OptimizeResult(**fields)


def _step(optimizer: Adam, point: Point, box: Box) -> str | None:
    """Step from `point` and project. Returns the name of what overflowed, if anything did."""
    try:
        optimizer.step(point.jac)
    except options.NonFiniteGradientError:
        return "the gradient's square"
    box.project(optimizer.params)
    return None if np.isfinite(optimizer.params).all() else "x"


def _nonfinite(flaw: str, t: int) -> Verdict:
    return Verdict(
        Status.NONFINITE,
        f"At step {t}, {flaw} became NaN or infinite, so the result is the point before. "
        "Lower lr, or set bounds inside the domain of fun.",
    )


def _listener(callback: Callable[..., Any] | None) -> Callable[[Point, int], Verdict | None]:
    """SciPy hands a custom method the bare callback, so its two signatures are told apart here."""
    if callback is None:
        return lambda point, nit: None
    try:
        wants_result = set(inspect.signature(callback).parameters) == {"intermediate_result"}
    except ValueError:  # some built-ins, such as print, have no signature
        wants_result = False

    def notify(point: Point, nit: int) -> Verdict | None:
        try:
            if wants_result:
                callback(intermediate_result=_result(point, nit=nit))
            else:
                callback(point.x.copy())
        except StopIteration:
            return Verdict(Status.CALLBACK, "`callback` raised `StopIteration`.")
        return None

    return notify


def _check_others(others: dict[str, Any]) -> None:
    from scipy.optimize import OptimizeWarning

    constraints = others.pop("constraints", None)
    if constraints is not None and (not isinstance(constraints, list | tuple) or constraints):
        raise ValueError(
            "Adam can't keep to constraints. Use bounds, add a penalty to fun, or choose SciPy's "
            "SLSQP or trust-constr."
        )
    if others.pop("maximize", False):
        raise ValueError("minimize has no maximize option. Negate fun and jac instead.")
    # SciPy passes all of its own parameters, present and future, with None for those not in use.
    if unused := [name for name, value in others.items() if value is not None]:
        warnings.warn(
            f"adamite.minimize does not use {', '.join(unused)}. See its help for the options.",
            OptimizeWarning,
            stacklevel=3,
        )


def _tolerance(name: str, given: float | None, tol: float | None, default: float) -> float:
    for label, value in ((name, given), ("tol", tol)):
        if value is not None:
            options.check_amount(label, value)
            return value
    return default


def _count(name: str, value: Any, least: int) -> int:
    number = float(value) if isinstance(value, numbers.Real) else math.nan  # 1e4 will do
    if not number.is_integer() or number < least:
        raise ValueError(f"Invalid {name}: {value!r}. It must be a whole number, {least} or more.")
    return int(number)
