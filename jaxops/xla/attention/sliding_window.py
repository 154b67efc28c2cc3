"""Sliding-window scores and contexts as matmuls, with the arguments of the reference.

Sorting a head's steps by their remainder modulo the dilation makes every window contiguous. A
block of W - 1 queries then needs two blocks of keys, and the windows are a band of that product.
Entries off the band are multiplied by 0, which would carry a NaN or inf beyond the windows that
hold it. Such inputs go to the reference.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops.core.backends import Passes
from jaxops.xla import tuning


class Call(NamedTuple):
    """The reference's operands and options, the reference itself, and the target."""

    a: Array
    b: Array
    dilation: Array
    inside: Array
    which: str
    w: int
    by_slot: Callable[..., Any]
    on_cpu: bool


def unsupported_reason(call: Call) -> str | None:
    """Returns why the call cannot be split into blocks, or None."""
    steps, _, slots = call.inside.shape
    if jax.export.is_symbolic_dim(steps):
        return "blocks cannot be chosen for a symbolic length"
    if not 1 < slots <= 2 * steps or 0 in (*call.a.shape, *call.b.shape):
        return "no block of queries fills a band of keys"
    return None


def slower_reason(call: Call) -> str | None:
    """Returns why the reference should be as fast, or None."""
    few = call.on_cpu and call.inside.shape[2] < tuning.BANDED_SLOTS
    return "so few slots are as fast one at a time" if few else None


def forward(call: Call) -> tuple[Array]:
    """Returns the scores or the context."""
    a, b, dilation, inside, which, w = call[:6]
    banded = _score if which == "score" else _context
    return lax.cond(
        jnp.isfinite(lax.stop_gradient(a.sum() + b.sum())),
        lambda: (banded(a, b, dilation, inside, w),),
        lambda: call.by_slot(a=a, b=b, dilation=dilation, inside=inside, which=which, w=w),
    )


def _score(query: Array, key: Array, dilation: Array, inside: Array, w: int) -> Array:
    """Returns each query's dot products with the keys in its window, [B, T, H, W]."""
    size = inside.shape[2] - 1

    def head(query: Array, key: Array) -> Array:
        products = jnp.einsum("bnqd,bnkd->bnqk", _blocks(query, size), _pairs(key, size, w))
        # Reshaping to rows that are one element longer shifts each row by one more column.
        flat = jnp.pad(lax.collapse(products, 2), ((0, 0), (0, 0), (0, size)))
        return flat.reshape(*products.shape[:3], 2 * size + 1)[..., : size + 1]

    return jnp.where(inside, _over_heads(head, query, key, dilation), 0)


def _context(weights: Array, value: Array, dilation: Array, inside: Array, w: int) -> Array:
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
    return x.reshape(x.shape[0], x.shape[1] // size, size, x.shape[2])


def _pairs(x: Array, size: int, w: int) -> Array:
    """Returns [B, n, 2 * size, D]: for each block, the steps from `w` before its first."""
    blocks = _blocks(jnp.pad(x, ((0, 0), (w, size - w), (0, 0))), size)
    return jnp.concatenate([blocks[:, :-1], blocks[:, 1:]], axis=2)


PASSES = Passes(Call, forward, unsupported_reason=unsupported_reason, slower_reason=slower_reason)
