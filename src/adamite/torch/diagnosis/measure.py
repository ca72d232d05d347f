"""One pass over a parameter, a piece at a time, that leaves sums which add up across ranks."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from adamite import formats
from adamite import state as shared_state
from adamite.engines import eager
from adamite.rules import adam
from adamite.rules.adam import ADAM
from adamite.torch import groups
from adamite.torch import state as states
from adamite.torch.diagnosis.subjects import Subject
from adamite.torch.distributed import shards


class Sums(NamedTuple):
    """Each is a sum over real elements."""

    state_bytes: float = 0.0
    stepped: float = 0.0
    """1 for an element that has been stepped. Only those are in the sums from `t` on."""
    bad_gradient: float = 0.0
    """1 for a NaN or an infinity."""
    bad_state: float = 0.0
    bad_weights: float = 0.0
    t: float = 0.0
    weights_squared: float = 0.0
    step_squared: float = 0.0
    """In units of α."""
    under_eps: float = 0.0
    drive: float = 0.0
    """|m|/√v: the step that an element would take without ε, to a factor."""
    throttled: float = 0.0
    """The part of `drive` that ε takes."""
    move: float = 0.0
    """The size of the step and the decay together."""
    lost: float = 0.0
    """`move`, where the weight stays as it was."""
    nonzero_gradient: float = 0.0
    ratio_squared: float = 0.0
    """g²/v̂."""


def sums(subject: Subject, clip: float) -> Sums:
    """Of this rank's part of a parameter, whose gradient a step multiplies by `clip`."""
    weights = shards.local(subject.param).detach()
    if not _is_readable(subject, weights):
        return Sums()
    state = subject.state
    keys = shared_state.stored_arrays(ADAM, state) if shared_state.is_started(ADAM, state) else ()
    tensors = {key: shards.local(state[key]) for key in keys}
    t = float(state["step"]) if tensors else 0.0
    totals: dict[str, Any] = defaultdict(float)
    totals["state_bytes"] = sum(tensor.nbytes for tensor in tensors.values())
    tensors["weights"] = weights
    if subject.gradient is not None:
        tensors["gradient"] = subject.gradient

    for _, piece in eager.pieces(tensors, states.order_of(subject.param), numbered=False):
        # Apple's GPUs have no float64 to add in.
        piece = {key: x.cpu() if x.is_mps else x for key, x in piece.items()}
        stored = {key: eager.widen(x, subject.compute) for key, x in piece.items()}
        for field, term in _terms(subject, stored, t, clip):
            totals[field] += term.sum(dtype=torch.float64)
    if t:
        totals["stepped"] = eager.as_real(weights).numel()
        totals["t"] = t * totals["stepped"]
    return Sums(**{field: float(total) for field, total in totals.items()})


def _is_readable(subject: Subject, weights: Tensor) -> bool:
    """Frozen weights may be offloaded, or quantized as integers or by a class of their own."""
    plain = type(subject.param) is torch.nn.Parameter or shards.is_sharded(subject.param)
    floating = weights.is_floating_point() or weights.is_complex()
    return floating and not weights.is_meta and (plain or subject.settings is not None)


def _terms(
    subject: Subject, stored: Mapping[str, Tensor], t: float, clip: float
) -> Iterator[tuple[str, Tensor]]:
    """What one piece adds to the fields of `Sums`."""
    g, settings = stored.get("gradient"), subject.settings
    yield "bad_weights", _count_nonfinite(stored["weights"])
    if g is not None:
        yield "bad_gradient", _count_nonfinite(g)
    if not t or settings is None:
        return

    theta, m, v = _decoded(subject, stored)
    yield "bad_state", _count_nonfinite(m) + _count_nonfinite(v)
    if subject.resolution == "float16":
        # Torch's float16 flushes v to zero beside a live m. Take the least that v can have been.
        v = torch.where(v == 0, (m / adam.ratio_bound(settings.beta1, settings.beta2)) ** 2, v)

    # A schedule can stand at zero, where the step against α still has a meaning.
    s = SimpleNamespace(**vars(settings) | {"lr": settings.lr or 1.0})
    rate, eps = adam.corrections(s, t)
    root = v.sqrt()
    step = rate * (m / (root + eps))  # the last one, as the moments still show it
    yield "weights_squared", theta.double().square()
    yield "step_squared", (step / s.lr).square()

    yield "under_eps", (root < eps).count_nonzero()
    # A live m over a zero √v comes of gradients too small to square. Take them for steady.
    drive = (m.abs() / root).nan_to_num(0.0, posinf=1.0)
    yield "drive", drive
    yield "throttled", drive * (eps / (root + eps))

    if settings.lr:
        shrink = 1 - s.lr * s.decay
        move = (step + (1 - shrink) * theta).abs()
        yield "move", move
        yield (
            "lost",
            move * ((shrink * theta - step).to(getattr(torch, subject.resolution)) == theta),
        )

    if g is not None:
        # v is at least what this gradient alone makes it, unless the step is yet to come. Then
        # the floor keeps an embedding row's first gradient from being divided by nothing.
        alone = ADAM.apply(eager.OPS, s, t, theta, g, {"exp_avg": 0.0, "exp_avg_sq": 0.0}, clip)
        ratio = alone.g / torch.maximum(root, alone.state["exp_avg_sq"].sqrt()).clamp(min=eps)
        yield "nonzero_gradient", g.count_nonzero()
        yield "ratio_squared", ratio.square() * adam.total_weight(settings.beta2, t)


def _decoded(subject: Subject, stored: Mapping[str, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """θ, m, and the v that the step divides by."""
    codecs = shared_state.stored_codecs(ADAM, subject.state)
    scalars = {x.name: float(subject.state[x.name]) for x in formats.scalars_of(ADAM, codecs)}
    master = shared_state.WEIGHT_ARRAYS.keys() <= stored.keys()
    codecs.append(formats.weight_codec(groups.real_name(subject.param.dtype), master))
    values = shared_state.decoded(eager.OPS, codecs, {**stored, **scalars}, subject.compute)
    v = values["exp_avg_sq"]
    if subject.settings.amsgrad and "max_exp_avg_sq" in values:
        v = torch.maximum(v, values["max_exp_avg_sq"])
    return values["weights"], values["exp_avg"], v


def _count_nonfinite(x: Tensor) -> Tensor:
    return (x - x).count_nonzero()  # NaN or zero, and several times faster than isfinite
