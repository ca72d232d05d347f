"""Emits what a kernel does to a span of one row: a phase's reductions, or the step itself."""

import functools
import operator
from collections.abc import Callable, Iterable

from adamite.engines.cpu import native
from adamite.engines.cpu.loops import CACHE_LINE, RowReader, Run
from adamite.engines.cpu.vector_ops import Variable, Vector
from adamite.formats import ITEMSIZE, Program, noise
from adamite.formats.phases import Pass, Phase
from adamite.formats.program import INDEX
from adamite.tracing import Name
from adamite.tracing.ops import BLOCK, identity, merged, term

# Elements in a vector: two registers of float32, which fill one with 16-bit words.
_WIDTH = 32 if native.has_feature("avx512bw") else 16
# The same on every CPU, so that sums are too.
_SUM_WIDTH = 16
# A narrow format's step is one chain of some 100 cycles, too long for a core to overlap with the
# next. As two loops over this many elements, joined by a buffer in L1, it runs a quarter faster.
_STRIP = noise.PERIOD
# The two loops take turns at memory, which hides the streams from the hardware's prefetcher.
_PREFETCH_AHEAD = 2 * _STRIP

_Addresses = dict[str, Vector]


class _Elements:
    """Emits one pass's loads, stores and loops for a row."""

    def __init__(self, row: RowReader, own: Pass, shared: dict[str, Vector]) -> None:
        self.row, self.code, self.program, self.dtypes = row, row.code, row.program, row.dtypes
        self.coefficients = own.coefficients(self.code, shared)
        self.paired = False
        """Whether whole vectors hold their even elements first: see `Code.load`."""

    def index(self, run: Run, width: int) -> Vector:
        """Number the elements at which a run now stands."""
        first = self.code.cast(run.start + run.done.get(), "int32")
        lanes = sorted(range(width), key=lambda lane: self._pairs(width) and lane % 2)
        return first + self.code.constant(lanes, "int32", width) if width > 1 else first

    def _pairs(self, width: int) -> bool:
        return self.paired and width == _WIDTH

    def load(self, addresses: _Addresses, width: int) -> dict[str, Vector]:
        """Give the operands and the coefficients. The compiler drops whatever goes unused."""
        program, given = self.program, dict(self.coefficients)
        for name, address in addresses.items():
            lanes = 1 if name in program.per_block else width
            dtype = self.dtypes[name]
            given[name] = self.code.load(address, dtype, lanes, program.compute, self._pairs(lanes))
        return given

    def store(self, addresses: _Addresses, values: dict[str, Vector]) -> None:
        for name, x in values.items():
            self.code.store(addresses[name], self.dtypes[name], x, self._pairs(x.width))

    def blocks(self, run: Run, written: Iterable[str], visit: Callable[[_Addresses], None]) -> None:
        """Visit each block. Its values are then vectors, and its reductions single numbers."""
        with run.blocks(written) as addresses:
            number = (run.start + run.done.get()) // BLOCK
            for name in self.program.per_block:
                addresses[name] = self.row.address_of(name) + number * ITEMSIZE[self.dtypes[name]]
            visit(addresses)

    def step(self, run: Run, width: int, addresses: _Addresses) -> None:
        given = self.load(addresses, width) | {INDEX: self.index(run, width)}
        self.store(addresses, self.program.step(self.code, given))


def _carried(program: Program) -> list[Name]:
    """Name what the first loop hands to the second. It makes the new slots and takes the roots."""
    graph, nodes = program.graph, program.graph.nodes
    _, *slots = program.unrounded.values()
    # A product is left to the second loop, or it could not be fused with a sum there.
    early = {name for name in slots if nodes[name].operation not in ("mul", "input")}
    early |= {name for name, node in nodes.items() if node.operation == "sqrt" and node.per_element}
    wanted = [*program.results(nans=False).values(), *program.nan_checks]
    return [name for name in graph.sources(wanted, {*early, *program.totals}) if name in early]


def _periodic(program: Program) -> list[Name]:
    """Name the noise that repeats in every strip, in the last form that it takes by itself."""
    nodes, alone = program.graph.nodes, {program.place}
    used = program.graph.sources(program.results(nans=False).values(), program.totals)
    for name in used:
        reads = {x for x in nodes[name].reads if nodes[x].per_element}
        if reads and reads <= alone:
            alone.add(name)
    others = [name for name in used if name not in alone and nodes[name].per_element]
    return [*dict.fromkeys(x for name in others for x in nodes[name].reads if x in alone)]


