"""Arrays in memory, with shapes. In checked mode every access is tested against its shape."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from jaxops.llvm.codegen import formats, ir
from jaxops.llvm.codegen.control import Span, branch
from jaxops.llvm.codegen.values import (
    Index,
    Operand,
    Value,
    any_lane,
    constant,
    index,
    iota,
    lanes,
    minimum,
    shuffle,
    splat,
    suffix_of,
    type_of,
)

Key: TypeAlias = Index | Span | tuple[Index | Span, ...]
CACHE_LINE = 64


def _plus(a: Index, b: Index) -> Index:
    return b if isinstance(a, int) and a == 0 else a if isinstance(b, int) and b == 0 else a + b


def _times(a: Index, b: Index) -> Index:
    if any(isinstance(x, int) and x == 0 for x in (a, b)):
        return 0
    a = index(a) if isinstance(a, Value) else a
    return a if isinstance(b, int) and b == 1 else a * b


def row_major(shape: Sequence[Index]) -> tuple[Index, ...]:
    """Returns the strides of a dense array."""
    strides: list[Index] = [1]
    for size in reversed(shape[1:]):
        strides.append(_times(size, strides[-1]))
    return tuple(reversed(strides))[: len(shape)]


@dataclasses.dataclass(frozen=True, eq=False)
class Buffer:
    """An array, or a view of one. Floats of every type are loaded and stored as float32.

    `x[i, j]` is a scalar, and `x[i, span]` a vector along the last axis whose excess lanes are 0.
    An index that is a vector gathers. All but the last form can be assigned to.

    Attributes:
        shape, strides: in elements. Each is an int, or a value that is read at run time.
        traced_shape: the sizes in the call that the kernel is being written for. Whatever Python
            decides from one of them becomes part of the kernel.
        start: the elements from `address` to the first one.
        valid: in checked mode, whether the indices that made this view were in range.
        read_only: whether no task writes to it, so that a load may leave a loop.
    """

    name: str
    address: str
    dtype: np.dtype[Any]
    shape: tuple[Index, ...]
    strides: tuple[Index, ...]
    traced_shape: tuple[int, ...]
    start: Index = 0
    valid: Value | None = None
    read_only: bool = False

    def at(self, *indices: Index) -> "Buffer":
        """Indexes the leading axes."""
        start, valid, n = self.start, self.valid, len(indices)
        for i, size, stride in zip(indices, self.shape[:n], self.strides[:n], strict=True):
            start, valid = _plus(start, _times(i, stride)), _within(valid, i, 1, size)
        rest = self.shape[n:], self.strides[n:], self.traced_shape[n:]
        address, start = self._advanced(start)
        return Buffer(self.name, address, self.dtype, *rest, start, valid, self.read_only)

    def _advanced(self, start: Index) -> tuple[str, Index]:
        """Moves a scalar into the address, so that later constant indices cost no arithmetic."""
        if isinstance(start, Value) and not start.length:
            return self._address_of(start), 0
        return self.address, start

    def broadcast_at(self, *indices: Index) -> "Buffer":
        """Indexes the leading axes, of which any may have size 1 at run time."""
        return self.at(*(minimum(i, n - 1) for i, n in zip(indices, self.shape, strict=False)))

    def part(self, first: Index, length: Index | None = None) -> "Buffer":
        """Slices the leading axis."""
        length = self.shape[0] - first if length is None else length
        address, start = self._advanced(_plus(self.start, _times(first, self.strides[0])))
        return dataclasses.replace(
            self,
            address=address,
            shape=(length, *self.shape[1:]),
            start=start,
            valid=_within(self.valid, first, length, self.shape[0]),
        )

    def from_column(self, first: Index) -> "Buffer":
        """Slices the second axis."""
        return self.transpose(1, 0).part(first).transpose(1, 0)

    def transpose(self, *axes: int) -> "Buffer":
        """Reorders the leading axes."""
        order = [*axes, *range(len(axes), len(self.shape))]
        fields = ("shape", "strides", "traced_shape")
        changes: Any = {name: tuple(getattr(self, name)[i] for i in order) for name in fields}
        return dataclasses.replace(self, **changes)

    def reshape(self, *shape: int) -> "Buffer":
        """Reshapes a dense buffer of fixed size."""
        if math.prod(shape) != math.prod(self.traced_shape):
            raise ValueError(f"cannot reshape {self.name} from {self.traced_shape} to {shape}")
        return dataclasses.replace(self, shape=shape, strides=row_major(shape), traced_shape=shape)

    def specialized(self, count: int = 1) -> "Buffer":
        """Makes the last `count` sizes of a dense buffer ints. Other sizes need another kernel."""
        rank = len(self.shape) - count
        shape = (*self.shape[:rank], *self.traced_shape[rank:])
        return dataclasses.replace(self, shape=shape, strides=row_major(shape))

    def __getitem__(self, key: Key) -> Value:
        return formats.decode(self.load_bits(key), self.dtype)

    def __setitem__(self, key: Key, x: Operand) -> None:
        if not isinstance(x, Value):
            x = constant(x, self.dtype if self.dtype.kind in "biu" else "float32")
        address, count = self._locate(key)
        bits = formats.encode(x if count is None else splat(x, x.length or lanes()), self.dtype)
        if count is None or isinstance(count, int):
            if count is not None and count < bits.length:
                bits = shuffle(bits, range(count))
            ir.do(f"store {bits}, ptr {address}, align 1")
        elif _has_masks():
            name = f"llvm.masked.store.{suffix_of(bits.dtype, bits.length)}.p0"
            ir.call(name, "void", (bits.type, bits.name), *_masked(address, count))
        else:
            for whole in branch(count == bits.length):
                place = address if whole else ir.allocate(bits.type)
                ir.do(f"store {bits}, ptr {place}, align 1")
                if not whole:
                    _copy(address, place, count * self.dtype.itemsize)

    def load_bits(self, key: Key) -> Value:
        """Loads without converting. A span of fixed length may be longer than a vector."""
        address, count = self._locate(key)
        stored = formats.stored_type(self.dtype)
        if isinstance(address, Value):
            return _gather(address, stored)
        if count is None:
            return _load(address, stored, 0, self.read_only)
        if isinstance(count, int):
            bits = _load(address, stored, count)
            padding = [count] * (lanes() - count)
            return shuffle(bits, [*range(count), *padding]) if padding else bits
        zeros = Value("zeroinitializer", stored, lanes())
        if _has_masks():
            name = f"llvm.masked.load.{suffix_of(stored, lanes())}.p0"
            arguments = (*_masked(address, count), (zeros.type, zeros.name))
            return zeros.like(ir.call(name, zeros.type, *arguments))
        copy = ir.allocate(zeros.type)
        for whole in branch(count == lanes()):
            ir.do(f"store {_load(address, stored, lanes()) if whole else zeros}, ptr {copy}")
            if not whole:
                _copy(copy, address, count * self.dtype.itemsize)
        return _load(copy, stored, lanes())

    def prefetch(self, count: int, locality: int = 2) -> None:
        """Starts to load the first `count` elements into cache. It may point anywhere."""
        first = self._address_of(self.start)
        for byte in range(0, count * self.dtype.itemsize, CACHE_LINE):
            prefetch(first, byte, locality)

    def _address_of(self, start: Index) -> str:
        if (start := index(start)).name == "0":
            return self.address
        element = type_of(formats.stored_type(self.dtype))
        return ir.offset(self.address, element, start.name, start.type)

    def _locate(self, key: Key) -> tuple[Any, Index | None]:
        """Returns the address, or a vector of them, and the length of a span."""
        *leading, last = (key,) if isinstance(key, Span | Value | int) else key
        count: Index | None = None
        indices: Any = leading
        if isinstance(last, Span):
            row = self.at(*indices)
            if len(row.shape) != 1 or not (isinstance(row.strides[0], int) and row.strides[0] == 1):
                raise IndexError(f"a span must lie along the last, dense axis of {self.name}")
            view, count = row.part(*last), last.length
        elif (view := self.at(*indices, last) if self.shape else self).shape:
            raise IndexError(f"too few indices for {self.name}, which has {len(self.shape)} axes")
        start = index(view.start)
        if view.valid is not None:
            return _checked(view, start, count)
        address = view._address_of(start)
        return (Value(address, "int64", start.length) if start.length else address), count

    def item(self) -> Value:
        """Loads a buffer that has no axes."""
        return self[0]


def prefetch(address: str, byte: Index, locality: int = 2) -> None:
    """Starts to load the cache line so many bytes after an address. It may lie anywhere."""
    line, kinds = ir.offset(address, "i8", index(byte).name), (0, locality, 1)
    ir.call("llvm.prefetch.p0", "void", ("ptr", line), *(("i32", str(n)) for n in kinds))


def _within(valid: Value | None, first: Index, length: Index, size: Index) -> Value | None:
    """Adds a test to `valid`, in checked mode."""
    if not ir.current().cpu.checked:
        return None
    known = [x for x in (first, length, size) if isinstance(x, int)]
    if len(known) == 3 and 0 <= known[0] <= known[0] + known[1] <= known[2]:
        return valid
    if isinstance(length, int) and isinstance(size, int) and length <= size:
        inside = index(first).astype("uint64") <= size - length
    else:
        inside = (index(first) >= 0) & (index(length) >= 0) & (index(first) <= size - length)
    return inside if valid is None else valid & inside


def _checked(view: Buffer, start: Value, count: Index | None) -> tuple[Any, Index | None]:
    """Records a stray access, and sends it to a harmless place."""
    assert view.valid is not None
    module = ir.current()
    if view.name not in module.accesses:
        module.accesses.append(view.name)
    stray, number = any_lane(~view.valid), module.accesses.index(view.name) + 1
    earlier = ir.emit(f"load i32, ptr {module.fault}")
    ir.do(
        f"store i32 {ir.emit(f'select {stray}, i32 {number}, i32 {earlier}')}, ptr {module.fault}"
    )
    module.definitions.setdefault(
        "nowhere", "@nowhere = internal global [512 x i8] zeroinitializer"
    )
    kind, nowhere = "ptr", "@nowhere"
    if start.length:
        kind, nowhere = f"<{start.length} x ptr>", "splat (ptr @nowhere)"
    address = ir.emit(f"select {stray}, {kind} {nowhere}, {kind} {view._address_of(start)}")
    if isinstance(count, Value):
        count = minimum(count.astype("uint64"), lanes()).astype("int64")
    return (Value(address, "int64", start.length) if start.length else address), count


def _load(address: str, dtype: np.dtype[Any], length: int, invariant: bool = False) -> Value:
    load = f"load {type_of(dtype, length)}, ptr {address}, align 1"
    return Value(ir.emit(load + ", !invariant.load !{}" * invariant), dtype, length)


def _gather(addresses: Value, dtype: np.dtype[Any]) -> Value:
    n, result = addresses.length, Value("poison", dtype, addresses.length)
    arguments = (f"<{n} x ptr>", addresses.name), ("i32", "1"), (f"<{n} x i1>", "splat (i1 true)")
    name = f"llvm.masked.gather.{suffix_of(dtype, n)}.v{n}p0"
    return result.like(ir.call(name, result.type, *arguments, (result.type, result.name)))


def _has_masks() -> bool:
    """Elsewhere LLVM would turn a masked access into a branch for each lane."""
    return ir.current().cpu.has("avx512bw") and lanes() == 16


def _masked(address: str, count: Value) -> tuple[tuple[str, str], ...]:
    mask = iota() < count.astype("int32")
    return ("ptr", address), ("i32", "1"), (mask.type, mask.name)


def _copy(target: str, source: str, size: Value) -> None:
    ir.call("memcpy", "ptr", ("ptr", target), ("ptr", source), ("i64", index(size).name))
