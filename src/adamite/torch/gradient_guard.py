"""`adamite.guard` for tensors: on an accelerator it decides there, so the host need not wait."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from adamite import guard


class GradientGuard:
    """Decides whether a step goes ahead and by how much it is clipped, and keeps the record."""

    def __init__(self) -> None:
        self.grad_norm: Any = None
        self.skipped_steps: Any = 0
        self.nonfinite_names: list[str] = []
        self.undecided: Tensor | None = None
        """Whether the last step was skipped, if only the device knows."""

    def reset(self) -> None:
        self.grad_norm, self.nonfinite_names, self.undecided = None, [], None

    def count_on(self, device: torch.device) -> None:
        """Move the count of skipped steps to a device, unless it is on one."""
        if not isinstance(self.skipped_steps, Tensor):
            self.skipped_steps = torch.full((), self.skipped_steps, device=device)

    def decide(
        self,
        sum_of_squares: Any,
        cancel: Tensor | None,
        max_grad_norm: float | None,
        nonfinite: str,
        culprits: Callable[[], list[str]],
    ) -> tuple[Any, Tensor | None] | None:
        """The `clip` and `skip` of `Engine.update`, or None for no step.

        `cancel` is a reason to skip that only the device knows yet.
        """
        if isinstance(sum_of_squares, Tensor) and nonfinite != "raise":
            clip, skip = self._decide_on_device(sum_of_squares, max_grad_norm, nonfinite)
            if cancel is not None:
                skip = cancel if skip is None else skip | cancel
            return clip, skip
        limits, elsewhere = (max_grad_norm, nonfinite), ", or not finite on another rank"
        clip = guard.decide(self, sum_of_squares**0.5, *limits, culprits, elsewhere)
        return None if clip is None else (clip, None)

    def _decide_on_device(
        self, sum_of_squares: Tensor, max_grad_norm: float | None, nonfinite: str
    ) -> tuple[Any, Tensor | None]:
        self.grad_norm, clip = sum_of_squares.sqrt(), 1.0
        if max_grad_norm is not None and max_grad_norm < math.inf:
            clip = (max_grad_norm / (self.grad_norm + guard.CLIP_EPS)).clamp(max=1.0)
        if nonfinite == "skip":
            self.undecided = ~self.grad_norm.isfinite()
            self.count_on(self.grad_norm.device)
            # In place, so that a CUDA graph's replays count too.
            self.skipped_steps += self.undecided.to(self.skipped_steps.device)
        return clip, self.undecided
