"""Finds the least logit that `top_k` and `top_p` keep, with no sort.

Both ask for the highest cutoff that drops at most some total: of ones, or of probabilities. A
shortlist of the largest logits settles most rows. The rest are found by bisection on its bits.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops.core.backends import Passes
from jaxops.numerics.moments import masked
from jaxops.numerics.ranks import mirrored
from jaxops.xla import tuning
from jaxops.xla.order.positions import matrix_top_k
from jaxops.xla.passes import redo_unless
from jaxops.xla.reductions import folding


class Call(NamedTuple):
    """The reference's operands, and their target."""

    logits: Array
    weights: Array
    on_cpu: bool
    partitioned: bool
    top_k: Array | None = None
    top_p: Array | None = None
    most_kept: int | None = None  # No row's `top_k` is larger, or 0 unless the row is greedy.


def unsupported_reason(call: Call) -> str | None:
    """Returns why the formula should run instead, or None."""
    if call.top_k is None and call.top_p is None:
        return "without top_k or top_p there is nothing to search for"
    if call.logits.size == 0 or call.logits.shape[-1] <= 2 * tuning.SHORTLIST:
        return "so few logits are as soon sorted"
    if call.logits.shape[-1] > 2 ** jnp.finfo(call.logits.dtype).nmant:
        return "so many logits cannot be counted in their own type"
    return None


def forward(call: Call) -> tuple[Array]:
    """Returns the cutoff, `[..., 1]`."""
    x, k = call.logits, call.top_k
    # A shortlist as long as the bound settles every row. For one, XLA would gather sharded rows.
    bound = None if call.on_cpu or call.partitioned else call.most_kept
    settled = bound is not None and bound < x.shape[-1]
    shortlist = None
    if call.on_cpu and not call.partitioned:
        shortlist = _shortlist(x)
    elif not call.partitioned and k is not None:
        shortlist = matrix_top_k(x, bound if bound and settled else tuning.SHORTLIST)
    search = functools.partial(_highest_cutoff, x, shortlist, call.on_cpu, settled)

    least = jnp.full((*x.shape[:-1], 1), -jnp.inf, x.dtype)
    if k is not None and shortlist is not None and settled:
        last = jnp.take_along_axis(shortlist[0], jnp.broadcast_to(k - 1, least.shape), -1)
        least = jnp.where(k > 0, last, least)
    elif k is not None:
        least = search(None, jnp.where(k > 0, x.shape[-1] - k, -1).astype(x.dtype))
    if (p := call.top_p) is not None:
        weights = call.weights if k is None else jnp.where(x < least, 0, call.weights)
        weights = lax.optimization_barrier(weights) if call.on_cpu else weights
        allowed = jnp.where(p < 1, (1 - p) * weights.sum(-1, keepdims=True), -1)
        least = jnp.maximum(least, search(weights, allowed))
    return (least,)


def _shortlist(x: Array) -> tuple[Array, Array]:
    """Returns the largest logits in falling order, and their positions."""

    largest = functools.partial(matrix_top_k, k=tuning.SHORTLIST)
    size, parts = x.shape[-1], tuning.ALIASED_PARTS
    length = -(-size // parts)
    if length < parts * tuning.SHORTLIST:
        return largest(x)
    # They lie in the columns with the largest maxima. The last part steps back to fit.
    starts = np.minimum(np.arange(parts, dtype=np.int32) * length, size - length)
    skipped = np.arange(parts, dtype=np.int32) * length - starts
    rows = [
        masked(x[..., i : i + length], jnp.arange(length) >= n if n else None, -jnp.inf)
        for i, n in zip(starts, skipped, strict=True)
    ]
    columns = largest(folding.pairwise(jnp.maximum, rows))[1][..., None, :]
    at, fresh = columns + starts[:, None], lax.collapse(columns >= skipped[:, None], -2)
    at = lax.collapse(at, -2)
    best, among = largest(jnp.where(fresh, jnp.take_along_axis(x, at, -1), -jnp.inf))
    return best, jnp.take_along_axis(at, among, -1)


def _highest_cutoff(
    x: Array,
    shortlist: tuple[Array, Array] | None,
    on_cpu: bool,
    settled: bool,
    weights: Array | None,
    allowed: Array,
) -> Array:
    """Returns the highest logit below which the weights sum to at most `allowed`, else -inf.

    If it is `settled`, any that is not above the shortlist's last counts as -inf too.
    """
    tuned = on_cpu and shortlist is not None

    def total(below: Array, inclusive: bool = False) -> Array:
        less = jnp.less_equal if inclusive else jnp.less

        def term(part: folding.Part) -> Array:
            chosen = less(part.take(x), part.take(below))
            own = jnp.ones((), x.dtype) if weights is None else part.take(weights)
            return masked(jnp.where(chosen, own, 0), part.fresh)

        if not tuned:
            own = 1 if weights is None else weights
            return jnp.where(less(x, below), own, 0).sum(-1, keepdims=True)
        terms = [term(part) for part in folding.cut(x, x.ndim - 1, stored=True)]
        return folding.finish(folding.pairwise(jnp.add, terms), x.ndim).sum(-1, keepdims=True)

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
        # A loop of unknown length would wait for the host at each step.
        return lax.fori_loop(0, 8 * x.itemsize, lambda _, bounds: narrow(bounds), bounds)

    bounds = _rank(low), _rank(jnp.where(allowed >= 0, high, low))
    if tuned:
        bounds = lax.while_loop(lambda bounds: (bounds[0] < bounds[1]).any(), narrow, bounds)
    elif shortlist is None:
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
