"""The kernels: one pass over a whole table, shared among however many threads call it.

The batch is cut into pieces, and each thread has a share of them. It is the same share in every
step, so a small model stays in that core's cache. A thread that runs out helps the others. Where
the pieces begin depends only on the batch, so results do not depend on the threads.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from adamite.engines.cpu import compiler, passes
from adamite.engines.cpu.control import (
    Words,
    bisect_right,
    counting,
    in_fpu_mode,
    integer,
    least,
    when,
)
from adamite.engines.cpu.loops import CACHE_LINE, RowReader
from adamite.engines.cpu.vector_ops import Variable, Vector
from adamite.engines.table import SIZE, START, address_column
from adamite.formats import Program
from adamite.formats.phases import Phase

# A job is an array of 8-byte fields. From FINISHED on they are counters, each on a cache line of
# its own: of the pieces done, then of the pieces taken from each thread's share.
ROWS, ROW_COUNT, ROW_BYTES, PIECE_SIZE, PIECE_COUNT, SETTINGS, SUMS, FPU_MODE = range(8)
THREADS, CLIP, POOLED, TOTALS = range(8, 12)
LINE = 8
FINISHED, TAKEN = 3 * LINE, 4 * LINE

CHUNK = 8192
"""A row is reduced in chunks of this length, counted from its own start and merged in order. So its
totals depend neither on the threads nor on the other rows."""

_BYTES_AHEAD = 1024
"""So much of each operand of the next row is fetched early. The hardware then takes over."""


def sums_needed(span: int, rows: int) -> int:
    """Count the places that a phase needs for its chunks' totals."""
    return span // CHUNK + rows + 1


@functools.cache
def kernel(program: Program, phase_number: int | None, reader: type[RowReader]) -> compiler.Kernel:
    """Compile the C function of (thread, unused, job) that steps a table.

    With a `phase_number` it runs that phase instead; the norm's is -1. The second argument is there
    to suit torch's thread pool. Any one call finishes the job, and a further one does nothing.
    """
    phase = None if phase_number is None else [*program.phases, program.norm][phase_number]

    def emit(thread: Vector, _: Vector, address: Vector) -> None:
        job = Words(address)
        with in_fpu_mode(job[FPU_MODE]):
            if phase is None:
                _Update(job, program, reader).run(thread)
            else:
                (_Pooled if phase.pooled else _ByRow)(job, program, reader, phase).run(thread)

    return compiler.build(emit, 3)


