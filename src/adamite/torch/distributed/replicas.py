"""Whether other ranks may hold a parameter too, with nothing on it that says so."""

import torch
from torch import Tensor

from adamite.torch.distributed import shards


def has_several_ranks() -> bool:
    ranks = torch.distributed
    return ranks.is_available() and ranks.is_initialized() and ranks.get_world_size() > 1


def may_be_replicated(param: Tensor) -> bool:
    """Whether it is a plain tensor in a job of several ranks, as under DDP.

    Its gradient is then not whole until some time after autograd has delivered it.
    """
    return has_several_ranks() and not shards.is_sharded(param)
