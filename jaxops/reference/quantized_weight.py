"""Rounds a weight in groups, each with the best of a few scales."""

import jax.numpy as jnp
from jax import Array, lax

from jaxops.numerics.groups import DIVISORS, pack


def quantize_weight(*, weight: Array, bits: int, groups: int) -> tuple[Array, Array]:
    """Returns the leaves `values` and `scale`."""
    x = weight.astype(jnp.float32).reshape(*weight.shape[:-1], groups, weight.shape[-1] // groups)
    low, high, limit = -x.min(-1, initial=0), x.max(-1, initial=0), 2 ** (bits - 1)
    largest, other = jnp.maximum(low, high), jnp.minimum(low, high)
    sign = jnp.where(high > low, -1, 1)

    def inverse(size: Array) -> Array:
        return jnp.where(size == 0, 0, 1 / size)

    def attempt(divisor: float) -> tuple[Array, Array]:
        size = lax.reduce_precision(largest * (1 / divisor), 8, 7)
        exact = x * inverse(size)[..., None]
        # Relative to the largest, so that the squares neither underflow nor overflow.
        error = jnp.square(exact - jnp.round(exact)).sum(-1) * jnp.square(size * inverse(largest))
        fits = (largest * inverse(size) <= limit + 0.5) & (other * inverse(size) <= limit - 0.5)
        return size, jnp.where(fits, error, jnp.inf)

    best, least = attempt(DIVISORS[bits][0])
    for size, error in map(attempt, DIVISORS[bits][1:]):
        best, least = jnp.where(error < least, size, best), jnp.minimum(error, least)
    finite = jnp.isfinite(x).all(-1)
    values = jnp.round(x * (sign * inverse(best))[..., None]).clip(-limit, limit - 1)
    values = jnp.where(finite[..., None], values, 0).astype(jnp.int8).reshape(weight.shape)
    scale = jnp.where(finite, sign * best, jnp.nan).astype(jnp.bfloat16)
    return pack(values) if bits == 4 else values, scale
