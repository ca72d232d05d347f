"""What an optimizer's `describe()` returns: its batches of tensors, as text and as numbers."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

from adamite.engines.memory import View
from adamite.engines.printing import for_stdout
from adamite.formats import ITEMSIZE, Codec, Format
from adamite.formats.gradient import CODES, GRADIENT
from adamite.rules import Rule
from adamite.tracing.ops import BLOCK

_NAMES_SHOWN = 3


class BatchDescription(NamedTuple):
    """Parameters that share an engine, a format and a device. Of shards, it counts this rank's."""

    engine: str
    device: str
    format: str
    parameters: tuple[str, ...]
    elements: int
    """A complex number counts as two."""
    weight_bytes: int
    gradient_bytes: int
    state_bytes: int
    """What a step will allocate, if none has yet."""
    reasons: tuple[str, ...]
    """Why other engines were passed over, and what else slows these parameters."""


class Member(NamedTuple):
    """One parameter, for `Description.of`."""

    name: str
    engine: str
    device: str
    format: Format
    elements: int
    reasons: Sequence[str]


class Description(str):
    """Text to print. `batches` has the same facts for a program, and `left_out` the rest."""

    batches: tuple[BatchDescription, ...]
    left_out: dict[str, tuple[str, ...]]
    """The parameters that a step would not update, by the reason."""

    @classmethod
    def of(
        cls, title: str, members: Iterable[Member], left_out: Iterable[tuple[str, str]] = ()
    ) -> Self:
        """Describe the members. `left_out` has a name and a reason for each other parameter."""
        alike: dict[tuple[str, str, Format], list[Member]] = {}
        for member in members:
            alike.setdefault((member.engine, member.device, member.format), []).append(member)
        batches, idle = tuple(map(_batch, alike.values())), _by_reason(left_out)
        count, state = (
            sum(len(x.parameters) for x in batches),
            sum(x.state_bytes for x in batches),
        )
        lines = [
            f"{title}: {_counted(count, 'parameter')} in {_counted(len(batches), 'batch', 'es')}, "
            f"with {state:,} bytes of state"
        ]
        for number, batch in enumerate(batches, 1):
            lines += ["", *_paragraph(number, batch)]
        lines += [""] * bool(idle)
        lines += [f"Not stepped: {_listed(names)}: {reason}" for reason, names in idle.items()]
        text = cls(for_stdout("\n".join(lines)))
        text.batches, text.left_out = batches, idle
        return text

    def __repr__(self) -> str:
        return str(self)


def title_of(optimizer: object, rule: Rule) -> str:
    kind = type(optimizer).__name__
    return kind if rule.name in kind else f"{kind} of {rule.name}"


def format_in_words(form: Format) -> str:
    """Describe a format in words such as "bfloat16 weights, 8-bit state"."""
    master = "master " if len(form.weight_codec.arrays) > 1 else ""
    words = [f"{form.weights} {master}weights"]
    if form.gradient != form.weights:
        words.append(f"{'8-bit' if form.gradient == CODES else form.gradient} gradients")
    kinds = dict.fromkeys(map(_kind, form.state_codecs))
    words.append(f"{' and '.join(kinds) or 'no'} state")
    others = [x for x in form.codecs if x not in (form.weight_codec, *form.state_codecs)]
    return ", ".join([*words, *(f"{_kind(x)} {' and '.join(x.holds)}" for x in others)])


def _kind(codec: Codec) -> str:
    dtypes = [dtype for key, dtype in codec.arrays.items() if key not in codec.per_block]
    if len(dtypes) == len(codec.holds) == 1:
        return dtypes[0]
    return f"{8 * _width(dtypes) // len(codec.holds)}-bit"


def _width(dtypes: Iterable[str]) -> int:
    return sum(ITEMSIZE[dtype] for dtype in dtypes)


def layout_reasons(operands: Sequence[View], order: Sequence[int]) -> list[str]:
    """Say what in these operands' layout slows a kernel. `order` is as for a `Layout`."""
    shape = operands[0].shape
    inner = next((axis for axis in reversed(order) if shape[axis] > 1), None)
    if (
        inner is None
        or not math.prod(shape)
        or all(x.strides[inner] == x.itemsize for x in operands)
    ):
        return []
    return [
        "weights with gaps, or a gradient or state in another layout, are stepped one element at "
        "a time, not in vectors"
    ]


def _by_reason(named: Iterable[tuple[str, str]]) -> dict[str, tuple[str, ...]]:
    names: dict[str, list[str]] = {}
    for name, reason in named:
        names.setdefault(reason, []).append(name)
    return {reason: tuple(some) for reason, some in names.items()}


def _batch(members: Sequence[Member]) -> BatchDescription:
    _, engine, device, form, _, _ = members[0]
    elements = sum(member.elements for member in members)
    reasons = _by_reason((member.name, reason) for member in members for reason in member.reasons)
    sizes = {
        key: (elements // BLOCK if key in form.per_block else elements) * ITEMSIZE[dtype]
        for key, dtype in form.operands.items()
    }
    return BatchDescription(
        engine,
        device,
        f"{format_in_words(form)} ({', '.join([*form.arrays, *form.scalars])})",
        tuple(member.name for member in members),
        elements,
        sizes["weights"],
        sum(sizes.get(key, 0) for key in GRADIENT.arrays),
        sum(map(sizes.__getitem__, form.arrays)) + 8 * len(form.scalars) * len(members),
        tuple(
            reason if len(names) == len(members) else f"{_listed(names)}: {reason}"
            for reason, names in reasons.items()
        ),
    )


def _paragraph(number: int, batch: BatchDescription) -> list[str]:
    sizes = batch.weight_bytes, batch.gradient_bytes, batch.state_bytes
    return [
        f"Batch {number}: {_listed(batch.parameters)}",
        f"  engine    {batch.engine}, on {batch.device}",
        f"  format    {batch.format}",
        f"  elements  {batch.elements:,}",
        "  bytes     {:,} of weights, {:,} of gradients, {:,} of state".format(*sizes),
        *(f"  why       {reason}" for reason in batch.reasons),
    ]


def _listed(names: Sequence[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {more:,} more" if more > 0 else "")


def _counted(count: int, noun: str, ending: str = "s") -> str:
    return f"{count:,} {noun}{'' if count == 1 else ending}"
