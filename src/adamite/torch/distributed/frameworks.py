"""Frameworks that hand an optimizer its rank's share of the model as plain tensors.

A DTensor says who holds its other shards. These do not, so whatever needs the whole model is
refused, with the name of the framework's own way.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from adamite.torch.compat import callers, fsdp


class Framework(NamedTuple):
    name: str
    advice: Mapping[str, str]
    """What to do instead, for each option that can't be honoured."""


_OWN_AVERAGE = "shard with fully_shard, or average a copy of the weights yourself"

FSDP1 = Framework(
    "FullyShardedDataParallel",
    {
        "max_grad_norm": "call the wrapped model's clip_grad_norm_() before the step",
        "nonfinite": "use ShardedGradScaler, or test the norm that the model's clip_grad_norm_() "
        "returns",
        "ema_decay": _OWN_AVERAGE,
    },
)
DEEPSPEED = Framework(
    "DeepSpeed",
    {
        "max_grad_norm": 'set "gradient_clipping" in its config',
        "nonfinite": 'enable "fp16" in its config, or "bf16" with "check_grad_overflow"',
        "ema_decay": _OWN_AVERAGE,
    },
)
# Its partition is known, so the guards work: see `norm.py`.
TORCH_ZERO = Framework("ZeroRedundancyOptimizer", {"ema_decay": _OWN_AVERAGE})
# Only DeepSpeed's calls show which tensors are its own, and `describe()` is not called by it.
_PARTITIONS: Any = WeakTensorKeyDictionary()


def in_charge(params: Sequence[Tensor], under_zero: bool) -> Framework | None:
    """Call it from inside a step."""
    if callers.is_deepspeed_partition():
        return DEEPSPEED
    if fsdp.may_be_shards(params):
        return FSDP1
    return TORCH_ZERO if under_zero else None


def flattener(param: Tensor) -> Framework | None:
    """Name the framework that made this tensor by flattening the model's own, if one did."""
    if fsdp.flattened([param]):
        return FSDP1
    if callers.is_deepspeed_partition():
        _PARTITIONS[param] = None
    return DEEPSPEED if param in _PARTITIONS else None


def check_whole_tensors(rule: str, params: Sequence[Tensor]) -> None:
    """Refuse a step that reduces, if what it is given are not the model's own tensors."""
    if callers.is_deepspeed_partition():
        name = DEEPSPEED.name
    elif fsdp.are_not_whole(params):
        name = FSDP1.name
    else:
        return
    raise RuntimeError(
        f"Can't use {rule} with these options under {name}. Its step takes a sum, mean or maximum "
        "over each tensor or block, and the optimizer is shown only flat parts of the model. Shard "
        "with fully_shard. Nothing was changed."
    )


def check(framework: Framework, in_use: Sequence[str]) -> None:
    for option, advice in framework.advice.items():
        if option in in_use:
            raise RuntimeError(
                f"Can't use {option} under {framework.name}, which shows the optimizer only a "
                f"part of the model. Leave it out, and {advice}. Nothing was changed."
            )
