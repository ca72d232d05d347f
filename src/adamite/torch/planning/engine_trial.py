"""An engine's trial: it steps a small probe on its device, and must agree with the CPU's step.

Triton compiles on the user's machine for the user's GPU, so no test of ours has seen the code that
will run there. Nor has any seen torch's own steps, or its operations, on every device that it
supports. The reference is the plain engine on the CPU.
"""

import math
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from adamite.engines import BatchKey, Engine, Layout, Request, Row, Schedule, SettingsTable, eager
from adamite.engines.gpu import streams
from adamite.engines.gpu.kernels import TILE
from adamite.formats import Codec, Format, gradient
from adamite.rules.options import PLAIN_NUMBERS
from adamite.torch.compat import internals
from adamite.torch.views import view_of
from adamite.tracing.ops import BLOCK

FAILED = "it failed its self-test"
"""How every fault starts."""

# The probe's parameters, as the shape, strides and offset of a view: more than a tile, with a
# tail; a few elements that are not aligned; and three axes with gaps.
_VIEWS = [
    ((TILE + 27,), (1,), 0),
    ((7,), (1,), TILE + 33),
    ((3, 5, 7), (100, 16, 2), TILE + 64),
]
_BLOCK_VIEWS = [
    ((TILE + BLOCK,), (1,), 0),
    ((BLOCK,), (1,), TILE + 33),
    ((2, 2, BLOCK), (150, 70, 2), TILE + 70),
]
_LENGTH = TILE + 384
# Its parameters take turns between two groups.
_GROUPS = [
    {"lr": 0.125, "l2": 0.0, "decay": 0.25, "sign": 1.0},
    {"lr": 0.25, "l2": 0.125, "decay": 0.0, "sign": -1.0},
]
# As a share of a value's size. Engines round in different places, and 1 - βᵗ magnifies that a
# thousand times at the default β₂.
_TOLERANCE = {"float32": 2.0**-13, "float64": 2.0**-36}
# Engines have the same noise, so a few units of float32 tip about one rounding in a thousand.
_TIPPED = 0.01
_LEAST_CODE = 60
_CPU = torch.device("cpu")

_Memory: TypeAlias = dict[str, Tensor]
"""One flat tensor for each operand, and one for each scalar, with a place for every parameter."""

_faults: dict[tuple[Any, ...], str | None] = {}


class _DisagreementError(Exception):
    pass


def fault(engine: type[Engine], request: Request) -> str | None:
    """Say what is wrong with an engine for the request's format and device, if anything is.

    The first call for each waits for the device. Inside a CUDA graph's capture it raises TypeError.
    """
    key = engine, request.format.program(), request.device
    if key in _faults:
        return _faults[key]
    if streams.is_capturing():
        raise TypeError(
            "its kernel must be loaded and tested before a CUDA graph is captured; take one step "
            "first"
        )
    try:
        with torch.inference_mode(False), torch.no_grad(), streams.waiting_allowed():
            if _try(engine, request):
                _faults[key] = None
    except (torch.OutOfMemoryError, MemoryError):  # which says nothing of the engine
        raise
    except _DisagreementError as error:
        _faults[key] = f"{FAILED}: {error}"
    except Exception as error:  # compilers and drivers fail in every way
        last_line = str(error).strip().rpartition("\n")[2]  # Triton quotes the kernel before it
        cause = f"{type(error).__name__}: {last_line}"
        _faults[key] = f"{FAILED}: it could not be compiled or run ({cause})"
    return _faults.get(key)


