"""Sliding-window products as matrix products, with the arguments of the reference.

Sorting a head's steps by their remainder modulo the dilation makes every window contiguous. A
block of W - 1 queries then needs two blocks of keys, and the windows are a band of that product.
Entries off the band are multiplied by 0, so the inputs must be finite.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax


def score(query: Array, key: Array, dilation: Array, inside: Array, w: int) -> Array:
    """Returns each query's products with the keys in its window, [B, T, H, W]."""
    size = inside.shape[2] - 1

    def head(query: Array, key: Array) -> Array:
        products = jnp.einsum("bnqd,bnkd->bnqk", _blocks(query, size), _pairs(key, size, w))
        # With rows one longer, each starts one column later.
        flat = jnp.pad(lax.collapse(products, 2), ((0, 0), (0, 0), (0, size)))
        return flat.reshape(*products.shape[:3], 2 * size + 1)[..., : size + 1]

    return jnp.where(inside, _over_heads(head, query, key, dilation), 0)


def context(weights: Array, value: Array, dilation: Array, inside: Array, w: int) -> Array:
    """Returns the weighted sum of the values in each window, [B, T, H, D]."""
    size = inside.shape[2] - 1

    def head(weights: Array, value: Array) -> Array:
        rows = jnp.pad(_blocks(weights, size), ((0, 0), (0, 0), (0, 0), (0, size)))
        band = lax.collapse(rows, 2)[..., :-size].reshape(*rows.shape[:3], 2 * size)
        return band @ _pairs(value, size, w)

    return _over_heads(head, jnp.where(inside, weights, 0), value, dilation)


def _over_heads(
    function: Callable[[Array, Array], Array], a: Array, b: Array, dilation: Array
) -> Array:
    """Maps a function from sorted steps to blocks over the heads, one at a time to save memory."""
    steps = jnp.arange(a.shape[1])

    def take(x: Array, order: Array) -> Array:
        return x.at[:, order].get(mode="promise_in_bounds", unique_indices=True)

    @jax.checkpoint
    def head(operands: tuple[Array, Array, Array]) -> Array:
        a, b, dilation = operands
        order = jnp.argsort(steps % dilation, stable=True)
        result = function(take(a, order), take(b, order))
        return take(lax.collapse(result, 1, 3), jnp.argsort(order))

    heads = jnp.moveaxis(a, 2, 0), jnp.moveaxis(b, 2, 0), dilation
    return jnp.moveaxis(lax.map(head, heads), 0, 2)


def _blocks(x: Array, size: int) -> Array:
    """Cuts [B, T, D] into [B, n, size, D]."""
    x = jnp.pad(x, ((0, 0), (0, -x.shape[1] % size), (0, 0)))
    return x.reshape(len(x), x.shape[1] // size, size, x.shape[2])


def _pairs(x: Array, size: int, w: int) -> Array:
    """Returns [B, n, 2 * size, D]: for each block, the steps from `w` before its first."""
    blocks = _blocks(jnp.pad(x, ((0, 0), (w, size - w), (0, 0))), size)
    return jnp.concatenate([blocks[:, :-1], blocks[:, 1:]], axis=2)
