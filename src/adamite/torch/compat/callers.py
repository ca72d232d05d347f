"""Finds out who is calling. This is the only code that looks at stack frames.

Some frameworks and some of torch's tools call an optimizer in ways that need their own answer, and
do not say so. Torch's are known by the name of a function. If its module is calling and has no such
function, torch has changed and the answer can't be known, so that is an error.
"""

import sys
from collections.abc import Iterator
from functools import partial
from itertools import chain
from operator import attrgetter
from types import FrameType
from typing import Any

import torch

_CHECKPOINT = "torch.distributed.checkpoint.state_dict"
_MAKES_STATE, _READS_STATE = "_init_optim_state", "_get_optim_state_dict"
_LOADS_STATE = "_load_optim_state_dict"
_ZERO = "torch.distributed.optim.zero_redundancy_optimizer"
_MAKES_OPTIMIZER = "ZeroRedundancyOptimizer._init_local_optimizer"
_DEEPSPEED_PARTITIONS = (
    "deepspeed.runtime.zero",
    "deepspeed.runtime.bf16_optimizer",
    "deepspeed.runtime.superoffload",
    "deepspeed.runtime.zenflow",
)
_ACCELERATE = "accelerate.optimizer"
# For each module that runs a trainer's loop, the attribute of its `Trainer` that clips if above 0.
_CLIPPING = {
    "transformers.trainer": "args.max_grad_norm",
    "lightning.pytorch.trainer.trainer": "gradient_clip_val",
    "pytorch_lightning.trainer.trainer": "gradient_clip_val",
}


def _frames(frame: FrameType | None = None) -> Iterator[FrameType]:
    """Go outwards from `frame`, or else from here."""
    frame = frame or sys._getframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def _instances(module: str, name: str, innermost: FrameType | None = None) -> Iterator[Any]:
    """Find the objects of the class `name` whose methods in `module` are among the callers."""
    kind = getattr(sys.modules.get(module), name, None)
    for frame in _frames(innermost) if kind else ():
        if frame.f_globals.get("__name__") == module and isinstance(
            instance := frame.f_locals.get("self"), kind or ()
        ):
            yield instance


def _frame(module: str, function: str) -> FrameType | None:
    """Find the frame of `function`, or None if it is not among the callers."""
    if module not in sys.modules:
        return None
    for frame in _frames():
        if frame.f_globals.get("__name__") == module:
            if frame.f_code.co_qualname == function:
                return frame
            _require(module, function)
    return None


def _require(module: str, function: str) -> None:
    try:
        attrgetter(function)(sys.modules[module])
    except AttributeError:
        raise RuntimeError(
            f"adamite was called by {module}, which in torch {torch.__version__} has no "
            f"{function}, so it can't tell what is wanted. Upgrade adamite. Nothing was changed."
        ) from None


def is_state_request() -> bool:
    """Whether this step is the empty one by which distributed checkpoints make state appear."""
    return _frame(_CHECKPOINT, _MAKES_STATE) is not None


def is_distributed_state_dict() -> bool:
    """Whether `state_dict` was called by a distributed checkpoint, which may send it to ranks."""
    return _frame(_CHECKPOINT, _READS_STATE) is not None


def is_full_state_dict() -> bool:
    """Whether that call is for a whole state dict, which `torch.save` will store."""
    frame = _frame(_CHECKPOINT, _READS_STATE)
    return frame is not None and bool(frame.f_locals["info"].full_state_dict)


def is_distributed_load() -> bool:
    """Whether that call is to learn every key that a whole checkpoint may have."""
    return _frame(_CHECKPOINT, _LOADS_STATE) is not None


def is_torch_save() -> bool:
    """Whether `torch.save` is pickling, so that `map_location` may later move every tensor."""
    return _frame("torch.serialization", "save") is not None


def accelerate_wrapper(optimizer: object) -> Any:
    """Find Accelerate's wrapper of `optimizer` among the callers, or else give None."""
    wrappers = _instances(_ACCELERATE, "AcceleratedOptimizer")
    return next((x for x in wrappers if vars(x).get("optimizer") is optimizer), None)


def trainers_clipping(optimizer: object) -> str | None:
    """Name the setting by which a trainer that is now running `optimizer` clips, if one does."""
    for module in _CLIPPING.keys() & sys.modules.keys():
        # On an accelerator, backward runs in another thread than the trainer's.
        # No variable may hold a frame: this one would keep itself, and its callers' tensors, alive.
        search = partial(_instances, module, "Trainer")
        for trainer in [*chain.from_iterable(map(search, sys._current_frames().values()))]:
            if not (attrgetter(_CLIPPING[module])(trainer) or 0) > 0:
                continue
            theirs = getattr(trainer, "optimizers", None) or [getattr(trainer, "optimizer", None)]
            # A wrapper has the groups of the optimizer that it wraps.
            if any(_groups(x) is _groups(optimizer) for x in theirs):
                return _CLIPPING[module].rpartition(".")[2]
    return None


def _groups(optimizer: object) -> object:
    return getattr(optimizer, "param_groups", None)


def is_deepspeed_partition() -> bool:
    """Whether DeepSpeed is calling with one flat partition of the parameters."""
    return "deepspeed" in sys.modules and any(
        frame.f_globals.get("__name__", "").startswith(_DEEPSPEED_PARTITIONS) for frame in _frames()
    )


def zero_in_construction() -> Any:
    """Find the `ZeroRedundancyOptimizer` that is making its local optimizer now, or None."""
    frame = _frame(_ZERO, _MAKES_OPTIMIZER)
    return frame and frame.f_locals["self"]
