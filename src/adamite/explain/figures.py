"""The figures. They are made without pyplot, so they need no screen and leave no global state."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import matplotlib.rcsetup
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from adamite import by_hand
from adamite.explain.document import COLOURS, number
from adamite.explain.methods import Run
from adamite.explain.problem import SHOWN_VARIABLES, Array, Problem
from adamite.explain.run import Variant, step_limits
from adamite.plotting import NotebookFigure
from adamite.rules import adam

_GREY = "#6b7280"
_PALETTE = (COLOURS["θ"], COLOURS["g"], COLOURS["m"], COLOURS["v"], "#1f2937")
_STYLE: Any = {
    "axes.formatter.limits": (-3, 4),  # longer tick labels run together
    "axes.prop_cycle": matplotlib.rcsetup.cycler(color=_PALETTE),
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 11,
    "font.size": 9.5,
    "legend.edgecolor": "none",
    "legend.fontsize": 8.5,
    "savefig.dpi": 120,
}
_PANEL = (4.1, 3.6)
"""Inches."""
_GRID = 120
"""Points along each axis of a contour plot."""
_DOTTED = 70
"""With more points than this, markers run together."""
_FLAT = 100
"""Positive values that span less than this factor are drawn on a linear axis."""


@contextlib.contextmanager
def canvas() -> Iterator[Figure]:
    """An empty figure, with the house style in force."""
    with matplotlib.rc_context(_STYLE), np.errstate(all="ignore"):
        yield NotebookFigure(layout="constrained")


def panels(figure: Figure, count: int) -> list[Axes]:
    figure.set_size_inches(_PANEL[0] * count, _PANEL[1])
    return list(figure.subplots(1, count, squeeze=False)[0])


def backdrop(
    axes: Axes, problem: Problem, paths: Sequence[Array]
) -> Callable[[Array], list[Array]]:
    """Draw the ground that `paths` cover. Returns what turns any path into lines of (x, y).

    That is the graph of f for one variable, its contours for two, and otherwise θ against t.
    """
    names, value = problem.variables, problem.value
    if value is None or len(names) > 2:
        axes.set(title="Path", xlabel="t", ylabel="θ")
        _whole_ticks(axes)
        return lambda path: [
            np.column_stack([np.arange(len(path)), x]) for x in path.T[:SHOWN_VARIABLES]
        ]

    spans = [_span(x) for x in np.concatenate(paths).T]
    grid = np.array(np.meshgrid(*(np.linspace(*span, _GRID) for span in spans)))
    # A formula takes the whole grid at once; the user's own function is owed single points.
    heights = value(grid) if problem.spelled else np.apply_along_axis(_or_nan(value), 0, grid)
    heights = np.ma.masked_invalid(np.broadcast_to(heights, grid.shape[1:]))
    if len(names) == 1:
        axes.plot(grid[0], heights, color="#b6bcc6", linewidth=1.2)
        axes.set(title="Path on the graph of f", xlabel=names[0], ylabel="f", xlim=spans[0])
        axes.set_ylim(axes.get_ylim())
        return lambda path: [np.column_stack([path[:, 0], [value(theta) for theta in path]])]

    # Levels at quantiles, closer together near the bottom, suit any scale and show the valleys.
    if heights.count():
        levels = np.unique(np.quantile(heights.compressed(), np.linspace(0.06, 0.98, 13) ** 2))
        axes.contour(*grid, heights, levels, colors="#c5cad3", linewidths=0.7, linestyles="solid")
    axes.set(title="Path on the contours of f", xlabel=names[0], ylabel=names[1])
    axes.set(xlim=spans[0], ylim=spans[1])
    return lambda path: [path]


def _or_nan(function: Callable[[Array], float]) -> Callable[[Array], float]:
    """The margin of a plot may lie outside the domain, where `math.log` and its kin raise."""

    def guarded(theta: Array) -> float:
        try:
            return function(theta)
        except (ValueError, ArithmeticError):
            return math.nan

    return guarded


def _span(x: Array) -> tuple[float, float]:
    margin = max(0.15 * np.ptp(x), 1e-9 * abs(x).max()) if np.ptp(x) else 0.5 * max(1, abs(x[0]))
    return x.min() - margin, x.max() + margin


def _whole_ticks(axes: Axes) -> None:
    axes.xaxis.set_major_locator(MaxNLocator(nbins=6, integer=True, min_n_ticks=1))


def _dots(count: int, marker: str = "o", size: float = 3.5) -> dict[str, Any]:
    return {"marker": marker if count <= _DOTTED else "", "markersize": size, "linewidth": 1.3}


def _scale(axes: Axes, values: Array) -> None:
    """Logarithmic where that helps. An exact zero then falls off the bottom."""
    values = values[np.isfinite(values)]
    positive = values[values > 0]
    if positive.size and values.min() >= 0 and positive.max() > _FLAT * positive.min():
        axes.set_yscale("log")


def trace(figure: Figure, problem: Problem, variant: Variant, path: Array, ratios: Array) -> None:
    """The path, f where it is known, and step/α with its bounds."""
    ground, *middle, sizes = panels(figure, 2 if problem.value is None else 3)
    lines = backdrop(ground, problem, [path])(path)
    for name, line in zip(problem.variables, lines, strict=False):
        ground.plot(*line.T, label=name, **_dots(len(path)))
        ground.plot(*line[0], "o", color=_GREY, markerfacecolor="white")
    if 1 < len(lines) <= len(_PALETTE):
        ground.legend()

    if problem.value is not None:
        values = np.array([problem.value(theta) for theta in path])
        middle[0].plot(values, **_dots(len(path)))
        middle[0].set(title="Loss", xlabel="t", ylabel="f")
        _scale(middle[0], values)
        _whole_ticks(middle[0])

    s, t = variant.settings, np.arange(1, len(path))
    named = len(problem.variables) <= len(_PALETTE)
    for name, ratio in zip(problem.variables[:SHOWN_VARIABLES], ratios.T, strict=False):
        sizes.plot(t, abs(ratio), label=name if named else None, zorder=3, **_dots(len(t)))
    sizes.axhline(1, color=_GREY, linewidth=0.9, label="α")
    spike = adam.next_ratio_bound(0.0, s.beta1, np.float64(s.beta2))
    if math.isfinite(spike):
        sizes.axhline(spike, color=_GREY, linestyle=":", label=f"a late, lone spike: {spike:.3g}")
    ceiling = 1.6 * max(1.0, abs(ratios).max(), np.nan_to_num(spike))  # leaves room for the legend
    bound = adam.ratio_bound(s.beta1, s.beta2)
    label = f"bound at step t (tends to {bound:.3g})" if math.isfinite(bound) else "bound at step t"
    limits = np.minimum(step_limits(variant, len(t)), 2 * ceiling)
    sizes.plot(t, limits, "--", color=_GREY, linewidth=1.1, label=label)
    sizes.set(title="Length of the step", xlabel="t", ylabel="|step| / α", ylim=(0, ceiling))
    sizes.legend(loc="upper left", ncols=2, columnspacing=1)
    _whole_ticks(sizes)


def bias(
    figure: Figure,
    settings: by_hand.Settings,
    weights: Mapping[str, Array],
    simulation: Mapping[str, Array],
    uncorrected: Callable[[Array], Array],
) -> None:
    """The weights, the simulated means against the formula, and the uncorrected step."""
    shares, means, step = panels(figure, 3)
    t = np.arange(1, len(simulation["mean_m"]) + 1)
    # The last two lie on the first two nearly everywhere: dots in rings, dashes on lines.
    ring: Any = _dots(len(t), size=8) | {"markerfacecolor": "white"}
    dot: Any = _dots(len(t)) | {"linestyle": (0, (2, 3))}
    for (name, x), style in zip(weights.items(), (ring, ring, dot, dot), strict=True):
        shares.plot(t, x, label=f"{name}: sum {x.sum():.3g}", **style)
    shares.set(title=f"Weights at t = {len(t)}, β = {number(settings.beta1)}", ylim=(0, None))
    shares.set(xlabel="which gradient", ylabel="weight")

    every = slice(None, None, max(1, len(t) // 20))
    for name, beta in (("m", settings.beta1), ("v", settings.beta2)):
        colour = COLOURS[name]
        means.plot(t, simulation[f"formula_{name}"], color=colour, linewidth=1)
        means.axhline(simulation[f"formula_{name}"][0] / (1 - beta), color=colour, linewidth=1)
        hollow: Any = {"color": colour, "markersize": 4, "markerfacecolor": "white"}
        means.plot(t[every], simulation[f"mean_{name}"][every], "o", label=f"${name}$", **hollow)
        corrected = simulation[f"mean_{name}_hat"][every]
        means.plot(t[every], corrected, "o", color=colour, markersize=4, label=rf"$\hat {name}$")
    means.plot([], [], color=_GREY, linewidth=1, label="formula")
    means.margins(y=0.2)
    means.set(title="Simulated means", xlabel="t")
    means.legend(ncols=5, loc="upper center", columnspacing=0.8, handletextpad=0.2)

    far = np.unique(np.geomspace(1, 10 / (1 - max(settings.beta1, settings.beta2)), 300).round())
    step.semilogx(far, uncorrected(far))
    step.axhline(1, color=_GREY, linewidth=0.9)
    step.set(title=f"Uncorrected step, β₂ = {number(settings.beta2)}", xlabel="t", ylim=(0, None))
    step.set(ylabel="times the corrected step")
    shares.legend()
    _whole_ticks(shares)
    _whole_ticks(means)


def comparison(
    figure: Figure, problem: Problem, runs: Sequence[Run], sweep: Mapping[str, Sequence[Run]]
) -> None:
    """Every method's path and loss, and the final f against α if that was swept."""
    mapped = len(problem.variables) <= 2
    axes = panels(figure, 1 + mapped + bool(sweep))
    loss = axes[mapped]
    # A run that diverged would shrink the others to a dot; it leaves the frame instead.
    framed = [run for run in runs if run.value is not None]
    values = np.concatenate([runs[0].values[:1], *(run.values for run in framed)])
    if mapped:
        lines = backdrop(axes[0], problem, [problem.start[None], *(run.path for run in framed)])
        axes[0].plot(*lines(problem.start[None])[0][0], "o", color=_GREY, mfc="white", zorder=4)
    order = sorted(runs, key=lambda run: abs(np.diff(run.path, axis=0)).sum())
    for run, colour in zip(runs, _PALETTE, strict=True):
        label = run.method + ("" if run.lr is None else f", α = {number(run.lr)}")
        label += f" ({run.outcome})" if run.value is None else ""
        style = _dots(len(run.path), size=2.5)
        # The longest paths go underneath, where their scribble hides nothing.
        style.update(color=colour, zorder=3 - order.index(run) / len(runs))
        if mapped:
            axes[0].plot(*lines(run.path)[0].T, **style)
        loss.plot(run.values, label=label, scaley=run.value is not None, **style)
    loss.set_xscale("symlog", linthresh=1, linscale=0.3)
    loss.set(title="Loss", xlabel="step", ylabel="f", xlim=(0, None))
    _frame(loss, values)
    figure.legend(loc="outside lower center", ncols=len(runs) if len(axes) > 2 else 3)

    if sweep:
        final = axes[-1]
        for row, (tried, colour) in enumerate(zip(sweep.values(), _PALETTE, strict=False)):
            ends = [math.nan if run.value is None else run.value for run in tried]
            final.semilogx([run.lr for run in tried], ends, color=colour, **_dots(len(tried)))
            failed = np.array([run.lr for run in tried if run.value is None])
            top = [0.98 - 0.035 * row] * len(failed)
            final.plot(failed, top, "x", color=colour, transform=final.get_xaxis_transform())
        final.set(title="Final f (× marks a run that failed)", xlabel="α", ylabel="f")
        ends = [run.value for tried in sweep.values() for run in tried if run.value is not None]
        _frame(final, np.array([runs[0].values[0], *ends]))


def _frame(axes: Axes, values: Array) -> None:
    """Fit the vertical axis to `values` alone, with room above them."""
    _scale(axes, values)
    if axes.get_yscale() == "log":
        high = values.max()
        low = max(values[values > 0].min(), high * 1e-20)  # below that lies only rounding error
        room = (high / low) ** 0.05
        axes.set_ylim(low / room, high * room**3)
    else:
        axes.set_ylim(_span(values))
