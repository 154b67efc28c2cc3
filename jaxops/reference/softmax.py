"""The obvious formulas of softmax, log-softmax and log-sum-exp."""

import jax.numpy as jnp
from jax import Array, lax

from jaxops.core.arguments import accumulation_dtype
from jaxops.numerics.extremes import extreme
from jaxops.numerics.moments import masked
from jaxops.numerics.reductions import MAX


def softmax(
    *, x: Array, kind: str, axes: tuple[int, ...], where: Array | None = None
) -> tuple[Array]:
    """Returns the result of `kind`. A log-sum-exp drops the axes, and is at least float32."""
    logits = masked(x.astype(accumulation_dtype(x.dtype)), where, -jnp.inf)
    peak = extreme(lax.stop_gradient(logits), MAX, axes)
    empty = peak == -jnp.inf
    shifted = jnp.where(empty, -jnp.inf, logits - jnp.where(empty, 0, peak))
    total = jnp.where(empty, 1, jnp.exp(shifted).sum(axes, keepdims=True))
    if kind == "logsumexp":
        return (jnp.where(jnp.isinf(peak), peak, peak + jnp.log(total)).squeeze(axes),)
    if kind == "softmax":
        return (masked(jnp.exp(shifted) / total, where).astype(x.dtype),)
    return (masked(shifted - jnp.log(total), where, -jnp.inf).astype(x.dtype),)
