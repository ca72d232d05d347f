"""Values whose operators emit LLVM instructions, so that plain Python becomes vector code.

A program is replayed on these to make a kernel. Vectors are explicit, so nothing rests on the
auto-vectoriser. No fast-math flag is set, and multiply-adds are fused here and not at LLVM's
choice, so a vector and a lone element agree to the bit.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

from adamite.tracing.ops import BLOCK, Kind, Ops, Over, merged

_TYPES = {
    "float64": ir.DoubleType(),
    "float32": ir.FloatType(),
    "float16": ir.HalfType(),
    "int64": ir.IntType(64),
    "int32": ir.IntType(32),
    "int16": ir.IntType(16),
    "int8": ir.IntType(8),
    "bool": ir.IntType(1),
}


def _type(dtype: str, width: int) -> Any:
    return _TYPES[dtype] if width == 1 else ir.VectorType(_TYPES[dtype], width)


def _operator(on_floats: str, on_integers: str, reflected: bool = False) -> Callable[..., "Vector"]:
    def method(self: "Vector", other: Any) -> "Vector":
        a, b = self.code.match(*((other, self) if reflected else (self, other)))
        emit = getattr(self.code.builder, on_floats if a.is_float else on_integers)
        return a.like(emit(a.value, b.value))

    return method


def _comparison(sign: str) -> Callable[..., Any]:
    def method(self: "Vector", other: Any) -> "Vector":
        a, b = self.code.match(self, other)
        builder = self.code.builder
        on_floats = builder.fcmp_unordered if sign == "!=" else builder.fcmp_ordered
        emit = on_floats if a.is_float else builder.icmp_signed
        return a.like(emit(sign, a.value, b.value), "bool")

    return method


class Vector:
    """`width` values of one type. A width of 1 is a scalar, and spreads to meet a vector."""

    def __init__(self, code: "Code", value: Any, dtype: str, width: int = 1) -> None:
        self.code, self.value, self.dtype, self.width = code, value, dtype, width
        self.is_float = dtype.startswith("float")
        self._factors: tuple[Vector, Any] | None = None

    def like(self, value: Any, dtype: str | None = None) -> "Vector":
        return Vector(self.code, value, dtype or self.dtype, self.width)

    def __mul__(self, other: Any) -> "Vector":
        product = _operator("fmul", "mul")(self, other)
        product._factors = (self, other) if self.is_float else None
        return product

    def __add__(self, other: Any) -> "Vector":
        for product, addend in ((self, other), (other, self)):
            if isinstance(product, Vector) and product._factors:
                return self.code.call("fmuladd", *product._factors, addend)
        return _operator("fadd", "add")(self, other)

    def __sub__(self, other: Any) -> "Vector":
        if self._factors and isinstance(other, Vector):
            return self + other.like(self.code.builder.fneg(other.value))
        return _operator("fsub", "sub")(self, other)

    __radd__, __rmul__ = __add__, __mul__
    __rsub__ = _operator("fsub", "sub", reflected=True)
    __truediv__ = _operator("fdiv", "")
    __rtruediv__ = _operator("fdiv", "", reflected=True)
    __floordiv__ = _operator("", "udiv")
    __mod__ = _operator("", "urem")
    __and__ = _operator("", "and_")
    __or__ = _operator("", "or_")
    __xor__ = _operator("", "xor")
    __lshift__ = _operator("", "shl")
    __rshift__ = _operator("", "ashr")
    __lt__ = _comparison("<")
    __le__ = _comparison("<=")
    __gt__ = _comparison(">")
    __ge__ = _comparison(">=")
    __eq__ = _comparison("==")
    __ne__ = _comparison("!=")

    def __abs__(self) -> "Vector":
        return self.code.call("fabs", self)

    def __pow__(self, power: Any) -> "Vector":
        if isinstance(power, float) and power == 0.5:
            return self.code.sqrt(self)
        return self.code.call("pow", self, power)

    def __bool__(self) -> bool:
        raise TypeError("A traced value is not known until the kernel runs: use ops.where.")


class Variable:
    """A value that changes in a loop."""

    def __init__(self, initial: Vector) -> None:
        self._initial, self._builder = initial, initial.code.builder
        with self._builder.goto_entry_block():
            self._slot = self._builder.alloca(initial.value.type)
        self.set(initial)

    def get(self) -> Vector:
        return self._initial.like(self._builder.load(self._slot))

    def set(self, new: Vector) -> None:
        self._builder.store(new.value, self._slot)


class Code(Ops):
    """The function being emitted: an `Ops`, and memory access and loops."""

    def __init__(self, builder: Any) -> None:
        self.builder = builder

    def constant(self, number: Any, dtype: str, width: int = 1) -> Vector:
        kind = float if dtype.startswith("float") else int
        numbers = number if isinstance(number, list) else [kind(number)] * width
        value = ir.Constant(_type(dtype, width), numbers if width > 1 else numbers[0])
        return Vector(self, value, dtype, width)

    def spread(self, x: Vector, width: int) -> Vector:
        if x.width == width:
            return x
        blank = ir.Constant(_type(x.dtype, width), ir.Undefined)
        first = self.builder.insert_element(blank, x.value, self.constant(0, "int32").value)
        value = self.builder.shuffle_vector(first, blank, self.constant(0, "int32", width).value)
        return Vector(self, value, x.dtype, width)

    def match(self, *values: Any, width: int = 1) -> list[Vector]:
        """Bring numbers and traced values to one type and width."""
        traced = [x for x in values if isinstance(x, Vector)]
        (dtype,) = {x.dtype for x in traced}
        width = max(width, *(x.width for x in traced))
        return [
            self.spread(x, width) if isinstance(x, Vector) else self.constant(x, dtype, width)
            for x in values
        ]

    def call(self, intrinsic: str, *values: Any) -> Vector:
        arguments = self.match(*values)
        first = arguments[0]
        suffix = (f"v{first.width}" if first.width > 1 else "") + first.dtype.replace("loat", "")
        signature = ir.FunctionType(first.value.type, [first.value.type] * len(arguments))
        function = self.builder.module.declare_intrinsic(
            f"llvm.{intrinsic}.{suffix}", (), signature
        )
        return first.like(self.builder.call(function, [x.value for x in arguments]))

    def sqrt(self, x: Vector) -> Vector:
        return self.call("sqrt", x)

    def log(self, x: Vector) -> Vector:
        return self.call("log", x)

    def exp(self, x: Vector) -> Vector:
        return self.call("exp", x)

    def maximum(self, x: Vector, y: Vector) -> Vector:
        return self.where((x > y) | (x != x), x, y)

    def where(self, condition: Vector, x: Any, y: Any) -> Vector:
        a, b = self.match(x, y, width=condition.width)
        return a.like(self.builder.select(condition.value, a.value, b.value))

    def full_like(self, x: Vector, value: Any) -> Vector:
        return self.match(x, value)[1]

    def _reinterpret(self, x: Vector, dtype: str) -> Vector:
        return x.like(self.builder.bitcast(x.value, _type(dtype, x.width)), dtype)

    def bits(self, x: Vector) -> Vector:
        return self._reinterpret(x, "int32")

    def from_bits(self, x: Vector) -> Vector:
        return self._reinterpret(x, "float32")

    def cast(self, x: Vector, dtype: str) -> Vector:
        if x.dtype == dtype:
            return x
        wider = int(dtype.lstrip("floatin")) > int(x.dtype.lstrip("floatin"))
        if x.is_float != dtype.startswith("float"):
            instruction = "fptosi" if x.is_float else "sitofp"
        elif x.is_float:
            instruction = "fpext" if wider else "fptrunc"
        else:
            instruction = "sext" if wider else "trunc"
        return x.like(getattr(self.builder, instruction)(x.value, _type(dtype, x.width)), dtype)

    def read(
        self, address: Vector, dtype: str, width: int = 1, item: Vector | None = None
    ) -> Vector:
        """Read from an address, or so many items on. LLVM folds only the latter into a load."""
        pointer = self._pointer(address, dtype, width, item)
        return Vector(self, self.builder.load(pointer, align=1), dtype, width)

    def write(self, address: Vector, x: Vector, item: Vector | None = None) -> None:
        self.builder.store(x.value, self._pointer(address, x.dtype, x.width, item), align=1)

    def _pointer(self, address: Vector, dtype: str, width: int, item: Vector | None) -> Any:
        pointer = self.builder.inttoptr(address.value, _TYPES[dtype].as_pointer())
        if item is not None:
            pointer = self.builder.gep(pointer, [item.value])
        return self.builder.bitcast(pointer, _type(dtype, width).as_pointer())

    def scratch(self, size: int) -> Vector:
        """Reserve so many bytes on the stack, from the start of a cache line. Give the address."""
        with self.builder.goto_entry_block():
            slot = self.builder.alloca(ir.ArrayType(_TYPES["int8"], size))
            slot.align = 64
            return Vector(self, self.builder.ptrtoint(slot, _TYPES["int64"]), "int64")

    def prefetch(self, address: Vector) -> None:
        """Ask for a cache line. It is a hint, and harmless at any address."""
        pointer = self.builder.inttoptr(address.value, _TYPES["int8"].as_pointer())
        arguments = [pointer, *map(_TYPES["int32"], (0, 3, 1))]  # to read, and keep, as data
        signature = ir.FunctionType(ir.VoidType(), [x.type for x in arguments])
        function = self.builder.module.declare_intrinsic("llvm.prefetch.p0", (), signature)
        self.builder.call(function, arguments)

    def shuffle(self, x: Vector, y: Vector, picks: Iterable[int]) -> Vector:
        """Pick from the lanes of x and then y, by their numbers."""
        numbers = list(picks)
        mask = self.constant(numbers, "int32", len(numbers))
        return Vector(
            self, self.builder.shuffle_vector(x.value, y.value, mask.value), x.dtype, mask.width
        )

    def load(
        self, address: Vector, dtype: str, width: int, compute: str, paired: bool = False
    ) -> Vector:
        """Read an operand, and widen it as codecs expect.

        `paired` 16-bit values come as the even elements and then the odd ones. Read as 32-bit
        words, they are split by a shift and a mask, with no shuffle between lanes.
        """
        if dtype not in ("int16", "bfloat16"):
            wide = "int32" if dtype == "int8" else compute
            return self.cast(self.read(address, dtype, width), wide)
        if paired:
            pairs = self.read(address, "int32", width // 2)
            high = self.shuffle(pairs << 16, pairs & -0x10000, range(width))
        else:
            high = self.cast(self.read(address, "int16", width), "int32") << 16
        return high >> 16 if dtype == "int16" else self.cast(self.from_bits(high), compute)

    def store(self, address: Vector, dtype: str, x: Vector, paired: bool = False) -> None:
        if dtype not in ("int16", "bfloat16"):
            self.write(address, self.cast(x, dtype))
            return
        high = x << 16 if dtype == "int16" else self.bits(x)
        if not paired:
            self.write(address, self.cast(high >> 16, "int16"))
            return
        half = x.width // 2
        even, odd = (self.shuffle(high, high, range(at, at + half)) for at in (0, half))
        self.write(address, ((even >> 16) & 0xFFFF) | (odd & -0x10000))

    def any_nan(self, x: Vector) -> Vector:
        half = x.width // 2
        low, high = (self.shuffle(x, x, range(at, at + half)).value for at in (0, half))
        mask = self.builder.bitcast(self.builder.fcmp_unordered("uno", low, high), ir.IntType(half))
        return Vector(self, self.builder.icmp_unsigned("!=", mask, mask.type(0)), "bool")

    def reduce(self, x: Vector, kind: Kind, over: Over = "block") -> Vector:
        """Merge the lanes of each block in a vector, or all of a shorter one, in a fixed order."""
        size = min(x.width, BLOCK)
        while size > 1 and x.width > 2:
            lows = [lane for lane in range(x.width) if lane % size < size // 2]
            size //= 2
            halves = (self.shuffle(x, x, [lane + i for lane in lows]) for i in (0, size))
            x = merged(self, kind, *halves)
        if size == 1:
            return x
        lanes = (self.builder.extract_element(x.value, _TYPES["int32"](i)) for i in (0, 1))
        total: Vector = merged(self, kind, *(Vector(self, lane, x.dtype) for lane in lanes))
        return total

    @contextmanager
    def repeat(self, condition: Callable[[], Vector]) -> Iterator[Callable[[Vector], None]]:
        """Put a while loop round the code that the block emits. Give a rarely taken "break if"."""
        test, body, end = (self.builder.append_basic_block() for _ in range(3))

        def leave_if(rare: Vector) -> None:
            onward = self.builder.append_basic_block()
            self.builder.cbranch(rare.value, end, onward).set_weights([1, 10_000])
            self.builder.position_at_end(onward)

        self.builder.branch(test)
        self.builder.position_at_end(test)
        self.builder.cbranch(condition().value, body, end)
        self.builder.position_at_end(body)
        yield leave_if
        # Compile time matters more than anything that LLVM would gain by reshaping these loops.
        self.builder.branch(test).set_metadata("llvm.loop", self._leave_alone())
        self.builder.position_at_end(end)

    def _leave_alone(self) -> Any:
        module = self.builder.module
        hints = [
            module.add_metadata(["llvm.loop.unroll.disable"]),
            module.add_metadata(["llvm.loop.isvectorized", _TYPES["int32"](1)]),
        ]
        node = module.add_metadata([f"loop {len(module.metadata)}", *hints])
        node.operands = (node, *hints)  # LLVM wants a loop's node to start with itself
        return node
