"""The tensor that stands in `.grad` for an 8-bit gradient, so that other code can use it."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from operator import methodcaller
from typing import Any, NoReturn

import torch
from torch import Tensor

from adamite.torch.compat import dispatch, internals
from adamite.torch.gradients.adding import Adder, Bytes

_View = Callable[[Tensor], Tensor]


def _refuse(what: str) -> NoReturn:
    raise RuntimeError(
        f"With grad_bits=8 a gradient has no memory of floats, which {what} needs. Give it a copy, "
        "made with clone(), and put any result back with copy_(). Or leave out grad_bits."
    )


class ByteGradient(Tensor):
    """It has the shape and dtype of the gradient that it stands for, and takes any operation.

    An operation reads a decoded copy, and whatever it writes there is encoded again. A view is a
    tensor of this class too, which knows how to take itself from such a copy.
    """

    __torch_function__ = torch.nn.Parameter.__torch_function__

    stored: Bytes
    _adder: Adder
    _whole_dtype: torch.dtype
    _views: tuple[_View, ...]

    @classmethod
    def of(cls, gradient: Tensor, adder: Adder) -> "ByteGradient":
        """Encode a dense gradient."""
        stored = adder.encoded(gradient)
        new = dispatch.wrapper(cls, stored.codes, gradient.dtype)
        new.stored, new._adder, new._whole_dtype, new._views = stored, adder, gradient.dtype, ()
        return new

    @property
    def is_whole(self) -> bool:
        return not self._views

    def _alias(self, like: Tensor, *views: _View) -> "ByteGradient":
        with torch.inference_mode(self.is_inference()):  # a view shares its base's version
            new = dispatch.wrapper(ByteGradient, like, like.dtype)
        new.stored, new._adder, new._whole_dtype = self.stored, self._adder, self._whole_dtype
        new._views = *self._views, *views
        return new

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, _: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        return _run(op, args, kwargs or {})

    def _without_decoding(self, name: str, *others: Any) -> "Tensor | None":
        """Do what autograd, clipping and `zero_grad` ask for. Give None for anything else."""
        if name in ("detach", "alias"):
            return self._alias(self)
        if not self.is_whole or len(others) != (name != "zero_"):
            return None
        if name == "zero_":
            self.stored.codes.zero_()
            self.stored.scales.zero_()
        elif name == "add_" and self._can_add(*others):
            self._adder.add(self.stored, *others)
        elif name in ("mul_", "div_") and _is_number(*others):
            self._adder.rescale(self.stored, methodcaller(name, *others))
        else:
            return None
        return self

    def _can_add(self, other: Any) -> bool:
        return (
            isinstance(other, Tensor)
            and internals.is_ordinary(other)
            and (other.shape, other.dtype, other.device) == (self.shape, self.dtype, self.device)
        )

    # These would reach past the operations, and find no values.

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    @internals.outside_compiler
    def data(self, new: Tensor) -> None:
        """`Module.to` sets it, and so do scripts that scale a gradient."""
        if not isinstance(new, ByteGradient):
            if new.shape != self.shape or not self.is_whole or internals.has_aliases(new):
                _refuse("taking another shape, or sharing a buffer,")
            new = ByteGradient.of(new, self._adder)
        Tensor.data.__set__(self, new)  # type: ignore[attr-defined]
        vars(self).update(vars(new))

    def data_ptr(self) -> NoReturn:
        _refuse("data_ptr()")

    def __dlpack__(self, *args: Any, **kwargs: Any) -> NoReturn:
        _refuse("DLPack")

    def numpy(self, *, force: bool = False) -> Any:
        array = self.clone().numpy(force=force)
        array.flags.writeable = False  # since a write would not reach the gradient
        return array

    def tolist(self) -> Any:
        return self.clone().tolist()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"ByteGradient({self.clone()!r})"

    def __format__(self, spec: str) -> str:
        return format(self.clone(), spec)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)  # so that no file names this class


def _is_number(factor: Any) -> bool:
    return not getattr(factor, "ndim", 0) and not isinstance(factor, ByteGradient)


@internals.outside_compiler
def _run(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    name, first = dispatch.name_of(op), args[0] if args else None
    if dispatch.hides_writes(op):
        _refuse(f"the operation {op}")
    if "_foreach_" in name and "out" not in kwargs and len(args[0]) > 1:
        # One at a time, or all the model's gradients would be decoded at once.
        parts = [_run(op, _column(args, n), kwargs) for n in range(len(args[0]))]
        return None if parts[0] is None else [x for part in parts for x in part]
    if name.startswith("_foreach_"):
        first, *others = (x[0] if isinstance(x, list) else x for x in args)
    else:
        others = [*args[1:]]
    if isinstance(first, ByteGradient) and not kwargs:
        done = first._without_decoding(name.removeprefix("_foreach_"), *others)
        if done is not None:
            return None if name.startswith("_foreach_") else done
    return _on_copies(op, args, kwargs)


def _column(args: Sequence[Any], n: int) -> list[Any]:
    """Give a foreach operation's arguments for one of its tensors."""
    return [x[n : n + 1] if _is_per_tensor(x, len(args[0])) else x for x in args]


def _is_per_tensor(argument: Any, count: int) -> bool:
    if isinstance(argument, Tensor):
        return argument.shape == (count,)
    return isinstance(argument, list)


def _on_copies(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    copies: dict[int, Tensor] = {}
    originals: dict[int, ByteGradient] = {}

    def decoded(x: ByteGradient) -> Tensor:
        if id(x.stored) not in copies:  # once, so that views of one gradient share memory
            copies[id(x.stored)] = x.stored.decoded(x._whole_dtype)
        copy = reduce(lambda base, view: view(base), x._views, copies[id(x.stored)])
        originals[id(copy)] = x
        return copy

    plain_args, plain_kwargs = dispatch.mapped(ByteGradient, decoded, (args, kwargs))
    result = op(*plain_args, **plain_kwargs)
    if op.is_view and isinstance(base := args[0], ByteGradient):
        view = partial(_view, op, plain_args[1:], plain_kwargs)
        if not isinstance(result, Tensor):
            return [base._alias(x, partial(view, n)) for n, x in enumerate(result)]
        if result.untyped_storage() is plain_args[0].untyped_storage():  # `to` may give a copy
            return base._alias(result, partial(view, None))
    written = [x for x in dispatch.written(op, args, kwargs) if isinstance(x, ByteGradient)]
    for x in {id(x.stored): x for x in written}.values():
        x.stored.become(x._adder.encoded(copies[id(x.stored)]))
    return dispatch.mapped(Tensor, lambda x: originals.get(id(x), x), result) if written else result


def _view(
    op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], part: int | None, base: Tensor
) -> Tensor:
    result = op(base, *args, **kwargs)
    return result if part is None else result[part]  # type: ignore[no-any-return]
