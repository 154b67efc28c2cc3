"""Sliding-window scores and contexts, one slot at a time.

Arrays are [B, T, H, ...] with a dilation [H] of at least 1. Slot j of step t addresses step
`t + dilation * (j - w)`. `inside` [T, H, W] flags the slots that address a step in range.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax


def product(
    *, a: Array, b: Array, dilation: Array, inside: Array, which: str, w: int
) -> tuple[Array]:
    """Returns the "score" of queries and keys, or the "context" of weights and values."""
    return ((_score if which == "score" else _context)(a, b, dilation, inside, w),)


def _score(query: Array, key: Array, dilation: Array, inside: Array, w: int) -> Array:
    """Returns each query's dot products with the keys in its window, [B, T, H, W]."""

    @jax.checkpoint  # Otherwise a gradient keeps a copy of the keys for each slot.
    def slot(j: Array) -> Array:
        return (query * _addressed(key, dilation * (j - w), inside[:, :, j])).sum(-1)

    return jnp.where(inside, jnp.moveaxis(lax.map(slot, jnp.arange(inside.shape[2])), 0, -1), 0)


def _context(weights: Array, value: Array, dilation: Array, inside: Array, w: int) -> Array:
    """Returns the weighted sum of the values in each window, [B, T, H, D]."""

    @jax.checkpoint
    def term(j: Array, weight: Array) -> Array:
        return weight[..., None] * _addressed(value, dilation * (j - w), inside[:, :, j])

    slots = jnp.arange(inside.shape[2]), jnp.moveaxis(jnp.where(inside, weights, 0), -1, 0)
    return lax.scan(lambda y, slot: (y + term(*slot), None), jnp.zeros_like(value), slots)[0]


def _addressed(x: Array, distance: Array, inside: Array) -> Array:
    """Returns `x[:, t + distance[h], h]`, or 0 where that is not `inside`."""
    rolled = jax.vmap(lambda head, n: jnp.roll(head, -n, axis=1), (2, 0), 2)(x, distance)
    return jnp.where(inside[:, :, None], rolled, 0)
