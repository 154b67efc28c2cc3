"""The mean and variance of each slice in two passes, with no intermediate of the input's size."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxops.core.arguments import accumulation_dtype
from jaxops.core.moments import average, pivot, safe_divisor
from jaxops.xla.passes import separate_copies


class Moments(NamedTuple):
    """One entry for each slice. All but `unit` describe `x * unit`.

    Attributes:
        unit: a power of two that keeps the squares in range.
        mean: two terms, or none without centering. Added up, they would lose the last digits of
            a mean that is far from zero.
        variance: the mean square of the deviations.
    """

    unit: Array
    mean: tuple[Array, ...]
    variance: Array


def moments(
    x: Array, unit: Array | None, axes: tuple[int, ...], centered: bool, on_cpu: bool
) -> Moments:
    """Returns the moments of `x * unit`, keeping the axes. None stands for 1."""
    mean: tuple[Array, ...] = ()
    if centered:
        mean = (deviations(pivot(x, None, axes), unit, ()),)
        mean += (average(deviations(x, unit, mean), None, axes),)
        x, unit, mean = next(separate_copies((x, unit, mean), on_cpu))
    variance = average(jnp.square(deviations(x, unit, mean)), None, axes)
    return Moments(jnp.ones_like(variance) if unit is None else unit, mean, variance)


def careful_moments(
    x: Array, axes: tuple[int, ...], centered: bool, on_cpu: bool, floor: float = 0.0
) -> Moments:
    """Returns the moments in units chosen for each slice. Sizes below `floor` do not matter."""
    unit = 1 / safe_divisor(x, axes, centered=centered, floor=floor)
    return moments(x, unit, axes, centered, on_cpu)


def deviations(x: Array, unit: Array | None, mean: tuple[Array, ...]) -> Array:
    """Returns `x * unit` less the terms of the mean, in at least float32."""
    z = x.astype(accumulation_dtype(x.dtype))
    z = z if unit is None else z * unit
    for term in mean:
        z -= term
    return z
