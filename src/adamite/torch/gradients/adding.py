"""Adds a gradient into the bytes that hold a parameter's sum, in one pass of an engine."""

from collections.abc import Callable
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from adamite import formats
from adamite.engines import BatchKey, Layout, Request, Row, Schedule, SettingsTable, eager
from adamite.engines.interrupts import all_at_once
from adamite.formats.gradient import GRADIENT, LARGEST_CODE, SUM
from adamite.formats.halves import keep_nan, round_bfloat16
from adamite.formats.noise import Noise
from adamite.torch import state as states
from adamite.torch.compat import internals
from adamite.torch.groups import real_name
from adamite.torch.planning import engine_selection
from adamite.torch.views import view_of
from adamite.tracing.ops import BLOCK

# The noise of an addition is keyed by t times this, plus the additions since that step. It is odd,
# because only the key's low 32 bits count.
_KEYS_APART = 1_000_003


class Bytes(NamedTuple):
    """The arrays of `formats.gradient.ScaledBytes`, both contiguous."""

    codes: Tensor
    scales: Tensor

    @classmethod
    @torch.inference_mode(False)  # or they could be changed in that mode alone
    def zeros_like(cls, x: Tensor) -> "Bytes":
        blocks = *x.shape[:-1], x.shape[-1] // BLOCK
        codes = torch.zeros(x.shape, dtype=torch.int8, device=x.device)
        return cls(codes, torch.zeros(blocks, dtype=torch.bfloat16, device=x.device))

    def decoded(self, dtype: torch.dtype) -> Tensor:
        # Where it costs no wait to see that all are finite, one product does it.
        quick = self.codes.is_cpu and dtype in (torch.float32, torch.bfloat16)
        if quick and max(abs(int(x)) for x in self.codes.aminmax()) <= LARGEST_CODE:
            values = self.codes.to(dtype)
            values.unflatten(-1, (-1, BLOCK)).mul_(self.scales.unsqueeze(-1).to(dtype))
            return values
        values = torch.empty_like(self.codes, dtype=dtype)
        tensors = {"values": values, **dict(zip(GRADIENT.arrays, self, strict=True))}
        for _, piece in eager.pieces(tensors, range(values.dim()), numbered=False, blocked=True):
            piece["values"].copy_(*GRADIENT.decode(eager.OPS, piece, "float32").values())
        return values

    def become(self, other: "Bytes") -> None:
        """Copy both arrays, with no interrupt in between."""
        all_at_once(zip(repeat(Tensor.copy_), self, other))


class Adder:
    """Rounds one parameter's gradients, each with new noise. It keeps no gradient alive.

    The noise depends on the parameter's step count, so a resumed run repeats the unbroken one.
    """

    def __init__(self) -> None:
        self._kept: tuple[Any, Schedule[Layout]] | None = None
        self.restart(0, 0, "auto")

    def restart(self, t: Any, seed: int, engine: str) -> None:
        """Begin the iteration that follows step t, which may be a tensor."""
        self._t, self._additions, self._options = t, 0, (seed, engine)

    def _next_key(self) -> Any:
        self._additions += 1
        t = self._t.item() if isinstance(self._t, Tensor) and self._t.is_cpu else self._t
        return t * _KEYS_APART + self._additions

    def encoded(self, gradient: Tensor) -> Bytes:
        total = Bytes.zeros_like(gradient)
        self.add(total, gradient)
        return total

    def rescale(self, total: Bytes, change: Callable[[Tensor], Tensor]) -> None:
        """Multiply or divide a sum by way of its scales, which are rounded at random too."""
        exact, key = change(total.scales.float()), self._next_key()
        index = torch.arange(exact.numel(), dtype=torch.int32, device=exact.device)
        key = key.to(exact.device) if isinstance(key, Tensor) else np.float64(key)
        noise = Noise(
            eager.OPS, np.float64(self._options[0] % 2**32), key, index.view_as(exact), exact
        )
        rounded = round_bfloat16(eager.OPS, exact, noise.fresh())
        total.scales.copy_(keep_nan(eager.OPS, exact, rounded))

    def add(self, total: Bytes, gradient: Tensor) -> None:
        """Add a dense gradient of the same shape, on the same device."""
        if gradient.requires_grad or gradient.is_neg() or not gradient.is_contiguous():
            gradient = gradient.detach().resolve_neg().contiguous()
        device = gradient.device
        tensors = gradient, *total, states.scalar(self._next_key(), eager.float64_device(device))
        addresses = [*map(internals.address, tensors)]
        looks = gradient.shape, gradient.dtype, device, self._options, all(addresses)
        kept, self._kept = self._kept, None
        schedule = kept[1] if kept and kept[0] == looks else _schedule(tensors, *self._options)
        (batch,) = schedule.batches
        batch.addresses[0], batch.tensors = addresses, tensors
        try:
            for engine in schedule.engines:
                engine.relocate()
            schedule.update(1.0)
        finally:
            batch.tensors = ()
        self._kept = looks, schedule


def _schedule(tensors: tuple[Tensor, ...], seed: int, engine: str) -> Schedule[Layout]:
    gradient = tensors[0]
    form = formats.accumulation(real_name(gradient.dtype))
    operands = dict(zip(form.operands, tensors, strict=False))
    opaque = None if all(map(internals.address, tensors)) else type(gradient).__name__
    kind = engine_selection.choose(engine, Request(form, gradient.device, operands, opaque))
    named = zip((*form.operands, *form.scalars), tensors, strict=True)
    views = {name: view_of(x) for name, x in named if internals.is_addressable(x)}
    layout = Layout(BatchKey(kind, form, gradient.device), views, range(gradient.dim()))
    schedule = Schedule([Row(layout, 0)])
    schedule.batches[0].addresses[0] = [*map(internals.address, tensors)]
    schedule, _ = schedule.separated()
    defaults = {name: option.default for name, option in SUM.all_options.items()}
    schedule.configure(SettingsTable(SUM, [SUM.settings(defaults | {"seed": seed})]))
    return schedule
