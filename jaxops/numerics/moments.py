"""Means and deviations that neither overflow nor cancel, for reductions and norm layers."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxops.core.arguments import accumulation_dtype


def masked(x: Array, where: Array | None, fill: complex | Array = 0) -> Array:
    """Replaces the masked elements, so that not even a NaN there has an effect."""
    return x if where is None else jnp.where(where, x, jnp.asarray(fill, x.dtype))


def count(x: Array, where: Array | None, axes: Sequence[int]) -> Array:
    """Returns the number of unmasked elements, in the real dtype of `x`, with keepdims."""
    dtype = jnp.finfo(x.dtype).dtype
    repeats = math.prod(x.shape[a] for a in axes if where is None or where.shape[a] == 1)
    # As an integer, a known size might not fit 32 bits. A symbolic one is no Python number.
    times = jnp.full((1,) * x.ndim, float(repeats) if isinstance(repeats, int) else repeats, dtype)
    return times if where is None else where.sum(axes, keepdims=True).astype(dtype) * times


def average(x: Array, where: Array | None, axes: Sequence[int]) -> Array:
    """Returns the mean, with keepdims. A fully masked slice gives 0."""
    n = count(x, where, axes)
    return masked(x, where).sum(axes, keepdims=True) / (n if where is None else jnp.maximum(n, 1))


def pivot(x: Array, where: Array | None, axes: Sequence[int]) -> Array:
    """Returns the largest element of each slice, or 0 if there is none, with keepdims.

    Deviations from it are exact where a slice lies far from zero, and 0 where it is constant.
    Deviations from the rounded mean are neither.
    """
    largest = masked(lax.stop_gradient(x), where, -math.inf)
    largest = largest.max(axes, keepdims=True, initial=-math.inf)
    return largest if where is None else jnp.where(largest == -math.inf, 0, largest)


def lowered_to_float(
    x: Array, where: Array | None, axes: Sequence[int]
) -> tuple[Array, Array | None]:
    """Converts `x` to floating point, for an op that depends only on differences of elements.

    Rounding wide integers would lose those differences, so each slice's maximum is subtracted
    first. The second result is that maximum, with keepdims, or None.
    """
    if jnp.issubdtype(x.dtype, jnp.inexact):
        return x, None
    dtype = jax.dtypes.canonicalize_dtype(float)
    if 8 * x.dtype.itemsize <= jnp.finfo(dtype).nmant:
        return x.astype(dtype), None
    lowest, unsigned = x.dtype.type(jnp.iinfo(x.dtype).min), f"uint{8 * x.dtype.itemsize}"
    peak = masked(x, where, lowest).max(axes, keepdims=True, initial=lowest)
    peak = peak if where is None else masked(peak, where.any(axes, keepdims=True))
    return -(peak.astype(unsigned) - x.astype(unsigned)).astype(dtype), peak.astype(dtype)


def center(x: Array, where: Array | None, axes: Sequence[int]) -> tuple[Array, Array]:
    """Returns the deviations from the mean, which are 0 for masked elements, and the mean."""
    origin = pivot(x, where, axes)
    x = masked(x, where)
    # With the same sign in both subtractions, XLA would share the differences and materialize them.
    offset = -average(origin - x, where, axes)
    return masked(x - origin - offset, where), origin + offset


def clamped(x: Array, low: float, high: float) -> Array:
    """Equivalent to `jnp.clip`, in a form that XLA:CPU keeps within a fusion of reductions."""
    return -jnp.maximum(-jnp.maximum(x, low), -high)


def safe_divisor(
    x: Array, where: Array | None, axes: Sequence[int], *, centered: bool, floor: float = 0.0
) -> Array:
    """Returns a power of two to divide each slice by, so that its squares stay in range.

    It uses only plain arithmetic. A select or a bitcast would split XLA:CPU's fusion, which would
    then materialize `x`.

    Args:
        x: real floating-point numbers.
        where: true for the elements to include.
        axes: the axes of a slice. The result keeps them.
        centered: whether the squares are those of the deviations from the mean.
        floor: the size below which a square no longer matters.
    """
    x = lax.stop_gradient(x).astype(accumulation_dtype(x.dtype))
    info = jnp.finfo(x.dtype)
    # Squares have room to spare, so the divisor need not reach the ends of the range.
    limit = 2.0 ** (info.maxexp - info.nmant - 5)
    if centered:
        high = pivot(x, where, axes)
        low = masked(x, where, math.inf).min(axes, keepdims=True, initial=math.inf)
        size = jnp.maximum(high - low, abs(high) / limit)  # The elements must stay finite too.
    else:
        size = masked(abs(x), where).max(axes, keepdims=True, initial=0)
    size = clamped(size, max(floor, 1 / limit), limit)
    # Added to this, `size` is rounded to a power of two, or to 0 if it is one already.
    large = size * 2.0 ** (info.nmant + 1)
    return jnp.maximum((large + size) - large, size)


def root_of(epsilon: float, dtype: DTypeLike) -> float:
    """Returns the square root of a norm layer's epsilon, clamped to the accumulator's range."""
    info, root = jnp.finfo(accumulation_dtype(dtype)), math.sqrt(epsilon)
    return min(root, float(info.max)) if root >= float(info.tiny) else 0.0


def squares_are_in_range(total: Array) -> Array:
    """Tells where a sum or mean of squares did not overflow, and lost nothing to underflow."""
    return (total >= math.sqrt(jnp.finfo(total.dtype).tiny)) & (total < math.inf)
