"""SIMD vectors: a few numbers that the processor handles with one instruction.

These classes compute nothing. Each operation emits an LLVM instruction, which LLVM then
compiles to whatever this processor has: AVX-512, AVX2, NEON, or scalar arithmetic.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partialmethod
from typing import Any

from llvmlite import ir
from numba.core import cgutils
from numba.core.registry import cpu_target

I8, I16, I32, I64, F32 = *map(ir.IntType, (8, 16, 32, 64)), ir.FloatType()
_FLAGS = ("contract",)  # sums stay in the order written, which is one that needs few registers
FEATURES = cpu_target.target_context.codegen().magic_tuple()[2].split(",")
LANES = 16 if "+avx512bw" in FEATURES else 8  # floats in a register. It changes only the speed


@dataclass(frozen=True)
class Vector:
    code: Any  # the builder that instructions are written to
    value: Any

    def __len__(self) -> int:
        return int(self.value.type.count)

    def _apply(self, on_ints: str, on_floats: str, other: Any) -> "Vector":
        """Emit an elementwise operation. As in numpy, `other` may be a vector, a list or a number."""
        if self.value.type.element == F32:
            return self._new(
                getattr(self.code, on_floats)(self.value, self._like(other), flags=_FLAGS)
            )
        return self._new(getattr(self.code, on_ints)(self.value, self._like(other)))

    __add__ = partialmethod(_apply, "add", "fadd")
    __sub__ = partialmethod(_apply, "sub", "fsub")
    __mul__ = partialmethod(_apply, "mul", "fmul")
    __and__ = partialmethod(_apply, "and_", "")
    __or__ = partialmethod(_apply, "or_", "")
    __lshift__ = partialmethod(_apply, "shl", "")
    __rshift__ = partialmethod(_apply, "lshr", "")

    def signed_shift(self, bits: int) -> "Vector":
        """Shift right, and keep the sign."""
        return self._apply("ashr", "", bits)

    def pick(self, lanes: Iterable[int], more: "Vector | None" = None) -> "Vector":
        """Shuffle lanes, like numpy's `concatenate([self, more])[lanes]`."""
        lanes = list(lanes)
        mask = ir.Constant(ir.VectorType(I32, len(lanes)), lanes)
        return self._new(self.code.shuffle_vector(self.value, (more or self).value, mask))

    def join(self, more: "Vector") -> "Vector":
        return self.pick(range(2 * len(self)), more)

    def padded(self, count: int) -> "Vector":
        """The vector, padded with zeros to `count` lanes."""
        return self.pick([min(i, len(self)) for i in range(count)], self._new(self._like(0)))

    def widen(self, type: Any, signed: bool = False) -> "Vector":
        extend = self.code.sext if signed else self.code.zext
        return self._new(extend(self.value, ir.VectorType(type, len(self))))

    def floats(self) -> "Vector":
        is_whole = isinstance(self.value.type.element, ir.IntType)
        convert = self.code.sitofp if is_whole else self.code.fpext
        return self._new(convert(self.value, ir.VectorType(F32, len(self))))

    def view(self, type: Any, count: int | None = None) -> "Vector":
        """The same bits, read as another type."""
        return self._new(self.code.bitcast(self.value, ir.VectorType(type, count or len(self))))

    def where_zero(self, then: "Vector", otherwise: "Vector") -> "Vector":
        is_zero = self.code.icmp_unsigned("==", self.value, self._like(0))
        return self._new(self.code.select(is_zero, then.value, otherwise.value))

    def pair_products(self, other: "Vector") -> "Vector":
        """int16 [2n] -> int32 [n]: multiply, and add neighbours. Processors do this in one step."""
        products = self.widen(I32, signed=True) * other.widen(I32, signed=True)
        return products.pick(range(0, len(self), 2)) + products.pick(range(1, len(self), 2))

    def looked_up(self, table: list[int]) -> "Vector":
        """16 bytes, each from 0 to 15, replaced by those entries of a table of signed bytes."""
        entries = self._like(table)
        if "+ssse3" in FEATURES or "+neon" in FEATURES:  # each has one instruction for it
            name = (
                "llvm.x86.ssse3.pshuf.b.128"
                if "+ssse3" in FEATURES
                else "llvm.aarch64.neon.tbl1.v16i8"
            )
            type = ir.FunctionType(entries.type, [entries.type] * 2)
            function = cgutils.get_or_insert_function(self.code.module, type, name)
            return self._new(self.code.call(function, [entries, self.value]))
        found = entries
        for lane in map(I32, range(16)):
            entry = self.code.extract_element(entries, self.code.extract_element(self.value, lane))
            found = self.code.insert_element(found, entry, lane)
        return self._new(found)

    def pinned(self) -> "Vector":
        """The same vector, which LLVM may not rearrange with its neighbours. It costs no instruction."""
        type = self.value.type
        floats = self.view(F32, len(self) * type.element.width // 32).value
        name, signature = (
            f"llvm.arithmetic.fence.v{floats.type.count}f32",
            ir.FunctionType(floats.type, [floats.type]),
        )
        fence = cgutils.get_or_insert_function(self.code.module, signature, name)
        return self._new(self.code.bitcast(self.code.call(fence, [floats]), type))

    def folded(self, count: int = LANES) -> "Vector":
        """Add the vector's halves together, again and again, until `count` lanes are left."""
        if len(self) <= count:
            return self
        half = len(self) // 2
        return (self.pick(range(half)) + self.pick(range(half, 2 * half))).folded(count)

    def sum(self) -> Any:
        return self.code.extract_element(self.folded(1).value, I32(0))

    def _like(self, other: Any) -> Any:
        if isinstance(other, Vector):
            return other.value if len(other) == len(self) else other.pick([0] * len(self)).value
        return ir.Constant(
            self.value.type, other if isinstance(other, list) else [other] * len(self)
        )

    def _new(self, value: Any) -> "Vector":
        return Vector(self.code, value)


@dataclass(frozen=True)
class Memory:
    """A pointer, to load and store vectors through. Offsets are in bytes."""

    code: Any
    pointer: Any

    @classmethod
    def at(cls, code: Any, address: Any) -> "Memory":
        return cls(code, code.inttoptr(address, I8.as_pointer()))

    def skip(self, count: Any, size: Any = 1) -> "Memory":
        """The pointer `count` items of `size` bytes further on. Either may be a run-time value."""
        count, size = (I64(n) if isinstance(n, int) else n for n in (count, size))
        return Memory(self.code, self.code.gep(self.pointer, [self.code.mul(count, size)]))

    def read(self, type: Any, count: int, offset: int = 0) -> Vector:
        pointer = self.code.bitcast(
            self.skip(offset).pointer, ir.VectorType(type, count).as_pointer()
        )
        return Vector(self.code, self.code.load(pointer, align=1))

    def write(self, vector: Vector, offset: int = 0) -> None:
        pointer = self.code.bitcast(self.skip(offset).pointer, vector.value.type.as_pointer())
        self.code.store(vector.value, pointer, align=1)

    def prefetch(self, offset: int) -> None:
        """Prefetch a cache line that will be wanted soon. An invalid address does no harm."""
        type = ir.FunctionType(ir.VoidType(), [self.pointer.type, I32, I32, I32])
        function = cgutils.get_or_insert_function(self.code.module, type, "llvm.prefetch.p0")
        self.code.call(function, [self.skip(offset).pointer, I32(0), I32(3), I32(1)])


class Total:
    """An accumulator: a vector that starts at zero, and that a loop adds to."""

    def __init__(self, code: Any, type: Any = F32, lanes: int = LANES) -> None:
        self._code, zeros = code, ir.Constant(ir.VectorType(type, lanes), None)
        self._place = cgutils.alloca_once_value(code, zeros)

    @property
    def vector(self) -> Vector:
        return Vector(self._code, self._code.load(self._place))

    def add(self, vector: Vector) -> None:
        total = self.vector + vector
        # LLVM would put whole numbers' additions off until the end, and run out of registers.
        is_whole = total.value.type.element != F32
        self._code.store((total.pinned() if is_whole else total).value, self._place)


@contextmanager
def loop(code: Any, count: Any, step: int = 1) -> Iterator[Any]:
    """Emit the loop `for index in range(count // step)`."""
    with cgutils.for_range(code, code.udiv(count, I64(step))) as steps:
        yield steps.index
