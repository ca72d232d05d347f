"""Whether other ranks may hold a parameter too, with nothing on it that says so."""

import torch
from torch import Tensor

from adamite.torch.distributed import shards


def may_be_replicated(param: Tensor) -> bool:
    """Whether it is a plain tensor in a job of several ranks, as under DDP.

    Its gradient is then not whole until some time after autograd has delivered it.
    """
    distributed = torch.distributed
    return (
        distributed.is_available()
        and distributed.is_initialized()
        and distributed.get_world_size() > 1
        and not shards.is_sharded(param)
    )
