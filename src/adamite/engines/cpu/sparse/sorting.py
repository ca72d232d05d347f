"""The kernel that brings each row's entries together, and checks their indices on the way.

It is a radix sort. That is stable, so a row's entries are summed in the gradient's own order; no
pattern of indices slows it; and it leaves the rows in the order of memory. What it sorts are keys:
words that hold an entry's index, above the entry's own number.
"""

import functools
from collections.abc import Sequence

from adamite.engines.cpu import compiler
from adamite.engines.cpu.control import (
    Integer,
    Words,
    attempt,
    counting,
    counting_quickly,
    integer,
    least,
)
from adamite.engines.cpu.vector_ops import Variable, Vector
from adamite.engines.table import ALIGNMENT, GRADIENT, SIZE, START

# A gradient's record is given these. The last two count the bits of a key's two parts.
VALUES, INDICES, LENGTH, WIDTH, HEIGHT, INDEX_BITS, NUMBER_BITS = range(7)
# The sort adds how many rows have entries, the address of the sorted keys, and the address of the
# places among them where each of those rows starts and the last one ends.
TOUCHED, KEYS, STARTS, RECORD = range(7, 11)

_DIGIT_BITS = 11  # the counts of a digit's values then fill half of a first-level cache
_COUNTS = 1 << _DIGIT_BITS
_LANES = 8  # keys are made so many at a time, which fills the widest register


def record(values: int, indices: int, length: int, width: int, height: int) -> tuple[int, ...]:
    """Describe a gradient of `length` entries, for a table of `height` rows of `width`.

    `values` and `indices` are the addresses of dense arrays. The indices are int64.
    """
    bits = max(1, height - 1).bit_length(), length.bit_length()
    if sum(bits) > 63:
        raise ValueError('its gradient has too many entries to sort; use engine="torch"')
    return values, indices, length, width, height, *bits, 0, 0, 0


def room(records: Sequence[Sequence[int]]) -> int:
    """Count the int64s that the sort needs to work in."""
    return _COUNTS + 2 * sum(record[LENGTH] + 1 for record in records)


@functools.cache
def kernel() -> compiler.Kernel:
    """Compile the C function that sorts a batch's gradients, and fits its table to them.

    Each gradient's address there becomes that of its record, and each size that of the rows that
    have entries. It returns the span of them all, or -1 if an index is out of range.
    """
    return compiler.build(_emit, 5)


def _emit(
    table: Vector, row_bytes: Vector, gradients: Vector, records: Vector, room: Vector
) -> Vector:
    code, counts = table.code, Words(room)
    free, span, result = (Variable(integer(code, x)) for x in (counts.address_of(_COUNTS), 0, -1))
    with attempt(code) as refuse_if:
        with counting(0, gradients) as gradient:
            record = Words(records + 8 * RECORD * gradient)
            size = 8 * (record[LENGTH] + 1)
            keys, spare = Words(free.get()), Words(free.get() + size)
            free.set(spare.address + size)

            refuse_if(_make_keys(record, keys))
            keys, starts = _sort(record, keys, spare, counts)
            touched = _find_starts(record, keys, starts)
            record[TOUCHED], record[KEYS], record[STARTS] = touched, keys.address, starts.address

            row, elements = Words(table + row_bytes * gradient), touched * record[WIDTH]
            row[START], row[SIZE], row[GRADIENT] = span.get(), elements, record.address
            span.set(span.get() + _ceiling(elements, ALIGNMENT) * ALIGNMENT)
        result.set(span.get())
    return result.get()


def _ceiling(dividend: Vector, divisor: Integer) -> Vector:
    return (dividend + divisor - 1) // divisor


def _make_keys(record: Words, keys: Words) -> Vector:
    """Write each entry's key. Tell whether any index is out of range."""
    code, length, low = keys.code, record[LENGTH], record[NUMBER_BITS]
    indices, last = Words(record[INDICES]), record[HEIGHT] - 1
    outside = Variable(code.constant(0, "int64", _LANES))  # negative once an index has been
    for first, end, width in ((0, length & -_LANES, _LANES), (length & -_LANES, length, 1)):
        with counting(first, end, width) as i:
            index = code.read(indices.address_of(i), "int64", width)
            numbers = i + code.constant([*range(width)], "int64", width)
            code.write(keys.address_of(i), (index << low) | numbers)
            outside.set(outside.get() | index | (last - index))
    refused: Vector = code.reduce((outside.get() >> 63) & 1, "max") != 0
    return refused


def _sort(record: Words, keys: Words, spare: Words, counts: Words) -> tuple[Words, Words]:
    """Sort by the index. Give whichever array then holds the keys, and the other."""
    length, bits, low = record[LENGTH], record[INDEX_BITS], record[NUMBER_BITS]
    # A digit with many more values than there are entries would not pay for its counts.
    widest = least(low + 1, _DIGIT_BITS)
    digit = _ceiling(bits, _ceiling(bits, widest))  # the narrowest that takes no more passes
    values = integer(keys.code, 1) << digit
    front, back = Variable(keys.address), Variable(spare.address)
    with counting(low, low + bits, digit) as shift:
        source, target = Words(front.get()), Words(back.get())
        with counting_quickly(values) as value:
            counts[value] = 0
        with counting_quickly(length) as i:
            counts[(source[i] >> shift) & (values - 1)] += 1
        total = Variable(integer(keys.code, 0))
        with counting_quickly(values) as value:
            count, counts[value] = counts[value], total.get()
            total.set(total.get() + count)
        with counting_quickly(length) as i:
            key = source[i]
            value = (key >> shift) & (values - 1)
            place = counts[value]
            counts[value], target[place] = place + 1, key
        front.set(target.address)
        back.set(source.address)
    return Words(front.get()), Words(back.get())


def _find_starts(record: Words, keys: Words, starts: Words) -> Vector:
    """Write where each row's keys start, and where the last row's end. Count those rows."""
    code, length, low = keys.code, record[LENGTH], record[NUMBER_BITS]
    touched, previous = Variable(integer(code, 0)), Variable(integer(code, -1))
    with counting_quickly(length) as i:  # with no branch, since repeats can't be foreseen
        index, starts[touched.get()] = keys[i] >> low, i
        touched.set(touched.get() + code.where(index != previous.get(), integer(code, 1), 0))
        previous.set(index)
    starts[touched.get()] = length
    return touched.get()
