"""The obvious formula of layer norm and RMS norm, in units that keep the squares in range."""

import math

import jax.numpy as jnp
from jax import Array, lax

from jaxops.core.arguments import accumulation_dtype
from jaxops.core.moments import average, center, safe_divisor


def normalize(
    x: Array,
    scale: Array | None,
    bias: Array | None,
    *,
    axes: tuple[int, ...],
    epsilon: float,
    centered: bool,
) -> tuple[Array, ...]:
    """Returns (y, mean, variance) if `centered`, else (y,)."""
    kept = [a for a in range(x.ndim) if a not in axes]
    z = x.astype(accumulation_dtype(x.dtype))
    size = safe_divisor(z, axes, centered=centered, floor=math.sqrt(epsilon))
    unit = 1 / size
    z, mean = center(z * unit, None, axes) if centered else (z * unit, None)
    variance = average(jnp.square(z), None, axes)
    y = z * lax.rsqrt(variance + epsilon * unit * unit)
    if scale is not None:
        y = y * jnp.expand_dims(scale, kept).astype(y.dtype)
    if bias is not None:
        y = y + jnp.expand_dims(bias, kept).astype(y.dtype)
    if mean is None:
        return (y.astype(x.dtype),)
    return y.astype(x.dtype), (mean * size).squeeze(axes), (variance * size * size).squeeze(axes)
