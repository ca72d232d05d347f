"""Looks after an optimizer's average between the passes that step it."""

import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy

from adamite.engines.interrupts import Call, all_at_once, with_signals_held
from adamite.formats.average import COUNT, KEY, TOTAL
from adamite.frontend import state as shared_state
from adamite.frontend.swapping import Swap
from adamite.rules.base import Rule, Settings, has_eval_weights
from adamite.torch import groups, storage
from adamite.torch import state as states
from adamite.torch.average import reading
from adamite.torch.average.buffers import BufferAverages, RunningStatistics, buffers_of
from adamite.torch.average.reading import Reader, ordinary_tensors
from adamite.torch.distributed import shards
from adamite.torch.groups import Group
from adamite.torch.protocol import Optimizer

BUFFER_PREFIX = "buffer_average:"
"""In a checkpoint, one parameter's state has each buffer's average under this and its name."""


def is_buffer_key(key: object) -> bool:
    return str(key).startswith(BUFFER_PREFIX)


def versions(params: Iterable[Tensor]) -> list[int]:
    """List numbers that change when parameters are loaded or edited."""
    return [x._version for x in params if not is_lazy(x) and not x.is_inference()]


def averaged(optimizer: Optimizer) -> Iterator[tuple[Tensor, Group, Mapping[str, Any]]]:
    """Give each parameter of the groups that keep an average, with its group and its state."""
    for group in optimizer.param_groups:
        if group.get("ema_decay") is not None:
            for param in group["params"]:
                entry = optimizer.state.get(param)
                yield param, group, entry if isinstance(entry, dict) else {}


class _Kept(NamedTuple):
    """This is a parameter's average as it was last seen, in case a reset takes it away."""

    param: Tensor
    entry: Mapping[str, Any]
    version: int


