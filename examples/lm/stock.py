"""The calls that the example models make, in stock JAX and optax, to compare jaxops with."""

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxops import RopeFrequencies


def linear(x: Array, weight: Array, bias: Array | None = None) -> Array:
    return x @ weight.T if bias is None else x @ weight.T + bias


def layer_norm(x: Array, scale: Array, offset: Array, *, epsilon: float) -> Array:
    return jax.nn.standardize(x, epsilon=epsilon) * scale + offset


def rms_norm(x: Array, scale: Array, *, epsilon: float) -> Array:
    return x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + epsilon) * scale


def rope(x: Array, positions: Array, *, frequencies: RopeFrequencies) -> Array:
    rates, factor = frequencies
    angles = positions[..., None, None] * jnp.asarray(rates, x.dtype)
    cos, sin, (a, b) = jnp.cos(angles) * factor, jnp.sin(angles) * factor, jnp.split(x, 2, -1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


def dot_product_attention(
    query: Array,
    key: Array,
    value: Array,
    *,
    scale: Array | None,
    is_causal: bool,
    segment_ids: Array,
) -> Array:
    """On a CPU, this formula with heads first is faster than `jax.nn.dot_product_attention`."""
    (heads, size), key_heads = query.shape[2:], key.shape[2]
    visible = segment_ids[:, :, None] == segment_ids[:, None, :]
    hiding = jnp.where(jnp.tril(visible) if is_causal else visible, 0, -jnp.inf)
    query *= size**-0.5 if scale is None else scale
    q, k, v = (x.swapaxes(1, 2) for x in (query, key, value))
    k, v = (jnp.repeat(x, heads // key_heads, 1) for x in (k, v))
    return (jax.nn.softmax(q @ k.mT + hiding[:, None]) @ v).swapaxes(1, 2)


def linear_cross_entropy(x: Array, weight: Array, labels: Array) -> Array:
    losses = optax.softmax_cross_entropy_with_integer_labels(x @ weight.T, labels.clip(0))
    return jnp.where(labels >= 0, losses, 0)
