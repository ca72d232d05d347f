"""The plain torch engine: a program replayed as tensor operations, on any device."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from adamite.engines.batch import Batch, Engine, Layout, Request, Row
from adamite.formats.program import INDEX
from adamite.ops import Value

# Elements at a time, which bounds the temporaries. On a CPU they then stay in the cache; an
# accelerator needs more to hide its launches.
_CPU_PIECE, _DEVICE_PIECE = 2**17, 2**23


class TensorOps:
    """The `Math` and the `Ops` of tensors. What a whole tensor shares may be a number."""

    def sqrt(self, x: Value) -> Value:
        return torch.sqrt(x) if isinstance(x, Tensor) else np.sqrt(x)

    def maximum(self, x: Value, y: Value) -> Value:
        if isinstance(x, Tensor) and isinstance(y, Tensor):
            return torch.maximum(x, y)
        return self.where((x > y) | (x != x), x, y)

    def minimum(self, x: Value, y: Value) -> Value:
        return -self.maximum(-x, -y)

    def where(self, condition: Value, x: Value, y: Value) -> Value:
        if not isinstance(condition, Tensor):
            return x if condition else y
        if not isinstance(x, Tensor) and not isinstance(y, Tensor):  # settings, so float64
            x = torch.full_like(condition, x, dtype=torch.float64)
        return torch.where(condition, x, y)

    def full_like(self, x: Value, value: Value) -> Value:
        if not isinstance(x, Tensor):
            return value if isinstance(value, Tensor) else np.float64(value)
        return value.expand_as(x) if isinstance(value, Tensor) else torch.full_like(x, value)

    def bits(self, x: Tensor) -> Tensor:
        return x.view(torch.int32)

    def from_bits(self, x: Tensor) -> Tensor:
        return x.view(torch.float32)

    def cast(self, x: Value, dtype: str) -> Value:
        if isinstance(x, Tensor):
            return x.to(getattr(torch, dtype))
        return np.array(x).astype(dtype).item()


OPS = TensorOps()


def as_real(tensor: Tensor) -> Tensor:
    """A view in which a complex number is two reals."""
    if not tensor.is_complex():
        return tensor
    if tensor.is_conj():
        raise RuntimeError("a lazily conjugated tensor can't be updated; call resolve_conj()")
    return torch.view_as_real(tensor)


def widen(tensor: Tensor, compute: str, copy: bool = False) -> Tensor:
    dtype = getattr(torch, compute) if tensor.is_floating_point() else torch.int32
    return tensor.to(dtype, copy=copy)


def pieces(
    tensors: Mapping[str, Tensor], order: Sequence[int], numbered: bool
) -> Iterator[tuple[Tensor | None, dict[str, Tensor]]]:
    """Matching real views of a bounded size and, if `numbered`, their elements' int32 numbers."""
    views = {name: as_real(tensor).permute(tuple(order)) for name, tensor in tensors.items()}
    first = next(iter(views.values()))
    if any(type(view) is not Tensor for view in views.values()):
        limit = first.numel()  # a subclass's slices need not be views of it
    else:
        limit = _CPU_PIECE if first.is_cpu else _DEVICE_PIECE
    for start, piece in _split(views, 0, limit):
        index, shape = None, next(iter(piece.values())).shape
        if numbered:
            index = torch.arange(start, start + shape.numel(), device=first.device)
            index = index.to(torch.int32).view(shape)
        yield index, piece


