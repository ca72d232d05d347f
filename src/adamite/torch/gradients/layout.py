"""How a plan takes an 8-bit gradient: as two plain tensors, which the ordinary check can read."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from adamite.engines import BatchKey
from adamite.formats.gradient import GRADIENT
from adamite.torch.distributed import shards
from adamite.torch.gradients.tensor import ByteGradient
from adamite.torch.planning.layout_check import BatchCheck, TensorLayout


class ByteLayout(TensorLayout):
    def __init__(
        self, key: BatchKey, tensors: Mapping[str, Any], order: Sequence[int], entry_length: int
    ) -> None:
        arrays = dict(zip(GRADIENT.arrays, tensors["gradient"].stored, strict=True))
        super().__init__(key, {**tensors, **arrays}, order, entry_length + 1)


class ByteCheck(BatchCheck):
    """It shows the codes as the gradient, and the scales as one more array of state."""

    def __call__(
        self, params: Sequence[Tensor], gradients: Sequence[Any], entries: Sequence[dict[str, Any]]
    ) -> int:
        codes: list[Any] = [None] * len(gradients)
        entries = [*entries]
        for member in self._batch.members:
            gradient, param = gradients[member], params[member]
            if shards.placement(gradient) == shards.placement(param):
                gradient = shards.local(gradient)
            if type(gradient) is ByteGradient and gradient.is_whole:
                codes[member], scales = gradient.stored
                entries[member] = {**entries[member], GRADIENT.scales: scales}
        return super().__call__(params, codes, entries)
