"""Scalars and vectors, with NumPy's operators. A scalar broadcasts against a vector."""

import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from jaxops.llvm.codegen import ir

Operand: TypeAlias = "Value | float | np.generic"
_FLOATS = {2: "half", 4: "float", 8: "double"}


def lanes() -> int:
    """Returns the number of elements in a vector."""
    return ir.current().cpu.lanes


@functools.cache
def type_of(dtype: np.dtype[Any], length: int = 0) -> str:
    """Returns LLVM's name for a scalar, or for a vector of `length`."""
    integer = "i1" if dtype.kind == "b" else f"i{8 * dtype.itemsize}"
    scalar = _FLOATS[dtype.itemsize] if dtype.kind == "f" else integer
    return f"<{length} x {scalar}>" if length else scalar


def suffix_of(dtype: np.dtype[Any], length: int) -> str:
    """Returns the same as the name of an intrinsic spells it."""
    scalar = f"f{8 * dtype.itemsize}" if dtype.kind == "f" else type_of(dtype)
    return f"v{length}{scalar}" if length else scalar


def _arithmetic(floats: str, signed: str, unsigned: str = "", swap: bool = False) -> Any:
    def method(x: "Value", y: Operand) -> "Value":
        a, b = alike(y, x) if swap else alike(x, y)
        name = {"f": floats, "i": signed}.get(a.dtype.kind, unsigned or signed)
        dtype = np.dtype(bool) if "cmp" in name else a.dtype
        return Value(ir.emit(f"{name} {a}, {b.name}"), dtype, a.length)

    return method


_Binary: TypeAlias = Callable[["Value", Operand], "Value"]


class Value:
    """A scalar, or a vector of `length` elements. `//` and `%` round towards zero."""

    __array_ufunc__ = None  # A NumPy scalar on the left defers to the methods here.

    def __init__(self, name: str, dtype: DTypeLike, length: int = 0) -> None:
        self.name, self.dtype, self.length = name, np.dtype(dtype), length
        self.type = type_of(self.dtype, length)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("a kernel's value is not known in Python; use when(), branch() or where()")

    __add__: _Binary = _arithmetic("fadd", "add")
    __radd__: _Binary = __add__
    __mul__: _Binary = _arithmetic("fmul", "mul")
    __rmul__: _Binary = __mul__
    __sub__: _Binary = _arithmetic("fsub", "sub")
    __rsub__: _Binary = _arithmetic("fsub", "sub", swap=True)
    __truediv__: _Binary = _arithmetic("fdiv", "")
    __rtruediv__: _Binary = _arithmetic("fdiv", "", swap=True)
    __floordiv__: _Binary = _arithmetic("", "sdiv", "udiv")
    __mod__: _Binary = _arithmetic("frem", "srem", "urem")
    __and__: _Binary = _arithmetic("", "and")
    __rand__: _Binary = __and__
    __or__: _Binary = _arithmetic("", "or")
    __ror__: _Binary = __or__
    __xor__: _Binary = _arithmetic("", "xor")
    __lshift__: _Binary = _arithmetic("", "shl")
    __rshift__: _Binary = _arithmetic("", "ashr", "lshr")
    __lt__: _Binary = _arithmetic("fcmp olt", "icmp slt", "icmp ult")
    __le__: _Binary = _arithmetic("fcmp ole", "icmp sle", "icmp ule")
    __gt__: _Binary = _arithmetic("fcmp ogt", "icmp sgt", "icmp ugt")
    __ge__: _Binary = _arithmetic("fcmp oge", "icmp sge", "icmp uge")
    __eq__: _Binary = _arithmetic("fcmp oeq", "icmp eq")  # type: ignore[assignment]
    __ne__: _Binary = _arithmetic("fcmp une", "icmp ne")  # type: ignore[assignment]

    def __neg__(self) -> "Value":
        return self.like(ir.emit(f"fneg {self}")) if self.dtype.kind == "f" else 0 - self

    def __invert__(self) -> "Value":
        return self ^ -1

    def __abs__(self) -> "Value":
        return intrinsic("fabs", self) if self.dtype.kind == "f" else maximum(self, -self)

    def __getitem__(self, lane: "Index") -> "Value":
        return Value(ir.emit(f"extractelement {self}, {index(lane)}"), self.dtype)

    def like(self, name: str) -> "Value":
        return Value(name, self.dtype, self.length)

    def astype(self, dtype: DTypeLike) -> "Value":
        """Converts as C does: an integer wraps, and a float must be in the new type's range."""
        old, new = self.dtype, np.dtype(dtype)
        if type_of(old) == type_of(new):
            return Value(self.name, new, self.length)
        if new.kind == "b":
            return self != 0
        narrows = new.itemsize < old.itemsize
        if old.kind == "f" and new.kind == "f":
            name = "fptrunc" if narrows else "fpext"
        elif "f" in (old.kind, new.kind):
            sign = "s" if "i" in (old.kind, new.kind) else "u"
            name = f"fpto{sign}i" if old.kind == "f" else f"{sign}itofp"
        else:
            name = "trunc" if narrows else "sext" if old.kind == "i" else "zext"
        return Value(ir.emit(f"{name} {self} to {type_of(new, self.length)}"), new, self.length)

    def view(self, dtype: DTypeLike) -> "Value":
        """Reads the same bits as another type. A vector's length follows from the sizes."""
        new = np.dtype(dtype)
        length = self.length * self.dtype.itemsize // new.itemsize
        return Value(ir.emit(f"bitcast {self} to {type_of(new, length)}"), new, length)


