"""Adamax, NAdam and RAdam, with torch's signatures."""

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from adamite.frontend.options import Nonfinite, NormLimit
from adamite.rules import adamax, nadam, radam
from adamite.torch.groups import EngineName
from adamite.torch.optimizer import DropIn


class Adamax(DropIn, torch.optim.Adamax):
    """A drop-in for `torch.optim.Adamax`: Adam with a fading maximum of |g| in place of √v̂.

        m ← β₁ m + (1 − β₁) g          u ← max(β₂ u, |g| + eps)
        θ ← θ − lr · m / ((1 − β₁ᵗ) u)

    The other arguments are those of `Adam`.

    Args:
        betas: β₁ and β₂, the shares of m and of u that each step keeps.
        eps: Added to |g| inside the maximum, where torch adds it.

    Examples:
        >>> theta = torch.tensor([5.0], requires_grad=True)
        >>> theta.square().sum().backward()
        >>> Adamax([theta], lr=0.1).step()
        >>> round(theta.item(), 4)
        4.9
    """

    _rule = adamax.Adamax()

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
        decoupled_weight_decay: bool = False,
        cautious: bool = False,
        cautious_decay: bool = False,
        ema_decay: float | None = None,
        ema_bits: int | None = None,
        ema_debias: bool = True,
        model: torch.nn.Module | None = None,
        state_bits: int | None = None,
        grad_bits: int | None = None,
        master_weights: bool = False,
        seed: int = 0,
        max_grad_norm: NormLimit = None,
        nonfinite: Nonfinite = "propagate",
        engine: EngineName = "auto",
    ) -> None:
        self._take(locals())


class NAdam(DropIn, torch.optim.NAdam):
    """A drop-in for `torch.optim.NAdam`: Adam with Nesterov's momentum, which looks a step ahead.

        μₜ = β₁ (1 − 0.96^(t · momentum_decay) / 2)          Πₜ = μ₁ μ₂ ⋯ μₜ
        m̂ ← μₜ₊₁ m / (1 − Πₜ₊₁) + (1 − μₜ) g / (1 − Πₜ)

    The rest of the step is Adam's. The other arguments are those of `Adam`.

    Args:
        momentum_decay: How fast the momentum's weight μ rises from β₁/2 to β₁.

    Examples:
        >>> theta = torch.tensor([5.0], requires_grad=True)
        >>> theta.square().sum().backward()
        >>> NAdam([theta], lr=0.1).step()
        >>> round(theta.item(), 4)
        4.8944
    """

    _rule = nadam.NAdam()

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum_decay: float = 4e-3,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        eps_root: float = 0.0,
        cautious: bool = False,
        cautious_decay: bool = False,
        ema_decay: float | None = None,
        ema_bits: int | None = None,
        ema_debias: bool = True,
        model: torch.nn.Module | None = None,
        state_bits: int | None = None,
        grad_bits: int | None = None,
        master_weights: bool = False,
        seed: int = 0,
        max_grad_norm: NormLimit = None,
        nonfinite: Nonfinite = "propagate",
        engine: EngineName = "auto",
    ) -> None:
        self._take(locals())


class RAdam(DropIn, torch.optim.RAdam):
    """A drop-in for `torch.optim.RAdam`: Adam that warms itself up while v rests on few gradients.

        ρ∞ = 2 / (1 − β₂) − 1          ρ = ρ∞ − 2 t β₂ᵗ / (1 − β₂ᵗ)
        r² = (ρ − 4) (ρ − 2) ρ∞ / ((ρ∞ − 4) (ρ∞ − 2) ρ)
        θ ← θ − lr · m̂ · r √(1 − β₂ᵗ) / (√v + eps)   if ρ > 5,   and otherwise   θ − lr · m̂

    m̂ and v are Adam's. The other arguments are those of `Adam`.

    Args:
        eps: Added to √v, before the bias correction, where torch adds it.

    Examples:
        >>> theta = torch.tensor([5.0], requires_grad=True)
        >>> theta.square().sum().backward()
        >>> RAdam([theta], lr=0.1).step()
        >>> round(theta.item(), 4)
        4.0
    """

    _rule = radam.RAdam()

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        eps_root: float = 0.0,
        cautious: bool = False,
        cautious_decay: bool = False,
        ema_decay: float | None = None,
        ema_bits: int | None = None,
        ema_debias: bool = True,
        model: torch.nn.Module | None = None,
        state_bits: int | None = None,
        grad_bits: int | None = None,
        master_weights: bool = False,
        seed: int = 0,
        max_grad_norm: NormLimit = None,
        nonfinite: Nonfinite = "propagate",
        engine: EngineName = "auto",
    ) -> None:
        self._take(locals())
