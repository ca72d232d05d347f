"""The careful path: examine one parameter, its gradient and its state, and change nothing."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from adamite.engines import BatchKey, Engine, Request, eager
from adamite.formats import Format
from adamite.formats.gradient import GRADIENT
from adamite.frontend import state as shared_state
from adamite.rules import Rule
from adamite.torch import state as states
from adamite.torch import storage
from adamite.torch.compat import internals
from adamite.torch.distributed import shards
from adamite.torch.gradients.layout import ByteCheck, ByteLayout
from adamite.torch.gradients.tensor import ByteGradient
from adamite.torch.groups import Group
from adamite.torch.planning import engine_selection
from adamite.torch.planning.engine_selection import Preference
from adamite.torch.planning.layout_check import BatchCheck, TensorLayout
from adamite.torch.views import fits_storage, view_of


class GradientKind(NamedTuple):
    """What depends on whether a gradient is dense, 8-bit or sparse."""

    format: Callable[[Format], Format]
    """The format to step in, from the one that the options call for."""
    engine: Callable[[str, Request], type[Engine]]
    layout: type[TensorLayout]
    check: type[BatchCheck]


GradientKinds: TypeAlias = Mapping[object, GradientKind]
"""By `kind_of` a gradient."""
_PLAIN = GradientKind(lambda form: form, engine_selection.choose, TensorLayout, BatchCheck)
DENSE: GradientKinds = {
    torch.strided: _PLAIN,
    ByteGradient: _PLAIN._replace(layout=ByteLayout, check=ByteCheck),
}


def kind_of(grad: Tensor) -> object:
    return ByteGradient if type(grad) is ByteGradient else grad.layout


def usable_gradient(param: Tensor, grad: Tensor, kinds: GradientKinds = DENSE) -> Tensor:
    """Check a local gradient, and carry out any pending conjugation or negation."""
    if param.layout != torch.strided:
        raise ValueError(f"its weights must be dense, not {param.layout}")
    if grad.layout not in kinds:
        raise ValueError(
            "this optimizer does not support sparse gradients; use a dense one, or "
            "adamite.torch.SparseAdam, which takes both"
        )
    weights = shards.local(param)
    if (grad.shape, grad.device, grad.is_complex()) != (
        weights.shape,
        weights.device,
        weights.is_complex(),
    ):
        raise ValueError(
            f"it is {_in_words(weights)}, but its gradient is {_in_words(grad)}; "
            "call zero_grad() after replacing a parameter's data"
        )
    if isinstance(grad, ByteGradient):
        return grad if grad.is_whole and weights.dtype != torch.float64 else grad.clone()
    return grad.resolve_conj().resolve_neg()


def _in_words(tensor: Tensor) -> str:
    return f"{tensor.dtype} of shape {tuple(tensor.shape)} on {tensor.device}"


def request_of(
    rule: Rule,
    param: Tensor,
    grad: Tensor,
    entry: Mapping[str, Any],
    group: Group,
    preference: Preference,
) -> Request:
    """Describe a parameter to the engines. It makes no state, and raises as `examine` does."""
    form = storage.format_of(rule, param, grad, group)
    others = {key: entry.get(key) for key in (*form.arrays, *form.scalars)}
    if isinstance(grad, ByteGradient):
        form, (grad, others[GRADIENT.scales]) = form.with_8_bit_gradient, grad.stored
    tensors = _local_tensors(param, grad, others, group)
    dense = [x for x in tensors.values() if not x.is_sparse]
    opaque = [type(x).__name__ for x in dense if not internals.is_addressable(x)]
    operands = {name: x for name, x in tensors.items() if name in form.operands}
    weights, count, differentiable = operands["weights"], entry.get("step"), group["differentiable"]
    return Request(
        form,
        weights.device,
        operands,
        opaque=opaque[0] if opaque else None,
        shared_count=count if states.is_shared_count(count) else None,
        differentiable=bool(differentiable),
        guarded=preference.guarded,
        settings=vars(rule.settings(group)),
        capturable=group["capturable"] and eager.has_float64(weights.device),
    )


def examine(
    rule: Rule,
    param: Tensor,
    grad: Tensor,
    entry: Mapping[str, Any],
    group: Group,
    preference: Preference,
    kind: GradientKind,
) -> tuple[TensorLayout, dict[str, Any]]:
    """Work out a parameter's layout, and its entry in the optimizer's state as a step needs it.

    Raises ValueError or TypeError, with a cause that reads well after the parameter's name.
    """
    request = request_of(rule, param, grad, entry, group, preference)
    engine = kind.engine(preference.engine, request)
    form, weights = kind.format(request.format), request.tensors["weights"]

    device = weights.device if engine.compiled or request.capturable else states.CPU
    try:
        ours = states.conformed(param, entry, form, group, device)
    except ValueError as error:
        raise ValueError(f"its state does not fit: {error}") from None
    stale = shared_state.stale_keys(form, entry)
    new = {key: value for key, value in entry.items() if key not in stale} | ours
    key = BatchKey(engine, form, weights.device, request.differentiable, shards.shard_layout(param))
    tensors = {"gradient": grad, "weights": param, **ours}
    return kind.layout(key, tensors, states.order_of(param), len(new)), new


def _local_tensors(
    param: Tensor, grad: Tensor, state: Mapping[str, Any], group: Group
) -> dict[str, Tensor]:
    """Check and give this rank's parts of those tensors that exist."""
    if shards.is_partial(param):
        raise ValueError("it is a Partial sum over ranks; redistribute it to Shard or Replicate")
    weights = shards.local(param)
    if group["differentiable"] and (
        weights is not param or (param.is_leaf and param.requires_grad)
    ):
        raise ValueError(
            "differentiable=True updates in place, so it needs a plain non-leaf tensor"
        )
    tensors = {"gradient": grad, "weights": weights}
    tensors |= {key: shards.local(x) for key, x in state.items() if isinstance(x, Tensor)}
    for name, tensor in tensors.items():
        if name != "gradient" and (tensor.is_conj() or tensor.layout != torch.strided):
            raise ValueError(f"its {name} must be dense, and not lazily conjugated")
        if not internals.is_ordinary(tensor):
            continue
        if not fits_storage(tensor):
            raise ValueError(f"the storage of its {name} has been freed or shrunk")
        if name != "gradient" and not tensor.is_contiguous() and view_of(tensor).overlaps_itself():
            raise ValueError(f"elements of its {name} share memory; clone() it first")
    return tensors
