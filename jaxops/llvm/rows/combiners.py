"""How the terms of a slice are combined: sums, extremes, and extremes with their positions."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from jaxops.llvm.codegen import ir
from jaxops.llvm.codegen.values import Value, alike, constant, maximum, minimum, where

State: TypeAlias = Sequence[Value]
Merge: TypeAlias = Callable[[State, State], State]
# The position of the winner among no elements.
NOWHERE = 2**31 - 1


class Combiner(NamedTuple):
    """Reduces terms, each of which is a few values.

    Attributes:
        identity: the state of no terms. Its dtypes are those of the totals, which may be wider
            than the terms'.
        merge: joins two states in any order.
        append: joins a state to a later one, if that is cheaper.
    """

    identity: State
    merge: Merge
    append: Merge | None = None


def product(x: Value, y: Value) -> Value:
    """Returns `x * y` as a term of `sums`, which may add it without rounding it."""
    return _contracted("fmul", x, y)


def _contracted(name: str, x: Value, y: Value) -> Value:
    x, y = alike(x, y)
    return x.like(ir.emit(f"{name} contract {x}, {y.name}"))


def add(a: State, b: State) -> State:
    """Merges sums."""
    pairs = zip(a, b, strict=True)
    return [_contracted("fadd", x, y) if x.dtype.kind == "f" else x + y for x, y in pairs]


def sums(count: int = 1, dtype: Any = "float64") -> Combiner:
    """Adds a few terms in their own dtype, and those sums in `dtype`. So length costs no digits."""
    return Combiner([constant(0, dtype)] * count, add)


def peak() -> Combiner:
    """Finds the largest float32, for a caller that notices NaN in a later pass."""
    return Combiner([constant(-math.inf)], lambda a, b: [maximum(a[0], b[0])])


def _holds(largest: bool, a: Value, b: Value) -> Value:
    """Tells where `a` wins against `b` or ties with it. NaN wins."""
    holds = a >= b if largest else a <= b
    return holds | (a != a) if a.dtype.kind == "f" else holds


def extreme(largest: bool, identity: Value) -> Combiner:
    """Finds the largest or smallest term, or NaN."""

    def merge(a: State, b: State) -> State:
        best = (maximum if largest else minimum)(a[0], b[0])
        return [where(a[0] != a[0], a[0], best) if best.dtype.kind == "f" else best]

    return Combiner([identity], merge)


def first_extreme(largest: bool, identity: Value, masked: bool) -> Combiner:
    """Does the same for terms (key, position). The lowest position wins a tie.

    Unless the terms are `masked`, a slice of nothing but the identity may give `NOWHERE`.
    """
    holds = functools.partial(_holds, largest)

    def pick(keep: Value, a: State, b: State) -> State:
        return [where(keep, x, y) for x, y in zip(a, b, strict=True)]

    def merge(a: State, b: State) -> State:
        return pick(holds(a[0], b[0]) & (~holds(b[0], a[0]) | (a[1] < b[1])), a, b)

    def append(a: State, b: State) -> State:
        keep = holds(a[0], b[0])
        return pick(keep & (a[1] != NOWHERE) if masked else keep, a, b)

    return Combiner([identity, constant(NOWHERE, np.int32)], merge, append)
