"""Emits what a kernel does to a span of one row: a phase's reductions, or the step itself."""

import functools
import operator
from collections.abc import Callable, Iterable, Mapping

from adamite.engines.cpu import native, stages
from adamite.engines.cpu.control import least
from adamite.engines.cpu.loops import CACHE_LINE, RowReader, Run
from adamite.engines.cpu.vector_ops import Variable, Vector
from adamite.formats import ITEMSIZE, noise
from adamite.formats.phases import Pass, Phase
from adamite.formats.program import INDEX
from adamite.tracing import Name, Scope
from adamite.tracing.ops import BLOCK, identity, merged, term

# Elements in a vector: two registers of float32, which fill one with 16-bit words.
_WIDTH = 32 if native.has_feature("avx512bw") else 16
# The same on every CPU, so that sums are too.
_SUM_WIDTH = 16
# The elements that go through all of a step's `stages` together.
_STRIP = noise.PERIOD
# The loops take turns at memory, which hides the streams from the hardware's prefetcher.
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
            lanes = width // BLOCK if name in program.per_block else width
            dtype = self.dtypes[name]
            given[name] = self.code.load(address, dtype, lanes, program.compute, self._pairs(lanes))
        return given

    def store(self, addresses: _Addresses, values: dict[str, Vector]) -> None:
        for name, x in values.items():
            self.code.store(addresses[name], self.dtypes[name], x, self._pairs(x.width))

    def store_results(
        self, addresses: _Addresses, given: dict[str, Vector], results: Mapping[str, Name]
    ) -> None:
        """Work out and store only some of the step's results."""
        values = self.program.graph.run(self.code, self.coefficients | given, results.values())
        self.store(addresses, {key: values[name] for key, name in results.items()})

    def blocks(self, run: Run, written: Iterable[str], visit: Callable[[_Addresses], None]) -> None:
        """Visit each block. Its values are then vectors, and its reductions single numbers."""
        with run.blocks(written) as addresses:
            visit(addresses | self.of_blocks(run))

    def of_blocks(self, run: Run) -> _Addresses:
        """Find the items that belong to the block at which a run now stands."""
        number = (run.start + run.done.get()) // BLOCK
        sizes = {name: ITEMSIZE[self.dtypes[name]] for name in self.program.per_block}
        return {name: self.row.address_of(name) + number * size for name, size in sizes.items()}

    def step(self, run: Run, width: int, addresses: _Addresses) -> None:
        given = self.load(addresses, width) | {INDEX: self.index(run, width)}
        self.store(addresses, self.program.step(self.code, given))


