"""The 2-norm and the variance from one read, with a second only where the first was inexact."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops.core.arguments import accumulation_dtype
from jaxops.numerics.moments import average, masked, squares_are_in_range
from jaxops.numerics.reductions import Reduction
from jaxops.xla.moments import careful_moments
from jaxops.xla.passes import redo_unless
from jaxops.xla.reductions import folding

# The mean of this many elements is nearly always within a standard deviation of the whole mean.
_SAMPLE = 16
# A variance that is this share of the mean square has lost three bits to the subtraction.
_LEAST_SHARE = 1 / 8
# Relative to the mean, equal numbers deviate from their rounded float64 mean by less than this,
# and fewer than 2**31 float32 numbers that are not all equal deviate by far more.
_NO_DEVIATION = 2.0**-51


def fits_double(reduction: Reduction, dtype: Any) -> bool:
    """Tells whether the terms are whole powers that float64 holds, with digits to spare."""
    powers = reduction.order in {*range(-7, 8)} - {0, 1}
    return powers and accumulation_dtype(dtype) == jnp.float32


def in_double(x: Array, where: Array | None, reduction: Reduction, axes: tuple[int, ...]) -> Array:
    """Takes the plain formula in float64. With no branch, XLA need not store or gather `x`."""
    with jax.enable_x64(True):
        x = x.astype(jnp.float32)
        if not reduction.centered:
            terms = masked(reduction.lift(x.astype(jnp.float64)), where)
            return reduction.finish(terms.sum(axes)).astype(jnp.float32)
        # Negated, the two passes share no float64 array that XLA might store.
        mean = -average((-x).astype(jnp.float64), None, axes)
        variance = average(reduction.lift(x.astype(jnp.float64) - mean), None, axes)
        variance -= jnp.square(mean * _NO_DEVIATION)
        variance = (variance + abs(variance)) / 2  # A select would split XLA's fusion.
        return reduction.finish(variance).astype(jnp.float32)


def norm(x: Array, where: Array | None, axes: tuple[int, ...], wide: Any) -> Array:
    """Returns the 2-norm in the type `wide`, keeping the axes."""

    def sum_of_squares(unit: Array | float) -> Array:
        if where is None and x.dtype == wide:
            return jnp.square(x * unit).sum(axes, keepdims=True)

        def read(part: folding.Part) -> Array:
            terms = masked(part.take(x), part.take_mask(where)).astype(wide)
            return jnp.square(terms * (part.take(unit) if isinstance(unit, Array) else unit))

        return folding.fold(jnp.add, x, axes, 0, read)

    first = sum_of_squares(1.0)
    valid = squares_are_in_range(first)

    def rescaled() -> Array:
        # The first sum tells which way the range was left. Five eighths of the exponent's range
        # then bring back every square that matters, with room for their sum.
        step = 2.0 ** (jnp.finfo(wide).maxexp * 5 // 8)
        size = jnp.where(valid, 1, jnp.where(first < 1, 1 / step, step)).astype(wide)
        return jnp.sqrt(sum_of_squares(1 / size)) * size

    return redo_unless(valid, jnp.sqrt(first), rescaled)


def spread(x: Array, axes: tuple[int, ...], root: bool, wide: Any) -> Array:
    """Returns the variance, or its root, in the type `wide`, keeping the axes.

    It sums the deviations from a guess at the mean, and their squares, as one complex number.
    """
    axis = folding.longest(x.shape, axes)
    # The mean of more than an eighth of a slice is always near enough.
    count = min(_SAMPLE, x.shape[axis], math.prod(x.shape[a] for a in axes) // 8 + 1)
    first, *others = (
        x[
            tuple(
                slice(i, i + 1) if a == axis else slice(1 if a in axes else None)
                for a in range(x.ndim)
            )
        ].astype(wide)
        for i in range(count)
    )
    guess = lax.optimization_barrier(first + sum(y - first for y in others) / count)

    def read(part: folding.Part) -> Array:
        deviations = part.take(x).astype(wide) - part.take(guess)
        return lax.complex(deviations, jnp.square(deviations))

    sums = folding.fold(jnp.add, x, axes, 0, read)
    n = float(math.prod(x.shape[a] for a in axes))
    mean_square = sums.imag / n
    variance = mean_square - jnp.square(sums.real / n)
    valid = (variance >= _LEAST_SHARE * mean_square) & (variance < math.inf)

    def careful() -> Array:
        unit, _, variance = careful_moments(x.astype(wide), None, axes, centered=True, stored=True)
        size = 1 / unit
        return jnp.sqrt(variance) * size if root else variance * size * size

    if root:
        return redo_unless(valid & squares_are_in_range(variance), jnp.sqrt(variance), careful)
    return redo_unless(valid, variance, careful)
