"""The per-row statistics for cross-entropy, with all the logits in memory."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxops.core.arguments import accumulation_dtype
from jaxops.numerics.entropy import Statistics, capped
from jaxops.numerics.groups import dequantize


def of_logits(
    *, logits: Array, labels: Array, smoothed: bool, soft_cap: float | None = None
) -> Statistics:
    """A label of -1 marks a row that is ignored."""
    z = jnp.where(labels[..., None] >= 0, logits.astype(accumulation_dtype(logits.dtype)), 0)
    return _statistics(capped(z, soft_cap), labels, smoothed)


def _statistics(z: Array, labels: Array, smoothed: bool) -> Statistics:
    peak = lax.stop_gradient(z).max(-1, keepdims=True)
    return Statistics(
        peak[..., 0],
        jnp.log(jnp.exp(z - peak).sum(-1)),
        jnp.take_along_axis(z, jnp.maximum(labels, 0)[..., None], -1)[..., 0],
        (peak - z).mean(-1) if smoothed else jnp.zeros_like(peak[..., 0]),
    )


def of_products(
    *,
    x: Array,
    weight: Array,
    labels: Array,
    smoothed: bool,
    dtype: Any,
    bias: Array | None = None,
    soft_cap: float | None = None,
    scale: Array | None = None,
    offset: Array | None = None,
    bits: int | None = None,
) -> Statistics:
    """Returns the statistics of a linear layer's logits."""
    weight = dequantize(weight, scale, offset, bits or 8, x.shape[-1], dtype)
    logits = jnp.where(labels[..., None] >= 0, x, 0).astype(dtype) @ weight.T
    if bias is not None:
        logits += bias.astype(dtype)
    return _statistics(capped(logits, soft_cap), labels, smoothed)