class _Strip:
    """Emits loops over the strip at which a run stands, and holds the buffers that join them."""

    def __init__(self, elements: _Elements, run: Run) -> None:
        self._elements, self._run, self._code = elements, run, elements.code
        self._nodes = elements.program.graph.nodes
        self._buffers: dict[Name, Vector] = {}
        self.periodic = stages.periodic(elements.program)
        if self.periodic:
            self.begin()
            self.fill(self.periodic)

    def begin(self) -> None:
        """Take the strip that starts where the run now stands."""
        self._start, last = self._run.done.get(), self._run.vectors_end
        self.end = least(self._start + _STRIP, last)

    def _place(self, name: Name) -> tuple[Vector, Vector]:
        """Give a value's buffer, and the item of it at which the run now stands."""
        node = self._nodes[name]
        if name not in self._buffers:
            self._buffers[name] = self._code.scratch(_STRIP * ITEMSIZE.get(node.dtype, 4))
        return self._buffers[name], (self._run.done.get() - self._start) // _elements_in(node.scope)

    def read(self, names: Iterable[Name], count: int) -> dict[str, Vector]:
        """Load what some buffers hold for so many elements."""
        values: dict[str, Vector] = {}
        for name in names:
            node, (buffer, item) = self._nodes[name], self._place(name)
            width = max(1, count // _elements_in(node.scope))
            values[name] = self._code.read(buffer, node.dtype, width, item)
        return values

    def save(self, given: dict[str, Vector], names: list[Name]) -> None:
        for name, x in self._elements.program.graph.run(self._code, given, names).items():
            buffer, item = self._place(Name(name))
            self._code.write(buffer, x, item)

    def given(self, addresses: _Addresses, loads: Iterable[Name]) -> dict[str, Vector]:
        """Give all that a loop has at hand for one vector."""
        elements, width = self._elements, self._run.width
        index = elements.index(self._run, width)
        return elements.load(addresses, width) | {INDEX: index} | self.read(loads, width)

    def fill(self, names: list[Name], loads: Iterable[Name] = (), prefetch: bool = False) -> None:
        """Put some values of each element into their buffers."""
        with self._run.vectors(self.end) as (addresses, _):
            for name, address in addresses.items() if prefetch else ():
                size = ITEMSIZE[self._elements.dtypes[name]]
                for offset in range(0, self._run.width * size, CACHE_LINE):
                    self._code.prefetch(address + (_PREFETCH_AHEAD * size + offset))
            self.save(self.given(addresses, loads), names)
        self._run.done.set(self._start)


def _elements_in(scope: Scope) -> int:
    return BLOCK if scope is Scope.BLOCK else 1


def _narrow_vectors(elements: _Elements, run: Run) -> None:
    code, program, graph = elements.code, elements.program, elements.program.graph
    strip, carried = _Strip(elements, run), stages.carried(program)
    with code.repeat(lambda: run.done.get() < run.vectors_end) as leave_strips_if:
        strip.begin()
        strip.fill(carried, prefetch=elements.row.streams)
        with run.vectors(strip.end) as (addresses, leave_if):
            given = strip.given(addresses, [*carried, *strip.periodic])
            checks = graph.run(code, given, program.nan_checks)
            new = program.step(code, given | checks, nans=False)
            # One test here spares each rounding its own. NaNs go an element at a time.
            leave_if(code.any_nan(functools.reduce(operator.add, checks.values())))
            elements.store(addresses, new)
        leave_strips_if(run.done.get() < strip.end)


def _strips_of_blocks(elements: _Elements, run: Run) -> None:
    """Step whole strips. What each block has one of is worked out for all of them in a vector."""
    code, program, strip = elements.code, elements.program, _Strip(elements, run)
    *earlier, last = stages.of_blocks(program, strip.periodic)
    first_loop = next((stage for stage in earlier if stage.scope is Scope.ELEMENT), None)
    of_blocks = {key: x for key, x in program.results().items() if key in program.per_block}
    of_elements = {key: x for key, x in program.results().items() if key not in of_blocks}
    with code.repeat(lambda: run.done.get() + _STRIP <= run.vectors_end):
        strip.begin()
        addresses = elements.of_blocks(run)
        for stage in earlier:
            if stage.scope is Scope.BLOCK:
                given = elements.load(addresses, _STRIP) | strip.read(stage.loads, _STRIP)
                strip.save(given, stage.saves)
            else:
                strip.fill(stage.saves, stage.loads, prefetch=stage is first_loop)
        elements.store_results(addresses, strip.read(last.loads, _STRIP), of_blocks)
        with run.vectors(strip.end) as (addresses, _):
            elements.store_results(addresses, strip.given(addresses, last.loads), of_elements)


def update(row: RowReader, shared: dict[str, Vector], first: Vector, last: Vector) -> None:
    """Step the elements from `first` to `last`."""
    program = row.program
    elements = _Elements(row, program, shared)
    names = [name for name in program.operands if name not in program.per_block]
    with row.runs(names, first, last, BLOCK if program.blocked else _WIDTH) as run:
        if program.blocked:
            _strips_of_blocks(elements, run)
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


def advance(row: RowReader, shared: dict[str, Vector]) -> None:
    """Count the step in the row's scalars."""
    for name, value in row.program.advance(row.code, shared).items():
        row.code.write(row.address_of(name), value)


def reduce(
    row: RowReader,
    phase: Phase,
    shared: dict[str, Vector],
    first: Vector,
    last: Vector,
    sums: Vector,
) -> None:
    """Merge the elements from `first` to `last` into the totals at the address `sums`."""
    code, program = row.code, row.program
    elements = _Elements(row, phase, shared)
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
