"""StableAdamW, with optimi's signature."""

from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from adamite.rules import stable
from adamite.torch.rule_optimizer import RuleOptimizer


class StableAdamW(RuleOptimizer):
    """A drop-in for optimi's `StableAdamW`: AdamW that clips each tensor's update.

        α′ = lr / max(1, √mean(g² / max(v̂, eps²)))
        θ ← θ − α′ weight_decay θ − α′ m̂ / (√v̂ + eps)

    It needs no global norm, so it also guards against spikes under `step_in_backward()`.

    Args:
        params: Parameters or groups, as for any of torch's optimizers.
        lr: The learning rate α, as a number or a tensor.
        betas: β₁ and β₂, the shares of m and of v that each step keeps.
        weight_decay: λ, by which the weights shrink.
        eps: ε, which keeps the divisions finite.
        decouple_lr: Decay by α′ / `max_lr` times λ, and not by α′ times λ.
        max_lr: The highest rate of the schedule, for `decouple_lr`. By default it is `lr`.
        kahan_sum: True is the same as `master_weights=True`. Otherwise 16-bit weights are rounded
            at random, which also keeps small steps.
        foreach: Accepted so that scripts need no change. It has no effect: see `engine`.
        triton: Accepted and without effect, like `foreach`.
        gradient_release: True is refused. Call `step_in_backward()` instead.
        **options: Further options, as for `RuleOptimizer`.

    Examples:
        >>> import torch
        >>> theta = torch.tensor([5.0], requires_grad=True)
        >>> theta.square().sum().backward()
        >>> StableAdamW([theta], lr=0.1, weight_decay=0).step()
        >>> round(theta.item(), 4)
        4.9
    """

    _rule = stable.StableAdamW()

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 1e-2,
        eps: float = 1e-6,
        decouple_lr: bool = False,
        max_lr: float | None = None,
        kahan_sum: bool | None = None,
        foreach: bool | None = None,
        triton: bool | None = None,
        gradient_release: bool = False,
        **options: Any,
    ) -> None:
        if gradient_release:
            raise ValueError("In place of gradient_release, call optimizer.step_in_backward().")
        highest = float(lr) if max_lr is None else max_lr
        given: dict[str, Any] = {"lr": lr, "betas": betas, "weight_decay": weight_decay, "eps": eps}
        given |= {"decouple_lr": decouple_lr, "max_lr": highest, "master_weights": bool(kahan_sum)}
        self._take_options(params, **given | options)
