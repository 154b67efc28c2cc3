"""Linear attention as a scan over the steps."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxops.core.sharding import vary_like


def linear_attention(
    *,
    query: Array,
    key: Array,
    value: Array,
    scale: float,
    dtype: Any,
    state_dtype: Any,
    log_decay: Array | None = None,
    beta: Array | None = None,
    state: Array | None = None,
    lengths: Array | None = None,
    resets: Array | None = None,
) -> tuple[Array, Array]:
    """Returns the output and the last state. `ops.attention.linear` defines the operands."""
    *batch, steps, key_heads, size = query.shape
    heads, value_size = value.shape[-2:]

    def step(old: Array, inputs: Any) -> tuple[Array, Array]:
        t, q, k, v, g, b, reset = inputs
        valid = jnp.asarray(True) if lengths is None else (t < lengths)[..., None, None]

        def read(x: Array) -> Array:
            return jnp.where(valid, x.astype(state_dtype), 0)

        q, k = (jnp.repeat(read(x), heads // max(key_heads, 1), -2)[..., None] for x in (q, k))
        s, v = old, read(v)
        if reset is not None:
            s = jnp.where(reset[..., None, None, None], 0, s)
        if g is not None:
            s = jnp.exp(read(g))[..., None] * s
        if b is not None:
            v = read(b[..., None]) * (v - (k * s).sum(-2))
        s = s + k * v[..., None, :]
        return jnp.where(valid[..., None], s, old), read(scale * (q * s).sum(-2)).astype(dtype)

    shape = *batch, heads, size, value_size
    first = jnp.zeros(shape, state_dtype) if state is None else jnp.broadcast_to(state, shape)
    inputs = [
        None if x is None else jnp.moveaxis(x, len(batch), 0)
        for x in (query, key, value, log_decay, beta, resets)
    ]
    times = jnp.arange(steps, dtype=jnp.int32)
    last, output = lax.scan(step, vary_like(first, query), (times, *inputs))
    return jnp.moveaxis(output, 0, len(batch)), last
