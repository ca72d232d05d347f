"""Emits what a kernel has besides arithmetic: arrays of words, branches, counted loops, atomics.

The body of a `with` block here runs once in Python, and what it emits runs as often as it says.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeAlias

from llvmlite import ir

from adamite.engines.cpu import native
from adamite.engines.cpu.vector_ops import Code, Variable, Vector

Integer: TypeAlias = int | Vector


def integer(code: Code, x: Integer) -> Vector:
    return x if isinstance(x, Vector) else code.constant(x, "int64")


def least(x: Vector, y: Integer) -> Vector:
    return x.code.where(x < y, x, y)


class Words:
    """The array of int64 at an address."""

    def __init__(self, address: Vector) -> None:
        self.code, self.address = address.code, address

    def address_of(self, index: Integer) -> Vector:
        address: Vector = self.address + 8 * index
        return address

    def __getitem__(self, index: Integer) -> Vector:
        return self.code.read(self.address_of(index), "int64")

    def __setitem__(self, index: Integer, value: Integer) -> None:
        self.code.write(self.address_of(index), integer(self.code, value))

    def fetch_add(self, index: Integer, amount: Integer) -> Vector:
        """Add to a word atomically, and give what it was."""
        builder, addend = self.code.builder, integer(self.code, amount)
        pointer = builder.inttoptr(self.address_of(index).value, addend.value.type.as_pointer())
        return addend.like(builder.atomic_rmw("add", pointer, addend.value, "acq_rel"))


@contextmanager
def when(condition: Vector) -> Iterator[None]:
    """Run the block if a condition holds."""
    with condition.code.builder.if_then(condition.value):
        yield


@contextmanager
def attempt(code: Code) -> Iterator[Callable[[Vector], None]]:
    """Run the block once. Give a rarely taken way to leave it early, as `Code.repeat` does."""
    with code.repeat(lambda: code.constant(1, "bool")) as leave_if:
        yield leave_if
        leave_if(code.constant(1, "bool"))


@contextmanager
def counting(start: Integer, stop: Vector, step: Integer = 1) -> Iterator[Vector]:
    """Run the block for each number of `range(start, stop, step)`. The step is positive."""
    counter = Variable(integer(stop.code, start))
    with stop.code.repeat(lambda: counter.get() < stop):
        number = counter.get()
        yield number
        counter.set(number + step)


@contextmanager
def counting_quickly(stop: Vector) -> Iterator[Vector]:
    """Count from 0 in a short loop that LLVM may unroll, which is slow to compile."""
    builder, counter = stop.code.builder, Variable(integer(stop.code, 0))
    builder.branch(test := builder.append_basic_block())
    builder.position_at_end(test)
    number = counter.get()
    with when(number < stop):
        yield number
        counter.set(number + 1)
        builder.branch(test)


def bisect_right(item: Callable[[Vector], Vector], length: Vector, x: Vector) -> Vector:
    """Count the items of a sorted sequence that are no greater than x."""
    code = x.code
    low, high = Variable(integer(code, 0)), Variable(length)
    with code.repeat(lambda: low.get() < high.get()):
        middle = (low.get() + high.get()) >> 1
        beyond = item(middle) <= x
        low.set(code.where(beyond, middle + 1, low.get()))
        high.set(code.where(beyond, high.get(), middle))
    return low.get()


@contextmanager
def in_fpu_mode(mode: Vector) -> Iterator[None]:
    """Run the block with this value in the thread's MXCSR. Only x86 is slowed by denormals."""
    if not native.X86:
        yield
        return
    code, builder = mode.code, mode.code.builder

    def call(intrinsic: str, address: Vector) -> None:
        pointer = builder.inttoptr(address.value, ir.IntType(8).as_pointer())
        signature = ir.FunctionType(ir.VoidType(), [pointer.type])
        builder.call(builder.module.declare_intrinsic(intrinsic, (), signature), [pointer])

    callers = code.scratch(8)
    code.write(ours := callers + 4, code.cast(mode, "int32"))
    call("llvm.x86.sse.stmxcsr", callers)
    call("llvm.x86.sse.ldmxcsr", ours)
    yield
    call("llvm.x86.sse.ldmxcsr", callers)