def _split(
    views: dict[str, Tensor], start: int, limit: int
) -> Iterator[tuple[int, dict[str, Tensor]]]:
    shape = next(iter(views.values())).shape
    if shape.numel() <= limit:
        yield start, views
        return
    inner = shape[1:].numel()
    rows = max(1, limit // inner)
    for row in range(0, shape[0], rows):
        chosen = row if rows == 1 else slice(row, row + rows)
        part = {name: view[chosen] for name, view in views.items()}
        yield from _split(part, start + row * inner, limit)


def sum_of_squares(gradients: Iterable[Tensor]) -> Any:
    total: Any = 0.0
    for gradient in gradients:
        order = range(gradient.dim() + gradient.is_complex())
        for _, piece in pieces({"g": gradient}, order, numbered=False):
            # Apple's GPUs have no float64.
            g = piece["g"].cpu() if gradient.is_mps else piece["g"]
            total = total + g.double().square().sum()
    return total


class EagerEngine(Engine):
    """It serves anything that has tensor operations."""

    compiled, reads_tensors = False, True

    @classmethod
    def obstacle(cls, request: Request) -> None:
        return None

    def __init__(self, batch: Batch[Layout]) -> None:
        super().__init__(batch)
        self._program, self._differentiable = self.format.program(), batch.key.differentiable

    def sum_of_squares(self) -> Any:
        with torch.set_grad_enabled(self._differentiable):
            total = sum_of_squares(self.batch.tensors[0])
        total = self._shared(total) if isinstance(total, Tensor) and total.is_cpu else total
        return total if isinstance(total, Tensor) else float(total)

    def update(self, clip: Any, skip: Any) -> None:
        batch, known = self.batch, dict[Any, Any]()
        if isinstance(clip, Tensor) and not clip.is_cpu:
            clip = clip.to(self.device)
        with torch.set_grad_enabled(self._differentiable), np.errstate(all="ignore"):
            for row, *own in zip(batch.rows, *batch.tensors, strict=True):
                tensors = dict(zip(batch.names, own, strict=True))
                # With t on the host, the host must know. Otherwise the device decides.
                if skip is None or not tensors["step"].is_cpu:
                    self._step(row, tensors, clip, skip, known)
                elif not skip:
                    self._step(row, tensors, clip, None, known)

    def _shared(self, value: Any) -> Any:
        """A number where that costs no wait and loses no derivative; else a float64 tensor.

        NumPy's numbers give NaN and infinity, as kernels do, where Python's would raise.
        """
        if not isinstance(value, Tensor):
            return np.float64(value.item() if isinstance(value, np.ndarray) else value)
        tracked = self._differentiable and value.requires_grad
        if type(value) is Tensor and value.is_cpu and not tracked:
            return np.float64(value.item())
        return value.reshape(()).to(torch.float64, copy=True)

    def _per_tensor(
        self, row: Row[Layout], scalars: Mapping[str, Any], clip: Any
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """The coefficients, and the new scalars."""
        settings = {name: self._shared(x) for name, x in self.settings.group(row.group).items()}
        inputs = self._program.inputs(settings, scalars, self._shared(clip), row.stream)
        coefficients = self._program.coefficients(OPS, inputs).items()
        plain = {name: x.item() if isinstance(x, np.generic) else x for name, x in coefficients}
        return plain, self._program.advance(OPS, inputs)

    def _step(
        self,
        row: Row[Layout],
        tensors: Mapping[str, Tensor],
        clip: Any,
        skip: Tensor | None,
        known: dict[Any, Any],
    ) -> None:
        program = self._program
        scalars = {name: self._shared(tensors[name]) for name in program.scalars}
        # Most rows of a group have the same t, and so the same coefficients.
        reusable = not any(isinstance(x, Tensor) for x in scalars.values())
        key = (row.group, row.stream * program.rounds, *scalars.values()) if reusable else None
        if key is None or key not in known:
            known[key] = self._per_tensor(row, scalars, clip)
        coefficients, advanced = known[key]

        def write(target: Tensor, value: Any) -> None:
            if not isinstance(value, Tensor):
                target.fill_(value)
                return
            value = value.to(target.dtype)
            target.copy_(value if skip is None else value.where(~skip.to(target.device), target))

        operands = {name: tensors[name] for name in program.operands}
        for index, piece in pieces(operands, row.layout.order, program.rounds):
            # Autograd keeps its inputs, so it must be given copies of what is overwritten.
            stored = {k: widen(x, program.compute, self._differentiable) for k, x in piece.items()}
            new = program.step(OPS, coefficients | stored | {INDEX: index})
            # A rule may hand one array's old value on to another.
            olds = set(map(id, stored.values()))
            for name, value in [(k, x.clone() if id(x) in olds else x) for k, x in new.items()]:
                write(piece[name], value)
        for name, value in advanced.items():
            write(tensors[name], value)
