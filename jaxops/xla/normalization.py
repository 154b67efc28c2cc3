"""Layer norm and RMS norm, and their backward pass, with no intermediate of the input's size."""

import functools
import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from jaxops.core.autodiff import Operands
from jaxops.core.moments import average, squares_are_in_range
from jaxops.xla.moments import Moments, careful_moments, deviations, moments
from jaxops.xla.passes import redo_unless, separate_copies


def forward(
    x: Array,
    scale: Array | None,
    bias: Array | None,
    *,
    axes: tuple[int, ...],
    epsilon: float,
    centered: bool,
    on_cpu: bool,
) -> tuple[Array, ...]:
    """Returns (y, mean, variance) if `centered`, else (y,)."""
    stats = _statistics(x, axes, epsilon, centered, on_cpu)
    x, stats, gain = next(separate_copies((x, stats, _gain(stats, epsilon)), on_cpu))
    y = _times(deviations(x, stats.unit, stats.mean) * gain, scale, axes)
    if bias is not None:
        y += _along(bias, y, axes)
    if not centered:
        return (y.astype(x.dtype),)
    size = 1 / stats.unit
    mean, variance = jnp.add(*stats.mean) * size, stats.variance * size * size
    return y.astype(x.dtype), mean.squeeze(axes), variance.squeeze(axes)


def backward(
    operands: Operands,
    outputs: Sequence[Array],
    cotangents: Operands,
    *,
    wanted: tuple[bool, ...],
    axes: tuple[int, ...],
    epsilon: float,
    centered: bool,
    on_cpu: bool,
) -> Operands:
    """Returns the gradients of `x`, `scale` and `bias`.

    With h the normalized input and g = dy * scale,
    dx = (g - mean(g) - h * mean(g * h)) / sqrt(variance + epsilon).
    """
    x, scale, bias = operands
    assert x is not None
    dy, d_mean, d_variance = (*cotangents, None, None)[:3]
    dy = jnp.zeros_like(x) if dy is None else dy
    # The returned mean is rounded and the returned variance may be infinite, so neither serves.
    stats = _statistics(x, axes, epsilon, centered, on_cpu)
    gain = _gain(stats, epsilon)
    copies = separate_copies((x, dy, scale, stats, gain), on_cpu)

    def new_pass() -> tuple[Array, Array, Array]:
        x, dy, scale, stats, gain = next(copies)
        dy = dy.astype(gain.dtype)
        return deviations(x, stats.unit, stats.mean) * gain, dy, _times(dy, scale, axes)

    h, _, g = new_pass()
    slope = average(g * h, None, axes)
    level = average(new_pass()[2], None, axes) if centered else 0
    h, _, g = new_pass()
    dx = (g - level - h * slope) * (gain * stats.unit)
    n = max(math.prod(x.shape[a] for a in axes), 1)
    if d_mean is not None:
        dx += jnp.expand_dims(d_mean, axes) / n
    if d_variance is not None:
        z = deviations(x, stats.unit, stats.mean)
        dx += z * (2 / n) / stats.unit * jnp.expand_dims(d_variance, axes)

    kept = [a for a in range(x.ndim) if a not in axes]
    h, dy, _ = new_pass()
    d_scale = None if scale is None else (h * dy).sum(kept).astype(scale.dtype)
    d_bias = None if bias is None else new_pass()[1].sum(kept).astype(bias.dtype)
    return dx.astype(x.dtype), d_scale, d_bias


def _statistics(
    x: Array, axes: tuple[int, ...], epsilon: float, centered: bool, on_cpu: bool
) -> Moments:
    careful = functools.partial(careful_moments, x, axes, centered, on_cpu, math.sqrt(epsilon))
    if not on_cpu:
        return careful()
    stats = moments(x, None, axes, centered, on_cpu)
    return redo_unless(squares_are_in_range(stats.variance + epsilon), stats, careful)


def _gain(stats: Moments, epsilon: float) -> Array:
    return lax.rsqrt(stats.variance + epsilon * stats.unit * stats.unit)


def _times(y: Array, scale: Array | None, axes: tuple[int, ...]) -> Array:
    return y if scale is None else y * _along(scale, y, axes)


def _along(parameter: Array, y: Array, axes: tuple[int, ...]) -> Array:
    """Lays a parameter along the normalized axes of `y`, in its type."""
    return jnp.expand_dims(parameter, [a for a in range(y.ndim) if a not in axes]).astype(y.dtype)
