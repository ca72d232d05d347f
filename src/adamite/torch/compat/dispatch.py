"""What a tensor subclass with operations of its own needs of torch's dispatcher."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils import _pytree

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


def replace_shard(dtensor: Any, shard: Tensor) -> None:
    dtensor._local_tensor = shard
