"""The combining steps. Each is written once, for threads, blocks and partial results alike."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels.skeleton.program import MAX, MIN, SUM, Combiner, Group, Operator, State

# The position of an element that takes no part. Every true position is smaller.
NOWHERE = MIN.identity(np.int32)

_ZERO = np.float32(0)
_FLOAT32 = np.finfo(np.float32)
_EXPONENT_BITS = 0x7F800000
# Less the bits of 2**k, these are the bits of 2**-k.
_RECIPROCAL_BITS = 0x7F000000
# Fewer than 2**31 floats that are not all equal deviate by over 2**-40 of their mean. Rounding
# gives equal ones a deviation under 2**-42 of it, which would be normalized to 1.
_NO_DEVIATION = 2.0**-41


def partwise(operators: Sequence[Operator], dtype: Any = np.float32) -> Combiner:
    """Combines each part of the state by its own operator."""

    def collapse(group: Group) -> State:
        return tuple(group.fold(op, lambda s, i=i: s[i]) for i, op in enumerate(operators))

    return Combiner(tuple(op.identity(dtype) for op in operators), collapse)


def first_extreme(operator: Operator, dtype: Any) -> Combiner:
    """Combines (value, position) into the extreme value and the first position that has it."""

    def position_if_best(state: State, best: Array) -> Array:
        value, position = state
        # The operator propagates NaN, so any NaN here is the best value.
        return jnp.where((value == best) | jnp.isnan(value), position, NOWHERE)

    def collapse(group: Group) -> State:
        best = group.fold(operator, lambda state: state[0])
        return best, group.fold(MIN, position_if_best, best)

    return Combiner((operator.identity(dtype), NOWHERE), collapse)


def finite(x: Array) -> Array:
    """Clamps the infinities, so that subtracting the result from one does not give NaN."""
    return jnp.clip(x, _FLOAT32.min, _FLOAT32.max)


def exp(x: Array) -> Array:
    """Returns e**x in half the instructions of `jnp.exp`: the hardware's base is 2."""
    return jnp.exp2(x * math.log2(math.e))


def _exponentials(group: Group) -> State:
    peak = group.fold(MAX, lambda state: state[0])
    return peak, group.fold(SUM, lambda state, top: state[1] * exp(state[0] - top), finite(peak))


# (peak, total) stands for the sum total * exp(peak). An element x is (x, 1).
EXPONENTIALS = Combiner((MAX.identity(np.float32), _ZERO), _exponentials)


def power_of_two(magnitude: Array) -> tuple[Array, Array]:
    """Returns a power of two near `magnitude`, and its reciprocal. Scaling by them is exact."""
    bits = lax.bitcast_convert_type(magnitude, jnp.int32) & _EXPONENT_BITS
    # Keeps both of them normal numbers, whatever the magnitude.
    bits = jnp.clip(bits, 1 << 23, _RECIPROCAL_BITS - (1 << 23))
    unit, inverse = (
        lax.bitcast_convert_type(b, jnp.float32) for b in (bits, _RECIPROCAL_BITS - bits)
    )
    return unit, inverse


def _count(group: Group) -> tuple[Any, Any]:
    """Sums the states' first parts. Returns the sum and its reciprocal, kept finite."""
    count = group.fold(SUM, lambda state: state[0])
    return count, 1 / (count if isinstance(count, float) else jnp.maximum(count, 1))


def _norm(group: Group) -> State:
    unit, inverse = power_of_two(group.fold(MAX, lambda state: abs(state[0])))
    squares = group.fold(SUM, lambda state, inverse: jnp.square(state[0] * inverse), inverse)
    return (jnp.sqrt(squares) * unit,)


# (norm,): the 2-norm of norms is the 2-norm of the whole. An element x is (x,).
NORM = Combiner((_ZERO,), _norm)


def _root_mean_square(group: Group) -> State:
    count, share = _count(group)
    unit, inverse = power_of_two(group.fold(MAX, lambda state: abs(state[1])))
    squares = group.fold(SUM, lambda s, inverse: s[0] * jnp.square(s[1] * inverse), inverse)
    return count, jnp.sqrt(squares * share) * unit


# (count, root mean square). An element x is (1, x).
ROOT_MEAN_SQUARE = Combiner((_ZERO, _ZERO), _root_mean_square)


def _moments(group: Group) -> State:
    def offset(state: State, inverse: Array, mean: Array) -> Array:
        return (state[1] * inverse - mean) + state[2] * inverse

    def square(state: State, inverse: Array, mean: Array, correction: Array) -> Array:
        between = offset(state, inverse, mean) - correction
        return state[0] * (jnp.square(between) + jnp.square(state[3] * inverse))

    count, share = _count(group)
    unit, inverse = power_of_two(group.fold(MAX, lambda s: jnp.maximum(abs(s[1]), s[3])))
    mean = share * group.fold(SUM, lambda s, inverse: s[0] * (s[1] * inverse), inverse)
    correction = share * group.fold(SUM, lambda s, *known: s[0] * offset(s, *known), inverse, mean)
    deviation = jnp.sqrt(share * group.fold(SUM, square, inverse, mean, correction))

    constant = deviation < _NO_DEVIATION * abs(mean)
    mean = jnp.where(constant, mean + correction, mean)
    correction, deviation = (jnp.where(constant, _ZERO, x) for x in (correction, deviation))
    return count, mean * unit, correction * unit, deviation * unit


# (count, mean, correction, standard deviation). The correction is what rounding took from the
# mean, which matters where the mean dwarfs the deviation. An element x is (1, x, 0, 0).
MOMENTS = Combiner((_ZERO,) * 4, _moments)
