"""The plain engine: it joins small tensors, cuts large ones, and steps a piece at a time."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from adamite.engines import cohorts
from adamite.engines.batch import Batch, Layout, ProgramEngine, Request
from adamite.engines.cohorts import pick
from adamite.engines.eager import reducing, replay
from adamite.engines.eager.cutting import pieces
from adamite.engines.eager.joining import Bundle, bundles
from adamite.engines.eager.tensor_ops import OPS, widen
from adamite.engines.interrupts import Call, all_at_once
from adamite.engines.tensor_kinds import all_plain
from adamite.formats.phases import Pass, Phase
from adamite.formats.program import INDEX

_Bundles: TypeAlias = list[tuple[list[int], Bundle | None]]
"""Places in a cohort, each list with the way to join its rows unless it has only one."""


class Piece(NamedTuple):
    """Some of a parameter's elements, to be stepped in place."""

    numbers: Tensor | None
    """For their noise, if they need any."""
    operands: Mapping[str, Tensor]
    returns: Sequence[Call] = ()
    """If the operands are copies, the calls that put them back."""


class EagerEngine(ProgramEngine):
    """It serves anything that has tensor operations."""

    compiled, reads_tensors = False, True
    _joins: ClassVar[bool] = True

    @classmethod
    def obstacle(cls, request: Request) -> None:
        return None

    def __init__(self, batch: Batch[Layout]) -> None:
        super().__init__(batch)
        self._differentiable = batch.key.differentiable
        self._float64_device = reducing.float64_device(self.device)
        self._bundles: dict[tuple[int, ...], _Bundles] = {}
        """Those of the last step's cohorts."""
        self._totals: Any = None

    def reduce(self, phase: Phase, clip: Any = 1.0) -> Any:
        program, rows = self.program, len(self.batch.rows)
        with torch.set_grad_enabled(self._differentiable), np.errstate(all="ignore"):
            if phase.pooled:
                total = self._sum_of_squares(phase)
                total = self._shared(total) if isinstance(total, Tensor) and total.is_cpu else total
                return total if isinstance(total, Tensor) else float(total)
            if phase is program.phases[0]:
                shape, device = (rows, len(program.totals)), self._float64_device
                self._totals = torch.zeros(shape, dtype=torch.float64, device=device)
            for row in range(rows):
                for column, total in enumerate(
                    self._reduced(phase, row, clip), phase.columns.start
                ):
                    self._totals[row, column] = total
            return self._totals[:, phase.columns]

    def _reduced(self, phase: Phase, row: int, clip: Any) -> Iterator[Any]:
        """Work out one row's totals."""
        coefficients = self._coefficients(
            phase, self._inputs(*self._of_row(row, self._shared(clip)))
        )
        parts: list[list[Tensor]] = [[] for _ in phase.kinds]
        for index, piece, _ in self._pieces(row):
            values = phase.arguments(OPS, coefficients | self._read(phase, piece) | {INDEX: index})
            for own, kind, x in zip(parts, phase.kinds, values, strict=True):
                own += [reducing.part(x, kind)] if x.numel() else []
        return map(reducing.total, parts, phase.kinds)

    def _read(self, phase: Phase, piece: Mapping[str, Tensor]) -> dict[str, Any]:
        compute, tracked = self.program.compute, self._differentiable
        return {k: widen(x, compute, tracked) for k, x in piece.items() if k in phase.inputs}

    def _sum_of_squares(self, norm: Phase) -> Any:
        if norm.inputs == ["gradient"]:  # which needs no decoding, so small ones can be joined
            return reducing.sum_of_squares(self._gradients())
        every = (x.operands for row in range(len(self.batch.rows)) for x in self._pieces(row))
        decoded = (x for piece in every for x in norm.arguments(OPS, self._read(norm, piece)))
        return reducing.total([reducing.part(x, "squares") for x in decoded], "squares")

    def _gradients(self) -> Sequence[Tensor]:
        return self.batch.column("gradient")

    def update(self, clip: Any, skip: Any) -> None:
        batch, program = self.batch, self.program
        alike = not (program.phases or program.blocked or self._differentiable)
        together = self._joins and alike and cohorts.are_apart(batch)
        columns = {name: batch.column(name) for name in batch.names}
        last, self._bundles = self._bundles, {}

        @functools.cache  # rows that go alone may yet have the same t, and so the same coefficients
        def per_tensor(*shared: Any) -> tuple[dict[str, Any], dict[str, Any]]:
            inputs = self._inputs(*shared)
            return self._coefficients(program, inputs), program.advance(OPS, inputs)

        with torch.set_grad_enabled(self._differentiable), np.errstate(all="ignore"):
            clip = self._shared(clip)
            for rows in cohorts.alike(batch, self.settings) if together else cohorts.alone(batch):
                # With t on the host, the host must know. Otherwise the device decides.
                on_host = columns["step"][rows[0]].is_cpu
                if on_host and skip:
                    continue
                undecided = None if on_host else skip
                coefficients, advanced = per_tensor(*self._of_row(rows[0], clip))
                self._bundles[rows] = last.get(rows) or self._bundled(rows, columns["weights"])
                for places, bundle in self._bundles[rows]:
                    if bundle is None:
                        self._step_alone(rows[places[0]], coefficients, undecided)
                    else:
                        self._step_joined(bundle, columns, coefficients)
                for name, x in advanced.items():
                    if len(rows) > 1:
                        cohorts.fill(pick(columns[name], rows), x)
                    else:
                        _write(columns[name][rows[0]], x, undecided)

    def _bundled(self, rows: Sequence[int], weights: Sequence[Tensor]) -> _Bundles:
        if len(rows) == 1:
            return [([0], None)]
        found: _Bundles = []
        for places in bundles(pick(weights, rows)):
            some = pick(rows, places)
            orders = [self.batch.layouts[row].order for row in some]
            bundle = Bundle(some, pick(weights, some), orders) if len(some) > 1 else None
            found.append((places, bundle))
        return found

    def _shared(self, value: Any) -> Any:
        """Give a number if that costs no wait and loses no derivative, or else a float64 tensor.

        NumPy's numbers give NaN and infinity, as kernels do, where Python's would raise.
        """
        if not isinstance(value, Tensor):
            return np.float64(value.item() if isinstance(value, np.ndarray) else value)
        if not value.is_cpu:
            value = value.to(self._float64_device)
        tracked = self._differentiable and value.requires_grad
        if all_plain([value]) and value.is_cpu and not tracked:
            return np.float64(value.item())
        return value.reshape(()).to(torch.float64, copy=True)

    def _of_row(self, row: int, clip: Any) -> tuple[Any, ...]:
        """Gather all that a row's coefficients depend on, for `_inputs`."""
        program = self.program
        scalars = self.batch.tensors_of(row)[len(program.operands) :]
        totals = self._totals[row] if program.phases else ()
        numbers = (tuple(map(self._shared, some)) for some in (scalars, totals))
        return self.batch.rows[row].group, clip, *numbers

    def _inputs(
        self, group: int, clip: Any, scalars: Sequence[Any], totals: Sequence[Any]
    ) -> dict[str, Any]:
        settings = {name: self._shared(x) for name, x in self.settings.group(group).items()}
        named = dict(zip(self.program.scalars, scalars, strict=True))
        return self.program.shared(settings, named, clip, totals)

    def _coefficients(self, own: Pass, inputs: Mapping[str, Any]) -> dict[str, Any]:
        coefficients = own.coefficients(OPS, inputs)
        for name, x in coefficients.items():
            if isinstance(x, np.generic):
                coefficients[name] = x.item()
            elif isinstance(x, Tensor) and self._float64_device != self.device:
                coefficients[name] = x.to(self.device)
        return coefficients

    def _step_joined(
        self,
        bundle: Bundle,
        columns: Mapping[str, Sequence[Tensor]],
        coefficients: Mapping[str, Any],
    ) -> None:
        vectors = {name: bundle.join(columns[name]) for name in self.program.operands}
        index = bundle.numbered(self.device) if self.program.rounds else None
        for name, x in replay.step(self.program, coefficients, vectors, index).items():
            bundle.split(x.to(vectors[name].dtype), columns[name])

    def _step_alone(self, row: int, coefficients: Mapping[str, Any], skip: Tensor | None) -> None:
        for index, piece, returns in self._pieces(row):
            new = replay.step(self.program, coefficients, piece, index, self._differentiable)
            for name, x in new.items():
                _write(piece[name], x, skip)
            all_at_once(returns)

    def _operands(self, row: int) -> dict[str, Tensor]:
        return dict(zip(self.program.operands, self.batch.tensors_of(row), strict=False))

    def _pieces(self, row: int) -> Iterator[Piece]:
        program, order = self.program, self.batch.layouts[row].order
        for index, views in pieces(self._operands(row), order, program.rounds, program.blocked):
            yield Piece(index, views)


def _write(target: Tensor, value: Any, skip: Tensor | None) -> None:
    """Write a value, unless the device says to skip."""
    if not isinstance(value, Tensor):
        target.fill_(value)
    elif skip is None:
        target.copy_(value)
    else:
        target.copy_(value.to(target.dtype).where(~skip.to(target.device), target))
