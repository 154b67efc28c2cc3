"""Layer norm and RMS norm, and their backward pass, arranged for XLA's fusions."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from jaxops.core.arguments import accumulation_dtype
from jaxops.core.autodiff import Operands
from jaxops.core.moments import average, center, safe_divisor


def _statistics(
    x: Array, axes: tuple[int, ...], epsilon: float, centered: bool
) -> tuple[Array, ...]:
    z = x.astype(accumulation_dtype(x.dtype))
    size = safe_divisor(z, axes, centered=centered, floor=math.sqrt(epsilon))
    unit = 1 / size
    z, mean = center(z * unit, None, axes) if centered else (z * unit, size)
    variance = average(jnp.square(z), None, axes)
    return z, lax.rsqrt(variance + epsilon * unit * unit), size, mean, variance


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
    kept = [a for a in range(x.ndim) if a not in axes]
    z, gain, size, mean, variance = _statistics(x, axes, epsilon, centered)
    y = z * gain
    if scale is not None:
        y = y * jnp.expand_dims(scale, kept).astype(y.dtype)
    if bias is not None:
        y = y + jnp.expand_dims(bias, kept).astype(y.dtype)
    stats = (mean * size, variance * size * size) if centered else ()
    return y.astype(x.dtype), *(s.squeeze(axes) for s in stats)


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
    """Returns the gradients of `x`, `scale` and `bias`."""
    x, scale, bias = operands
    assert x is not None
    dy, d_mean, d_variance = (*cotangents, None, None)[:3]
    kept = [a for a in range(x.ndim) if a not in axes]
    n = max(math.prod(x.shape[a] for a in axes), 1)
    z, gain, size, _, _ = _statistics(x, axes, epsilon, centered)
    dy = jnp.zeros_like(z) if dy is None else dy.astype(z.dtype)
    g = dy if scale is None else dy * jnp.expand_dims(scale, kept).astype(z.dtype)
    dx = g - z * gain * average(g * z * gain, None, axes)
    dx = (dx - average(g, None, axes) if centered else dx) * gain / size
    if d_mean is not None:
        dx += jnp.expand_dims(d_mean, axes) / n
    if d_variance is not None:
        dx += z * size * (jnp.expand_dims(d_variance, axes) * (2 / n))
    return (
        dx.astype(x.dtype),
        None if scale is None else (dy * z * gain).sum(kept).astype(scale.dtype),
        None if bias is None else dy.sum(kept).astype(bias.dtype),
    )
