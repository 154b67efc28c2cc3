"""Attention with the whole matrix of logits in memory."""

import jax.numpy as jnp
from jax import Array, lax

from jaxops.core.arguments import accumulation_dtype
from jaxops.core.casts import rescaled
from jaxops.numerics import dropout
from jaxops.numerics.mods import Mod
from jaxops.numerics.pairs import Pairs


def attention(
    *,
    query: Array,
    key: Array,
    value: Array,
    key_start: Array,
    key_end: Array,
    scale: float,
    heads_first: bool,
    unrounded: bool,
    bias: Array | None = None,
    mask: Array | None = None,
    sinks: Array | None = None,
    dropout_seeds: Array | None = None,
    traced_scale: Array | None = None,
    key_scale: Array | None = None,
    value_scale: Array | None = None,
    soft_cap: float | None = None,
    dropout_rate: float = 0.0,
    indices: tuple[Array, ...] = (),
    mask_mod: Mod | None = None,
    mask_arrays: tuple[Array, ...] = (),
    bias_mod: Mod | None = None,
    bias_arrays: tuple[Array, ...] = (),
    score_mod: Mod | None = None,
    score_arrays: tuple[Array, ...] = (),
) -> tuple[Array, Array]:
    """Returns the output and the log-sum-exp."""
    dtype = accumulation_dtype(query.dtype, key.dtype, value.dtype)
    q, k, v = (x.astype(dtype) for x in (query, key, value))
    k, v = (
        x if factor is None else rescaled(x, factor[..., None])
        for x, factor in ((k, key_scale), (v, value_scale))
    )
    if not heads_first:
        q, k, v = (x.swapaxes(-2, -3) for x in (q, k, v))
    k, v = (jnp.repeat(x, q.shape[-3] // max(x.shape[-3], 1), axis=-3) for x in (k, v))

    position = jnp.arange(k.shape[-2])
    visible = (key_start[..., None, :, None] <= position) & (position < key_end[..., None, :, None])
    if mask is not None:
        visible &= mask
    if bias is not None:
        visible &= bias != -jnp.inf
    if indices:
        pairs = Pairs.of(indices, *(jnp.arange(x.shape[-2], dtype=jnp.int32) for x in (q, k)))
    if mask_mod is not None:
        visible &= pairs.run(mask_mod, mask_arrays)
    if bias_mod is not None:
        term = pairs.run_visible(bias_mod, bias_arrays, visible)
        bias, visible = term if bias is None else bias.astype(dtype) + term, term != -jnp.inf
    # Padding may hold NaN, which even a weight of zero would let through.
    live, seen = visible.any(-1)[..., None], visible.any(-2)[..., None]
    q, k, v = jnp.where(live, q, 0), jnp.where(seen, k, 0), jnp.where(seen, v, 0)

    if traced_scale is not None:
        q *= traced_scale[..., None, None]
    logits = jnp.einsum("...th,...sh->...ts", q * scale, k)
    if soft_cap is not None:
        logits = soft_cap * jnp.tanh(logits / soft_cap)
    if bias is not None:
        logits += bias.astype(dtype)
    if score_mod is not None:
        logits = pairs.run_visible(score_mod, score_arrays, visible, logits)
    logits = jnp.where(visible, logits, -jnp.inf)

    given = jnp.asarray(-jnp.inf if sinks is None else sinks[..., None, None], dtype)
    sink = jnp.where(given == jnp.inf, jnp.finfo(dtype).max, given)  # It takes all the weight.
    top = lax.stop_gradient(jnp.maximum(logits.max(-1, keepdims=True, initial=-jnp.inf), sink))
    empty = top == -jnp.inf
    top = jnp.where(empty, 0, top)
    weights = jnp.exp(logits - top)
    total = jnp.where(empty, 1, weights.sum(-1, keepdims=True) + jnp.exp(sink - top))
    probabilities = weights / total
    if dropout_seeds is not None:
        keep = dropout.keep_mask(dropout_seeds, q.shape[-2], k.shape[-2], dropout_rate)
        probabilities = dropout.drop(probabilities, keep, dropout_rate)

    out = jnp.where(live, jnp.einsum("...ts,...sh->...th", probabilities, v), 0)
    out = out if unrounded else out.astype(query.dtype)
    lse = jnp.where(empty, -jnp.inf, top + jnp.log(total))
    lse = jnp.where(given == jnp.inf, given, lse)[..., 0]
    return (out, lse) if heads_first else (out.swapaxes(-2, -3), lse.swapaxes(-1, -2))
