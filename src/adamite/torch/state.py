"""The state of a torch parameter: making it, checking it, copying it and changing its format."""

import ctypes
import functools
import numbers
import sys
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from itertools import product, repeat
from typing import Any, TypeAlias

import torch
from torch import Tensor

from adamite import formats
from adamite.engines import eager, memory
from adamite.engines.tensor_kinds import all_plain
from adamite.formats import Format
from adamite.frontend import state as shared_state
from adamite.rules.base import Rule, Scalar
from adamite.torch import alike
from adamite.torch.compat import internals
from adamite.torch.distributed import shards
from adamite.torch.groups import Group, real_name

State: TypeAlias = dict[str, Any]
Columns: TypeAlias = Mapping[str, Sequence[Any]]
"""The state of a cohort of parameters. Under each key it has a value for each of them."""

CPU = torch.device("cpu")
_ORDINARY = (Tensor, torch.nn.Parameter)
_NARROWER = {torch.float64: torch.float32, torch.complex128: torch.complex64}
_HUGE_PAGE = 2 << 20
_MADV_HUGEPAGE = 14  # on every Linux, though the `mmap` module of some Pythons lacks it


def order_of(param: Tensor) -> tuple[int, ...]:
    """List the axes of the local real view, from outermost to innermost."""
    order = memory.memory_order(shards.local(param).stride())
    return (*order, len(order)) if param.is_complex() else order


def real_shard(tensor: Tensor) -> Tensor:
    return eager.as_real(shards.local(tensor).detach())


@functools.lru_cache(256)
def _dtypes(weights: torch.dtype, form: Format) -> Mapping[str, torch.dtype]:
    """State as wide as a complex parameter is complex, as in torch. Other state is real."""
    return {k: weights if x == form.weights else getattr(torch, x) for k, x in form.arrays.items()}


def _empty(param: Tensor, dtype: torch.dtype, per_block: bool, count: int = 1) -> list[Tensor]:
    """Make an array of state for each of `count` parameters that look like `param`."""
    like = param.detach()
    if per_block:
        first = shards.per_block(like, dtype)
    else:
        first = torch.empty_like(like if dtype.is_complex else eager.as_real(like), dtype=dtype)
    tensors = [first, *map(torch.empty_like, repeat(first, count - 1))]
    for tensor in tensors if first.nbytes >= _HUGE_PAGE else ():
        _ask_for_huge_pages(shards.local(tensor))
    return tensors


