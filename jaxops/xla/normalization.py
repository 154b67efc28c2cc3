"""Layer norm and RMS norm, and their backward pass."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxops.core.arguments import accumulation_dtype
from jaxops.core.autodiff import Operands
from jaxops.core.backends import Passes
from jaxops.numerics.moments import average, count, masked, root_of
from jaxops.xla.moments import Moments, careful_moments, moments


class Call(NamedTuple):
    """The operands, all of one rank, the options, and their target."""

    x: Array
    axes: tuple[int, ...]
    epsilon: float
    centered: bool
    on_cpu: bool
    partitioned: bool
    scale: Array | None = None
    bias: Array | None = None
    where: Array | None = None


def _moments(call: Call) -> tuple[Moments, Array, Array]:
    """Also returns the deviations, and the variance plus epsilon, in the same units."""
    x, floor = call.x.astype(accumulation_dtype(call.x.dtype)), root_of(call.epsilon, call.x.dtype)
    options = call.where, call.axes, call.centered, floor
    found = (moments if call.on_cpu and not call.partitioned else careful_moments)(x, *options)
    z = masked(x * found.unit - found.origin - found.offset, call.where)
    return found, z, found.variance + jnp.square(floor * found.unit)


def forward(call: Call) -> tuple[Array, ...]:
    """Returns (y, mean, variance) if `centered`, else (y,)."""
    (unit, origin, offset, variance), z, spread = _moments(call)
    y = _times(z * lax.rsqrt(spread), call.scale)
    y = masked(y if call.bias is None else y + call.bias.astype(y.dtype), call.where)
    if not call.centered:
        return (y.astype(call.x.dtype),)
    size = 1 / unit
    mean, variance = (origin + offset) * size, variance * size * size
    return y.astype(call.x.dtype), mean.squeeze(call.axes), variance.squeeze(call.axes)


def backward(call: Call, outputs: Sequence[Array], cotangents: Operands) -> dict[str, Array]:
    """Returns the gradients of `x`, `scale` and `bias`.

    With h the normalized input and g = dy * scale,
    dx = (g - mean(g) - h * mean(g * h)) / sqrt(variance + epsilon).
    """
    x, where, axes = call.x, call.where, call.axes
    dy, d_mean, d_variance = (*cotangents, None, None)[:3]
    # Recompute the moments: the returned mean is rounded, and the variance may be infinite.
    (unit, *_), z, spread = _moments(call)
    gain = lax.rsqrt(spread)
    if not root_of(call.epsilon, gain.dtype):  # A slice that is then 0 / 0 has no gradient.
        gain = masked(gain, spread != 0)
    dy = jnp.zeros_like(z) if dy is None else masked(dy.astype(z.dtype), where)
    h, g = masked(z * gain, where), masked(_times(dy, call.scale), where)
    level = average(g, where, axes) if call.centered else 0
    dx = (g - level - h * average(g * h, where, axes)) * (gain * unit)
    n = jnp.maximum(count(dx, where, axes), 1)
    if d_mean is not None:
        dx += jnp.expand_dims(d_mean, axes) / n
    if d_variance is not None:
        dx += z * (2 / n) / unit * jnp.expand_dims(d_variance, axes)

    gradients = {"x": masked(dx, where).astype(x.dtype)}
    if call.scale is not None:
        gradients["scale"] = _sum_like(h * dy, call.scale)
    if call.bias is not None:
        gradients["bias"] = _sum_like(dy, call.bias)
    return gradients


def _times(y: Array, scale: Array | None) -> Array:
    return y if scale is None else y * scale.astype(y.dtype)


def _sum_like(terms: Array, parameter: Array) -> Array:
    shared = [a for a in range(terms.ndim) if parameter.shape[a] != terms.shape[a]]
    return terms.sum(shared).reshape(parameter.shape).astype(parameter.dtype)


PASSES = Passes(Call, forward, backward)
