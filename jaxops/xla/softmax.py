"""Softmax, log-softmax and log-sum-exp, and their backward pass, arranged for XLA's fusions."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from jaxops.core.arguments import accumulation_dtype
from jaxops.core.autodiff import Operands
from jaxops.core.moments import masked


def forward(
    x: Array, where: Array | None, *, kind: str, axes: tuple[int, ...], on_cpu: bool
) -> tuple[Array]:
    """Returns the result of `kind`."""
    y = _in_float32(x, where, kind, axes)
    return (y if kind == "logsumexp" else y.astype(x.dtype),)


def backward(
    operands: Operands,
    outputs: Sequence[Array],
    cotangents: Operands,
    *,
    wanted: tuple[bool, ...],
    kind: str,
    axes: tuple[int, ...],
    on_cpu: bool,
) -> Operands:
    """Returns the gradient of `x`."""
    (x, where), (y,), (dy,) = operands, outputs, cotangents
    assert x is not None
    assert dy is not None
    wide = accumulation_dtype(x.dtype)
    # A result in half precision, or a large log-sum-exp, is too coarse to recover them from.
    if kind == "logsumexp" or y.dtype != wide:
        probabilities = _in_float32(x, where, "softmax", axes)
    else:
        probabilities = y if kind == "softmax" else jnp.exp(y)
    if kind == "logsumexp":
        dx = probabilities * jnp.expand_dims(dy, axes)
        dx = masked(dx, x != -jnp.inf)
    elif kind == "softmax":
        dy = masked(dy.astype(wide), where)
        dx = probabilities * (dy - (probabilities * dy).sum(axes, keepdims=True))
    else:
        dy = masked(dy.astype(wide), where)
        dx = dy - probabilities * dy.sum(axes, keepdims=True)
        dx = masked(dx, y.max(axes, keepdims=True, initial=-jnp.inf) != -jnp.inf)
    return masked(dx, where).astype(x.dtype), None


def _in_float32(x: Array, where: Array | None, kind: str, axes: tuple[int, ...]) -> Array:
    """Computes in at least float32. Clamps stand in for selects, which would split the fusion."""
    logits = masked(x.astype(accumulation_dtype(x.dtype)), where, -jnp.inf)
    limits = jnp.finfo(logits.dtype)
    peak = jnp.maximum(logits.max(axes, keepdims=True, initial=-jnp.inf), limits.min)
    if kind == "logsumexp":
        peak = jnp.minimum(peak, limits.max)
        return (peak + jnp.log(jnp.exp(logits - peak).sum(axes, keepdims=True))).squeeze(axes)
    shifted = logits - peak
    # The largest term is 1, so only a sum over nothing is less.
    total = jnp.maximum(jnp.exp(shifted).sum(axes, keepdims=True), 0.5)
    if kind == "softmax":
        return masked(jnp.exp(shifted) / total, where)
    return masked(shifted - jnp.log(total), where, -jnp.inf)
