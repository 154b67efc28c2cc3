"""Means and deviations that neither overflow nor cancel, for reductions and norm layers."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from jaxops.core.arguments import accumulation_dtype


def masked(x: Array, where: Array | None, fill: complex | Array = 0) -> Array:
    """Replaces the elements that take no part, so that not even a NaN there has an effect."""
    return x if where is None else jnp.where(where, x, jnp.asarray(fill, x.dtype))


def count(x: Array, where: Array | None, axes: Sequence[int]) -> Array:
    """Returns how many elements take part, in the real type of `x`, keeping the axes."""
    dtype = jnp.finfo(x.dtype).dtype
    if where is None:
        return jnp.full((1,) * x.ndim, float(math.prod(x.shape[a] for a in axes)), dtype)
    repeats = math.prod(x.shape[a] for a in axes if where.shape[a] == 1)
    return where.sum(axes, keepdims=True).astype(dtype) * float(repeats)


def average(x: Array, where: Array | None, axes: Sequence[int]) -> Array:
    """Returns the mean, keeping the axes. Over nothing it is NaN."""
    return masked(x, where).sum(axes, keepdims=True) / count(x, where, axes)


def pivot(x: Array, where: Array | None, axes: Sequence[int]) -> Array:
    """Returns one element of each slice, keeping the axes.

    Deviations from it are exact where a slice lies far from zero, and 0 where it is constant.
    Deviations from the rounded mean are neither.
    """
    x = lax.stop_gradient(x)
    if x.size == 0:
        return x.sum(axes, keepdims=True)
    if where is None:
        return x[tuple(slice(1 if a in axes else None) for a in range(x.ndim))]
    largest = masked(x, where, -math.inf).max(axes, keepdims=True)
    return jnp.where(largest == -math.inf, 0, largest)


def center(x: Array, where: Array | None, axes: Sequence[int]) -> tuple[Array, Array]:
    """Returns the deviations from the mean, 0 where an element takes no part, and the mean."""
    origin = pivot(x, where, axes)
    shifted = masked(x, where) - origin
    offset = average(shifted, where, axes)
    return masked(shifted - offset, where), origin + offset


def power_of_two_below(size: Array) -> Array:
    """Rounds down to a power of two, which scales exactly. It and its reciprocal are normal."""
    info = jnp.finfo(size.dtype)
    size = jnp.clip(lax.stop_gradient(size), info.tiny, 1 / info.tiny)
    bits = lax.bitcast_convert_type(size, jnp.dtype(f"int{info.bits}"))
    return lax.bitcast_convert_type(bits >> info.nmant << info.nmant, size.dtype)


def safe_divisor(x: Array, axes: Sequence[int], *, centered: bool, floor: float = 0.0) -> Array:
    """Returns a power of two for each slice, in units of which its squares stay in range.

    Args:
        x: real floating-point numbers.
        axes: the axes of a slice. The result keeps them.
        centered: whether the squares are those of the deviations from the mean.
        floor: the size below which a square no longer matters.
    """
    x, wide = lax.stop_gradient(x), accumulation_dtype(x.dtype)
    if centered:
        high = x.max(axes, keepdims=True, initial=jnp.finfo(x.dtype).min).astype(wide)
        low = x.min(axes, keepdims=True, initial=jnp.finfo(x.dtype).max).astype(wide)
        # The elements themselves must stay finite too, with a few bits to spare.
        size = jnp.maximum(high - low, jnp.maximum(high, -low) * (64 * jnp.finfo(wide).tiny))
    else:
        size = jnp.abs(x).max(axes, keepdims=True, initial=0).astype(wide)
    return power_of_two_below(jnp.maximum(size, floor))


def squares_are_in_range(total: Array) -> Array:
    """Tells where a sum or mean of squares did not overflow, and lost nothing to underflow."""
    return (total >= math.sqrt(jnp.finfo(total.dtype).tiny)) & (total < math.inf)
