"""The check before a step in compiled code, which reads torch's own structures.

It takes a fiftieth of the time that asking torch from Python does, and that would be most of the
step for small tensors.
"""

import ctypes
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from torch import Tensor
from torch.nn import Parameter

from adamite.engines.cpu import compiler
from adamite.engines.cpu.control import Words, attempt, bisect_right, counting, integer, least, when
from adamite.engines.cpu.vector_ops import Variable, Vector
from adamite.engines.memory import Footprint
from adamite.torch.compat import internals, tensor_fields
from adamite.torch.compat.tensor_fields import Fields
from adamite.torch.views import reach

MISMATCH, MOVED, ALIASED = 1, 2, 4
"""A check's findings: a tensor is not as expected; one other than a gradient has a new address; a
gradient lies in memory that the step writes."""

# A job holds these, then for each row the address of its record, then for each row its findings.
_ROWS, _COLUMNS, _ADDRESSES, _ROW_BYTES, _LOWS, _HIGHS, _RANGES, _LAZY = range(8)
_TENSOR, _PARAMETER, _RECORDS = range(8, 11)
# A record starts with these: a DTensor's type, or 0, and where that holds its shard and its spec.
_WRAPPER, _SHARD_AT, _SPEC_AT, _TENSORS = range(4)
# Then for each tensor it holds these, its sizes and its strides.
_SPEC, _TYPE, _KEYS, _KIND, _ITEMSIZE, _REACH, _ADDRESSED, _AXES, _SHAPE = range(9)
_BLOCK = 32
"""So many rows are fetched into the cache at a time."""

_Exit: TypeAlias = Callable[[Vector], None]


