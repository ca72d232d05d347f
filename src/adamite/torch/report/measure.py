"""One pass over each parameter, a piece at a time, that leaves sums which add up across ranks.

Small parameters that are alike in all but their elements are stacked, and make one piece.
"""

import functools
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from adamite import formats
from adamite.engines import eager
from adamite.frontend import state as shared_state
from adamite.rules import adam
from adamite.torch import alike, groups
from adamite.torch import state as states
from adamite.torch.distributed import shards
from adamite.torch.report import last_step
from adamite.torch.report.subjects import Subject
from adamite.torch.views import sample

# Where a rule keeps ε inside v, as Adamax does, what lies under ε's last bits is lost. It is taken
# to be this share of ε, which is what 16-bit state can still show.
_HIDDEN_UNDER_EPS = 2.0**-8


class Sums(NamedTuple):
    """Each is a sum over real elements."""

    state_bytes: float = 0.0
    stepped: float = 0.0
    """1 for an element that has been stepped. Only those are in the sums from `t` on."""
    bad_gradient: float = 0.0
    """1 for a NaN or an infinity."""
    bad_state: float = 0.0
    bad_weights: float = 0.0
    gradient_squared: float = 0.0
    weights_squared: float = 0.0
    t: float = 0.0
    step_squared: float = 0.0
    """In units of α."""
    divided: float = 0.0
    """1 if the step is divided by √v̂. RAdam's first few are not."""
    under_eps: float = 0.0
    drive: float = 0.0
    """The size of the step that an element would take without ε, in units of α."""
    throttled: float = 0.0
    """The part of `drive` that ε takes."""
    move: float = 0.0
    """The size of the step and the decay together."""
    lost: float = 0.0
    """`move`, where the weight stays as it was."""
    nonzero_gradient: float = 0.0
    ratio_squared: float = 0.0
    """g²/v̂."""


_COUNTS = ("bad_gradient", "bad_state", "bad_weights", "nonzero_gradient", "under_eps")
"""The fields that count the elements of a term that are not zero. The others add its elements."""
_OF_GRADIENT = ("bad_gradient", "gradient_squared", "nonzero_gradient", "ratio_squared")


def sums(subjects: Sequence[Subject]) -> list[Sums]:
    """Sum over this rank's part of each parameter."""
    totals = _in_stacks(subjects)
    parts = {n: part for n, x in enumerate(subjects) if (part := _sampled(x))}
    for (n, part), few in zip(parts.items(), _in_stacks([*parts.values()]), strict=True):
        scale = shards.local(subjects[n].param).numel() / part.param.numel()
        totals[n] = totals[n]._replace(**{x: scale * getattr(few, x) for x in _OF_GRADIENT})
    return totals


def _in_stacks(subjects: Sequence[Subject]) -> list[Sums]:
    totals = [Sums()] * len(subjects)
    for cohort in alike.cohorts(range(len(subjects)), map(_look, subjects)):
        for stack in alike.stacks(cohort, subjects[cohort[0]].param):
            for n, total in zip(stack, _sums([subjects[n] for n in stack]), strict=True):
                totals[n] = total
    return totals


def _look(subject: Subject) -> Hashable:
    """Sum up all that a subject's figures rest on, apart from the elements of its arrays."""
    rule, gradient, state = subject.traits.rule, subject.gradient, subject.state
    if (
        not _is_readable(subject, subject.param)
        or (subject.traits.by_rows and gradient is not None)
        or not last_step.v_is_elementwise(rule)
    ):
        return id(subject)
    scalars = (
        formats.scalars_of(rule, shared_state.stored_codecs(rule, state)) if subject.slots else ()
    )
    return (
        (id(subject.traits), subject.clip, *subject.slots, _has_gradient(subject)),
        subject.settings and tuple(vars(subject.settings).values()),
        (alike.look(subject.param), alike.look_of_gradient(gradient), alike.look_of_state(state)),
        *[float(state[scalar.name]) for scalar in scalars],
    )


def _has_gradient(subject: Subject) -> bool:
    return subject.gradient is not None and bool(subject.gradient.any())


