"""Emits the walk over the rows that a sorted gradient has entries for."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeAlias

from adamite.engines import table
from adamite.engines.cpu.control import Words, least
from adamite.engines.cpu.loops import CACHE_LINE, RowReader, Run
from adamite.engines.cpu.sparse import sorting
from adamite.engines.cpu.sparse.sorting import KEYS, NUMBER_BITS, STARTS, WIDTH
from adamite.engines.cpu.vector_ops import Code, Variable, Vector
from adamite.formats import ITEMSIZE, Program

# Elements in the longest run, so that its sums stay in the first-level cache.
_LONGEST = 1024
# The hardware can't foresee the next row, so rows and entries are fetched this many ahead. That
# saves a third of the time. With rows of 64, any number from 2 to 8 does as well.
_AHEAD = 6
# So many elements of a run are fetched. The hardware follows on from them as well as we could.
_FETCHED = 64

_Operand: TypeAlias = tuple[Vector, Vector, int]
"""As `Run` takes it: the first address, the stride and the item size."""


class SparseReader(RowReader):
    """Gives runs along the rows that have entries. A run's gradient is the sum of those entries.

    Elements are counted over those rows alone, but get their noise by their place in the table.
    """

    streams = False
    tail_widths = (8, 4, 1)  # every row has a tail, unless its width is a round number

    def __init__(self, code: Code, program: Program, address: Vector) -> None:
        super().__init__(code, program, address)
        self.dtypes = {**program.operands, "gradient": program.compute}
        record = Words(self.address_of("gradient"))
        self._record = [record[field] for field in range(sorting.RECORD)]
        self._keys, self._starts = Words(self._record[KEYS]), Words(self._record[STARTS])

    def _dense(self, address: Vector, dtype: str) -> _Operand:
        return address, self.code.constant(ITEMSIZE[dtype], "int64"), ITEMSIZE[dtype]

    def _index(self, nth: Vector) -> Vector:
        """Read the index of the `nth` row that has entries."""
        return self._keys[self._starts[nth]] >> self._record[NUMBER_BITS]

    def _arrays(self, names: Iterable[str], row: Vector, column: Vector) -> dict[str, _Operand]:
        """Locate the operands other than the gradient, from one element on."""
        along = table.first_axis_column(self.program) + 1
        down, arrays = along + len(self.dtypes) + 1, {}
        for place, (name, dtype) in enumerate(self.dtypes.items()):
            if name in names and name != "gradient":
                stride = self[along + place]
                address = self.address_of(name) + row * self[down + place] + column * stride
                arrays[name] = address, stride, ITEMSIZE[dtype]
        return arrays

    def _entry(self, place: Vector, column: Vector) -> _Operand:
        """Locate the values of the entry at a place in the sorted order, from one column on."""
        record, dtype = self._record, self.program.operands["gradient"]
        key = self._keys[place]
        number = key - (key >> record[NUMBER_BITS] << record[NUMBER_BITS])
        offset = (number * record[WIDTH] + column) * ITEMSIZE[dtype]
        return self._dense(record[sorting.VALUES] + offset, dtype)

    @contextmanager
    def runs(self, names: Iterable[str], first: Vector, last: Vector, width: int) -> Iterator[Run]:
        code, record = self.code, self._record
        position = Variable(first)
        with code.repeat(lambda: position.get() < last):
            start = position.get()
            nth, column = start // record[WIDTH], start % record[WIDTH]
            count = least(least(record[WIDTH] - column, last - start), _LONGEST)
            coming = self._index(least(nth + _AHEAD, record[sorting.TOUCHED] - 1))
            self._prefetch(self._arrays(names, coming, column).values(), count)
            sums, row = self._summed(nth, column, count, width), self._index(nth)
            operands = {"gradient": sums, **self._arrays(names, row, column)}
            run = Run(row * record[WIDTH] + column, count, operands, width)
            yield run
            position.set(start + run.done.get())

    def _summed(self, nth: Vector, column: Vector, count: Vector, width: int) -> _Operand:
        """Some columns of the sum of the entries of the `nth` row that has any."""
        code, record, compute = self.code, self._record, self.program.compute
        dtype = self.program.operands["gradient"]
        sums = self._dense(code.scratch(_LONGEST * ITEMSIZE[compute]), compute)
        first, end = self._starts[nth], self._starts[nth + 1]
        # A lone entry is its own sum, unless it has to be widened.
        lone = end - first == 1 if dtype == compute else code.constant(0, "bool")
        place = Variable(code.where(lone, end, first))

        def fetch_after(place: Vector) -> None:
            coming = least(place + _AHEAD, record[sorting.LENGTH] - 1)
            self._prefetch([self._entry(coming, column)], count)

        def add(addresses: dict[str, Vector], width: int) -> None:
            x = code.load(addresses["entry"], dtype, width, compute)
            total = code.read(addresses["sums"], compute, width) + x
            code.write(addresses["sums"], code.where(place.get() == first, x, total))

        fetch_after(end - 1)
        with code.repeat(lambda: place.get() < end):
            fetch_after(place.get())
            operands = {"entry": self._entry(place.get(), column), "sums": sums}
            run = Run(column, count, operands, width)
            with run.vectors(run.vectors_end) as (addresses, _):
                add(addresses, width)
            for few in self.tail_widths:
                with run.elements(few) as addresses:
                    add(addresses, few)
            place.set(place.get() + 1)
        return self._dense(code.where(lone, self._entry(first, column)[0], sums[0]), compute)

    def _prefetch(self, operands: Collection[_Operand], count: Vector) -> None:
        code, start = self.code, Variable(self.code.constant(0, "int64"))

        def block() -> None:  # spelt out, since a loop over lines would cost a tenth of the step
            for address, _, size in operands:
                for element in range(0, _FETCHED, CACHE_LINE // size):
                    code.prefetch(address + least(count - 1, start.get() + element) * size)
            start.set(start.get() + _FETCHED)

        block()
        if self.program.narrow:  # whose two loops hide the rest of a run from the hardware
            with code.repeat(lambda: start.get() < count):
                block()
