"""Softmax, log-softmax and log-sum-exp, and their backward pass, arranged for XLA's fusions.

A select on an array of the input's size splits a fusion. So a slice of nothing but -inf is
handled by floors under its maximum and under its sum.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxops.core.arguments import accumulation_dtype
from jaxops.core.backends import Passes
from jaxops.core.origin import Origin
from jaxops.numerics.moments import masked
from jaxops.numerics.reductions import MAX
from jaxops.xla import tuning
from jaxops.xla.passes import floored, separate_copies
from jaxops.xla.reductions import fold_values, folding


class Call(NamedTuple):
    """The operands, of one rank, the options, and their target."""

    x: Array
    kind: str
    axes: tuple[int, ...]
    on_cpu: bool
    partitioned: bool
    origin: Origin
    where: Array | None = None


def forward(call: Call) -> tuple[Array]:
    """Returns the result of `kind`."""
    x, where, kind, axes = call.x, call.where, call.kind, call.axes
    stored = call.on_cpu and call.origin is Origin.STORED and not call.partitioned
    if kind == "logsumexp" and stored and folds_well(x, axes):
        peak, log_total = folded_statistics(x, where, axes)
        return (jnp.where(peak == jnp.inf, jnp.inf, peak + log_total),)
    logits = masked(x.astype(accumulation_dtype(x.dtype)), where, -jnp.inf)
    limits = jnp.finfo(logits.dtype)
    # Each element gets the floor, since `x` may be a concatenation.
    peak = floored(lax.max, jnp.maximum(logits, limits.min), axes, limits.min, call.on_cpu)
    if kind == "logsumexp":
        # With a finite peak, +inf gives an infinite sum, and a slice of -inf a sum of 0.
        peak = jnp.minimum(peak, limits.max)
        return ((peak + jnp.log(jnp.exp(logits - peak).sum(axes, keepdims=True))).squeeze(axes),)
    terms = jnp.exp(logits - peak)
    total = floored(lax.add, terms, axes, limits.tiny, call.on_cpu)
    if kind == "softmax":
        return (masked(terms / total, where).astype(x.dtype),)
    return (masked(logits - peak - jnp.log(total), where, -jnp.inf).astype(x.dtype),)


def backward(call: Call, outputs: Sequence[Array], cotangents: Sequence[Array]) -> dict[str, Array]:
    """Returns the gradient of `x`."""
    x, where, kind, axes = call.x, call.where, call.kind, call.axes
    (y,), (dy,) = outputs, cotangents
    # Plain arithmetic with no barrier, so that XLA can write the result over `x`.
    logits = masked(x.astype(accumulation_dtype(x.dtype)), where, -jnp.inf)
    terms = jnp.exp(logits - floored(lax.max, logits, axes, jnp.finfo(logits.dtype).min, False))
    total = terms.sum(axes, keepdims=True)  # At least 1, or 0 where nothing takes part.
    divisor, dy = jnp.maximum(total, 0.5), dy.astype(logits.dtype)
    if kind == "logsumexp":
        dx = terms * (jnp.expand_dims(masked(dy, y != -jnp.inf), axes) / divisor)
    elif kind == "log_softmax":
        dy = masked(dy, where)
        dx = dy * jnp.minimum(2 * total, 1) - terms * (dy.sum(axes, keepdims=True) / divisor)
    else:
        dy = masked(dy, where)
        p = y if y.dtype == dy.dtype else terms / divisor  # Half precision is too coarse to serve.
        dx = p * (dy - (p * dy).sum(axes, keepdims=True))
    return {"x": masked(dx, where).astype(x.dtype)}


def folds_well(x: Array, axes: tuple[int, ...]) -> bool:
    """XLA's own fusion is faster along rows that stay in cache."""
    long = any(x.shape[a] >= tuning.FOLDED_LOGSUMEXP_AXIS for a in axes)
    return x.size >= tuning.FOLDED_LOGSUMEXP_SIZE and long and not folding.along_short_rows(x, axes)


def folded_statistics(x: Array, where: Array | None, axes: tuple[int, ...]) -> tuple[Array, Array]:
    """Returns each slice's largest element, and its log-sum-exp less that."""
    shape = [n for a, n in enumerate(x.shape) if a not in axes]
    x, where, axes = folding.merge_axes(x, where, axes)
    wide = accumulation_dtype(x.dtype)
    peak = jnp.maximum(fold_values(x, where, MAX, axes, wide), jnp.finfo(wide).min)
    x, where, peak = next(separate_copies((x, where, peak)))

    def read(part: folding.Part) -> Array:
        logits = masked(part.take(x).astype(wide), part.take_mask(where), -jnp.inf)
        return jnp.exp(logits - part.take(peak))

    total = folding.fold(jnp.add, x, axes, 0, read)
    return peak.reshape(shape), jnp.log(total).reshape(shape)


PASSES = Passes(Call, forward, backward)
