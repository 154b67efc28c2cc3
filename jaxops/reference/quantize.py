"""Scales each slice to fill the range of an 8-bit dtype."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxops.core.arguments import accumulation_dtype
from jaxops.core.casts import nan_unless, saturate


def quantize(x: Array, dtype: Any, axes: tuple[int, ...]) -> tuple[Array, Array]:
    """Returns the values, and the scale without the axes."""
    integer, single = dtype == jnp.int8, jnp.finfo(jnp.float32)
    largest = float((jnp.iinfo if integer else jnp.finfo)(dtype).max)
    x = x.astype(accumulation_dtype(x.dtype))
    peak = jnp.where(jnp.isfinite(x), abs(x), 0).max(axes, keepdims=True, initial=0)
    # XLA would multiply by a constant's reciprocal, which rounds twice.
    scale = peak / jnp.where(peak >= 0, largest, peak)
    scale = jnp.where(peak == 0, 1, scale.clip(single.tiny, single.max)).astype(jnp.float32)
    values = x / scale
    if integer:  # Integers have no NaN, so the scale carries it.
        values = jnp.round(values.clip(-largest, largest))
        scale = nan_unless(~jnp.isnan(x).any(axes, keepdims=True), scale)
    return saturate(values, dtype), scale.squeeze(axes)
