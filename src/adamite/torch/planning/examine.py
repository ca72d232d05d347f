"""The careful path: examine one parameter, its gradient and its state, and change nothing."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from adamite import state as shared_state
from adamite.engines import BatchKey, Request
from adamite.rules import Rule
from adamite.torch import groups
from adamite.torch import state as states
from adamite.torch.compat import internals
from adamite.torch.distributed import shards
from adamite.torch.groups import Group
from adamite.torch.planning import engine_selection
from adamite.torch.planning.engine_selection import Preference
from adamite.torch.planning.layout_check import TensorLayout
from adamite.torch.views import fits_storage, view_of


def usable_gradient(param: Tensor, grad: Tensor) -> Tensor:
    """A local gradient, checked, with any pending conjugation or negation carried out."""
    if grad.layout != param.layout or grad.is_sparse or grad.is_sparse_csr:
        raise ValueError(
            "this optimizer does not support sparse gradients; use a dense one, or "
            "torch.optim.SparseAdam"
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
    return grad.resolve_conj().resolve_neg()


def _in_words(tensor: Tensor) -> str:
    return f"{tensor.dtype} of shape {tuple(tensor.shape)} on {tensor.device}"


def examine(
    rule: Rule,
    param: Tensor,
    grad: Tensor,
    entry: Mapping[str, Any],
    group: Group,
    stream: int,
    preference: Preference,
) -> tuple[TensorLayout, dict[str, Any]]:
    """A parameter's layout, and its entry in the optimizer's state as a step needs it.

    Raises ValueError or TypeError, with a cause that reads well after the parameter's name.
    """
    form = groups.format_of(rule, param, grad, group)
    tensors = _local_tensors(
        param, grad, {k: entry.get(k) for k in (*form.arrays, *form.scalars)}, group
    )
    opaque = [type(x).__name__ for x in tensors.values() if not internals.is_addressable(x)]
    operands = {name: x for name, x in tensors.items() if name in form.operands}
    weights, count, differentiable = operands["weights"], entry.get("step"), group["differentiable"]
    request = Request(
        form,
        weights.device,
        operands,
        opaque=opaque[0] if opaque else None,
        shared_count=count if states.is_shared_count(count) else None,
        differentiable=bool(differentiable),
        clips=preference.clips,
        settings=vars(rule.settings(group)),
    )
    engine = engine_selection.choose(preference.engine, request)

    device = weights.device if engine.compiled or group["capturable"] else states.CPU
    try:
        ours = states.conformed(param, entry, form, group, stream, device)
    except ValueError as error:
        raise ValueError(f"its state does not fit: {error}") from None
    stale = shared_state.stale_keys(form, entry)
    new = {key: value for key, value in entry.items() if key not in stale} | ours
    key = BatchKey(engine, form, weights.device, bool(differentiable), shards.shard_layout(param))
    tensors = {"gradient": grad, "weights": param, **ours}
    return TensorLayout(key, tensors, states.order_of(param), len(new)), new


def _local_tensors(
    param: Tensor, grad: Tensor, state: Mapping[str, Any], group: Group
) -> dict[str, Tensor]:
    """This rank's parts of those that exist, checked."""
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
        if tensor.is_conj() or tensor.layout != weights.layout or tensor.is_sparse:
            raise ValueError(f"its {name} must be dense, and not lazily conjugated")
        if not internals.is_addressable(tensor):
            continue
        if not fits_storage(tensor):
            raise ValueError(f"the storage of its {name} has been freed or shrunk")
        if name != "gradient" and not tensor.is_contiguous() and view_of(tensor).overlaps_itself():
            raise ValueError(f"elements of its {name} share memory; clone() it first")
    return tensors
