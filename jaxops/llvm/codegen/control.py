"""Loops, branches and variables. `for i in loop(...)` is a loop in the kernel; `range` unrolls."""

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

from jaxops.llvm.codegen import ir
from jaxops.llvm.codegen.values import Index, Operand, Value, alike, constant, index, lanes, minimum


class Var:
    """A `value` that loops and branches may change. It keeps the type of its first one."""

    def __init__(self, first: Value) -> None:
        self._first, self._address = first, ir.allocate(first.type)
        self.value = first

    @property
    def value(self) -> Value:
        return self._first.like(ir.emit(f"load {self._first.type}, ptr {self._address}"))

    @value.setter
    def value(self, x: Operand) -> None:
        new = alike(x, self._first)[0]
        if new.type != self._first.type:
            raise TypeError(f"a variable of type {self._first.type} cannot hold {new.type}")
        ir.do(f"store {new}, ptr {self._address}")


def _labels(count: int) -> list[str]:
    return [ir.fresh("b") for _ in range(count)]


@contextlib.contextmanager
def while_(condition: Callable[[], Value]) -> Iterator[None]:
    head, body, end = _labels(3)
    ir.do(f"br label %{head}\n{head}:")
    ir.do(f"br {condition()}, label %{body}, label %{end}\n{body}:")
    yield
    ir.do(f"br label %{head}\n{end}:")


def loop(start: Index, stop: Index, step: Index = 1) -> Iterator[Value]:
    """Counts upwards in int64."""
    if isinstance(start, int) and isinstance(stop, int) and isinstance(step, int):  # noqa: SIM102
        if len(steps := range(start, stop, step)) <= 1:
            yield from map(index, steps)
            return
    counter = Var(index(start))
    with while_(lambda: counter.value < stop):
        yield (now := counter.value)
        counter.value = now + step


@contextlib.contextmanager
def when(condition: Value | bool) -> Iterator[None]:
    """Runs its block only if a scalar is true."""
    body, end = _labels(2)
    flag = condition if isinstance(condition, Value) else constant(condition, bool)
    ir.do(f"br {flag}, label %{body}, label %{end}\n{body}:")
    yield
    ir.do(f"br label %{end}\n{end}:")


def branch(condition: Value | bool) -> Iterator[bool]:
    """Yields True and then False, to write both sides of a branch on a scalar."""
    if not isinstance(condition, Value):
        yield condition
        return
    yes, no, end = _labels(3)
    ir.do(f"br {condition}, label %{yes}, label %{no}\n{yes}:")
    yield True
    ir.do(f"br label %{end}\n{no}:")
    yield False
    ir.do(f"br label %{end}\n{end}:")


def tiles(size: int, step: int) -> Iterator[tuple[Value, int]]:
    """Covers a fixed size with (start, length): a loop of whole tiles, then a shorter one."""
    whole = size // step * step
    for start in loop(0, whole, step):
        yield start, step
    if whole < size:
        yield index(whole), size - whole


class Span(NamedTuple):
    """The elements of one vector along an axis: `length` from `start`, at most the lanes."""

    start: Index
    length: Index


def spans(start: Index, length: int) -> list[Span]:
    """Cuts a fixed length into vectors, unrolled."""
    return [Span(start + i, min(lanes(), length - i)) for i in range(0, length, lanes())]


def vectors(size: Index, unroll: int = 1) -> Iterator[Span]:
    """Covers an axis with vectors. Loads and stores of the last one leave out its excess lanes."""
    if isinstance(size, int):
        for start, length in tiles(size, unroll * lanes()):
            yield from spans(start, length)
        return
    for start in loop(0, size, lanes()):
        yield Span(start, minimum(size - start, lanes()))


def unrolled(count: Index, factor: int) -> Iterator[Value]:
    """Counts from 0, with `factor` copies of the body in each round of the loop."""
    if factor == 1:
        yield from loop(0, count)
        return
    whole = count - count % factor
    for start in loop(0, whole, factor):
        for i in range(factor):
            yield start + i
    yield from loop(whole, count)
