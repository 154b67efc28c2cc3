"""Attention's plain formula, which on a CPU is faster than `jax.nn.dot_product_attention`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array


def attention(
    query: Array,
    key: Array,
    value: Array,
    bias: Array | None = None,
    *,
    mask: Array | None = None,
    is_causal: bool = False,
    local_window_size: tuple[int, int] | None = None,
    key_value_seq_lengths: Array | None = None,
) -> Array:
    """Reads the arrays as if they were stored with heads first, so it pays for no transpose.

    Its result therefore differs from the other contenders', and it can only be a yardstick.
    """
    (batch, queries, _, size), (_, keys, heads, _) = query.shape, key.shape
    q = query.reshape(batch, heads, -1, size)
    k, v = (x.reshape(batch, heads, keys, size) for x in (key, value))
    t, s = jnp.arange(q.shape[2])[:, None] % queries, jnp.arange(keys)
    logits = (q * size**-0.5) @ k.mT
    hidden: list[Any] = [] if mask is None else [~mask]
    if is_causal:
        hidden.append(s > t)
    if local_window_size is not None:
        hidden.append(s < t - local_window_size[0])
    if key_value_seq_lengths is not None:
        hidden.append(s >= key_value_seq_lengths[:, None, None, None])
    if bias is not None:
        logits += bias
    if hidden:
        logits += jnp.where(functools.reduce(jnp.logical_or, hidden), -jnp.inf, 0)
    return (jax.nn.softmax(logits) @ v).reshape(query.shape)