class _Emitter:
    """Emits the C function of a job, and of a tuple of the tensors, column after column."""

    def __init__(self, fields: Fields, job: Vector, tensors: Vector) -> None:
        self.fields, self.code = fields, job.code
        self.job, self.tensors = Words(job), Words(tensors)
        self.rows, self.columns = self.job[_ROWS], self.job[_COLUMNS]
        self.whole = self.tensors[fields.length] == self.rows * self.columns

    def check(self) -> Vector:
        job, everything = self.job, Variable(integer(self.code, 0))
        with counting(0, self.rows, _BLOCK) as first:
            end = least(first + _BLOCK, self.rows)
            with when(self.whole):
                self._prefetch(first, end)
            with counting(first, end) as row:
                findings = Variable(integer(self.code, 0))
                with when(job[_RECORDS + row] != 0):
                    findings.set(self._check_row(row))
                job[_RECORDS + self.rows + row] = findings.get()
                everything.set(everything.get() | findings.get())
        return everything.get()

    def _item(self, row: Vector, column: Vector) -> Words:
        return Words(self.tensors[self.fields.items + column * self.rows + row])

    def _prefetch(self, first: Vector, end: Vector) -> None:
        """Fetch some rows' tensors, which are out of the cache after a backward pass.

        A check goes from link to link and waits for each, whereas this loop is short enough for
        its waits to overlap.
        """
        fields, job, prefetch = self.fields, self.job, self.code.prefetch
        with counting(0, self.columns) as column, counting(first, end) as row:
            item = self._item(row, column)
            with when((item[fields.type] == job[_TENSOR]) | (item[fields.type] == job[_PARAMETER])):
                impl = Words(item[fields.impl])
                for field in (fields.axes, fields.strides, fields.keys):
                    prefetch(impl.address_of(field))
                for field in (fields.data, fields.nbytes):
                    prefetch(Words(impl[fields.storage]).address_of(field))
                with when(column == 1):
                    prefetch(impl[fields.version])

    def _check_row(self, row: Vector) -> Vector:
        code, job = self.code, self.job
        record = Words(job[_RECORDS + row])
        addresses = Words(job[_ADDRESSES] + row * job[_ROW_BYTES])
        findings, at = Variable(integer(code, MISMATCH)), Variable(record.address_of(_TENSORS))
        with attempt(code) as refuse_if:
            refuse_if(self.whole == 0)
            with counting(0, self.columns) as column:
                expected = Words(at.get())
                tensor = self._shard(self._item(row, column), record, expected, column, refuse_if)
                data = self._address(self._impl(tensor, expected, refuse_if), expected, refuse_if)
                with when((column == 0) & (data != 0)), self._if_protected(data, expected[_REACH]):
                    findings.set(findings.get() | ALIASED)
                # A needless write would cost other cores their copy.
                with when(addresses[column] != data):
                    addresses[column] = data
                    findings.set(code.where(column != 0, findings.get() | MOVED, findings.get()))
                at.set(expected.address_of(_SHAPE + 2 * expected[_AXES]))
            findings.set(findings.get() & ~MISMATCH)
        return findings.get()

    def _shard(
        self, item: Words, record: Words, expected: Words, column: Vector, refuse_if: _Exit
    ) -> Words:
        """Give a DTensor's shard, or any other object as it is."""
        tensor, spec = Variable(item.address), Variable(integer(self.code, 0))
        with when(item[self.fields.type] == record[_WRAPPER]):
            tensor.set(item[record[_SHARD_AT]])
            spec.set(item[record[_SPEC_AT]])
        refuse_if(tensor.get() == 0)
        # A DTensor's gradient may come as its bare shard.
        with when(spec.get() != expected[_SPEC]):
            refuse_if((column != 0) | (spec.get() != 0))
        return Words(tensor.get())

    def _impl(self, tensor: Words, expected: Words, refuse_if: _Exit) -> Words:
        """Give the TensorImpl of an object that is of the expected kind, shape and strides."""
        fields, axes = self.fields, expected[_AXES]
        # The type says that it is a tensor, and the keys that it is a plain strided one.
        refuse_if(tensor[fields.type] != expected[_TYPE])
        impl = Words(tensor[fields.impl])
        refuse_if(impl[fields.keys] != expected[_KEYS])
        refuse_if(impl[fields.kind] & 0xFFFFFFFF != expected[_KIND])
        refuse_if(impl[fields.axes] != axes)
        with counting(0, axes) as axis:
            size, stride = expected[_SHAPE + axis], expected[_SHAPE + axes + axis]
            refuse_if(impl[fields.sizes + axis] != size)
            refuse_if((impl[fields.strides + axis] != stride) & (size > 1))
        refuse_if(impl[fields.storage] == 0)
        return impl

    def _address(self, impl: Words, expected: Words, refuse_if: _Exit) -> Vector:
        """Give the address of a tensor that fits its storage, or 0 if it is not to have one."""
        fields, data = self.fields, Variable(integer(self.code, 0))
        with when(expected[_REACH] != 0):
            storage, start = Words(impl[fields.storage]), impl[fields.offset] * expected[_ITEMSIZE]
            refuse_if(start + expected[_REACH] > storage[fields.nbytes])
            with when(expected[_ADDRESSED] != 0):
                refuse_if(storage[fields.data] == 0)
                # A lazy copy must be made real before a write.
                refuse_if(storage[fields.deleter] == self.job[_LAZY])
                data.set(storage[fields.data] + start)
        return data.get()

    @contextmanager
    def _if_protected(self, data: Vector, length: Vector) -> Iterator[None]:
        """Run the block if these bytes meet the footprint, as `Footprint.meetings` would say."""
        job = self.job
        nearest = bisect_right(Words(job[_HIGHS]).__getitem__, job[_RANGES], data)
        with when(nearest < job[_RANGES]), when(Words(job[_LOWS])[nearest] < data + length):
            yield


class Record(NamedTuple):
    """What one parameter's tensors must be like."""

    address: int
    kept: Any
    """Its memory, and the objects whose addresses it holds."""


NO_RECORD = Record(0, None)


