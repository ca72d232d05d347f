"""What adamite uses of torch's private Python API."""

import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import repeat
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch._C._autograd import _profiler_enabled
from torch._C._dynamo.eval_frame import get_eval_frame_callback
from torch._compile import _disable_dynamo
from torch._subclasses import fake_tensor
from torch.optim import optimizer as _optimizers

from adamite.engines.tensor_kinds import is_plain, keeps_operations

F = TypeVar("F", bound=Callable[..., Any])

increment_versions = torch._C._increment_version
"""`torch.autograd.graph.increment_version` for a sequence, without its wrapper's microsecond."""

set_versions = torch._C._autograd._unsafe_set_version_counter
"""Gives some tensors the versions by which autograd tells whether they have changed."""

is_fake = fake_tensor.is_fake
"""Whether a tensor stands in for another while a graph is traced, and has no values."""

without_subclass_hooks = torch._C.DisableTorchFunctionSubclass
"""A context in which no subclass's `__torch_function__` is called."""


def is_ordinary(tensor: Tensor) -> bool:
    """Whether a kernel of torch's own may step it by walking its memory, on whatever device."""
    return (
        keeps_operations(type(tensor))
        and tensor.layout == torch.strided
        and not (tensor.is_conj() or tensor.is_neg() or tensor.is_nested)
        and not (tensor._is_zerotensor() or torch._is_functional_tensor(tensor))
        and torch._C._has_storage(tensor)
    )


def is_addressable(tensor: Tensor) -> bool:
    """Whether a tensor's values are just what its pointer and strides say."""
    return is_plain(type(tensor)) and (tensor.is_cpu or tensor.is_cuda) and is_ordinary(tensor)


def address(tensor: Tensor) -> int:
    """Give a tensor's address for an engine's table, in which 0 says that it has none."""
    return tensor.data_ptr() if is_addressable(tensor) else 0


def has_aliases(tensor: Tensor) -> bool:
    """Whether another tensor may be looking at its memory."""
    if not is_ordinary(tensor):
        return True
    storage = tensor.untyped_storage()
    return bool(torch._C._storage_Use_Count(storage._cdata) > 2)  # the tensor, and `storage`


def dispatches(tensor: Tensor) -> bool:
    """Whether its class defines its own operations."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def _is_observed(optimizer: torch.optim.Optimizer) -> object:
    """Whether a step hook or the profiler wants to see this optimizer's steps."""
    return (
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or _optimizers._global_optimizer_pre_hooks
        or _optimizers._global_optimizer_post_hooks
        or _profiler_enabled()
    )


def outside_compiler(function: F) -> F:
    """Do as `torch.compiler.disable` does, at no cost while the compiler is not at work."""
    disabled = _disable_dynamo(function)

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or get_eval_frame_callback():
            return disabled(*args, **kwargs)
        return function(*args, **kwargs)

    return cast(F, wrapper)


def _inherited(name: str) -> Any:
    """Call the next class's method. If that is torch's, leave out its wrapper while we can."""
    wrapped = getattr(torch.optim.Optimizer, name)
    bare = getattr(wrapped, "__wrapped__", wrapped)

    @functools.wraps(wrapped)
    def method(self: "QuickToStart", *args: Any, **kwargs: Any) -> Any:
        inherited = getattr(super(QuickToStart, self), name)
        if "torch._dynamo" in sys.modules or inherited.__func__ is not wrapped:
            return inherited(*args, **kwargs)
        return bare(self, *args, **kwargs)

    return method


class QuickToStart(torch.optim.Optimizer):
    """An optimizer that does not import torch's compiler, which takes half of a short process.

    Torch imports it only to keep it out of these methods. Until it is imported it can't enter them.
    """

    add_param_group = _inherited("add_param_group")
    zero_grad = _inherited("zero_grad")
    state_dict = _inherited("state_dict")
    load_state_dict = _inherited("load_state_dict")


def as_step(step: F) -> F:
    """Give `step` torch's hooks and profiler label, and keep `torch.compile` out of it.

    Each wrapper is left out while it would do nothing: together they cost a small model a fifth
    of its step.
    """
    hooked = torch.optim.Optimizer.profile_hook_step(step)

    @_disable_dynamo
    def careful(self: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
        # A subclass's own `step` has been wrapped by torch, and has run the hooks already.
        outermost = type(self).step is wrapper
        return (hooked if outermost and _is_observed(self) else step)(self, *args, **kwargs)

    @functools.wraps(step)
    def wrapper(self: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or get_eval_frame_callback() or _is_observed(self):
            return careful(self, *args, **kwargs)
        return step(self, *args, **kwargs)

    vars(wrapper)["hooked"] = True  # or else Optimizer would wrap it again
    return cast(F, wrapper)


@contextmanager
def last_load_hook(optimizer: torch.optim.Optimizer, hook: Callable[..., Any]) -> Iterator[None]:
    """Run `hook` after the user's own, before torch's loader.

    It is its own key, so if an interrupt leaves it behind, the next load replaces it.
    """
    hooks: Any = optimizer._optimizer_load_state_dict_pre_hooks
    hooks[hook] = hook
    hooks.move_to_end(hook)
    try:
        yield
    finally:
        hooks.pop(hook, None)


def answer_scaler(optimizer: object, answer: object) -> None:
    """Set what `GradScaler.step` tests to learn whether an optimizer unscales by itself."""
    vars(optimizer)["_step_supports_amp_scaling"] = answer


def local_tensor(dtensor: Any) -> Tensor:
    """Give a DTensor's shard, without the cost of `to_local`'s autograd function."""
    shard: Tensor = dtensor._local_tensor
    return shard


def local_tensors(items: Sequence[Any]) -> tuple[Any, ...]:
    """Give each DTensor's shard, and anything else as it is, with no Python in the loop."""
    return tuple(map(getattr, items, repeat("_local_tensor"), items))


def gradients(params: Sequence[Tensor]) -> tuple[Any, ...]:
    """Read each `.grad`. Asking a DTensor whether it overrides that would triple the time."""
    with without_subclass_hooks():
        return tuple(map(getattr, params, repeat("grad")))


def specs(items: Sequence[Any]) -> Iterator[Any]:
    """Give the object that holds each DTensor's mesh and placements, and None for anything else."""
    return map(getattr, items, repeat("_spec"), repeat(None))
