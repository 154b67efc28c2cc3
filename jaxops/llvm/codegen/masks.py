"""Loops over the few lanes that pass a test."""

from collections.abc import Iterator

from jaxops.llvm.codegen import ir
from jaxops.llvm.codegen.control import Var, while_
from jaxops.llvm.codegen.values import Value, index


def true_lanes(flags: Value) -> Iterator[Value]:
    """Yields their numbers in rising order. The vector has 8, 16, 32 or 64 lanes."""
    bits = Value(ir.emit(f"bitcast {flags} to i{flags.length}"), f"uint{flags.length}")
    left = Var(index(bits))
    with while_(lambda: left.value != 0):
        now = left.value
        yield now.like(ir.call("llvm.cttz.i64", "i64", ("i64", now.name), ("i1", "true")))
        left.value = now & now - 1
