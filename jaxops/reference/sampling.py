"""Finds the smallest logit that `top_k` and `top_p` keep, by sorting."""

import jax.numpy as jnp
from jax import Array, lax


def cutoff(
    logits: Array, weights: Array, top_k: Array | None = None, top_p: Array | None = None
) -> tuple[Array]:
    """Takes `[..., V]` and options `[..., 1]`. `weights` are the probabilities times a factor."""
    least = jnp.full((*logits.shape[:-1], 1), -jnp.inf, logits.dtype)
    if top_k is None and top_p is None:
        return (least,)
    rising, weights = lax.sort((logits, weights), num_keys=1)
    if top_k is not None:
        among = jnp.arange(logits.shape[-1], 0, -1) <= top_k
        least = jnp.where(among, rising, jnp.inf).min(-1, keepdims=True)
        least = jnp.where(top_k > 0, least, -jnp.inf)
    if top_p is not None:
        # Summing from the least likely token up keeps a small tail accurate.
        tail = jnp.cumsum(jnp.where(rising < least, 0, weights), -1)
        needed = tail > (1 - top_p) * tail[..., -1:]
        last = jnp.where(needed, rising, rising[..., -1:]).min(-1, keepdims=True)
        least = jnp.where(top_p < 1, last, least)
    return (least,)
