"""Softmax, log-softmax and log-sum-exp, and their backward pass, arranged for XLA's fusions.

A select on an input-sized array splits a fusion. So an all -inf slice is handled by clamping its
maximum and its sum from below.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxops.core.arguments import accumulation_dtype
from jaxops.core.backends import Passes
from jaxops.numerics.moments import masked
from jaxops.xla.passes import floored


class Call(NamedTuple):
    """The operands, of one rank, the options, and their target."""

    x: Array
    kind: str
    axes: tuple[int, ...]
    on_cpu: bool
    where: Array | None = None


def forward(call: Call) -> tuple[Array]:
    """Returns the result of `kind`."""
    x, where, kind, axes = call.x, call.where, call.kind, call.axes
    logits = masked(x.astype(accumulation_dtype(x.dtype)), where, -jnp.inf)
    limits = jnp.finfo(logits.dtype)
    if kind == "logsumexp":
        # With a finite peak, +inf gives an infinite sum, and a slice of -inf a sum of 0.
        peak = logits.max(axes, keepdims=True, initial=-jnp.inf).clip(limits.min, limits.max)
        return ((peak + jnp.log(jnp.exp(logits - peak).sum(axes, keepdims=True))).squeeze(axes),)
    # Each element gets the floor, since `x` may be a concatenation.
    peak = floored(lax.max, jnp.maximum(logits, limits.min), axes, limits.min, call.on_cpu)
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
    total = terms.sum(axes, keepdims=True)  # At least 1, or 0 for a fully masked slice.
    divisor, dy = jnp.maximum(total, 0.5), dy.astype(logits.dtype)
    if kind == "logsumexp":
        dx = terms * (jnp.expand_dims(masked(dy, y != -jnp.inf), axes) / divisor)
    elif kind == "log_softmax":
        dy = masked(dy, where)
        dx = dy * jnp.minimum(2 * total, 1) - terms * (dy.sum(axes, keepdims=True) / divisor)
    else:
        dy = masked(dy, where)
        p = y if y.dtype == dy.dtype else terms / divisor  # Half precision is too coarse.
        dx = p * (dy - (p * dy).sum(axes, keepdims=True))
    return {"x": masked(dx, where).astype(x.dtype)}


PASSES = Passes(Call, forward, backward)