class Keeper:
    """This averages what a step's pass does not reach, and keeps the average through resets.

    That pass reaches only the parameters that have gradients. The others' averages are stepped
    here, and so are the buffers'.
    """

    def __init__(self, rule: Rule, swap: Swap) -> None:
        self.rule, self.swap = rule, swap
        self.is_on = False
        """Whether a step has to call the keeper."""
        self.model: Module | None = None
        self.buffers, self.statistics = BufferAverages(), RunningStatistics()
        self.teacher: Any = None
        """The `Teacher`, once `ema_model` has been called."""
        self.changes = 0
        """How many steps and loads there have been."""
        self.had_parameters = False
        """Whether the optimizer was made with a module's parameters, not with plain tensors."""
        self.lent: dict[str, Any] = {}
        """The state of a parameter, while it has the buffers' averages for torch to see."""
        self._kept: dict[int, _Kept] = {}
        self._unaveraged: set[int] = set()
        """The ids of the groups that kept no average in the last step."""
        self._first_versions: list[int] | None = None
        """The model's `versions` when an uncorrected average took its first buffers."""

    def start(self, optimizer: Optimizer, model: Module | None) -> None:
        params = (param for group in optimizer.param_groups for param in group["params"])
        self.had_parameters = any(isinstance(param, torch.nn.Parameter) for param in params)
        self.is_on = groups.any_average(optimizer.param_groups)
        if model is not None:
            self.attach(optimizer, model)

    def attach(self, optimizer: Optimizer, model: Module) -> None:
        if not isinstance(model, Module):
            raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
        while isinstance(model, DistributedDataParallel) or "_orig_mod" in model._modules:
            (model,) = model.children()
        self.model = model
        group = next((group for _, group, _ in averaged(optimizer)), None)
        if group and not group.get("ema_debias", True) and not self.changes:
            with ordinary_tensors():  # the first forward pass will have changed them by the step
                buffers = (x for x in buffers_of(model) if x.is_averaged)
                self.buffers.averages = {x.name: x.copy() for x in buffers}
            self._first_versions = versions(model.parameters())

    def has_started(self, optimizer: Optimizer) -> bool:
        """Whether a step or a load has given it anything to evaluate."""
        self._recover(optimizer)
        if groups.any_average(optimizer.param_groups):
            return any(float(entry.get(COUNT.name, 0)) for *_, entry in averaged(optimizer))
        entries = (x for x in optimizer.state.values() if isinstance(x, dict))
        return any(float(entry.get("step", 0)) for entry in entries)

    def _note(self, optimizer: Optimizer) -> None:
        self._kept = {
            id(param): _Kept(param, _average_in(entry), entry[KEY]._version)
            for param, _, entry in averaged(optimizer)
            if isinstance(entry.get(KEY), Tensor)
        }
        self.is_on |= bool(self._kept)

    def _recover(self, optimizer: Optimizer) -> None:
        """Put back the averages that a reset of the state has removed or replaced with zeros."""
        for key in [*filter(is_buffer_key, self.lent)]:
            del self.lent[key]
        self.lent = {}
        for param, _, entry in averaged(optimizer) if self._kept else ():
            kept, now = self._kept.get(id(param)), entry.get(KEY)
            if kept is None or (now is kept.entry[KEY] and now._version == kept.version):
                continue
            if isinstance(now, Tensor) and (now.is_meta or shards.local(now).any()):
                continue  # it has been moved, or edited on purpose
            if now is kept.entry[KEY]:
                if shards.local(param).any():
                    self._restart(optimizer, param)
            elif kept.entry[KEY].shape[: param.dim()] == param.shape:
                optimizer.state.setdefault(param, {}).update(kept.entry)

    def _restart(self, optimizer: Optimizer, param: Tensor) -> None:
        warnings.warn(
            "The average of the weights has been set to zero, so it starts again. A reset of the "
            f"moments in place must leave {', '.join(shared_state.AVERAGE_KEYS)} alone.",
            stacklevel=1,
        )
        del self._kept[id(param)]
        for key in shared_state.AVERAGE_KEYS:
            optimizer.state[param].pop(key, None)

    def begin(
        self, optimizer: Optimizer, wanted: Callable[[Tensor], bool], always: bool = False
    ) -> None:
        """Start the `wanted` parameters' averages, unless a step could start them just as well.

        With `always`, they are started even if no parameter has an average yet.
        """
        if late := self.late(optimizer, wanted, always):
            for start in late.values():
                start()
            self._note(optimizer)

    def late(
        self, optimizer: Optimizer, wanted: Callable[[Tensor], bool], always: bool = False
    ) -> dict[Tensor, Callable[[], None]]:
        """Give the calls that `begin` would make now, by parameter.

        A parameter that has had no step stands for its own average, over all the steps that the
        others have had.
        """
        self._recover(optimizer)
        model, first = self.model, self._first_versions
        if model is not None and first is not None and first != versions(model.parameters()):
            self.buffers.averages, self._first_versions = {}, None  # the model has been loaded
        every = [*averaged(optimizer)]
        new = [(p, group) for p, group, x in every if KEY not in x and wanted(p) and not is_lazy(p)]
        older = {id(group): entry for _, group, entry in every if COUNT.name in entry}
        if not new or not (older or always):
            return {}
        steps = max((float(entry[COUNT.name]) for entry in older.values()), default=0.0)
        calls: dict[Tensor, Callable[[], None]] = {}
        for param, group in new:
            sibling, decay = older.get(id(group)), float(group["ema_decay"])
            total = float(sibling[TOTAL.name]) if sibling else 1 - decay**steps
            past = (0.0, 0.0) if id(group) in self._unaveraged else (total, steps)
            calls[param] = partial(self._start_average, optimizer, param, group, *past)
        return calls

    def _start_average(
        self, optimizer: Optimizer, param: Tensor, group: Group, total: float, steps: float
    ) -> None:
        group = groups.completed(group, optimizer)
        try:
            form = storage.format_of(self.rule, param, None, group)
        except TypeError:  # a step will refuse it by name
            return
        device = states.home_of_scalars(param, group)
        entry = states.started(param, form, device, only=shared_state.AVERAGE_KEYS)
        entry[TOTAL.name].clamp_(min=total)  # an uncorrected average's is 1 from the start
        entry[COUNT.name].fill_(steps)
        optimizer.state.setdefault(param, {}).update(entry)

    def _settings(self, optimizer: Optimizer, group: Group) -> Settings:
        return groups.settings(self.rule, groups.completed(group, optimizer))

    def readers(
        self, optimizer: Optimizer, wanted: Collection[int] | None = None
    ) -> dict[Tensor, Reader]:
        """Give a reader for each parameter that has something to evaluate, or for those by id."""
        readers, param_groups, settings = {}, optimizer.param_groups, {}
        for param, where in groups.places(param_groups):
            if param.is_meta or (wanted is not None and id(param) not in wanted):
                continue
            group, entry = param_groups[where.group], optimizer.state.get(param, {})
            if group.get("ema_decay") is None:
                entry = {k: x for k, x in entry.items() if k not in shared_state.AVERAGE_KEYS}
            own = has_eval_weights(self.rule) and shared_state.is_started(self.rule, entry)
            if KEY not in entry and not own:
                continue
            if where.group not in settings:
                settings[where.group] = self._settings(optimizer, group)
            try:
                readers[param] = Reader(
                    self.rule, settings[where.group], param, entry, optimizer.engine
                )
            except ValueError as error:
                name = groups.name_of(param_groups, where)
                raise RuntimeError(
                    f"The state of {name} does not fit: {error}. Nothing was changed."
                ) from None
        return readers

    def take_in(self, optimizer: Optimizer) -> dict[Tensor, Reader]:
        """Bring every average up to date with the weights, and give the readers."""
        self._recover(optimizer)
        readers = self.readers(optimizer)

        def take() -> None:
            with ordinary_tensors():
                for reader in readers.values():
                    if KEY in reader.entry:
                        reader.take_in()
            self._note(optimizer)

        if readers:
            with_signals_held(take)
        return readers

    def step(
        self,
        optimizer: Optimizer,
        update: Callable[[], None],
        stepped: Collection[Tensor],
        skip: Tensor | None,
    ) -> None:
        """Call the step's `update`, and do the rest of the average's step: both, or neither."""
        every = [*averaged(optimizer)]
        idle = {id(p) for p, _, x in every if p.grad is None and KEY in x and p not in stepped}
        resting = self.readers(optimizer, idle) if idle else {}
        buffers = [x for x in buffers_of(self.model) if x.is_averaged] if every else []
        self.changes += 1  # first, so that an interrupt can't leave a teacher behind

        def whole() -> None:
            update()
            with ordinary_tensors():
                for reader in resting.values():
                    reader.rest(skip)
                # The share that the step has given to the weights is the buffers' too.
                for _, group, entry in averaged(optimizer) if buffers else ():
                    if KEY in entry:
                        seed = self._settings(optimizer, group).seed
                        self.buffers.step(buffers, reading.scalars_of(entry, skip), seed, skip)
                        break

        if resting or buffers:
            with_signals_held(whole)
        else:
            update()
        self._note(optimizer)
        self._first_versions = None
        self._unaveraged = {id(x) for x in optimizer.param_groups if x.get("ema_decay") is None}
        self.is_on = bool(every) or has_eval_weights(self.rule)
        if not every:
            self.buffers.averages = {}
        elif self.model is None:
            self.statistics.step([param for param, *_ in every])

    def loading(self, state: Mapping[Any, Any]) -> list[Call]:
        """Take the buffers' averages out of a loaded state, and give the calls that adopt them."""
        keys = set[Any]().union(*(x for x in state.values() if isinstance(x, dict)))
        if not self._kept and KEY not in keys and not any(map(is_buffer_key, keys)):
            return []
        entries = {id(key): (key, x) for key, x in state.items() if isinstance(x, dict)}
        averages = {
            key.removeprefix(BUFFER_PREFIX): value
            for _, entry in entries.values()
            for key in [*filter(is_buffer_key, entry)]
            if isinstance(value := entry.pop(key), Tensor)
        }
        kept = {
            n: _Kept(param, _average_in(entry), entry[KEY]._version)
            for n, (param, entry) in entries.items()
            if isinstance(entry.get(KEY), Tensor)
        }
        if not kept and not self._kept:  # as when a wrapper loads the new optimizer's own state
            return []
        new = {"_kept": kept, "_first_versions": None, "changes": self.changes + 1, "is_on": True}
        return [(vars(self).update, new), (setattr, self.buffers, "averages", averages)]

    def pickled(self, optimizer: Optimizer) -> dict[str, Any]:
        """Give what a pickle of the optimizer needs beside its state."""
        self._recover(optimizer)
        return {} if self.model is None else {"_ema": (self.model, self.buffers.averages)}

    def unpickle(self, pickled: dict[str, Any]) -> None:
        """Take out of a pickle's attributes what `pickled` put there."""
        all_at_once(self.loading(pickled.get("state", {})))
        self.model, self.buffers.averages = pickled.pop("_ema", (None, {}))


def _average_in(entry: Mapping[str, Any]) -> dict[str, Any]:
    return {key: entry[key] for key in shared_state.AVERAGE_KEYS if key in entry}