class Reader:
    """The compiled check, for the fields of this Python and this torch."""

    def __init__(self) -> None:
        self.fields, self.lazy_deleter = tensor_fields.find()
        kernel = compiler.build(lambda *given: _Emitter(self.fields, *given).check(), 2)
        # PYFUNCTYPE keeps the GIL, so that no other thread changes a tensor while it is being read.
        self.function = ctypes.PYFUNCTYPE(*[ctypes.c_int64] * 3)(kernel.address)

    def record(self, tensors: Sequence[Any]) -> Record:
        """Record a bare gradient, the weights and the state, unless some are not ordinary."""
        shards, specs = internals.local_tensors(tensors), list(internals.specs(tensors))
        addressed = [*map(internals.is_addressable, shards)]
        ordinary = all(addressed) or all(map(internals.is_ordinary, shards))
        if not ordinary or any(x.dim() > tensor_fields.MAX_AXES for x in shards):
            return NO_RECORD
        weights, numbers = tensors[1], [0] * _TENSORS
        if specs[1] is not None:
            places = tensor_fields.wrapper_fields(weights)
            wrappers = {type(x) for x, spec in zip(tensors, specs, strict=True) if spec is not None}
            if places is None or len(wrappers) > 1:
                return NO_RECORD
            numbers, specs[0] = [id(type(weights)), *places], specs[1]
        elif any(spec is not None for spec in specs):
            return NO_RECORD
        for shard, spec, has_address in zip(shards, specs, addressed, strict=True):
            numbers += [0 if spec is None else id(spec), *self._describe(shard, has_address)]
        memory = np.array(numbers, np.int64)
        record = Record(memory.ctypes.data, (memory, specs, [*map(type, (weights, *shards))]))
        if all(addressed):
            return record
        # Another device may keep a tensor's sizes in a place of its own.
        addresses = np.zeros((1, len(tensors)), np.int64)
        check = CompiledCheck(self, [record.address], addresses, addresses.ctypes.data)
        return NO_RECORD if check(tuple(tensors)) & MISMATCH else record

    def _describe(self, x: Tensor, has_address: bool) -> list[int]:
        keys, kind = tensor_fields.keys_of(self.fields, x), tensor_fields.kind_of(self.fields, x)
        memory = x.element_size(), reach(x), has_address
        return [id(type(x)), keys, kind, *memory, x.dim(), *x.shape, *x.stride()]


class CompiledCheck:
    """Checks some rows against their records, and writes their tensors' `addresses`.

    `records` are the addresses of records, which the caller keeps. A row with 0 is passed over.
    """

    def __init__(
        self, reader: Reader, records: Sequence[int], addresses: np.ndarray, start: int
    ) -> None:
        """`start` is the address of `addresses`, which NumPy is slow to tell."""
        rows, columns = addresses.shape
        job = [rows, columns, start, addresses.strides[0], 0, 0, 0, reader.lazy_deleter]
        self._job = array("q", [*job, id(Tensor), id(Parameter), *records, *[0] * rows])
        self._address, self._function = self._job.buffer_info()[0], reader.function
        self._kept = reader, addresses

    def protect(self, footprint: Footprint | None) -> None:
        """From now on, report the gradients that lie in this footprint."""
        self._job[_RANGES] = 0
        self._footprint = footprint
        if footprint is not None:
            lows, highs = footprint.lows, footprint.highs
            ranges = array("q", [lows.ctypes.data, highs.ctypes.data, len(lows)])
            self._job[_LOWS : _RANGES + 1] = ranges

    def __call__(self, tensors: tuple[Any, ...]) -> int:
        """Find all that is amiss in any row, given their tensors column after column."""
        findings: int = self._function(self._address, id(tensors))
        return findings

    def mismatches(self) -> list[int]:
        """List the rows that the last call found wanting."""
        findings = self._job[-self._job[_ROWS] :]
        return [row for row, found in enumerate(findings) if found & MISMATCH]
