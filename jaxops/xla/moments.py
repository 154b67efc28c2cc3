"""The mean and variance of each slice, scaled so that the squares stay in range."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxops.numerics.moments import average, pivot, safe_divisor, squares_are_in_range
from jaxops.xla.passes import redo_unless

# If the mean exceeds this many standard deviations, its rounding error shows in the deviations.
_LARGEST_MEAN = 4


class Moments(NamedTuple):
    """One entry for each slice. All but `unit` describe `x * unit`, and are 0 over nothing.

    Attributes:
        unit: a power of two.
        origin, offset: the mean, or 0 without centering. Added up, they would lose the last digits
            of a mean that is far from zero.
        variance: the mean square of the deviations.
    """

    unit: Array
    origin: Array
    offset: Array
    variance: Array


def careful_moments(
    x: Array, where: Array | None, axes: tuple[int, ...], centered: bool, floor: float = 0.0
) -> Moments:
    """Returns the moments, with keepdims. Deviations below `floor` do not matter."""
    unit = 1 / safe_divisor(x, where, axes, centered=centered, floor=floor)
    z, origin, offset = x * unit, jnp.zeros_like(unit), jnp.zeros_like(unit)
    if centered:
        origin = pivot(x, where, axes) * unit
        offset = average(z - origin, where, axes)
        z = z - origin - offset
    return Moments(unit, origin, offset, average(jnp.square(z), where, axes))


def moments(
    x: Array, where: Array | None, axes: tuple[int, ...], centered: bool, floor: float = 0.0
) -> Moments:
    """Uses the plain formula, and `careful_moments` if that was inexact. XLA materializes `x`."""
    mean = average(x, where, axes)
    variance = average(jnp.square(x - mean if centered else x), where, axes)
    zeros, spread = jnp.zeros_like(variance), variance + jnp.square(jnp.asarray(floor, x.dtype))
    plain = Moments(zeros + 1, mean if centered else zeros, zeros, variance)
    exact = squares_are_in_range(spread) & (abs(plain.origin) <= _LARGEST_MEAN * jnp.sqrt(variance))
    careful = functools.partial(careful_moments, x, where, axes, centered, floor)
    return redo_unless(exact, plain, careful)
