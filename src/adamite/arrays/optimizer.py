"""Adam and AdamW."""

from adamite.arrays.rule_optimizer import Rate, RuleOptimizer
from adamite.arrays.tree import Tree
from adamite.frontend import options
from adamite.frontend.options import NormLimit
from adamite.rules.adam import ADAM, EpsMode


class Adam(RuleOptimizer):
    """Adam on an array, or on nested lists, tuples and dicts of arrays, updated in place.

        m ← β₁ m + (1 − β₁) g          m̂ ← m / (1 − β₁ᵗ)
        v ← β₂ v + (1 − β₂) g²         v̂ ← v / (1 − β₂ᵗ)
        θ ← θ − lr · m̂ / (√v̂ + eps)

    The options are attributes too, and a change to one takes effect at the next step.

    Args:
        params: Writable float16, float32, float64 or complex arrays, in any memory layout.
        lr: A number, or a function of the step's number t, which counts from 1.
        betas: β₁ and β₂, the shares of m and of v that each step keeps.
        eps: ε, which keeps the division finite.
        weight_decay: λ of the L2 penalty: λθ is added to the gradient.
        amsgrad: Divide by the largest uncorrected v so far, as torch does.
        maximize: Climb instead of descending.
        eps_mode: "paper" adds `eps` to √v̂, as PyTorch and Optax do. "keras" adds it to √v, as
            Keras and scikit-learn do.
        eps_root: Added to v̂ under the root, as in Optax. It keeps the step's derivative finite.
        cautious: Move a weight only where its update and its gradient have the same sign.
        cautious_decay: Decay a weight only where its update takes it toward zero too.
        ema_decay: Keep an average of the weights with this decay, such as 0.999, for `ema_weights`.
        ema_bits: 32 keeps that average in float32. By default it has the width of the weights.
        ema_debias: Correct the average for its start. With False it starts from the first weights.
        max_grad_norm: Clip the gradients to this global norm. Your arrays of them are not changed.
            "auto" clips only a norm that is far above the recent ones.
        nonfinite: What a NaN or an infinity in a gradient does. "skip" leaves the step out, and
            "raise" leaves it out and raises `NonFiniteGradientError`. "propagate" lets it into the
            weights, and saves a read of the gradients.
        state_bits: 32, 16, 8 or 4 bits for each moment. By default, the width of the weights.
        seed: Seeds the random rounding of float16 weights and of 16- and 8-bit state.

    Attributes:
        grad_norm (float | None): The global norm of the last gradients before clipping, or None
            if no option needed it.
        skipped_steps (int): How many steps `nonfinite="skip"` has left out.
        nonfinite_names (list[str]): The arrays whose gradients stopped the last step, if any did.

    Examples:
        >>> import numpy as np
        >>> theta = np.array([5.0])
        >>> opt = Adam(theta, lr=0.1)
        >>> for _ in range(3):
        ...     opt.step(2 * theta)
        >>> theta.round(6)
        array([4.700213])
    """

    _rule = ADAM
    _fixed = {**RuleOptimizer._fixed, "decoupled_weight_decay": False}

    def __init__(
        self,
        params: Tree,
        lr: Rate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        eps_mode: EpsMode = "paper",
        eps_root: float = 0.0,
        cautious: bool = False,
        cautious_decay: bool = False,
        ema_decay: float | None = None,
        ema_bits: int | None = None,
        ema_debias: bool = True,
        max_grad_norm: NormLimit = None,
        nonfinite: options.Nonfinite = "raise",
        state_bits: int | None = None,
        seed: int = 0,
    ) -> None:
        self._set_up(params, locals())


class AdamW(Adam):
    """`Adam` with decoupled decay: each step first multiplies θ by 1 − lr · weight_decay.

    The other arguments are those of `Adam`.

    Args:
        weight_decay: λ, by which the weights shrink. It never enters the gradient.

    Examples:
        >>> import numpy as np
        >>> theta = np.ones(1)
        >>> AdamW(theta, lr=0.1, weight_decay=0.5).step(np.zeros(1))
        >>> theta
        array([0.95])
    """

    _fixed = {**RuleOptimizer._fixed, "decoupled_weight_decay": True}

    def __init__(
        self,
        params: Tree,
        lr: Rate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        eps_mode: EpsMode = "paper",
        eps_root: float = 0.0,
        cautious: bool = False,
        cautious_decay: bool = False,
        ema_decay: float | None = None,
        ema_bits: int | None = None,
        ema_debias: bool = True,
        max_grad_norm: NormLimit = None,
        nonfinite: options.Nonfinite = "raise",
        state_bits: int | None = None,
        seed: int = 0,
    ) -> None:
        self._set_up(params, locals())