def _sampled(subject: Subject) -> Subject | None:
    """Make a subject of the elements whose gradients were kept, if its state has one for each."""
    if (gradient := subject.sample) is None or not subject.slots:
        return None
    weights = shards.local(subject.param).detach()
    if not weights.numel() or sample(weights).shape != gradient.shape:
        return None
    keys = shared_state.stored_arrays(subject.traits.rule, subject.state)
    arrays = {key: shards.local(subject.state[key]) for key in keys}
    if any(x.shape != weights.shape for x in arrays.values()):
        return None
    state = {**subject.state, **{key: sample(x) for key, x in arrays.items()}}
    return subject._replace(param=sample(weights), gradient=gradient, state=state)


def _sums(stack: Sequence[Subject]) -> list[Sums]:
    subject, count = stack[0], len(stack)
    weights = shards.local(subject.param).detach()
    if not _is_readable(subject, weights):
        return [Sums()] * count
    keys = shared_state.stored_arrays(subject.traits.rule, subject.state) if subject.slots else ()
    t = float(subject.state["step"]) if keys else 0.0
    common = {"state_bytes": float(sum(shards.local(subject.state[key]).nbytes for key in keys))}
    columns = {"weights": [x.param for x in stack]}
    columns |= {key: [x.state[key] for x in stack] for key in keys}
    totals: dict[str, Any] = defaultdict(float)
    if subject.gradient is not None and subject.traits.by_rows:
        totals["bad_gradient"] = _nonfinite(subject.gradient).count_nonzero()
        totals["gradient_squared"] = eager.sum_of_squares([subject.gradient])
    elif subject.gradient is not None:
        columns["gradient"] = [x.gradient for x in stack if x.gradient is not None]
    tensors = {key: shards.local(alike.stacked(x)).detach() for key, x in columns.items()}

    measure = _Measure(subject, t, count) if t else None
    order = alike.stacked_order(states.order_of(subject.param), count)
    for _, piece in eager.pieces(tensors, order, numbered=False):
        piece = {key: x.to(eager.float64_device(x.device)) for key, x in piece.items()}
        stored = {key: eager.widen(x, subject.compute) for key, x in piece.items()}
        for field, term in _terms(stored, measure):
            totals[field] += _total(field, term, count)
    if measure:
        size = float(eager.as_real(weights).numel())
        common |= {"stepped": size, "t": t * size, "divided": measure.step.divides * size}
    lists = [[float(x)] if count == 1 else x.tolist() for x in totals.values()]
    return [
        Sums(**common, **dict(zip(totals, row, strict=True))) for row in zip(*lists, strict=True)
    ]


def _terms(
    stored: Mapping[str, Tensor], measure: "_Measure | None"
) -> Iterator[tuple[str, Tensor]]:
    """Give what one piece adds to the fields of `Sums`."""
    for key in stored.keys() & {"weights", "gradient"}:
        yield f"bad_{key}", _nonfinite(stored[key])
        if key == "gradient" or not measure:  # which decodes master weights first
            yield f"{key}_squared", stored[key].double().square()
    yield from measure.terms(stored) if measure else ()


