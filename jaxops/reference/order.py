"""Sorting and selecting along one axis. NaN is the largest value, and ties keep their order."""

import jax.numpy as jnp
from jax import Array, lax

from jaxops.numerics.ranks import float_ranks


def sort(*, x: Array, axis: int, descending: bool) -> tuple[Array]:
    """Returns the sorted values."""
    if not jnp.issubdtype(x.dtype, jnp.inexact):
        return (jnp.sort(x, axis, descending=descending),)
    return (_in_order_of(x, x, axis, descending),)


def _in_order_of(x: Array, payload: Array, axis: int, descending: bool) -> Array:
    parts = (x.real, x.imag) if x.dtype.kind == "c" else (x,)
    keys = [float_ranks(a) if jnp.issubdtype(a.dtype, jnp.floating) else a for a in parts]
    keys = [~key if descending else key for key in keys]
    return lax.sort((*keys, payload), axis, num_keys=len(keys))[-1]


def positions(
    *, x: Array, axis: int, descending: bool, k: int | None = None, where: Array | None = None
) -> tuple[Array]:
    """Returns the indices that sort `x`, or the first `k` of them. -1 means no element."""
    order = _in_order_of(x, lax.broadcasted_iota(jnp.int32, x.shape, axis), axis, descending)
    if where is not None:
        left_out = ~jnp.take_along_axis(jnp.broadcast_to(where, x.shape), order, axis)
        order = lax.sort((left_out, jnp.where(left_out, -1, order)), axis, num_keys=1)[1]
    return (order if k is None else lax.slice_in_dim(order, 0, k, axis=axis),)
