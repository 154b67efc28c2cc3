"""The definition of each reduction, shared by every implementation and derivative.

A reduction maps each element to a term (`lift`), combines a slice's terms with an operator starting
from its identity, and maps the total to the result (`finish`).
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxops.core.arguments import accumulation_dtype


class Operator(NamedTuple):
    """Combines two terms, or all those along some axes."""

    name: str
    pair: Callable[[Array, Array], Array]
    along: Callable[..., Array]


ADD = Operator("add", jnp.add, jnp.sum)
MULTIPLY = Operator("multiply", jnp.multiply, jnp.prod)
LARGEST = Operator("max", jnp.maximum, jnp.max)
SMALLEST = Operator("min", jnp.minimum, jnp.min)


def _same(x: Array) -> Array:
    return x


@dataclasses.dataclass(frozen=True, repr=False)
class Reduction:
    """One reduction.

    Attributes:
        name: what profiles and messages call it.
        operator: combines the terms.
        lift: gives each element's term.
        finish: gives the result from the total.
        order: set if the terms depend on magnitudes alone, as in the norm of that order.
        centered: whether the elements are the deviations from the slice's mean.
        averaged: whether the total is divided by the number of elements before it is finished.
    """

    name: str
    operator: Operator
    lift: Callable[[Array], Array] = _same
    finish: Callable[[Array], Array] = _same
    order: float | None = None
    centered: bool = False
    averaged: bool = False

    def __repr__(self) -> str:
        return self.name

    @property
    def picks(self) -> bool:
        """Whether the result is one of the terms, and so has a position."""
        return self.operator in (LARGEST, SMALLEST)

    @property
    def takes_root(self) -> bool:
        """Whether the terms are powers, which may overflow or underflow when the result fits."""
        return self.finish is not _same

    def identity(self, dtype: Any) -> Any:
        """Returns the total of no terms, as a scalar of `dtype`."""
        lowest: float = 0
        highest: float = 1
        if jnp.issubdtype(dtype, jnp.floating):
            has_infinity = jnp.dtype(dtype).type(math.inf) > 0  # Some 8-bit dtypes have none.
            highest = math.inf if has_infinity else float(jnp.finfo(dtype).max)
            lowest = -highest
        elif jnp.issubdtype(dtype, jnp.integer):
            lowest, highest = jnp.iinfo(dtype).min, jnp.iinfo(dtype).max
        lowest = lowest if self.order is None else 0
        by_operator = {ADD: 0, MULTIPLY: 1, LARGEST: lowest, SMALLEST: highest}
        return jnp.dtype(dtype).type(by_operator[self.operator])

    def terms(self, x: Array, dtype: Any) -> Array:
        """Lifts `x` into the dtype that a result of dtype `dtype` accumulates in."""
        if jnp.issubdtype(dtype, jnp.inexact):
            return self.lift(x.astype(accumulation_dtype(x.dtype, dtype)))
        return self.lift(x) if self.picks else self.lift(x).astype(dtype)


def _magnitude(x: Array) -> Array:
    """Returns `abs(x)`, unsigned for signed integers so that the most negative value fits."""
    signed = jnp.issubdtype(x.dtype, jnp.signedinteger)
    return jnp.abs(x).astype(f"u{x.dtype.name}") if signed else jnp.abs(x)


SUM = Reduction("sum", ADD)
MEAN = Reduction("mean", ADD, averaged=True)
PRODUCT = Reduction("prod", MULTIPLY)
NONZERO_PRODUCT = Reduction("prod_no_zeros", MULTIPLY, lambda x: jnp.where(x == 0, 1, x))
MAX = Reduction("max", LARGEST)
MIN = Reduction("min", SMALLEST)
ABSMAX = Reduction("absmax", LARGEST, _magnitude, order=math.inf)
ABSMIN = Reduction("absmin", SMALLEST, _magnitude, order=-math.inf)
NORM0 = Reduction("norm0", ADD, lambda x: jnp.abs(jnp.sign(x)), order=0)
NORM1 = Reduction("norm1", ADD, _magnitude, order=1)
NORM2 = Reduction("norm2", ADD, jnp.square, jnp.sqrt, order=2)
VARIANCE = Reduction("variance", ADD, jnp.square, order=2, centered=True, averaged=True)
DEVIATION = dataclasses.replace(VARIANCE, name="deviation", finish=jnp.sqrt)


@functools.lru_cache(maxsize=128)  # An equal order must give the same object, for `jit`'s cache.
def norm(order: float) -> Reduction:
    """Returns the vector norm of any order."""
    for known in (NORM0, NORM1, NORM2, ABSMAX, ABSMIN):
        if known.order == order:
            return known
    # Integer powers are multiplications.
    power = int(order) if order.is_integer() and abs(order) < 8 else order
    lift, finish = (lambda x: jnp.abs(x) ** power), (lambda total: total ** (1 / order))
    return Reduction(f"norm{order:g}", ADD, lift, finish, order)
