"""What it takes of torch's dispatcher and autograd to put a tensor subclass into `.grad`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils import _pytree
from torch.utils.hooks import RemovableHandle

T = TypeVar("T", bound=Tensor)


def wrapper(kind: type[T], like: Tensor, dtype: torch.dtype) -> T:
    """Make a tensor that has another's shape, strides and device, and no memory."""
    layout = like.shape, like.stride(), like.storage_offset()
    return Tensor._make_wrapper_subclass(kind, *layout, dtype=dtype, device=like.device)


def mapped(kind: type[T], function: Callable[[T], Any], arguments: Any) -> Any:
    """Replace each value of one kind in some nested lists, tuples and dicts."""
    return _pytree.tree_map_only(kind, function, arguments)


def name_of(op: Any) -> str:
    """Give an operation's name without its namespace or overload, such as "add_"."""
    return str(op._opname)


def written(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Iterator[Any]:
    """Give the tensors that an operation says it writes to."""
    for place, declared in enumerate(op._schema.arguments):
        if declared.alias_info is not None and declared.alias_info.is_write:
            given = args[place] if place < len(args) else kwargs.get(declared.name)
            yield from _pytree.tree_leaves(given)


def hides_writes(op: Any) -> bool:
    """Whether it changes more than `written` tells: a shape, or values after it has returned."""
    if op.namespace == "aten":
        return torch.Tag.inplace_view in op.tags and name_of(op) != "detach_"
    return bool(op.namespace == "c10d" or (name_of(op).endswith("_") and "c10d" in op.namespace))


def put_hook_first(param: Tensor, handle: RemovableHandle) -> None:
    """Have one of a parameter's post-accumulate hooks run before the others."""
    hooks: Any = param._post_accumulate_grad_hooks
    for key in [*hooks]:  # autograd does not see what `move_to_end` does
        if key != handle.id:
            hooks[key] = hooks.pop(key)


def rewire_hooks(param: Tensor, wired: int = 0) -> int:
    """Give a parameter's hooks to autograd again, if `swap_tensors` has cut them off.

    `wired` is what the last call gave.
    """
    if wired and wired != param._cdata and param.requires_grad:
        param._backward_hooks = param._backward_hooks
        param._post_accumulate_grad_hooks = param._post_accumulate_grad_hooks
    return param._cdata


def replace_shard(dtensor: Any, shard: Tensor) -> None:
    dtensor._local_tensor = shard
