"""The obvious formula of each reduction."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxops.core import extremes
from jaxops.core.arguments import accumulation_dtype
from jaxops.core.moments import average, center, masked, pivot, safe_divisor


def reduce(
    x: Array,
    where: Array | None,
    *,
    combine: str,
    axes: tuple[int, ...],
    with_index: bool,
    propagate_nan: bool,
    dtype: Any,
    index_dtype: Any,
    order: float = 2,
) -> tuple[Array, ...]:
    """Returns (values,) or (values, indices), without the reduced axes."""
    if combine not in extremes.PICKS_LARGEST:
        wide = accumulation_dtype(x.dtype, dtype) if jnp.issubdtype(dtype, jnp.inexact) else dtype
        return (_accumulate(x, wide, where, combine, axes, order).squeeze(axes).astype(dtype),)

    where = extremes.taking_part(x, where, propagate_nan)
    keys = extremes.ranked(x, combine)
    identity = extremes.identity(combine, keys.dtype)
    largest = extremes.PICKS_LARGEST[combine]
    winner = extremes.extreme(masked(keys, where, identity), largest, axes, identity)
    values = extremes.from_ranked(winner.squeeze(axes), dtype, combine)
    if not with_index:
        return (values,)
    wins = masked((keys == winner) | jnp.isnan(keys), where, False)
    nowhere = jnp.iinfo(index_dtype).max
    positions = extremes.positions(x.shape, axes, index_dtype)
    first = jnp.where(wins, positions, nowhere).min(axes, initial=nowhere)
    return values, jnp.where(first == nowhere, -1, first)


def _accumulate(
    x: Array, wide: Any, where: Array | None, combine: str, axes: tuple[int, ...], order: float
) -> Array:
    def total(terms: Array) -> Array:
        return masked(terms.astype(wide), where).sum(axes, wide, keepdims=True)

    if combine == "norm1":
        return total(extremes.ranked(x, "absmax"))
    x = x.astype(wide)
    match combine:
        case "sum":
            return total(x)
        case "mean":
            return average(x, where, axes)
        case "prod":
            return masked(x, where, 1).prod(axes, wide, keepdims=True)
        case "prod_no_zeros":
            return masked(masked(x, x != 0, 1), where, 1).prod(axes, wide, keepdims=True)
        case "norm0":
            return total(jnp.abs(jnp.sign(x)))
        case "norm2":
            x = masked(x, where)
            size = safe_divisor(x, axes, centered=False)
            return jnp.sqrt(total(jnp.square(x / size))) * size
        case "norm":
            return _power_norm(jnp.abs(x), where, axes, order)
        case "variance":
            return average(jnp.square(center(x, where, axes)[0]), where, axes)
        case "deviation":
            x = masked(x, where, pivot(x, where, axes)) if where is not None else x
            size = safe_divisor(x, axes, centered=True)
            deviations, _ = center(x / size, where, axes)
            return jnp.sqrt(average(jnp.square(deviations), where, axes)) * size
    raise ValueError(f"unknown combining step {combine!r}")


def _power_norm(x: Array, where: Array | None, axes: tuple[int, ...], order: float) -> Array:
    """Divides by the element with the largest power, so that every power is at most 1."""
    identity = 0.0 if order > 0 else jnp.inf
    size = extremes.extreme(masked(x, where, identity), order > 0, axes, identity)
    powers = masked((x / size) ** order, where).sum(axes, keepdims=True)
    return jnp.where((size == 0) | jnp.isinf(size), size, size * powers ** (1 / order))
