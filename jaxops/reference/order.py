"""Sorting and selecting along one axis. NaN is the largest value, and ties keep their order."""

import jax.numpy as jnp
from jax import Array, lax


def sort(*, x: Array, axis: int, descending: bool) -> tuple[Array]:
    """Returns the values in order."""
    # A descending `jnp.sort` reverses ties, which shows in the signs of zeros.
    return (jnp.sort(jnp.flip(x, axis) if descending else x, axis, descending=descending),)


def positions(
    *, x: Array, axis: int, descending: bool, k: int | None = None, where: Array | None = None
) -> tuple[Array]:
    """Returns the positions of the values in order, or of the first `k`. -1 stands for none."""
    order = jnp.argsort(x, axis, descending=descending).astype(jnp.int32)
    if where is not None:
        left_out = ~jnp.take_along_axis(jnp.broadcast_to(where, x.shape), order, axis)
        order = lax.sort((left_out, jnp.where(left_out, -1, order)), axis, num_keys=1)[1]
    return (order if k is None else lax.slice_in_dim(order, 0, k, axis=axis),)