def _try(engine: type[Engine], request: Request) -> bool:
    """Step the probe and compare. It gives False if the engine can serve no part of it."""
    form, table = request.format, _settings(request)
    random = np.random.default_rng(0)  # not torch's generator, whose draws are the user's
    expected = _started(form, random)
    every = range(len(_VIEWS))
    _schedule(eager.EagerEngine, form, expected, every, table).update(1.0)
    _draw(form, expected, "gradient", random, 1.0)
    expected["step"][1] = 1000
    on_host = () if engine.compiled else form.scalars
    got = {
        k: x.to(_CPU if k in on_host else request.device, copy=True) for k, x in expected.items()
    }

    def serves(number: int, guarded: bool) -> bool:
        tensors, settings = _operands(form, got, number), table.group(0)
        asked = Request(form, request.device, tensors, guarded=guarded, settings=settings)
        return engine.obstacle(asked) is None

    rows, guards = [number for number in every if serves(number, False)], serves(0, True)
    if not rows:
        return False
    ours = _schedule(engine, form, got, rows, table)
    plain = _schedule(eager.EagerEngine, form, expected, rows, table)
    if guards:
        sums = [float(x.sums_of_squares()[0][1]) for x in (ours, plain)]
        widest = "float64" if eager.has_float64(request.device) else "float32"
        if not math.isclose(*sums, rel_tol=_TOLERANCE[widest]):
            raise _DisagreementError("the norm of the gradients is wrong")
    # A GPU's NaNs have other bits, which rounding must not turn into a number. In a total they
    # would spread, and leave nothing else to compare.
    if form.narrow and not form.program().phases:
        for memory in (got, expected):
            if form.gradient == gradient.CODES:
                memory[gradient.GRADIENT.scales][[0, TILE // BLOCK]] = math.nan
            else:
                memory["gradient"][[5, TILE + 26]] = math.nan
    if guards:
        device = eager.float64_device(request.device)
        clip = torch.tensor(0.75, dtype=torch.float64, device=device)
        for skip in (True, False):
            ours.update(clip, torch.tensor(skip, device=device))
    else:
        ours.update(1.0)
    plain.update(0.75 if guards else 1.0)
    _compare(form, {name: x.cpu() for name, x in got.items()}, expected)
    return True


def _settings(request: Request) -> SettingsTable:
    """Take the rule's defaults and what the user turned on, in float32 as torch's kernel needs."""
    rule = request.format.rule
    defaults = vars(rule.settings({key: x.default for key, x in rule.all_options.items()}))
    given = {key: x for key, x in request.settings.items() if type(x) in PLAIN_NUMBERS}
    numbers = {key: float(np.float32(x or given.get(key, 0))) for key, x in defaults.items()}
    return SettingsTable(rule, [SimpleNamespace(**numbers | own) for own in _GROUPS])


def _draw(
    form: Format, memory: _Memory, name: str, random: np.random.Generator, size: float
) -> None:
    """Draw from `size` to twice that, of either sign. Near zero a rule may magnify any rounding."""
    if form.operands[name] == gradient.CODES:
        memory[gradient.ScaledBytes(name).scales].fill_(size / _LEAST_CODE)
        size = _LEAST_CODE
    signs = random.choice([-size, size], _LENGTH)
    memory[name].copy_(torch.from_numpy(random.uniform(1, 2, _LENGTH) * signs))


def _started(form: Format, random: np.random.Generator) -> _Memory:
    memory = {
        name: torch.zeros(_LENGTH, dtype=getattr(torch, dtype), device=_CPU)
        for name, dtype in form.operands.items()
    }
    _draw(form, memory, "weights", random, 0.5)
    _draw(form, memory, "gradient", random, 1.0)
    for name, scalar in form.scalars.items():
        memory[name] = torch.full([len(_VIEWS)], scalar.start, dtype=torch.float64, device=_CPU)
    return memory


def _views(form: Format, name: str) -> list[tuple[tuple[int, ...], tuple[int, ...], int]]:
    """Say where each parameter's part of one operand lies. Blocks' items are contiguous."""
    if name in form.per_block:
        return [((TILE // BLOCK + 1,), (1,), 0), ((1,), (1,), 100), ((2, 2, 1), (2, 1, 1), 200)]
    return _BLOCK_VIEWS if form.program().blocked else _VIEWS


def _operands(form: Format, memory: _Memory, number: int) -> dict[str, Tensor]:
    return {name: memory[name].as_strided(*_views(form, name)[number]) for name in form.operands}


def _row(form: Format, memory: _Memory, number: int) -> dict[str, Tensor]:
    return _operands(form, memory, number) | {name: memory[name][number] for name in form.scalars}


def _schedule(
    engine: type[Engine],
    form: Format,
    memory: _Memory,
    numbers: Sequence[int],
    table: SettingsTable,
) -> Schedule[Layout]:
    """Make a schedule that is ready to step these parameters of the probe."""
    key, rows = BatchKey(engine, form, memory["weights"].device), []
    tensors = [_row(form, memory, number) for number in numbers]
    for number, own in zip(numbers, tensors, strict=True):
        views = {name: view_of(x) for name, x in own.items() if internals.is_addressable(x)}
        layout = Layout(key, views, range(own["weights"].dim()))
        rows.append(Row(layout, number % len(_GROUPS)))
    schedule = Schedule(rows)
    (batch,) = schedule.batches
    batch.addresses[:] = [[internals.address(own[name]) for name in batch.names] for own in tensors]
    batch.tensors = [own[name] for name in batch.names for own in tensors]
    schedule, _ = schedule.separated()
    schedule.configure(table)
    return schedule


def _compare(form: Format, got: _Memory, expected: _Memory) -> None:
    for name in form.operands:
        outside = torch.ones(_LENGTH, dtype=torch.bool, device=_CPU)
        for view in _views(form, name):
            outside.as_strided(*view).fill_(False)
        kept = slice(None) if name in gradient.GRADIENT.arrays else outside
        if _differing(got[name][kept], expected[name][kept], 0):
            raise _DisagreementError(f"it wrote where it should not, in {name}")
    exact = form.compute if form.program().phases else "float64"  # a total's terms are narrower
    for name in form.scalars:
        if _differing(got[name], expected[name], _TOLERANCE[exact]):
            raise _DisagreementError(f"its {name} is not the plain engine's")
    for number in range(len(_VIEWS)):
        pair = _row(form, got, number), _row(form, expected, number)
        for codec in form.codecs:
            ours, plain = (_decoded(form, codec, tensors) for tensors in pair)
            for name in codec.holds:
                if not _agree(codec, ours[name], plain[name]):
                    raise _DisagreementError(f"its values of {name} are not the plain engine's")


def _decoded(form: Format, codec: Codec, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    arrays = {name: tensors[name] for name in form.operands}
    piece = eager.aligned(arrays, range(tensors["weights"].dim()))
    stored = {**tensors, **{name: eager.widen(x, form.compute) for name, x in piece.items()}}
    return codec.decode(eager.OPS, stored, form.compute)


def _agree(codec: Codec, got: Tensor, expected: Tensor) -> bool:
    if not codec.narrow:
        (dtype,) = codec.arrays.values()
        return not _differing(got, expected, _TOLERANCE[dtype])
    dtypes = [getattr(torch, x) for key, x in codec.arrays.items() if key not in codec.per_block]
    # Between neighbouring codes. Those packed into integers are taken to be very coarse.
    gap = max((2 * torch.finfo(x).eps for x in dtypes if x.is_floating_point), default=0.5)
    tipped = _differing(got, expected, _TOLERANCE["float32"])
    return tipped <= math.ceil(_TIPPED * got.numel()) and not _differing(got, expected, gap)


def _differing(got: Tensor, expected: Tensor, tolerance: float) -> int:
    """Count those that differ by more than this share of their own size, and of the usual size."""
    got, expected = got.double(), expected.double()
    usual = float(expected.abs().nan_to_num(0, 0).median())
    return int((~got.isclose(expected, tolerance, tolerance * usual, equal_nan=True)).sum())
