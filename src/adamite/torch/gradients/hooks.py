"""Turns each parameter's first gradient of an iteration into bytes, as soon as it arrives.

Autograd and FSDP2 then add the later ones through the stand-in's own `add_`.
"""

import weakref
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.utils.hooks import unserializable_hook

from adamite.engines.gpu import streams
from adamite.formats.fallback import misfit
from adamite.torch.compat import dispatch, fsdp, internals
from adamite.torch.distributed import shards
from adamite.torch.distributed.replicas import may_be_replicated
from adamite.torch.gradients.adding import Adder
from adamite.torch.gradients.tensor import ByteGradient
from adamite.torch.protocol import Optimizer

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)


def obstacle(param: Tensor) -> str | None:
    """Say why this parameter's gradient keeps its own dtype, if it does."""
    local = shards.local(param)
    if param.dtype not in _FLOATS:
        return f"it is {str(param.dtype).removeprefix('torch.')}"
    if cause := misfit(param.shape, shards.of_last_axis(param)):
        return cause
    if not local.numel():
        return "this rank has no part of it"
    if not (internals.is_ordinary(local) and local.is_contiguous() and param.is_leaf):
        return "it is not an ordinary, contiguous leaf tensor"
    return None


@internals.outside_compiler
def _call(reference: "weakref.WeakMethod[Callable[[], None]]", _: Tensor) -> None:
    if method := reference():
        method()


class _Hooks:
    """One parameter's. Autograd holds them weakly, since the collector can't see through it."""

    def __init__(self, param: Tensor) -> None:
        self.param, self.adder = param, Adder()
        self.narrows = self._had_gradient = False
        before, after = (partial(_call, weakref.WeakMethod(x)) for x in (self._before, self._after))
        with internals.without_subclass_hooks():  # by which a lazy parameter would refuse
            trains = param.requires_grad  # a frozen one takes no hook, and may be thawed any time
            param.requires_grad_()
            self._handles = (
                param.register_hook(unserializable_hook(before)),  # or pickling would warn
                param.register_post_accumulate_grad_hook(after),
            )
            param.requires_grad_(trains)
            # Another hook that ran first might keep the wide gradient, and write to it in vain.
            dispatch.put_hook_first(param, self._handles[1])
            self.wired = dispatch.rewire_hooks(param)

    def __del__(self) -> None:
        for handle in getattr(self, "_handles", ()):
            handle.remove()

    def _before(self) -> None:
        self._had_gradient = self.param.grad is not None

    def _after(self) -> None:
        # A tensor that was there already may be a part of someone's buffer, so it stays.
        param, had_gradient, self._had_gradient = self.param, self._had_gradient, False
        if had_gradient or (grad := param.grad) is None or grad.requires_grad:
            return
        local = shards.local(grad)
        if not internals.is_ordinary(local) or shards.placement(grad) != shards.placement(param):
            return
        if self.narrows and local.dtype in _FLOATS and not local.is_meta and not obstacle(param):
            _check(param)
            new: Tensor = ByteGradient.of(local, self.adder)
        elif local is not grad and internals.has_aliases(local):
            new = local.clone()  # or it would keep FSDP2's buffer of all its module's gradients
        else:
            return
        if local is grad:
            param.grad = new
        else:
            dispatch.replace_shard(grad, new)


def _check(param: Tensor) -> None:
    if may_be_replicated(param) or fsdp.flattened([param]):
        raise RuntimeError(
            "Can't use grad_bits=8 on a plain tensor in a job of several ranks, or under FSDP1. "
            "DDP and the like reduce gradients in full-width buffers of their own, so nothing "
            "would be saved. Shard the model with fully_shard. Or leave out grad_bits, and give "
            "DDP gradient_as_bucket_view=True."
        )
    if streams.is_capturing():
        raise RuntimeError("A CUDA graph can't capture 8-bit gradients. Leave out grad_bits.")


class Narrower:
    """Keeps hooks on the parameters of the groups that have `grad_bits`, while it lives."""

    def __init__(self) -> None:
        self._hooks: dict[int, _Hooks] = {}
        """By the ids of their parameters."""
        self.is_on = False
        """Whether some group asked for it at the last `follow`."""
        self.paused = False

    def follow(self, optimizer: Optimizer) -> None:
        """Get ready for an iteration, with the groups and the state as they now are."""
        param_groups, hooks = optimizer.param_groups, dict[int, _Hooks]()
        self.is_on = not self.paused and any(group.get("grad_bits") for group in param_groups)
        for group in param_groups if self.is_on else ():
            narrows = bool(group.get("grad_bits"))
            for param in group["params"]:
                own = self._hooks.get(id(param)) or hooks.get(id(param))
                if own is None and _needs_hooks(param, narrows):
                    own = _Hooks(param)
                if own is not None:
                    entry = optimizer.state.get(param)
                    t = entry.get("step", 0) if isinstance(entry, dict) else 0
                    own.adder.restart(t, group.get("seed", 0), optimizer.engine)
                    own.narrows, own.wired = narrows, dispatch.rewire_hooks(param, own.wired)
                    hooks[id(param)] = own
        self._hooks = hooks


def _needs_hooks(param: Tensor, narrows: bool) -> bool:
    if is_lazy(param):
        return narrows
    if param.is_inference() or not (param.is_floating_point() and param.is_leaf):
        return False
    return shards.is_sharded(param) or (narrows and obstacle(param) is None)