def _ask_for_huge_pages(tensor: Tensor) -> None:
    """A step streams through the state, so with small pages it misses the TLB every 4 KiB."""
    if sys.platform == "linux" and tensor.is_cpu and internals.is_addressable(tensor):
        start = -(-tensor.data_ptr() // _HUGE_PAGE) * _HUGE_PAGE
        length = (tensor.data_ptr() + tensor.nbytes - start) // _HUGE_PAGE * _HUGE_PAGE
        if length > 0:
            advise = ctypes.CDLL(None).madvise
            advise(ctypes.c_void_p(start), ctypes.c_size_t(length), _MADV_HUGEPAGE)


class _HostScalar(Tensor):
    """A float64 that stays on the CPU when it is sent to a device that has no float64.

    Lightning, and many a script, send every tensor of `optimizer.state` to the model's device.
    """

    __torch_function__ = torch.nn.Parameter.__torch_function__

    def to(self, *args: Any, **kwargs: Any) -> Tensor:
        target = torch.empty(0, dtype=torch.bool, device=CPU).to(*args, **kwargs)
        stays = target.dtype == torch.bool and not eager.has_float64(target.device)
        return self if stays else super().to(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return scalar(self.item(), CPU)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(Tensor).__reduce_ex__(protocol)  # so that no file names this class


@functools.cache
def _accelerator_lacks_float64() -> bool:
    device = torch.accelerator.current_accelerator(check_available=True)
    return device is not None and not eager.has_float64(device)


def scalar(value: Any, device: torch.device) -> Tensor:
    """Give a scalar of the state as a float64, in which t is exact to 2⁵³ and not only to 2²⁴."""
    if is_shared_count(value):
        return value  # type: ignore[no-any-return]
    if not isinstance(value, Tensor):  # it is filled on the device, with no wait
        tensor = torch.scalar_tensor(float(value), dtype=torch.float64, device=device)
    elif value.dtype == torch.float64 and value.dim() == 0 and value.device == device:
        tensor = value
    else:
        tensor = moved(value.detach(), device).double().reshape(())
    return _kept_on_host(tensor) if _accelerator_lacks_float64() else tensor


def _kept_on_host(tensor: Tensor) -> Tensor:
    return tensor.as_subclass(_HostScalar) if type(tensor) is Tensor and tensor.is_cpu else tensor


def as_numbers(column: Sequence[Any]) -> list[float]:
    """Read one of a cohort's scalars. Those on the meta device have no values, and give none."""
    if isinstance(column[0], Tensor) and column[0].is_meta:
        return []
    return [*map(float, internals.local_tensors(column))]


def as_tensors(values: Sequence[float], dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    """Make a 0-d tensor of each number, with memory of its own."""
    unbind: Any = torch.unbind_copy  # whose stub says that it returns nothing
    return [*unbind(torch.tensor(values, dtype=dtype, device=device))]


def home_of_scalars(param: Tensor, group: Group) -> torch.device:
    """Say where to put scalars outside a step. A CUDA graph captured next could not move them."""
    return eager.float64_device(param.device) if group["capturable"] else CPU


def moved(tensor: Tensor, device: torch.device) -> Tensor:
    """Give a tensor on a device, in its own dtype unless the device lacks that.

    Any cast comes before the move or after it. A copy from Apple's GPU straight into a float64
    writes nothing in some versions of torch.
    """
    if tensor.device == device:
        return tensor
    if tensor.dtype in _NARROWER and not eager.has_float64(device):
        tensor = tensor.to(_NARROWER[tensor.dtype])
    return tensor.to(device)


def is_shared_count(value: Any) -> bool:
    """Whether this is a t that other processes hold too, as in Hogwild, so it can't be replaced."""
    return isinstance(value, Tensor) and all_plain([value]) and value.is_cpu and value.is_shared()


class _Inspector:
    """This is the `adamite.frontend.state.Inspector` of one torch parameter."""

    def __init__(self, param: Tensor) -> None:
        self._param = param

    def is_number(self, value: Any) -> bool:
        if isinstance(value, Tensor):
            return value.numel() == 1
        return isinstance(value, numbers.Real)

    def dtype(self, key: str, value: Any, per_block: bool) -> str:
        param = shards.per_block(self._param, torch.bool) if per_block else self._param
        if not isinstance(value, Tensor) or value.layout != torch.strided:
            raise ValueError(f"{key} is not a dense tensor")
        split = param.is_complex() and not value.is_complex()
        shape = (*param.shape, 2) if split else tuple(param.shape)
        if value.shape != shape:
            raise ValueError(f"{key} has shape {tuple(value.shape)}, where {shape} is needed")
        if shards.placement(value) != shards.placement(param) or (
            shards.local(value).shape[: param.dim()] != shards.local(param).shape
        ):
            raise ValueError(f"{key} is not sharded as the parameter is")
        needlessly_complex = value.is_complex() and not param.is_complex()
        return str(value.dtype) if needlessly_complex else real_name(value.dtype)


def check(rule: Rule, param: Tensor, state: Mapping[str, Any]) -> list[Scalar]:
    """Raise ValueError unless `state` is whole and fits, and list its scalars."""
    return shared_state.check_layout(rule, state, _Inspector(param))


def started(
    param: Tensor, form: Format, scalar_device: torch.device, only: Collection[str] = ()
) -> State:
    """Make a parameter's zero moments and step count, or `only` the state with some keys."""
    if torch.is_inference_mode_enabled():  # what it made could be updated in that mode alone
        with torch.inference_mode(False):
            return started(param, form, scalar_device, only)
    state, own, on_host = {}, param.dtype, _accelerator_lacks_float64()
    for key, x in form.scalars.items():
        number = torch.scalar_tensor(x.start, dtype=torch.float64, device=scalar_device)
        state[key] = _kept_on_host(number) if on_host else number
    # Most parameters are small, and one call then does what `_empty` does in several.
    is_small = type(param) in _ORDINARY and param.nbytes < _HUGE_PAGE // 2  # state may be wider
    for key, dtype in _dtypes(own, form).items():
        if only and key not in only:
            continue
        if not is_small or key in form.per_block or (own.is_complex and dtype is not own):
            state[key] = _empty(param, dtype, key in form.per_block)[0].zero_()
        elif dtype is own:  # an argument costs torch a tenth of the call
            state[key] = torch.zeros_like(param)
        else:
            state[key] = torch.zeros_like(param, dtype=dtype)
    return {key: state[key] for key in only} if only else state


@torch.inference_mode(False)  # or the state could be updated in that mode alone
def conformed(
    param: Tensor, state: Mapping[str, Any], form: Format, group: Group, scalar_device: torch.device
) -> State:
    """Give our part of `state` in the format `form`, started if need be. `state` is left as it is.

    Tensors that already fit are passed on.
    """
    if not shared_state.is_started(form.rule, state) and form.arrays.keys().isdisjoint(state):
        return started(param, form, scalar_device)
    check(form.rule, param, state)
    converted = _to_convert(param, state, form)
    kept = {
        key: x
        for key, dtype in _dtypes(param.dtype, form).items()
        if (x := state.get(key)) is not None
        and key not in converted
        and (x.dtype, x.device) == (dtype, param.device)
        and (key not in form.per_block or x.is_contiguous())
    }
    new = _remade(param, {key: [x] for key, x in state.items()}, form, group, kept)
    scalars = {key: scalar(new[key][0], scalar_device) for key in form.scalars}
    return scalars | {key: kept[key] if key in kept else new[key][0] for key in form.arrays}


@torch.inference_mode(False)
def copies(
    param: Tensor, old: Columns, form: Format, group: Group, scalar_device: torch.device
) -> dict[str, Sequence[Tensor]]:
    """Copy our part of the checked state of a cohort that looks like `param`, into a format."""
    new = _remade(param, old, form, group)
    for key in form.scalars:
        if not (values := as_numbers(new[key])):
            new[key] = [scalar(x.clone(), scalar_device) for x in new[key]]
            continue
        tensors = as_tensors(values, torch.float64, scalar_device)
        new[key] = [*map(_kept_on_host, tensors)] if _accelerator_lacks_float64() else tensors
    return new


def _to_convert(param: Tensor, state: Mapping[str, Any], form: Format) -> Collection[str]:
    """Give the keys of the rule's arrays in `form`, if a state has them in another encoding."""
    slots, dtypes = shared_state.arrays_of(form.state_codecs), _dtypes(param.dtype, form)
    fits = all(key in state and state[key].dtype == dtypes[key] for key in slots)
    return () if fits or not shared_state.is_started(form.rule, state) else slots


@torch.no_grad()
def _remade(
    param: Tensor, old: Columns, form: Format, group: Group, kept: Collection[str] = ()
) -> dict[str, Sequence[Any]]:
    """Give a cohort's scalars as they are, and new tensors for all its arrays but those `kept`."""
    count = len(next(iter(old.values())))
    converted = _to_convert(param, {key: column[0] for key, column in old.items()}, form)
    new = {key: old.get(key, [x.start] * count) for key, x in form.scalars.items()}
    for key, dtype in _dtypes(param.dtype, form).items():
        if key in kept:
            continue
        make = functools.partial(_empty, param, dtype, key in form.per_block)
        if key in converted:
            new[key] = make(count)
        elif key not in old:
            new[key] = [tensor.zero_() for tensor in make(count)]
        elif count > 1 and _can_clone(old[key][0], make(1)[0]):
            new[key] = [*map(Tensor.clone, old[key])]
        else:
            _copy(tensors := make(count), old[key])
            new[key] = tensors
    if converted:
        new |= _convert(param, old, {key: new[key] for key in converted}, form, group)
    return new


def _can_clone(source: Tensor, target: Tensor) -> bool:
    return alike.look(source) == alike.look(target) and target.nbytes < _HUGE_PAGE


def _copy(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copy one of a cohort's arrays."""
    target, source = targets[0], sources[0]
    is_direct = all_plain([target, source]) and target.is_complex() == source.is_complex()
    is_direct = is_direct and target.device == source.device
    for target, source in zip(targets, sources, strict=True):
        if is_direct:
            target.copy_(source)
        else:
            real_shard(target).copy_(moved(real_shard(source), shards.local(target).device))


def _convert(
    param: Tensor, old: Columns, new: Columns, form: Format, group: Group
) -> dict[str, list[float]]:
    """Encode a cohort's slots afresh in the arrays `new`, and give the new codecs' scalars."""
    settings = form.rule.settings({**group, "lr": 0.0})
    stored = formats.scalars_of(form.rule, shared_state.stored_codecs(form.rule, old))
    numbers = [*zip(*(map(float, old[scalar.name]) for scalar in stored), strict=True)]
    scalars: dict[str, list[float]] = defaultdict(lambda: [0.0] * len(numbers))
    for cohort in alike.cohorts(range(len(numbers)), numbers):
        first = {key: column[cohort[0]] for key, column in old.items()}
        conversion = shared_state.Conversion(form, first, settings)
        if conversion.whole and shards.is_sharded(param):
            raise ValueError(
                "this format has a total over the tensor, so shards can't be converted"
            )
        for stack in [[n] for n in cohort] if conversion.whole else alike.stacks(cohort, param):
            sources = {key: [shards.local(old[key][n]) for n in stack] for key in conversion.reads}
            targets = {key: [shards.local(column[n]) for n in stack] for key, column in new.items()}
            _convert_stack(param, sources, targets, form, conversion)
            for (name, value), n in product(conversion.new_scalars.items(), stack):
                scalars[name][n] = value
    return scalars


def _convert_stack(
    param: Tensor, old: Columns, new: Columns, form: Format, conversion: shared_state.Conversion
) -> None:
    weights, count = shards.local(param), len(next(iter(new.values())))
    size, order = eager.as_real(weights).numel() or 1, alike.stacked_order(order_of(param), count)
    results = {key: alike.stacked(column) for key, column in new.items()}
    tensors = {"weights": weights if count == 1 else weights.expand(count, *weights.shape)}
    tensors |= {f"new {key}": x for key, x in results.items()}
    tensors |= {key: moved(alike.stacked(column), param.device) for key, column in old.items()}
    limit = sys.maxsize if conversion.whole else None
    for index, piece in eager.pieces(tensors, order, True, conversion.blocked, limit):
        assert index is not None
        stored = {key: eager.widen(piece[key], form.compute) for key in old}
        if count > 1:  # so that each parameter gets the noise that it would alone
            index = index % size
        for key, value in conversion(eager.OPS, stored, index).items():
            piece[f"new {key}"].copy_(value)
    for key, result in results.items() if count > 1 else ():
        _copy(new[key], result.unbind())
