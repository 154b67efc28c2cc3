"""Cumulative sums."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops.core.arguments import accumulation_dtype
from jaxops.numerics.scans import running_totals


def cumulative_sum(*, x: Array, axis: int) -> tuple[Array]:
    """Returns the cumulative sum in the dtype of `x`."""
    wide = accumulation_dtype(x.dtype) if jnp.issubdtype(x.dtype, jnp.inexact) else x.dtype
    size = x.shape[axis]
    if jnp.issubdtype(wide, jnp.floating) and isinstance(size, int) and size:
        return (_in_order(x.astype(wide), axis).astype(x.dtype),)
    return (jnp.cumsum(x, axis, wide).astype(x.dtype),)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _in_order(x: Array, axis: int) -> Array:
    # If XLA recomputed `x` for each sum, it might round it differently each time.
    return running_totals(lax.optimization_barrier(x), axis)


@_in_order.defjvp
def _(axis: int, operands: Any, tangents: Any) -> tuple[Array, Array]:
    return _in_order(operands[0], axis), jnp.cumsum(tangents[0], axis)
