"""SparseAdam, with torch's signature."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from adamite.formats.sparse import SPARSE_ADAM
from adamite.frontend import options
from adamite.rules.adam import EpsMode
from adamite.rules.options import Options
from adamite.torch import groups
from adamite.torch.checkpoint.transport import CARRIER
from adamite.torch.groups import EngineName
from adamite.torch.optimizer import DropIn
from adamite.torch.sparse.plan import SparsePlan, check_no_average

# Where torch's class, or this one, differs from Adam's defaults. A distributed checkpoint carries
# the options that torch lacks in a key of its own.
_UNLIKE_ADAM = {"eps_mode": "keras", "decoupled_weight_decay": True, CARRIER: None}
_DEFAULTS = {name: x.default for name, x in groups.declared(SPARSE_ADAM).items()} | _UNLIKE_ADAM


class SparseAdam(DropIn, torch.optim.SparseAdam):
    """A drop-in for `torch.optim.SparseAdam`, which steps only the rows that a gradient names.

        m ← β₁ m + (1 − β₁) g          v ← β₂ v + (1 − β₂) g²
        θ ← (1 − lr · weight_decay) θ − lr · √(1 − β₂ᵗ) / (1 − β₁ᵗ) · m / (√v + eps)

    g is the sum of a row's entries, and t counts the steps of the whole table. Other rows, and
    their moments, stay as they are. Unlike torch's class it takes dense gradients too, which name
    every row, so it can serve a whole model.

    The other arguments are those of `Adam`.

    Args:
        weight_decay: Decoupled, as in `AdamW`, and only of the rows that are stepped.
        state_bits: As in `Adam`, but 4 gives 8-bit state, since blocks need dense gradients.
        eps_mode: "keras" adds `eps` to √v, as torch's SparseAdam does, and "paper" to √v̂.
        **fixed: Adam's remaining options, such as `amsgrad`. Each is accepted only at the one
            value that it has here, so that an optimizer can be rebuilt from its `defaults`.

    Examples:
        >>> table = torch.nn.Embedding.from_pretrained(torch.zeros(3, 1), freeze=False, sparse=True)
        >>> table(torch.tensor([2, 0, 2])).sum().backward()
        >>> SparseAdam(table.parameters(), lr=0.1).step()
        >>> table.weight.detach().flatten()
        tensor([-0.1000,  0.0000, -0.1000])
    """

    _rule = SPARSE_ADAM
    _plan_type = SparsePlan

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        maximize: bool = False,
        *,
        weight_decay: float = 0,
        eps_mode: EpsMode = "keras",
        state_bits: int | None = None,
        master_weights: bool = False,
        seed: int = 0,
        max_grad_norm: options.NormLimit = None,
        nonfinite: options.Nonfinite = "propagate",
        engine: EngineName = "auto",
        **fixed: Any,
    ) -> None:
        arguments = _DEFAULTS | locals()
        del arguments["fixed"]
        for name, value in fixed.items():
            if name not in _DEFAULTS or value != _DEFAULTS[name]:
                raise TypeError(f"SparseAdam does not take {name}={value!r}.")
        self._take(arguments)

    def _extras(self) -> Options:
        return {name: _DEFAULTS[name] for name in super()._extras()}

    def _check_group(self, number: int) -> None:
        check_no_average(self.param_groups)
        super()._check_group(number)

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_no_average(state.get("param_groups", ()))
        super().__setstate__(state)

    def torch_state_dict(self) -> dict[str, Any]:
        """A copy of the state in the plain layout that torch's SparseAdam can load."""
        saved = super().torch_state_dict()
        for group in saved["param_groups"]:
            group.pop(CARRIER, None)
        for entry in saved["state"].values():
            if "step" in entry:  # with a float32 tensor, torch would correct the bias in float32
                entry["step"] = int(entry["step"])
        return saved
