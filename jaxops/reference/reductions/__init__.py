"""The obvious formula of each reduction."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxops.core.arguments import accumulation_dtype
from jaxops.core.casts import saturate
from jaxops.numerics import extremes, reductions
from jaxops.numerics.moments import center, clamped, count, masked, safe_divisor
from jaxops.numerics.reductions import Reduction


def reduce(
    *,
    x: Array,
    reduction: Reduction,
    axes: tuple[int, ...],
    propagate_nan: bool,
    dtype: Any,
    where: Array | None = None,
    index_dtype: Any = None,
) -> tuple[Array, ...]:
    """Returns (values,), or with an `index_dtype` (values, indices), without the reduced axes."""
    if not reduction.picks:
        return (_accumulate(x, where, reduction, axes, dtype).squeeze(axes).astype(dtype),)

    where, terms = extremes.taking_part(x, where, propagate_nan), reduction.lift(x)
    if index_dtype is not None:
        values, indices = extremes.search(reduction, terms, where, axes, index_dtype)
        return saturate(values, dtype), indices
    terms = masked(terms, where, reduction.identity(terms.dtype))
    return (saturate(extremes.extreme(terms, reduction, axes).squeeze(axes), dtype),)


def _accumulate(
    x: Array, where: Array | None, reduction: Reduction, axes: tuple[int, ...], dtype: Any
) -> Array:
    def of(x: Array) -> Array:
        terms = reduction.terms(center(x, where, axes)[0] if reduction.centered else x, dtype)
        terms = masked(terms, where, reduction.identity(terms.dtype))
        total = reduction.operator.along(terms, axes, dtype=terms.dtype, keepdims=True)
        return reduction.finish(total / count(terms, where, axes) if reduction.averaged else total)

    if reduction.centered or reduction.takes_root:
        x = x.astype(accumulation_dtype(x.dtype, dtype))
    if not reduction.takes_root:
        return of(x)
    if reduction.order == 2:
        size = safe_divisor(x, where, axes, centered=reduction.centered)
        return of(masked(x, where) / size) * size
    # After dividing by the element with the largest power, every power is at most 1.
    limit = reductions.norm(math.copysign(math.inf, reduction.order or 0))
    size = extremes.extreme(masked(abs(x), where, limit.identity(x.dtype)), limit, axes)
    info = jnp.finfo(x.dtype)
    size = clamped(size, float(info.tiny), float(info.max))
    return of(x / size) * size
