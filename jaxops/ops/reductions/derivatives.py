"""Derivatives of the reductions that are not smooth, written in terms of their result.

So no implementation is differentiated, and a gradient costs one more pass over the input.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops.core import sharding
from jaxops.core.arguments import accumulation_dtype
from jaxops.core.derivative_rule import with_rule
from jaxops.core.tracing import with_current_settings
from jaxops.numerics import extremes
from jaxops.numerics.moments import average, count, masked, pivot
from jaxops.numerics.reductions import Reduction
from jaxops.ops.reductions.arguments import axis_labels


def has_rule(reduction: Reduction) -> bool:
    """Tells whether `with_derivative` applies. JAX differentiates other reductions itself."""
    return reduction.picks or bool(reduction.order)


def with_derivative(
    reduce: Callable[..., Sequence[Array]], x: Array, where: Array | None, **options: Any
) -> Sequence[Array]:
    """Returns `reduce(x, where)`, which JAX then need not differentiate."""

    def rule(operands: Sequence[Array], results: Sequence[Array], tangents: Any) -> list[Any]:
        x, where = operands[0], operands[1] if operands[1:] else None
        tree: Any
        arrays, tree = jax.tree.flatten((tangents[0], x, where, (*results, None)[:2]))
        labels, kept = axis_labels(x.ndim, options["axes"])

        def tangent(*arrays: Array) -> list[Array]:
            dx, x, where, (values, indices) = tree.unflatten(arrays)
            return [_tangent(dx, x, where, values, indices, **options)]

        signature = sharding.Signature((labels, *[(None,) * a.ndim for a in arrays[1:]]), (kept,))
        return [*sharding.with_inferred_shardings(tangent, signature, arrays), None][: len(results)]

    operands = sharding.vary_like(jax.tree.leaves((x, where)))
    return with_rule(reduce, with_current_settings(rule), operands)


def _tangent(
    dx: Array,
    x: Array,
    where: Array | None,
    values: Array,
    indices: Array | None,
    *,
    reduction: Reduction,
    axes: tuple[int, ...],
    propagate_nan: bool,
) -> Array:
    wide, y = accumulation_dtype(x.dtype, values.dtype), jnp.expand_dims(values, axes)
    dx = dx.astype(wide)
    if not reduction.picks:
        slopes = _norm_slopes(masked(x, where).astype(wide), where, y.astype(wide), reduction, axes)
        return (masked(slopes, where) * masked(dx, where)).sum(axes).astype(values.dtype)
    where = extremes.taking_part(x, where, propagate_nan)
    if reduction.order is not None:
        dx *= jnp.sign(masked(x, where)).astype(wide)
    if indices is not None:
        wins = extremes.positions(x.shape, axes, indices.dtype) == jnp.expand_dims(indices, axes)
        return masked(dx, wins).sum(axes).astype(values.dtype)
    wins = masked(_equal(reduction.lift(x), y), where, False)
    ties = wins.astype(wide).sum(axes)
    ties = ties if where is None else jnp.maximum(ties, ~where.any(axes))
    return (masked(dx, wins).sum(axes) / ties).astype(values.dtype)


def _equal(a: Array, b: Array) -> Array:
    """Compares a narrow dtype by its bits. XLA may skip the rounding of either side's value."""
    a, b = lax.stop_gradient((a, b))
    if a.dtype.itemsize >= 4:
        return a == b
    bits = [lax.bitcast_convert_type(x, f"uint{jnp.finfo(x.dtype).bits}") for x in (a, b)]
    both_zero = (bits[0] | bits[1]) << 1 == 0
    return ((bits[0] == bits[1]) | both_zero) & ~jnp.isnan(b)


def _norm_slopes(
    x: Array, where: Array | None, y: Array, reduction: Reduction, axes: tuple[int, ...]
) -> Array:
    if reduction.order == 1:
        return jnp.sign(x)
    if reduction.centered:
        x, share = _half_deviations(x, where, axes), 2 / jnp.maximum(count(x, where, axes), 1)
        if not reduction.takes_root:
            return x * (2 * share)
    # Guard every divisor before the select, or the division's own derivative would be NaN.
    live = y != 0 if where is None else (y != 0) & where.any(axes, keepdims=True)
    y = masked(y, live, 1)
    # XLA would materialize a quotient rather than recompute it, which favours multiplying by 1 / y.
    # But near the dtype's maximum, 1 / y underflows to 0.
    shrink = jnp.where(y > 1, 0.25, 1).astype(y.dtype)
    if reduction.order == 2:
        slopes = x * masked(shrink, live) * (1 / (y * shrink))
        return slopes * share if reduction.centered else slopes
    live &= x != 0
    ratio = masked(jnp.abs(x * shrink) / (y * shrink), live, 1)
    return masked(jnp.sign(x) * ratio ** ((reduction.order or 0) - 1), live)


def _half_deviations(x: Array, where: Array | None, axes: tuple[int, ...]) -> Array:
    """Returns half of each deviation from the mean, which cannot overflow.

    The two passes use opposite signs, or XLA would materialize their common subexpression.
    """
    origin = pivot(x, where, axes) / 2
    offset = average(origin + x * -0.5, where, axes)
    return masked(x * 0.5 + -origin + offset, where)
