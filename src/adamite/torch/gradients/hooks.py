"""Turns each parameter's first gradient of an iteration into bytes, as soon as it arrives.

Autograd and FSDP2 then add the later ones through the stand-in's own `add_`.
"""

import weakref

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.utils.hooks import RemovableHandle

from adamite.engines.gpu import streams
from adamite.torch.compat import dispatch, fsdp, internals
from adamite.torch.distributed import shards
from adamite.torch.distributed.replicas import may_be_replicated
from adamite.torch.gradients.adding import Adder
from adamite.torch.gradients.tensor import ByteGradient
from adamite.torch.protocol import Optimizer
from adamite.tracing.ops import BLOCK

SMALLEST = 4096
"""Biases and norms have fewer elements. They take little memory, so they lose no precision."""


def obstacle(param: Tensor) -> str | None:
    """Say why this parameter's gradient keeps its own dtype, if it does."""
    local = shards.local(param)
    if param.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        return f"it is {str(param.dtype).removeprefix('torch.')}"
    if param.numel() < SMALLEST:
        return f"it has fewer than {SMALLEST} elements"
    if local.shape[-1] % BLOCK or not local.numel():
        return f"its last axis is not made of blocks of {BLOCK}"
    if not (internals.is_ordinary(local) and local.is_contiguous() and param.is_leaf):
        return "it is not an ordinary, contiguous leaf tensor"
    return None


class _Hooks:
    """One parameter's. Autograd holds it, so it holds neither the parameter nor the optimizer."""

    def __init__(self, param: Tensor) -> None:
        self.adder, self._param = Adder(), weakref.ref(param)
        self._had_gradient = False
        trains = param.requires_grad  # a frozen one takes no hook, and may be thawed at any time
        param.requires_grad_()
        self._handles: list[RemovableHandle] = [
            param.register_hook(self._before),
            param.register_post_accumulate_grad_hook(self._after),
        ]
        param.requires_grad_(trains)

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    @internals.outside_compiler
    def _before(self, _: Tensor) -> None:
        self._had_gradient = getattr(self._param(), "grad", None) is not None

    @internals.outside_compiler
    def _after(self, param: Tensor) -> None:
        # A tensor that was there already may be a part of someone's buffer, so it stays.
        had_gradient, self._had_gradient = self._had_gradient, False
        if had_gradient or (grad := param.grad) is None or obstacle(param):
            return
        local = shards.local(grad)
        usual = internals.is_ordinary(local) and local.dtype != torch.float64
        if (
            not usual
            or local.is_meta
            or grad.requires_grad
            or shards.placement(grad) != shards.placement(param)
        ):
            return
        _check(param)
        narrow = ByteGradient.of(local, self.adder)
        if local is grad:
            param.grad = narrow
        else:
            dispatch.replace_shard(grad, narrow)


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
        self._hooked: dict[Tensor, _Hooks] = {}
        self.is_on = False
        """Whether some group asked for it at the last `follow`."""
        self.paused = False

    def follow(self, optimizer: Optimizer) -> None:
        """Get ready for an iteration, with the groups and the state as they now are."""
        wanted = [] if self.paused else [x for x in optimizer.param_groups if x.get("grad_bits")]
        self.is_on, hooked, kept = bool(wanted), self._hooked, set()
        for group in wanted:
            for param in group["params"]:
                if param not in hooked and _may_narrow(param):
                    hooked[param] = _Hooks(param)
                if own := hooked.get(param):
                    t = optimizer.state.get(param, {}).get("step", 0)
                    own.adder.restart(t, group["seed"], optimizer.engine)
                    kept.add(param)
        for param in hooked.keys() - kept:
            hooked.pop(param).remove()

    def __del__(self) -> None:
        for hooks in self._hooked.values():
            hooks.remove()


def _may_narrow(param: Tensor) -> bool:
    return not is_lazy(param) and not param.is_inference() and obstacle(param) is None
