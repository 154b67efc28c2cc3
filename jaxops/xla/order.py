"""Top-k indices, from XLA's top-k on the values or on their integer sort keys (ranks)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops.core.backends import Passes
from jaxops.numerics.moments import masked
from jaxops.numerics.ranks import ranks
from jaxops.xla.passes import largest_in_batch

_LEFT_OUT = np.iinfo(np.int32).min
# Block lengths. The search ranks block maxima first, so that it never materializes the ranks of all
# of x.
_BLOCKS = (32, 16, 8)
# The dtypes that XLA's top-k reads as they are.
_NATIVE = (jnp.float32, jnp.bfloat16)


class Call(NamedTuple):
    """The reference's operands and options, and their target."""

    x: Array
    axis: int
    descending: bool
    partitioned: bool
    k: int | None = None
    where: Array | None = None


def unsupported_reason(call: Call) -> str | None:
    """Returns why the reference should run instead, or None."""
    x = call.x
    if x.itemsize > 4 or x.size == 0 or call.k == 0:
        return "there is nothing to order" if x.itemsize <= 4 else f"{x.dtype} has no int32 rank"
    if call.where is not None and x.dtype in (jnp.int32, jnp.uint32):
        return f"{x.dtype} has no rank to spare for `where`"
    if call.k is None:
        return "the formula is as fast"
    return "XLA would gather the rows" if call.partitioned else None


def forward(call: Call) -> tuple[Array]:
    """Returns the top-k indices."""
    x, k = jnp.moveaxis(call.x, call.axis, -1), call.k
    assert k is not None
    where = None
    if call.where is not None:
        where = jnp.moveaxis(jnp.broadcast_to(call.where, call.x.shape), call.axis, -1)
    if where is None and call.descending and x.dtype in _NATIVE:
        return (jnp.moveaxis(_native(x, k), -1, call.axis),)
    best, at = _select(x, where, k, call.descending)
    return (
        jnp.moveaxis(at if where is None else masked(at, best != _LEFT_OUT, -1), -1, call.axis),
    )


def _native(x: Array, k: int) -> Array:
    """Uses XLA's top-k directly, unless `x` holds NaN or -0, which XLA orders differently."""
    unusual = jnp.isnan(x) | ((x == 0) & jnp.signbit(x))
    return lax.cond(
        largest_in_batch(unusual),
        lambda: _select(x, None, k, largest=True)[1],
        lambda: lax.top_k(x, k)[1],
    )


def _select(x: Array, where: Array | None, k: int, largest: bool) -> tuple[Array, Array]:
    """Returns the k highest ranks, which lie in the k blocks with the highest maxima."""

    def ranked(x: Array, where: Array | None) -> Array:
        return masked(ranks(x, not largest), where, _LEFT_OUT)

    size = x.shape[-1]
    # No more candidates than blocks.
    length = next((n for n in _BLOCKS if k * n * n <= 2 * size), None)
    if length is None:
        best, at = lax.top_k(ranked(x, where), k)
        return best, at
    whole = size - size % length
    blocks = jax.tree.map(lambda a: a[..., :whole].reshape(*x.shape[:-1], -1, length), (x, where))
    chosen = lax.sort(lax.top_k(ranked(*blocks).max(-1), k)[1], is_stable=False)
    at = lax.collapse(chosen[..., None] * length + lax.iota(jnp.int32, length), -2)
    rest = jnp.broadcast_to(jnp.arange(whole, size, dtype=jnp.int32), (*x.shape[:-1], size - whole))
    at = jnp.concatenate([at, rest], -1)
    best, among = lax.top_k(ranked(*jax.tree.map(lambda a: _take(a, at), (x, where))), k)
    return best, _take(at, among)


def _take(x: Array, at: Array) -> Array:
    return jnp.take_along_axis(x, at, -1, mode="promise_in_bounds")


PASSES = Passes(Call, forward, unsupported_reason=unsupported_reason)