def _total(field: str, term: Tensor, count: int) -> Tensor:
    """Reduce a term to one number for each of the `count` parameters in its stack."""
    axis = None if count == 1 else 1  # torch counts a whole tensor much more quickly
    term = term if count == 1 else term.reshape(count, term.numel() // count)
    return term.count_nonzero(axis) if field in _COUNTS else term.sum(axis, dtype=torch.float64)


def _is_readable(subject: Subject, weights: Tensor) -> bool:
    """Frozen weights may be offloaded, or quantized as integers or by a class of their own."""
    plain = type(subject.param) is torch.nn.Parameter or shards.is_sharded(subject.param)
    floating = weights.is_floating_point() or weights.is_complex()
    return floating and not weights.is_meta and (plain or subject.settings is not None)


class _Measure:
    """Measures a parameter that has been stepped. Where v is not a square, read v for √v."""

    def __init__(self, subject: Subject, t: float, count: int) -> None:
        """The subject stands for a stack of `count`."""
        self._count = count
        rule, state = subject.traits.rule, subject.state
        assert rule.ratio is not None
        self._subject, self._ratio, self._t = subject, rule.ratio, t
        self._clip, self._power = subject.clip, 2 if rule.ratio.squared else 1
        # A schedule can stand at zero, where the step against α still has a meaning.
        self._s = s = SimpleNamespace(**vars(subject.settings) | {"lr": subject.settings.lr or 1.0})
        self._correction = adam.total_weight(s.beta2, t) if rule.ratio.squared else 1.0

        codecs = shared_state.stored_codecs(rule, state)
        self._scalars = {x.name: float(state[x.name]) for x in formats.scalars_of(rule, codecs)}
        master = shared_state.WEIGHT_ARRAYS.keys() <= state.keys()
        self._codecs = [
            *codecs,
            formats.weight_codec(groups.real_name(subject.param.dtype), master),
        ]
        numbers = tuple(vars(s).items()), tuple(self._scalars.items())
        self.step = last_step.shared(rule, *numbers, tuple(subject.slots), subject.compute)
        self._lacks_gradient = self.step.needs_gradient and not _has_gradient(subject)

    def terms(self, stored: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        subject, s = self._subject, self._s
        inputs = {**stored, **self._scalars}
        values = shared_state.decoded(eager.OPS, self._codecs, inputs, subject.compute)
        theta, m = values["weights"], values[self._ratio.m]
        for key in (*subject.slots, *stored.keys() & shared_state.AVERAGE_KEYS):
            yield "bad_state", _nonfinite(values[key] if key in values else stored[key])
        v = functools.reduce(torch.maximum, (values[key] for key in self.step.divisors))
        if subject.resolution == "float16":
            # Torch's float16 flushes v to zero beside a live m. Take the least that it can be.
            v = torch.where(v == 0, (m.abs() / self._ratio.limit(s)) ** self._power, v)

        g = None
        if (given := stored.get("gradient")) is not None:
            # v is at least what this gradient alone makes it, unless the step is yet to come. Then
            # the floor keeps an embedding row's first gradient from being divided by nothing.
            g, least = self.step.alone(theta, given, self._clip)
            root = torch.maximum(v, least) ** (1 / self._power)
            yield "nonzero_gradient", given
            ratio = g / root.clamp(min=self.step.eps or torch.finfo(g.dtype).tiny)
            yield "ratio_squared", ratio.square() * self._correction
        if self._lacks_gradient:
            g = self._typical_gradient(m, v)

        slots = {key: values[key] for key in subject.slots} | dict.fromkeys(self.step.divisors, v)
        step = self.step(slots, theta, g)
        if not self.step.eps:  # then what would step by 0/0 rests
            step = torch.where((v == 0) & ~step.isfinite(), 0, step)
        yield "weights_squared", theta.double().square()
        against_lr = step / s.lr
        yield "step_squared", against_lr.square()
        if self.step.divides:
            yield from self._terms_of_eps(against_lr, v)
        if subject.settings.lr:
            yield from self._terms_of_rounding(step, theta)

    def _typical_gradient(self, m: Tensor, v: Tensor) -> Tensor:
        """Stand in for a gradient that has been cleared, with the mean m̂ and the mean square v̂."""
        mean = adam.corrected(m, self._s.beta1, self._t)
        spread = (v ** (2 / self._power) / self._correction - mean**2).clamp(min=0).sqrt()
        numbers = torch.arange(m.numel() // self._count, device=m.device).repeat(self._count)
        signs = 1 - 2 * (numbers.view(m.shape) % 2)
        return torch.where(m == 0, 0, mean + signs * spread)  # at rest, 8-bit state has a v above 0

    def _terms_of_eps(self, step: Tensor, v: Tensor) -> Iterator[tuple[str, Tensor]]:
        rest = self.step.v_at_rest
        bare = (v - rest).clamp(min=_HIDDEN_UNDER_EPS * rest) if rest else v
        kept = self.step.gain(v) / self.step.gain(bare, eps=False)
        kept = kept if self.step.eps else torch.where(v == 0, 0, kept)
        yield "under_eps", kept < 0.5
        # A live m over a zero √v comes of gradients too small to square. Take them for steady.
        drive = (step.abs() / kept).nan_to_num(0.0, posinf=1.0)
        yield "drive", drive
        yield "throttled", drive * (1 - kept)

    def _terms_of_rounding(self, step: Tensor, theta: Tensor) -> Iterator[tuple[str, Tensor]]:
        rate = self._subject.traits.rule.decay_rate(eager.OPS, self._s, self._scalars)
        shrink = 1 - rate * self._s.decay
        move = (step + (1 - shrink) * theta).abs()
        if self._subject.traits.by_rows:  # a row that was never named does not decay
            move = move * (step != 0)
        new = (shrink * theta - step).to(getattr(torch, self._subject.resolution))
        yield "move", move
        yield "lost", move * (new == theta)


def _nonfinite(x: Tensor) -> Tensor:
    return x - x  # NaN or zero, and several times faster than isfinite
