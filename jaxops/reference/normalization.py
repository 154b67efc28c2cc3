"""The obvious formula of layer norm and RMS norm, in units that keep the squares in range."""

import jax.numpy as jnp
from jax import Array, lax

from jaxops.core.arguments import accumulation_dtype
from jaxops.core.casts import nan_unless
from jaxops.numerics.moments import average, center, masked, root_of, safe_divisor


def normalize(
    *,
    x: Array,
    axes: tuple[int, ...],
    epsilon: float,
    centered: bool,
    scale: Array | None = None,
    bias: Array | None = None,
    where: Array | None = None,
) -> tuple[Array, ...]:
    """Returns (y, mean, variance) if `centered`, else (y,). The operands are all of one rank."""
    z = masked(x.astype(accumulation_dtype(x.dtype)), where)
    floor = root_of(epsilon, z.dtype)
    size = safe_divisor(z, where, axes, centered=centered, floor=floor)
    unit = 1 / size
    z, mean = center(z * unit, where, axes) if centered else (z * unit, None)
    variance = average(jnp.square(z), where, axes)
    spread = variance + jnp.square(floor * unit)
    y = z * lax.rsqrt(spread if floor else masked(spread, spread != 0, 1))
    if scale is not None:
        y = y * masked(scale, where).astype(y.dtype)
    if bias is not None:
        y = y + bias.astype(y.dtype)
    if not floor:
        y = nan_unless(spread != 0 if where is None else (spread != 0) | ~where, y)
    y = masked(y, where).astype(x.dtype)
    if mean is None:
        return (y,)
    return y, (mean * size).squeeze(axes), (variance * size * size).squeeze(axes)
