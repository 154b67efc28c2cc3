"""Derivatives of the reductions whose formula has a kink, written in terms of their result.

So no implementation is differentiated, and a gradient costs one more pass over the input.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxops.core import extremes, sharding
from jaxops.core.arguments import accumulation_dtype
from jaxops.core.moments import center, count, masked
from jaxops.core.tracing import with_current_settings
from jaxops.ops.reductions.arguments import axis_labels

HAVE_RULES = frozenset({*extremes.PICKS_LARGEST, "norm1", "norm2", "norm", "deviation"})


def with_derivative(
    x: Array, where: Array | None, values: Array, indices: Array | None = None, **options: Any
) -> Array:
    """Returns `values`, which were computed from `stop_gradient(x)`, as a function of `x`."""
    attached: Any = jax.custom_jvp(lambda x, where, values, indices: values)

    def rule(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Array, Array]:
        x, where, _, indices = primals
        values = attached(*primals)
        tree: Any
        arrays, tree = jax.tree.flatten((tangents[0], x, where, values, indices))
        labels, kept = axis_labels(x.ndim, options["axes"])
        (tangent,) = sharding.with_inferred_shardings(
            lambda *xs: [_tangent(*tree.unflatten(xs), **options)],
            sharding.Signature((labels, *[(None,) * a.ndim for a in arrays[1:]]), (kept,)),
            arrays,
        )
        return values, tangent

    attached.defjvp(with_current_settings(rule))
    return attached(x, where, values, indices)


def _tangent(
    dx: Array,
    x: Array,
    where: Array | None,
    values: Array,
    indices: Array | None,
    *,
    combine: str,
    axes: tuple[int, ...],
    propagate_nan: bool,
    order: float = 2,
    **_: Any,
) -> Array:
    wide = accumulation_dtype(x.dtype, values.dtype)
    spread = functools.partial(jnp.expand_dims, axis=axes)
    x, y = masked(x, where).astype(wide), spread(values).astype(wide)
    if indices is not None:
        where = extremes.positions(x.shape, axes, indices.dtype) == spread(indices)
        slopes = jnp.sign(x) if combine.startswith("abs") else jnp.ones((), wide)
    elif combine in extremes.PICKS_LARGEST:
        where = extremes.taking_part(x, where, propagate_nan)
        ties = masked(extremes.ranked(x, combine) == y, where, False).astype(wide)
        slopes = ties / ties.sum(axes, keepdims=True)
        slopes = slopes * jnp.sign(x) if combine.startswith("abs") else slopes
    else:
        slopes = _norm_slopes(x, where, y, combine, axes, order)
    if where is not None:
        slopes, dx = masked(slopes, where), masked(dx, where)
    return (slopes * dx.astype(wide)).sum(axes).astype(values.dtype)


def _norm_slopes(
    x: Array, where: Array | None, y: Array, combine: str, axes: tuple[int, ...], order: float
) -> Array:
    if combine == "norm1":
        return jnp.sign(x)
    # Every division is made safe before it is selected, or its own derivative would be NaN.
    live = y != 0 if where is None else (y != 0) & where.any(axes, keepdims=True)
    y = masked(y, live, 1)
    # XLA may multiply by 1 / y instead of dividing, and near the top of the range that is 0.
    shrink = jnp.where(y > 1, 0.25, 1).astype(y.dtype)
    x, y = x * shrink, y * shrink
    if combine == "norm2":
        return masked(x / y, live)
    if combine == "deviation":
        deviations, _ = center(x / 2, where, axes)  # Halved, no difference overflows.
        return masked(deviations / y * (2 / jnp.maximum(count(x, where, axes), 1)), live)
    live &= x != 0
    return masked(jnp.sign(x) * masked(jnp.abs(x) / y, live, 1) ** (order - 1), live)
