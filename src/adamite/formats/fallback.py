"""Decides which tensors keep 8-bit state when 4 bits are asked for, and wide gradients.

It goes by a tensor's whole shape, so a checkpoint has the same keys on any number of ranks.
"""

import math
from collections.abc import Sequence

from adamite.rules.options import Options
from adamite.tracing.ops import BLOCK

# Smaller tensors hold little of a model's memory, and much of what is sensitive in it.
_FEWEST = 4096
# Sharding cuts a vector along its blocks. Biases and the scales of norms, which are shorter than
# this, would have to change their format with the number of ranks.
_FEWEST_IN_VECTOR = 65536


def fall_back(
    given: Options, shape: Sequence[int], shards: int = 1, obstacle: str | None = None
) -> tuple[Options, list[str]]:
    """Give the options that one tensor is stored under, and the reason if they are not as given.

    `shape` is real, so a complex tensor's ends in 2. Its last axis is cut into so many `shards`.
    `obstacle` is whatever else the front end knows to rule blocks out.
    """
    if given["state_bits"] != 4 or not (cause := obstacle or misfit(shape, shards)):
        return given, []
    return {**given, "state_bits": 8}, [f"it has 8-bit state, not 4-bit, because {cause}"]


def misfit(shape: Sequence[int], shards: int) -> str | None:
    """Say why a tensor of this shape is not stored in blocks, if it is not."""
    if math.prod(shape) < _FEWEST:
        return f"it has fewer than {_FEWEST:,} elements"
    if len(shape) == 1 and shape[0] < _FEWEST_IN_VECTOR:
        return f"it is a vector of fewer than {_FEWEST_IN_VECTOR:,} elements"
    if shape[-1] % BLOCK:
        pairs = " (a complex tensor's is 2)" * (shape[-1] == 2)
        return f"the length of its last axis{pairs} is not a multiple of {BLOCK}"
    if shape[-1] % (BLOCK * shards):
        return f"the {shards} shards of its last axis are not whole blocks of {BLOCK}"
    return None
