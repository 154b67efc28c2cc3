"""The positions of all values in order, or of the first few."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops.core.backends import Passes
from jaxops.numerics.moments import masked
from jaxops.numerics.ranks import mirrored, ranks
from jaxops.xla import tuning
from jaxops.xla.passes import largest_in_batch

_LEFT_OUT = np.iinfo(np.int32).min
# The types that a GPU's top-k reads as they are.
_NATIVE = (jnp.float32, jnp.bfloat16)


class Call(NamedTuple):
    """The reference's operands and options, and their target."""

    x: Array
    axis: int
    descending: bool
    on_cpu: bool
    partitioned: bool
    k: int | None = None
    where: Array | None = None


def unsupported_reason(call: Call) -> str | None:
    """Returns why the formula should run instead, or None."""
    x = call.x
    if x.itemsize > 4 or x.size == 0 or call.k == 0:
        return "there is nothing to order" if x.itemsize <= 4 else f"{x.dtype} has no int32 rank"
    if call.where is not None and x.dtype in (jnp.int32, jnp.uint32):
        return f"{x.dtype} has no rank to spare for `where`"
    if call.k is None and not call.on_cpu:
        return "its sort is tuned for a CPU"
    return "XLA would gather the rows" if call.partitioned and call.k is not None else None


def forward(call: Call) -> tuple[Array]:
    """Returns what the reference does."""
    x, k = jnp.moveaxis(call.x, call.axis, -1), call.k
    if k is None:
        return (jnp.moveaxis(_in_order(ranks(x, call.descending)), -1, call.axis),)
    where = None
    if call.where is not None:
        where = jnp.moveaxis(jnp.broadcast_to(call.where, call.x.shape), call.axis, -1)
    if not call.on_cpu and where is None and call.descending and x.dtype in _NATIVE:
        return (jnp.moveaxis(_native(x, k), -1, call.axis),)
    best, at = _select(x, where, k, call.descending, call.on_cpu)
    return (
        jnp.moveaxis(at if where is None else masked(at, best != _LEFT_OUT, -1), -1, call.axis),
    )


def _in_order(rank: Array) -> Array:
    """Sorts each rank with its position as one integer, which also keeps ties in order."""
    with jax.enable_x64(True):
        keys = rank.astype(jnp.int64) << 32 | lax.iota(jnp.int64, rank.shape[-1])
        return lax.sort(keys, is_stable=False).astype(jnp.int32)


def _native(x: Array, k: int) -> Array:
    """Uses XLA's top-k on `x` itself, unless it holds a NaN or -0, which that orders otherwise."""
    unusual = jnp.isnan(x) | ((x == 0) & jnp.signbit(x))
    return lax.cond(
        largest_in_batch(unusual),
        lambda: _select(x, None, k, largest=True, on_cpu=False)[1],
        lambda: lax.top_k(x, k)[1],
    )


def _select(
    x: Array, where: Array | None, k: int, largest: bool, on_cpu: bool
) -> tuple[Array, Array]:
    """Returns the k highest ranks, which lie in the k blocks with the highest maxima."""

    def ranked(x: Array, where: Array | None) -> Array:
        return masked(ranks(x, not largest), where, _LEFT_OUT)

    size = x.shape[-1]
    # No more candidates than blocks.
    length = next((n for n in tuning.TOP_K_BLOCKS if k * n * n <= 2 * size), None)
    if length is None:
        return _highest(ranked(x, where), k, on_cpu)
    whole = size - size % length
    blocks = jax.tree.map(lambda a: a[..., :whole].reshape(*x.shape[:-1], -1, length), (x, where))
    chosen = lax.sort(_highest(ranked(*blocks).max(-1), k, on_cpu)[1], is_stable=False)
    at = lax.collapse(chosen[..., None] * length + lax.iota(jnp.int32, length), -2)
    rest = jnp.broadcast_to(jnp.arange(whole, size, dtype=jnp.int32), (*x.shape[:-1], size - whole))
    at = jnp.concatenate([at, rest], -1)
    best, among = _highest(ranked(*jax.tree.map(lambda a: _take(a, at), (x, where))), k, on_cpu)
    return best, _take(at, among)


def _take(x: Array, at: Array) -> Array:
    return jnp.take_along_axis(x, at, -1, mode="promise_in_bounds")


def _highest(rank: Array, k: int, on_cpu: bool) -> tuple[Array, Array]:
    """A CPU's top-k follows the total order of float32, where each pattern of bits has a place."""
    if not on_cpu:  # Some patterns are NaNs, which corrupt a GPU's results before jax 0.12.1.
        best, at = lax.top_k(rank, k)
        return best, at
    at = matrix_top_k(lax.bitcast_convert_type(mirrored(rank), jnp.float32), k)[1]
    return _take(rank, at), at


def matrix_top_k(x: Array, k: int) -> tuple[Array, Array]:
    """Is `lax.top_k`, which is fast on a float32 matrix unless anything is merged into it."""
    matrix = lax.optimization_barrier(lax.collapse(x[None], 0, -1))
    # With one barrier for both results, jax 0.10 aborts inside a `shard_map`.
    best, at = map(lax.optimization_barrier, lax.top_k(matrix, k))
    return best.reshape(*x.shape[:-1], -1), at.reshape(*x.shape[:-1], -1)


PASSES = Passes(Call, forward, unsupported_reason=unsupported_reason)
