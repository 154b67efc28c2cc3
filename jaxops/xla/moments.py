"""The mean and variance of each slice in two passes, with no intermediate of the input's size."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxops.core.arguments import accumulation_dtype
from jaxops.numerics.moments import average, masked, pivot, safe_divisor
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
    x: Array,
    where: Array | None,
    unit: Array | None,
    axes: tuple[int, ...],
    centered: bool,
    stored: bool,
) -> Moments:
    """Returns the moments of `x * unit`, keeping the axes. None stands for 1.

    An `x` that is `stored` is read afresh in each pass. Over nothing, the moments are 0.
    """
    mean: tuple[Array, ...] = ()
    if centered:
        # Any element serves, and the first costs no pass. But XLA stores what it takes a slice of.
        first = tuple(slice(1 if a in axes else None) for a in range(x.ndim))
        has_first = stored and where is None and x.size
        wide = x.astype(accumulation_dtype(x.dtype))
        mean = (deviations(x[first] if has_first else pivot(wide, where, axes), None, unit, ()),)
        mean += (average(deviations(x, where, unit, mean), where, axes),)
        x, unit, mean = next(separate_copies((x, unit, mean), stored))
    variance = average(jnp.square(deviations(x, where, unit, mean)), where, axes)
    return Moments(jnp.ones_like(variance) if unit is None else unit, mean, variance)


def careful_moments(
    x: Array,
    where: Array | None,
    axes: tuple[int, ...],
    centered: bool,
    stored: bool,
    floor: float = 0.0,
) -> Moments:
    """Returns the moments in units chosen for each slice. Sizes below `floor` do not matter."""
    unit = 1 / safe_divisor(x, where, axes, centered=centered, floor=floor)
    return moments(x, where, unit, axes, centered, stored)


def deviations(x: Array, where: Array | None, unit: Array | None, mean: tuple[Array, ...]) -> Array:
    """Returns `x * unit` less the terms of the mean, in at least float32; 0 outside `where`."""
    z = x.astype(accumulation_dtype(x.dtype))
    z = z if unit is None else z * unit
    for term in mean:
        z -= term
    return masked(z, where)