Index: TypeAlias = Value | int


def constant(x: Any, dtype: DTypeLike = "float32") -> Value:
    """Returns a scalar."""
    dtype = np.dtype(dtype)
    if dtype.kind == "f":  # LLVM spells every float as the bits of a double.
        return Value("0x" + struct.pack(">d", float(dtype.type(x))).hex(), dtype)
    if dtype.kind == "b":
        return Value("true" if x else "false", dtype)
    half = 2 ** (8 * dtype.itemsize - 1)
    return Value(str((int(x) + half) % (2 * half) - half), dtype)


def index(x: Index) -> Value:
    """Returns an integer as int64, the type of sizes and of loop counters."""
    return x.astype("int64") if isinstance(x, Value) else constant(x, "int64")


def splat(x: Operand, length: int | None = None) -> Value:
    """Returns a vector with `x` in every lane. A Python number is float32."""
    x, length = x if isinstance(x, Value) else constant(x), lanes() if length is None else length
    if x.length == length:
        return x
    if not x.name.startswith("%"):
        return Value(f"splat ({x})", x.dtype, length)
    one = ir.emit(f"insertelement {type_of(x.dtype, 1)} poison, {x}, i64 0")
    return shuffle(Value(one, x.dtype, 1), [0] * length)


def vector_of(numbers: Sequence[int]) -> Value:
    """Returns constant int32 lanes."""
    return Value(f"<{', '.join(f'i32 {i}' for i in numbers)}>", "int32", len(numbers))


def iota(length: int | None = None) -> Value:
    """Returns each lane's number."""
    return vector_of(range(length or lanes()))


def alike(*operands: Operand) -> list[Value]:
    """Gives the operands one type and length. Python numbers adapt; integers widen."""
    values = [x for x in operands if isinstance(x, Value)]
    if not values:
        dtype = "int64" if all(isinstance(x, int) for x in operands) else "float32"
        return [constant(x, dtype) for x in operands]
    if len({x.dtype.kind for x in values}) > 1:
        raise TypeError(f"cannot mix {' and '.join(str(x.dtype) for x in values)}; use astype")
    widest = max((x.dtype for x in values), key=lambda dtype: dtype.itemsize)
    length = max(x.length for x in values)
    return [
        splat(x.astype(widest) if isinstance(x, Value) else constant(x, widest), length)
        for x in operands
    ]


def intrinsic(name: str, *operands: Operand) -> Value:
    """Calls the elementwise `llvm.name`, such as "sqrt"."""
    first, *_ = values = alike(*operands)
    full_name = f"llvm.{name}.{suffix_of(first.dtype, first.length)}"
    return first.like(ir.call(full_name, first.type, *((x.type, x.name) for x in values)))


def fma(x: Operand, y: Operand, z: Operand) -> Value:
    """Returns `x * y + z`, in one instruction where the processor has it."""
    return intrinsic("fmuladd", x, y, z)


def where(condition: Value, x: Operand, y: Operand) -> Value:
    a, b = alike(x, y)
    a, b = (splat(value, max(value.length, condition.length)) for value in (a, b))
    return a.like(ir.emit(f"select {condition}, {a}, {b}"))


def maximum(x: Operand, y: Operand) -> Value:
    """Returns the larger, or `y` if either is NaN, as x86's instruction does."""
    a, b = alike(x, y)
    return where(a > b, a, b)


def minimum(x: Operand, y: Operand) -> Value:
    """Returns the smaller, or `y` if either is NaN."""
    a, b = alike(x, y)
    return where(a < b, a, b)


def clip(x: Value, low: Operand, high: Operand) -> Value:
    """Keeps NaN."""
    return minimum(high, maximum(low, x))


def is_finite(x: Value) -> Value:
    return abs(x) < np.inf


def shuffle(x: Value, picks: Sequence[int], y: Value | None = None) -> Value:
    """Picks lanes from `x` followed by `y`, which is zeros by default."""
    other = y if y is not None else x.like("zeroinitializer")
    return Value(ir.emit(f"shufflevector {x}, {other}, {vector_of(picks)}"), x.dtype, len(picks))


def across(combine: Callable[[Value, Value], Value], x: Value) -> Value:
    """Reduces a vector to a scalar, by halves."""
    while (n := x.length) > 1:
        x = combine(shuffle(x, range(n // 2)), shuffle(x, range(n // 2, n)))
    return x[0] if x.length else x


def total(x: Value) -> Value:
    """Returns the sum of a vector's lanes."""
    return across(Value.__add__, x)


def any_lane(flags: Value) -> Value:
    name = f"llvm.vector.reduce.or.v{flags.length}i1"
    return Value(ir.call(name, "i1", (flags.type, flags.name)), bool) if flags.length else flags