def _narrow_vectors(elements: _Elements, run: Run) -> None:
    code, program, graph = elements.code, elements.program, elements.program.graph
    carried, periodic = _carried(program), _periodic(program)
    dtypes = {name: graph.nodes[name].dtype for name in (*carried, *periodic)}
    buffers = {name: code.scratch(_STRIP * ITEMSIZE.get(x, 4)) for name, x in dtypes.items()}

    def buffered(name: Name, start: Vector) -> Vector:
        address: Vector = buffers[name] + (run.done.get() - start) * ITEMSIZE.get(dtypes[name], 4)
        return address

    def fill(names: list[Name], prefetch: bool) -> tuple[Vector, Vector]:
        """Put some values of the next strip into their buffers, and give its start and its end."""
        start = run.done.get()
        end = code.where(start + _STRIP < run.vectors_end, start + _STRIP, run.vectors_end)
        with run.vectors(end) as (addresses, _):
            for name, address in addresses.items() if prefetch else ():
                size = ITEMSIZE[elements.dtypes[name]]
                for offset in range(0, _WIDTH * size, CACHE_LINE):
                    code.prefetch(address + (_PREFETCH_AHEAD * size + offset))
            given = elements.load(addresses, _WIDTH) | {INDEX: elements.index(run, _WIDTH)}
            for name, x in graph.run(code, given, names).items():
                code.write(buffered(Name(name), start), x)
        run.done.set(start)
        return start, end

    if periodic:
        fill(periodic, prefetch=False)
    with code.repeat(lambda: run.done.get() < run.vectors_end) as leave_strips_if:
        start, end = fill(carried, prefetch=elements.row.streams)
        with run.vectors(end) as (addresses, leave_if):
            given = elements.load(addresses, _WIDTH) | {INDEX: elements.index(run, _WIDTH)}
            given |= {k: code.read(buffered(k, start), x, _WIDTH) for k, x in dtypes.items()}
            checks = graph.run(code, given, program.nan_checks)
            new = program.step(code, given | checks, nans=False)
            # One test here spares each rounding its own. NaNs go an element at a time.
            leave_if(code.any_nan(functools.reduce(operator.add, checks.values())))
            elements.store(addresses, new)
        leave_strips_if(run.done.get() < end)


def update(row: RowReader, _: None, *arguments: Vector) -> None:
    """Step the elements from `first` to `last`."""
    *addresses_and_clip, first, last = arguments
    program = row.program
    elements = _Elements(row, program, row.shared(*addresses_and_clip))
    names = [name for name in program.operands if name not in program.per_block]
    with row.runs(names, first, last, _WIDTH) as run:
        if program.blocked:
            elements.blocks(run, program.results(), functools.partial(elements.step, run, BLOCK))
            return
        if program.narrow:
            elements.paired = {*row.dtypes.values()} <= {"bfloat16", "int16"}
            _narrow_vectors(elements, run)
        else:
            with run.vectors(run.vectors_end) as (addresses, _leave):
                elements.step(run, _WIDTH, addresses)
        for width in row.tail_widths:
            with run.elements(width) as addresses:
                elements.step(run, width, addresses)


def advance(row: RowReader, _: None, *arguments: Vector) -> None:
    """Count the step in the row's scalars."""
    for name, value in row.program.advance(row.code, row.shared(*arguments)).items():
        row.code.write(row.address_of(name), value)


def reduce(row: RowReader, phase: Phase, *arguments: Vector) -> None:
    """Merge the elements from `first` to `last` into the totals at the address `sums`."""
    *addresses_and_clip, first, last, sums = arguments
    code, program = row.code, row.program
    elements = _Elements(row, phase, row.shared(*addresses_and_clip))
    blocked = program.blocked and not (phase.pooled and phase.inputs == ["gradient"])
    widths = (BLOCK,) if blocked else (_SUM_WIDTH, 1)
    totals = {
        width: [Variable(code.constant(identity(x), "float64", width)) for x in phase.kinds]
        for width in widths
    }

    def take(width: int, addresses: _Addresses) -> None:
        given = elements.load(addresses, width) | {INDEX: elements.index(run, width)}
        values = phase.arguments(code, given)
        for total, kind, x in zip(totals[width], phase.kinds, values, strict=True):
            total.set(merged(code, kind, total.get(), term(code, kind, x)))

    names = [x for x in program.operands if x in phase.inputs and x not in program.per_block]
    with row.runs(names, first, last, widths[0]) as run:
        if blocked:
            elements.blocks(run, (), functools.partial(take, BLOCK))
        else:
            with run.vectors(run.vectors_end) as (addresses, _):
                take(_SUM_WIDTH, addresses)
            with run.elements() as addresses:
                take(1, addresses)
    parts = [
        functools.reduce(
            functools.partial(merged, code, kind), [code.reduce(x.get(), kind) for x in variables]
        )
        for kind, *variables in zip(phase.kinds, *totals.values(), strict=True)
    ]
    _merge_into(row, phase, sums, parts)


def clear(row: RowReader, phase: Phase, sums: Vector) -> None:
    """Write the totals of no elements at an address."""
    for place, kind in enumerate(phase.kinds):
        row.code.write(sums + 8 * place, row.code.constant(identity(kind), "float64"))


def merge(row: RowReader, phase: Phase, sums: Vector, others: Vector) -> None:
    """Merge the totals at one address into those at another."""
    places = range(len(phase.kinds))
    _merge_into(row, phase, sums, [row.code.read(others + 8 * n, "float64") for n in places])


def _merge_into(row: RowReader, phase: Phase, sums: Vector, parts: list[Vector]) -> None:
    code = row.code
    for place, (kind, part) in enumerate(zip(phase.kinds, parts, strict=True)):
        address = sums + 8 * place
        code.write(address, merged(code, kind, code.read(address, "float64"), part))