class _Pass(ABC):
    """Emits one thread's part in a job. A subclass says what is done to the elements."""

    def __init__(self, job: Words, program: Program, reader: type[RowReader]) -> None:
        self.job, self.code, self.program, self._reader = job, job.code, program, reader
        self.rows, self.pieces = job[ROW_COUNT], job[PIECE_COUNT]
        self._table, self._row_bytes = job[ROWS], job[ROW_BYTES]

    @abstractmethod
    def take(self, piece: Vector) -> None:
        """Work through one piece."""

    @abstractmethod
    def close(self) -> None:
        """End the job, once all its pieces are done."""

    def run(self, thread: Vector) -> None:
        code, job, threads = self.code, self.job, self.job[THREADS]
        done = Variable(integer(code, 0))
        with counting(thread, thread + threads) as turn:
            share = turn % threads
            first, end = (n * self.pieces // threads for n in (share, share + 1))
            piece = Variable(first)

            def claim() -> Any:
                piece.set(first + job.fetch_add(TAKEN + LINE * share, 1))
                return piece.get() < end

            with code.repeat(claim):
                self.take(piece.get())
                done.set(done.get() + 1)
        # Whoever finishes last closes the job, so that no interrupt can come between an update
        # and its count.
        mine = done.get()
        with when(mine > 0), when(job.fetch_add(FINISHED, mine) + mine == self.pieces):
            self.close()

    def cells(self, number: Vector) -> Words:
        return Words(self._table + number * self._row_bytes)

    def row(self, number: Vector) -> RowReader:
        return self._reader(self.code, self.program, self.cells(number).address)

    def totals(self, number: Vector) -> Vector:
        """Give the address of a row's totals."""
        return Words(self.job[TOTALS]).address_of(number * len(self.program.totals))

    def shared(self, row: RowReader, number: Vector) -> dict[str, Vector]:
        """Read what the elements of a row share."""
        clip = self.code.read(self.job.address_of(CLIP), "float64")
        return row.shared(self.job[SETTINGS], clip, self.totals(number))

    @contextmanager
    def spans(
        self, piece: Vector, read: Collection[str]
    ) -> Iterator[tuple[Vector, Vector, Vector]]:
        """Loop over the rows that a piece has part of. Give each one's number, and the part's ends.

        What the pass will `read` of the next row is fetched ahead.
        """
        code, size = self.code, self.job[PIECE_SIZE]
        begin = piece * size
        first_row, end_row = (
            bisect_right(lambda n: self.cells(n)[START], self.rows, x)
            for x in (begin, begin + size - 1)
        )
        with counting(first_row - 1, end_row) as number:
            row = self.cells(number)
            start, length = row[START], row[SIZE]
            first = code.where(begin > start, begin - start, 0)
            last = least(begin + size - start, length)
            with when((last == length) & (number + 1 < self.rows)):
                self._prefetch(self.cells(number + 1), read)
            yield number, first, last

    def _prefetch(self, row: Words, names: Collection[str]) -> None:
        for name in self.program.operands:
            if name in names:
                address = row[address_column(self.program, name)]
                with counting(0, least(4 * row[SIZE], _BYTES_AHEAD), CACHE_LINE) as ahead:
                    self.code.prefetch(address + ahead)
        for name in self.program.scalars:
            if name in names:
                self.code.prefetch(row[address_column(self.program, name)])


class _Update(_Pass):
    def take(self, piece: Vector) -> None:
        read = {*self.program.inputs, *self.program.scalars}
        with self.spans(piece, read) as (number, first, last):
            row = self.row(number)
            passes.update(row, self.shared(row, number), first, last)

    def close(self) -> None:
        with counting(0, self.rows) as number:
            row = self.row(number)
            passes.advance(row, self.shared(row, number))


class _Reduction(_Pass):
    def __init__(self, job: Words, program: Program, reader: type[RowReader], phase: Phase) -> None:
        super().__init__(job, program, reader)
        self.phase = phase

    def sums(self, place: Vector) -> Vector:
        """Give the address of the totals of one piece or chunk."""
        return Words(self.job[SUMS]).address_of(place * len(self.phase.kinds))


class _Pooled(_Reduction):
    """Reduces each piece, and then merges them all in order."""

    def take(self, piece: Vector) -> None:
        sums = self.sums(piece)
        passes.clear(self.row(integer(self.code, 0)), self.phase, sums)
        with self.spans(piece, self.phase.inputs) as (number, first, last):
            row = self.row(number)
            passes.reduce(row, self.phase, self.shared(row, number), first, last, sums)

    def close(self) -> None:
        row, totals = self.row(integer(self.code, 0)), self.job.address_of(POOLED)
        passes.clear(row, self.phase, totals)
        with counting(0, self.pieces) as piece:
            passes.merge(row, self.phase, totals, self.sums(piece))


class _ByRow(_Reduction):
    """Reduces each chunk, which belongs to the piece in which it starts. Then merges each row's."""

    def _sums_from(self, number: Vector, element: Vector) -> Vector:
        return self.sums((self.cells(number)[START] + element) // CHUNK + number)

    def take(self, piece: Vector) -> None:
        with (
            self.spans(piece, self.phase.inputs) as (number, first, last),
            counting((first + (CHUNK - 1)) & -CHUNK, last, CHUNK) as start,
        ):
            row, sums = self.row(number), self._sums_from(number, start)
            stop = least(start + CHUNK, row[SIZE])
            passes.clear(row, self.phase, sums)
            passes.reduce(row, self.phase, self.shared(row, number), start, stop, sums)

    def close(self) -> None:
        with counting(0, self.rows) as number:
            row, totals = self.row(number), self.totals(number) + 8 * self.phase.columns.start
            passes.clear(row, self.phase, totals)
            with counting(0, row[SIZE], CHUNK) as start:
                passes.merge(row, self.phase, totals, self._sums_from(number, start))
