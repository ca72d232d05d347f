"""Emits the loops that walk a span of one row's elements, in any layout."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import ClassVar

from adamite.engines import table
from adamite.engines.cpu.vector_ops import Code, Variable, Vector
from adamite.formats import ITEMSIZE, Program
from adamite.tracing.ops import BLOCK

CACHE_LINE = 64


class Run:
    """Emits the loops over consecutive elements along a row's innermost axis."""

    def __init__(
        self,
        start: Vector,
        count: Vector,
        operands: dict[str, tuple[Vector, Vector, int]],
        width: int,
    ) -> None:
        """`operands` holds each one's first address, stride and item size."""
        self.code, self.start, self._count = start.code, start, count
        self._operands, self.width = operands, width
        self._dense = self.code.constant(1, "bool")
        for _, stride, size in operands.values():
            self._dense = self._dense & (stride == size)
        self.vectors_end = self.code.where(self._dense, count & -width, 0)
        """How far whole vectors go: nowhere, unless all the operands are dense."""
        self.done = Variable(self.code.constant(0, "int64"))

    @contextmanager
    def vectors(self, end: Vector) -> Iterator[tuple[dict[str, Vector], Callable[[Vector], None]]]:
        """Loop over vectors, up to the element `end`. Give their addresses, and a way to leave."""
        with self.code.repeat(lambda: self.done.get() < end) as leave_if:
            i = self.done.get()
            yield {k: base + i * size for k, (base, _, size) in self._operands.items()}, leave_if
            self.done.set(i + self.width)

    @contextmanager
    def elements(self, width: int = 1) -> Iterator[dict[str, Vector]]:
        """Loop over the vector at which `vectors` stopped, the tail, or all of a strided run.

        With a `width`, it takes so many at a time, and leaves what it can't take so.
        """
        end = self.done.get() + self.width
        end = self.code.where(self._dense & (end < self._count), end, self._count)
        if width > 1:
            end = self.code.where(self._dense, end - (width - 1), 0)
        with self.code.repeat(lambda: self.done.get() < end):
            i = self.done.get()
            yield {k: base + i * stride for k, (base, stride, _) in self._operands.items()}
            self.done.set(i + width)

    @contextmanager
    def blocks(self, written: Iterable[str]) -> Iterator[dict[str, Vector]]:
        """Loop over whole blocks. Those of a strided run are gathered into a buffer first."""
        code, buffers = self.code, {}
        for name, (_, _, size) in self._operands.items():
            buffers[name] = code.scratch(BLOCK * size)

        def copy(names: Iterable[str], back: bool) -> None:
            lane = Variable(code.where(self._dense, BLOCK, self._count * 0))
            with code.repeat(lambda: lane.get() < BLOCK):
                for name in names:
                    base, stride, size = self._operands[name]
                    ends = [base + (i + lane.get()) * stride, buffers[name] + lane.get() * size]
                    source, target = reversed(ends) if back else ends
                    code.write(target, code.read(source, f"int{8 * size}"))
                lane.set(lane.get() + 1)

        with code.repeat(lambda: self.done.get() < self._count):
            i = self.done.get()
            copy(self._operands, back=False)
            yield {
                name: code.where(self._dense, base + i * size, buffers[name])
                for name, (base, _, size) in self._operands.items()
            }
            copy([name for name in written if name in buffers], back=True)
            self.done.set(i + BLOCK)


class RowReader:
    """Reads one row of a table, in the code being emitted."""

    streams: ClassVar[bool] = True
    """Whether the memory after a run is likely to be wanted next."""
    tail_widths: ClassVar[tuple[int, ...]] = (1,)
    """How many elements go at a time, in turn, once there are too few for a whole vector."""

    def __init__(self, code: Code, program: Program, address: Vector) -> None:
        self.code, self.program, self.address = code, program, address
        self.dtypes = program.operands
        """Of the operands, at the addresses that `runs` gives."""

    def __getitem__(self, column: int | Vector) -> Vector:
        return self.code.read(self.address + 8 * column, "int64")

    def address_of(self, name: str) -> Vector:
        return self[table.address_column(self.program, name)]

    def shared(self, settings: Vector, clip: Vector, totals: Vector) -> dict[str, Vector]:
        """Read what its elements share, given the table of settings and this row's totals."""
        program, read = self.program, self.code.read
        first = settings + self[table.GROUP] * (8 * len(program.settings))
        numbers = {name: read(first + 8 * i, "float64") for i, name in enumerate(program.settings)}
        scalars = {name: read(self.address_of(name), "float64") for name in program.scalars}
        known = [read(totals + 8 * i, "float64") for i in range(len(program.totals))]
        return program.shared(numbers, scalars, clip, known)

    @contextmanager
    def runs(self, names: Iterable[str], first: Vector, last: Vector, width: int) -> Iterator[Run]:
        """Loop over elements `first` to `last` of the operands with these names."""
        code, types = self.code, self.program.operands
        places = {name: list(types).index(name) for name in names}
        inner = table.first_axis_column(self.program)
        position = Variable(first)
        with code.repeat(lambda: position.get() < last):
            start = position.get()
            bases = self._addresses(places, start)
            count = self[inner] - start % self[inner]
            operands = {
                name: (bases[name], self[inner + 1 + place], ITEMSIZE[types[name]])
                for name, place in places.items()
            }
            run = Run(start, code.where(count < last - start, count, last - start), operands, width)
            yield run
            position.set(start + run.done.get())

    def _addresses(self, places: dict[str, int], element: Vector) -> dict[str, Vector]:
        operands = len(self.program.operands)
        addresses = {name: Variable(self.address_of(name)) for name in places}
        rest = Variable(element)
        column = Variable(self.code.constant(table.first_axis_column(self.program), "int64"))
        with self.code.repeat(lambda: rest.get() != 0):
            size = self[column.get()]
            for name, place in places.items():
                offset = rest.get() % size * self[column.get() + 1 + place]
                addresses[name].set(addresses[name].get() + offset)
            rest.set(rest.get() // size)
            column.set(column.get() + 1 + operands)
        return {name: address.get() for name, address in addresses.items()}
