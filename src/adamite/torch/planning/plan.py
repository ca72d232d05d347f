"""A plan: what an optimizer keeps from step to step so that the next one is quick.

It keeps no tensor alive, and trusts no address from an earlier step. Its binding is taken out
while it is being checked or changed, and put back only when whole, so an exception at any moment
leaves either a right binding or none.
"""

from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from typing import Any, ClassVar, NoReturn

from torch import Tensor

from adamite.engines import interrupts
from adamite.rules import Rule
from adamite.torch.compat import internals
from adamite.torch.distributed import shards
from adamite.torch.distributed.totals import Exchange
from adamite.torch.groups import Group, Place
from adamite.torch.planning import examine
from adamite.torch.planning.binding import Active, Binding
from adamite.torch.planning.engine_selection import Preference
from adamite.torch.planning.group_settings import GroupSettings
from adamite.torch.planning.revision import Revision, refuse
from adamite.torch.planning.rows import Outline, Rows
from adamite.torch.protocol import Optimizer

_gradient = attrgetter("grad")


def _gather(
    binding: Binding | None, params: Sequence[Tensor], state: Mapping[Tensor, Any]
) -> tuple[Active, Sequence[Tensor], Sequence[Any], bool]:
    """Which parameters are active, those and their gradients, and whether the binding holds.

    It comes before anything can fail, since it may take collectives and ranks differ after it.
    """
    plain = binding is not None and not binding.sharded
    gradients = tuple(map(_gradient, params)) if plain else internals.gradients(params)
    last = None if binding is None else binding.active
    # Where all were active there is no need to look first: the check notices a missing gradient.
    hopeful = last is not None and last.pick is tuple and len(last.places) == len(params)
    if binding and hopeful and binding.holds(params, gradients, state):
        return binding.active, params, gradients, True
    active = Active.among(gradients, last)
    params, gradients = active.pick(params), active.pick(gradients)
    binding = binding if active is last else None
    if binding and not hopeful and binding.holds(params, gradients, state):
        return active, params, gradients, True
    local = shards.local_gradients(params, gradients)
    holds = binding is not None and local is not gradients and binding.holds(params, local, state)
    return active, params, local, holds


class Plan:
    """A step calls `bind`, perhaps `sums_of_squares`, then `update`, and `release`.

    `places` says where the parameters that `bind` is given stand in the groups. A plan for a few
    parameters can be given `settings` that read only their groups.
    """

    kinds: ClassVar[examine.GradientKinds] = examine.DENSE
    """The gradients that it takes."""

    def __init__(
        self,
        rule: Rule,
        places: Callable[[Sequence[Group]], Sequence[Place]],
        settings: GroupSettings | None = None,
    ) -> None:
        self._rule, self._places = rule, places
        self._settings = settings or GroupSettings(rule)
        self._rows: Rows | None = None
        self.binding: Binding | None = None
        self._revision: Revision | None = None
        self._meshes: list[Any] | None = None
        self.exchange: Exchange | None = None
        self.is_guarded = False

    def bind(self, optimizer: Optimizer, params: Sequence[Tensor], sizes: list[int]) -> None:
        """Take this step's tensors and settings. Whatever can refuse the step does so here.

        `sizes` says how many of the parameters are in each group.
        """
        binding, self.binding, self._revision = self.binding, None, None
        every = params
        active, params, gradients, holds = _gather(binding, params, optimizer.state)

        reading, rows = self._settings.read(optimizer), self._rows
        self.is_guarded = guarded = (
            optimizer.max_grad_norm is not None or optimizer.nonfinite != "propagate"
        )
        preference = optimizer.engine, guarded
        if rows is None or rows.outline != (preference, sizes, reading.structures):
            outline = Outline(Preference(*preference), sizes, reading.structures)
            places = self._places(optimizer.param_groups)
            rows = Rows(self._rule, outline, places, self._settings.only, self.kinds, rows)
            self._rows, holds = rows, False
        if binding is None or not holds:
            self._meshes = None
            self._revision = Revision(optimizer, rows, active, params, gradients, reading.table)
            binding = self._revision.bind(binding)
            self.exchange = Exchange.of(self._rule, optimizer.param_groups, every, rows.places)
        binding.schedule.configure(reading.table)
        self.binding = binding

    def refuse(self, optimizer: Optimizer, member: int, cause: object) -> NoReturn:
        """Stop a step that has been bound, by the name of one of its schedule's members."""
        assert self.binding is not None
        assert self._rows is not None
        refuse(optimizer.param_groups, self._rows.places[self.binding.active.places[member]], cause)

    def report_failure(self, optimizer: Optimizer, params: Sequence[Tensor]) -> None:
        """Stand in for `update` where `bind` has failed, since other ranks may wait for totals."""
        param_groups = optimizer.param_groups
        if exchange := Exchange.of(self._rule, param_groups, params, self._places(param_groups)):
            exchange.report_failure()

    def meshes(self, params: Sequence[Tensor]) -> list[Any]:
        """Those of all the parameters, with gradients or not."""
        if self._meshes is None:
            self._meshes = shards.meshes_of(params)
        return self._meshes

    def sums_of_squares(self) -> dict[Any, Any]:
        """Of this rank's gradients, by `ShardLayout`: numbers, or tensors on an accelerator."""
        assert self.binding is not None
        parts: dict[Any, Any] = {}
        device = None
        for key, part in self.binding.schedule.sums_of_squares():
            if isinstance(part, Tensor):
                device = device or part.device
                part = part.to(device)
            parts[key.shards] = parts.get(key.shards, 0.0) + part
        return parts

    def commit(self, optimizer: Optimizer) -> None:
        """Put the state that was started or converted into the optimizer's, and take no step."""
        if self._revision is not None:
            interrupts.all_at_once(self._revision.commit_calls(optimizer.state))

    def update(self, optimizer: Optimizer, clip: Any = 1.0, skip: Tensor | None = None) -> None:
        """Commit the new state and take the step: both, or if it is interrupted early, neither."""
        binding = self.binding
        assert binding is not None
        if exchange := self.exchange:
            skip = exchange.reduce(binding.schedule, binding.active.places, clip, skip)
        # So that autograd refuses a graph that was built on the old weights.
        internals.increment_versions(binding.params)
        if binding.sharded:  # a shard counts apart from its DTensor
            internals.increment_versions(internals.local_tensors(binding.params))
        commit = () if self._revision is None else self._revision.commit_calls(optimizer.state)
        binding.schedule.update(clip, skip, commit, exchange is not None)

    def release(self) -> None:
        """Let go of the step's tensors."""
        self._revision = None
        if self.binding is not None:
            self.binding.release()
