"""Schedule-free AdamW, with the signature and the two modes of the schedulefree package's."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from adamite.engines.interrupts import with_signals_held
from adamite.frontend import state as shared_state
from adamite.rules import schedule_free
from adamite.rules.base import as_floats
from adamite.torch import groups
from adamite.torch import state as states
from adamite.torch.average.reading import Reader, ordinary_tensors
from adamite.torch.compat import callers, fsdp, internals
from adamite.torch.distributed import shards
from adamite.torch.protocol import Optimizer
from adamite.torch.recipes.batch_norm import StaleStatistics
from adamite.torch.rule_optimizer import RuleOptimizer

MODE = "train_mode"
_TRAINED = "train_weights"
"""In eval mode a parameter's state keeps y under this key, so that it comes back to the bit."""


class AdamWScheduleFree(RuleOptimizer):
    """A drop-in for schedulefree's class of this name: AdamW that needs no falling rate.

    It trains one set of weights and evaluates another. Call `train()` before training, and `eval()`
    before evaluating or saving the model. It starts in eval mode.

    Args:
        params: Parameters or groups, as for any of torch's optimizers.
        lr: The learning rate α, as a number or a tensor.
        betas: β₁ places the trained weights between the average and the latest. β₂ is Adam's.
        eps: ε, which keeps the division finite.
        weight_decay: λ, by which the weights shrink.
        warmup_steps: The rate rises in a straight line over so many steps.
        r: Step t counts in the average in proportion to t to this power.
        weight_lr_power: It also counts in proportion to the highest rate so far, to this power.
        foreach: Accepted so that scripts need no change. It has no effect: see `engine`.
        **options: Further options, as for `RuleOptimizer`, apart from `ema_decay`.

    Examples:
        >>> theta = torch.tensor([5.0], requires_grad=True)
        >>> opt, theta.grad = AdamWScheduleFree([theta], lr=0.1), torch.ones(1)
        >>> opt.train()
        >>> for _ in range(3):
        ...     opt.step()
        >>> opt.eval()
        >>> round(theta.item(), 4)  # the mean of 4.9, 4.8 and 4.7
        4.8
    """

    _rule = schedule_free.AdamWScheduleFree()

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 0.0025,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        warmup_steps: int = 0,
        r: float = 0.0,
        weight_lr_power: float = 2.0,
        foreach: bool | None = True,
        **options: Any,
    ) -> None:
        given: dict[str, Any] = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        given |= {"warmup_steps": warmup_steps, "r": r, "weight_lr_power": weight_lr_power}
        self._take_options(params, **given | options)

    def _start(self) -> None:
        super()._start()
        self._statistics = StaleStatistics()
        self._stepper.check_mode = _check_training

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):
            param_group[MODE] = bool(self.param_groups) and self._is_training()
        super().add_param_group(param_group)

    def _check_group(self, number: int) -> None:
        if groups.any_average([self.param_groups[number]]):
            raise ValueError("Schedule-free AdamW evaluates an average already. Drop ema_decay.")
        super()._check_group(number)

    def _is_training(self) -> bool:
        return bool(self.param_groups[0].get(MODE))

    def train(self) -> None:
        """Put the trained weights back into the parameters. In train mode it does nothing.

        Those that still are what `eval()` made them come back exactly. Others, as after a load, are
        worked out from their present values.
        """
        self._switch(True, self._to_trained)

    def eval(self) -> None:
        """Put the averaged weights into the parameters. In eval mode it does nothing."""
        self._switch(False, self._to_averaged)

    def ema_weights(self) -> AbstractContextManager[None]:
        """Hold the averaged weights inside a `with` block. It is for train mode."""
        if not self._is_training():
            raise RuntimeError("In eval mode the parameters hold the average already.")
        return super().ema_weights()

    def _switch(self, training: bool, change: Callable[[Reader, float], None]) -> None:
        def switch() -> None:
            for reader, beta1 in readers:
                change(reader, beta1)
            changed = [reader.param for reader, _ in readers]
            internals.increment_versions([*changed, *internals.local_tensors(changed)])
            torch.clear_autocast_cache()
            for group in self.param_groups:
                group[MODE] = training
            params = [param for param, _ in groups.places(self.param_groups)]
            self._statistics.train(params) if training else self._statistics.eval()

        with self._lock, ordinary_tensors():
            if training != self._is_training():
                self._stepper.swap.forbid("change the mode")
                fsdp.reshard_all()
                readers = [*self._readers()]
                with_signals_held(switch)

    def _readers(self) -> Iterator[tuple[Reader, float]]:
        """Give a reader and β₁ for each parameter that has been stepped, once."""
        for param, where in dict(groups.places(self.param_groups)).items():
            if shared_state.is_started(self._rule, entry := self.state.get(param, {})):
                s = as_floats(groups.settings(self._rule, self.param_groups[where.group]))
                if entry["weight_sum"] > 0:
                    yield Reader(self._rule, s, param, entry, self.engine), s.beta1

    def _to_averaged(self, reader: Reader, beta1: float) -> None:
        averaged = reader.evaluated()
        self.state[reader.param][_TRAINED] = reader.param.detach().clone()
        states.real_shard(reader.param).copy_(averaged)

    def _to_trained(self, reader: Reader, beta1: float) -> None:
        weights, entry = states.real_shard(reader.param), self.state[reader.param]
        averaged, z = weights.clone(), states.moved(states.real_shard(entry["z"]), weights.device)
        trained = (beta1 * averaged.to(z.dtype) + (1 - beta1) * z).to(weights.dtype)
        kept = entry.pop(_TRAINED, None)
        if kept is not None and shards.local(kept).shape == shards.local(reader.param).shape:
            weights.copy_(states.real_shard(kept))
            trained = weights.where(reader.evaluated().to(weights.dtype) == averaged, trained)
        weights.copy_(trained)


def _check_training(optimizer: Optimizer) -> None:
    if not optimizer.param_groups[0].get(MODE) and not callers.is_state_request():
        raise RuntimeError(
            "Can't step in eval mode, where the parameters hold their average. Call "
            "optimizer.train() first. Nothing was changed."
        )
