"""Adam and AdamW, with torch's signatures."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from adamite.frontend import options
from adamite.frontend.options import NormLimit
from adamite.rules.adam import ADAM, EpsMode
from adamite.torch import checkpoint
from adamite.torch.groups import EngineName
from adamite.torch.rule_optimizer import RuleOptimizer


class DropIn(RuleOptimizer):
    """This is a base of each class that stands in for one of torch's, which is its other base."""

    def _take(self, arguments: Mapping[str, Any]) -> None:
        """Set up from the `locals()` of a constructor that spells out every option."""
        given = {key: x for key, x in arguments.items() if key not in ("self", "__class__")}
        if given.get("fused") and (given["foreach"] or given["differentiable"]):
            raise RuntimeError("As in torch, `fused` excludes `foreach` and `differentiable`.")
        if isinstance(given["betas"], Iterable) and not isinstance(given["betas"], str):
            given["betas"] = tuple(given["betas"])
            if len({isinstance(beta, Tensor) for beta in given["betas"]}) > 1:
                raise ValueError("betas must be either both floats or both Tensors.")
        self._set_up(given.pop("params"), given, given.pop("model", None))

    def torch_state_dict(self) -> dict[str, Any]:
        """Copy the state into the plain layout that torch's class of this name can load."""
        with self._lock:
            saved = self.state_dict()
            return checkpoint.for_torch(self._rule, saved, self.param_groups, self._extras())


class Adam(DropIn, torch.optim.Adam):
    """A drop-in for `torch.optim.Adam`, which steps all tensors in one fused pass.

        m ← β₁ m + (1 − β₁) g          m̂ ← m / (1 − β₁ᵗ)
        v ← β₂ v + (1 − β₂) g²         v̂ ← v / (1 − β₂ᵗ)
        θ ← θ − lr · m̂ / (√v̂ + eps)

    It takes all of torch's arguments, with their defaults. Unlike torch, it rounds 16-bit weights
    and state up or down at random, so that small steps are not lost.

    `max_grad_norm`, `nonfinite` and `engine` hold for the whole optimizer. Every other option may
    differ from one parameter group to the next. `state[p]["step"]` counts a parameter's steps.

    Args:
        params: Parameters, named parameters or groups, as for any of torch's optimizers.
        lr: The learning rate α, as a number or a tensor.
        betas: β₁ and β₂, the shares of m and of v that each step keeps.
        eps: ε, which keeps the division finite.
        weight_decay: λ of the L2 penalty: λθ is added to the gradient.
        amsgrad: Divide by the largest uncorrected v so far, as torch does.
        foreach: Accepted so that scripts need no change. It has no effect: see `engine`.
        maximize: Climb instead of descending.
        capturable: Allow the step to be captured in a CUDA graph. It has no effect on a CPU.
        differentiable: Let autograd differentiate through the step, as in torch.
        fused: Accepted and without effect, like `foreach`.
        decoupled_weight_decay: Decay as `AdamW` does, in place of the L2 penalty.
        eps_mode: "paper" adds `eps` to √v̂, as PyTorch and Optax do. "keras" adds it to √v, as
            Keras and scikit-learn do.
        eps_root: Added to v̂ under the root, as in Optax. It keeps the step's derivative finite.
        cautious: Move a weight only where its update and its gradient have the same sign.
        cautious_decay: Decay a weight only where its update takes it toward zero too.
        ema_decay: Keep an average of the weights with this decay, such as 0.999, for `ema_weights`.
        ema_bits: 32 keeps that average in float32. By default it has the width of the weights.
        ema_debias: Correct the average for its start. With False it starts from the first weights.
        model: The module that the parameters belong to. Its buffers, such as batch norm's
            statistics, are then averaged too, and `ema_model` can copy it.
        state_bits: 32, 16, 8 or 4 bits for each moment. By default, the width of the weights. With
            4, small tensors, and those whose last axis is not a multiple of 32, take 8.
        grad_bits: 8 keeps each large gradient in a byte an element, from the moment that backward
            delivers it. By default a gradient has the dtype of its weights.
        master_weights: Keep 2 more bytes for each 16-bit weight, which then moves as a float32
            weight would.
        seed: Seeds the random rounding of 16-bit weights and of 16- and 8-bit state.
        max_grad_norm: Clip the gradients to this global norm, inside the step. The `.grad`
            tensors are not changed. "auto" clips only a norm that is far above the recent ones.
        nonfinite: What a NaN or an infinity in a gradient does. "propagate" lets it into the
            weights, as torch does. "skip" leaves the step out, and "raise" leaves it out and
            raises `adamite.NonFiniteGradientError`.
        engine: "auto" picks the best implementation for each parameter. "numba", "triton" or
            "torch" insists on one, and raises if that can't step a parameter.

    Examples:
        >>> theta = torch.tensor([5.0], requires_grad=True)
        >>> opt = Adam([theta], lr=0.1)
        >>> for _ in range(3):
        ...     opt.zero_grad()
        ...     theta.square().sum().backward()
        ...     opt.step()
        >>> round(theta.item(), 4)
        4.7002
    """

    _rule = ADAM

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        eps_mode: EpsMode = "paper",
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
        nonfinite: options.Nonfinite = "propagate",
        engine: EngineName = "auto",
    ) -> None:
        self._take(locals())


class AdamW(Adam, torch.optim.AdamW):
    """A drop-in for `torch.optim.AdamW`: each step first multiplies θ by 1 − lr · weight_decay.

    The other arguments are those of `Adam`.

    Args:
        weight_decay: λ, by which the weights shrink. It never enters the gradient.
        decoupled_weight_decay: Always True. It is accepted so that an optimizer can be rebuilt
            from its `defaults`.

    Examples:
        >>> theta = torch.ones(1, requires_grad=True)
        >>> theta.grad = torch.zeros(1)
        >>> AdamW([theta], lr=0.1, weight_decay=0.5).step()
        >>> theta
        tensor([0.9500], requires_grad=True)
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: Literal[True] = True,
        eps_mode: EpsMode = "paper",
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
        nonfinite: options.Nonfinite = "propagate",
        engine: EngineName = "auto",
    ) -> None:
        if not decoupled_weight_decay:
            raise TypeError("AdamW always has decoupled_weight_decay. For an L2 penalty use Adam.")
        self._take(locals())

    def __setstate__(self, state: dict[str, Any]) -> None:
        for group in state.get("param_groups", ()):  # as in torch, even for Adam's checkpoint
            group["decoupled_weight_decay"] = True
        super().__setstate__(state)
