"""Finds the smallest logit that `top_k` and `top_p` keep, without sorting.

Both options need the highest cutoff that drops at most a given total: a count, or a probability
mass. A shortlist of the largest logits resolves most rows. For the rest, the cutoff is found by
bisection on its bits.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxops.core.backends import Passes
from jaxops.numerics.ranks import mirrored
from jaxops.xla.passes import redo_unless

# The shortlist's length, which covers the usual values of top_k.
_SHORTLIST = 65


class Call(NamedTuple):
    """The reference's operands, and their target."""

    logits: Array
    weights: Array
    partitioned: bool
    top_k: Array | None = None
    top_p: Array | None = None
    most_kept: int | None = None  # No row's `top_k` is larger, or 0 unless the row is greedy.


def unsupported_reason(call: Call) -> str | None:
    """Returns why the reference should run instead, or None."""
    if call.top_k is None and call.top_p is None:
        return "without top_k or top_p there is nothing to search for"
    if call.logits.size == 0 or call.logits.shape[-1] <= 2 * _SHORTLIST:
        return "so few logits are as soon sorted"
    if call.logits.shape[-1] > 2 ** jnp.finfo(call.logits.dtype).nmant:
        return "so many logits cannot be counted in their own type"
    return None


def forward(call: Call) -> tuple[Array]:
    """Returns the cutoff, `[..., 1]`."""
    x, k = call.logits, call.top_k
    # A shortlist as long as the bound resolves every row, but XLA would gather sharded rows to make
    # a shortlist.
    bound = None if call.partitioned else call.most_kept
    settled = bound is not None and bound < x.shape[-1]
    shortlist = None
    if not call.partitioned and k is not None:
        shortlist = _shortlist(x, bound if bound and settled else _SHORTLIST)
    search = functools.partial(_highest_cutoff, x, shortlist, settled)

    least = jnp.full((*x.shape[:-1], 1), -jnp.inf, x.dtype)
    if k is not None and shortlist is not None and settled:
        last = jnp.take_along_axis(shortlist[0], jnp.broadcast_to(k - 1, least.shape), -1)
        least = jnp.where(k > 0, last, least)
    elif k is not None:
        least = search(None, jnp.where(k > 0, x.shape[-1] - k, -1).astype(x.dtype))
    if (p := call.top_p) is not None:
        weights = call.weights if k is None else jnp.where(x < least, 0, call.weights)
        allowed = jnp.where(p < 1, (1 - p) * weights.sum(-1, keepdims=True), -1)
        least = jnp.maximum(least, search(weights, allowed))
    return (least,)


def _shortlist(x: Array, k: int) -> tuple[Array, Array]:
    """Calls `lax.top_k` on a matrix, with nothing fused into it. Otherwise XLA sorts."""
    # With one barrier for both results, jax 0.10 aborts inside a `shard_map`.
    best, at = map(lax.optimization_barrier, lax.top_k(lax.collapse(x[None], 0, -1), k))
    return best.reshape(*x.shape[:-1], k), at.reshape(*x.shape[:-1], k)


def _highest_cutoff(
    x: Array,
    shortlist: tuple[Array, Array] | None,
    settled: bool,
    weights: Array | None,
    allowed: Array,
) -> Array:
    """Returns the highest logit below which the weights sum to at most `allowed`, else -inf.

    If `settled`, a cutoff that is not above the shortlist's last entry is treated as -inf too.
    """

    def total(below: Array, inclusive: bool = False) -> Array:
        chosen = x <= below if inclusive else x < below
        return jnp.where(chosen, 1 if weights is None else weights, 0).sum(-1, keepdims=True)

    low = jnp.full((*x.shape[:-1], 1), -jnp.inf, x.dtype)
    if shortlist is None:
        high = x.max(-1, keepdims=True)
    else:
        best, at = shortlist
        last = best[..., -1:]
        own = jnp.ones_like(best) if weights is None else jnp.take_along_axis(weights, at, -1)
        between = (last < best)[..., None, :] & (best[..., None, :] < best[..., None])
        tails = total(last, inclusive=True) + jnp.where(between, own[..., None, :], 0).sum(-1)
        low = jnp.where((last < best) & (tails <= allowed), best, low).max(-1, keepdims=True)
        if settled:
            return low
        high = jnp.maximum(low, last)

    def narrow(bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        middle = (low >> 1) + (high >> 1) + ((low | high) & 1)
        fits = total(_from_rank(middle, x.dtype)) <= allowed
        return jnp.where(fits, middle, low), jnp.where(fits, high, jnp.maximum(middle - 1, low))

    def every_bit() -> tuple[Array, Array]:
        # A dynamic trip count would synchronize with the host at each step.
        return lax.fori_loop(0, 8 * x.itemsize, lambda _, bounds: narrow(bounds), bounds)

    bounds = _rank(low), _rank(jnp.where(allowed >= 0, high, low))
    if shortlist is None:
        bounds = every_bit()
    else:
        bounds = redo_unless(bounds[0] >= bounds[1], bounds, every_bit)
    return _from_rank(bounds[0], x.dtype)


def _rank(x: Array) -> Array:
    """Maps floating-point numbers to consecutive integers in the same order."""
    return mirrored(lax.bitcast_convert_type(x, jnp.dtype(f"int{8 * x.itemsize}")))


def _from_rank(rank: Array, dtype: jnp.dtype) -> Array:
    return lax.bitcast_convert_type(mirrored(rank), dtype)


PASSES = Passes(Call, forward, unsupported_reason=unsupported_reason)
