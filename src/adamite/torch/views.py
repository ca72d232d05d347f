"""Where an addressable tensor's elements lie in memory."""

import torch
from torch import Tensor

from adamite.engines.memory import View

_SAMPLE = 256  # elements, whose RMS is usually within a tenth of the whole tensor's


def view_of(tensor: Tensor) -> View:
    """View a tensor as reals. Asking for the address gives a lazy copy memory of its own."""
    size = tensor.element_size()
    shape, strides = tuple(tensor.shape), tuple([size * stride for stride in tensor.stride()])
    if tensor.is_complex():
        size //= 2
        shape, strides = (*shape, 2), (*strides, size)
    return View(tensor.data_ptr(), shape, strides, size)


def reach(tensor: Tensor) -> int:
    """Count the bytes that a tensor spans, from its first."""
    if tensor.is_contiguous():
        return tensor.nbytes
    low, high = view_of(tensor).extent()
    return high - low


def fits_storage(tensor: Tensor) -> bool:
    """Whether a tensor still fits its storage, which may have been shrunk or freed under it."""
    needed = reach(tensor)
    start = tensor.storage_offset() * tensor.element_size()
    return needed == 0 or start + needed <= tensor.untyped_storage().nbytes()


def sample(tensor: Tensor) -> Tensor:
    """Copy a few hundred evenly spaced elements. The step is odd, so it meets every column."""
    size = tensor.numel()
    step = size // _SAMPLE | 1
    if not size or tensor.is_contiguous():
        return torch.as_strided_copy(tensor, (-(-size // step),), (step,))
    # Flattening it would copy it whole.
    index, coordinates = torch.arange(0, size, step, device=tensor.device), []
    for length in tensor.shape:
        size //= length
        coordinates.append(index // size % length)
    return tensor[tuple(coordinates)]
