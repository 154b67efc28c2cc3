"""What an op tells the skeleton. A slice is the elements that one reduction runs over."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array

# Operands and the results of earlier stages, by name and all of one shape. Floats are float32.
Values: TypeAlias = Mapping[str, Array]
# Stands for some elements of a slice. A part that is the same for all may be a Python number.
State: TypeAlias = tuple[Any, ...]

# The name under which `Values` offers each element's position in its slice.
POSITION = "position"


def where_masked(values: Values, x: Array, otherwise: Any) -> Array:
    """Returns `x`, but `otherwise` at the elements that the operand "where", if any, leaves out."""
    return jnp.where(values["where"], x, otherwise) if "where" in values else x


class Operator(NamedTuple):
    """A commutative operation that Mosaic can apply across threads."""

    pair: Callable[..., Array]
    along: Callable[..., Array]
    float_identity: float
    integer_identity: int

    def identity(self, dtype: Any) -> Any:
        if jnp.issubdtype(dtype, jnp.floating):
            return np.float32(self.float_identity)
        return np.int32(self.integer_identity)


SUM = Operator(jnp.add, jnp.sum, 0.0, 0)
PRODUCT = Operator(jnp.multiply, jnp.prod, 1.0, 1)
MIN = Operator(jnp.minimum, jnp.min, np.inf, 2**31 - 1)
MAX = Operator(jnp.maximum, jnp.max, -np.inf, -(2**31))


class Members(NamedTuple):
    """An array of states. By default each of them is already one to a result.

    Attributes:
        state: the states, part by part.
        reduce: applies an operator over the members that share a result.
        spread: hands each member a copy of its result.
    """

    state: State
    reduce: Callable[[Operator, Any], Any] = lambda _, x: x
    spread: Callable[[Any], Any] = lambda x: x


class Group:
    """States to be combined, wherever they lie: in one thread, in a block, or in HBM."""

    def __init__(self, *members: Members) -> None:
        self._members = members

    def fold(self, operator: Operator, term: Callable[..., Any], *known: Any) -> Any:
        """Reduces `term(state, *known)` over the group. `known` come from earlier folds."""
        parts = [m.reduce(operator, term(m.state, *map(m.spread, known))) for m in self._members]
        return functools.reduce(operator.pair, parts)


class Combiner(NamedTuple):
    """The combining step. It must not depend on the order or the grouping of the states.

    Attributes:
        identity: the state of no elements.
        collapse: gives the one state that stands for a group of them.
    """

    identity: State
    collapse: Callable[[Group], State]


class Stage(NamedTuple):
    """One reduction of every slice.

    Attributes:
        combiner: the combining step.
        lift: gives the state of each element on its own.
        finish: turns a whole slice's state into named results.
    """

    combiner: Combiner
    lift: Callable[[Values], State]
    finish: Callable[[State], Values]


@dataclasses.dataclass(frozen=True)
class Program:
    """Reductions of each slice, one after another, then a map over its elements.

    Attributes:
        name: what profiles call the kernel.
        stages: the reductions.
        per_slice: the names of the stages' results that are outputs.
        per_element: gives the other outputs, by name and in their own types.
        summed_to: for those of them that are summed, in float32, the shape of the sum.
    """

    name: str
    stages: Sequence[Stage]
    per_slice: Sequence[str] = ()
    per_element: Callable[[Values], Values] | None = None
    summed_to: Mapping[str, tuple[int, ...]] = dataclasses.field(default_factory=dict)
