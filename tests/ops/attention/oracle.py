"""Attention in float64, written from its definition. It shares no code with the library."""

import jax.numpy as jnp
import numpy as np


def visibility(shape, options):
    """Returns which keys each query sees, `[..., N, T, S]`, one condition at a time."""
    *batch, _, num_queries, num_keys = shape
    t, s = np.arange(num_queries)[:, None], np.arange(num_keys)

    def per_row(name, default):
        return np.asarray(options.get(name, default), np.int64)[..., None, None, None]

    def per_query(name, default):
        x = np.asarray(options.get(name, default), np.int64)
        return np.broadcast_to(x, (*batch, num_queries))[..., None, :, None]

    position = t + per_row("query_offset", 0)
    seen = np.ones(shape, bool)
    seen &= t < per_row("query_seq_lengths", num_queries)
    seen &= s < per_row("key_value_seq_lengths", num_keys)
    seen &= (per_query("key_start", 0) <= s) & (s < per_query("key_end", num_keys))
    if options.get("is_causal"):
        seen &= s <= position
    if "local_window_size" in options:
        before, after = np.broadcast_to(options["local_window_size"], 2)
        seen &= (position - before <= s) & (s <= position + after)
    if "segment_ids" in options:
        ids = np.asarray(options["segment_ids"])
        run = np.cumsum(np.diff(ids, prepend=ids[..., :1]) != 0, -1)[..., None, :]
        seen &= run[..., :, None] == run[..., None, :]
    if "mask" in options:
        seen &= np.asarray(options["mask"])
    return seen


def attention(query, key, value, bias=None, sinks=None, *, keep=None, xp=jnp, **options):
    """Returns what `dot_product_attention` should. `keep` is the dropout mask, rescaled.

    With `xp=jnp` it can be differentiated, and needs 64-bit mode. Inputs must be finite.
    """
    q, k, v = (xp.asarray(x).astype(np.float64) for x in (query, key, value))
    if not options.get("heads_first"):
        q, k, v = (xp.swapaxes(x, -2, -3) for x in (q, k, v))
    key_head = np.arange(q.shape[-3]) // (q.shape[-3] // k.shape[-3])
    k, v = k[..., key_head, :, :], v[..., key_head, :, :]

    logits = q @ xp.swapaxes(k, -1, -2) * options.get("scale", q.shape[-1] ** -0.5)
    if cap := options.get("logits_soft_cap"):
        logits = cap * xp.tanh(logits / cap)
    if bias is not None:
        logits = logits + xp.asarray(bias).astype(np.float64)
    shape = np.broadcast_shapes(logits.shape, (*v.shape[:-2], 1, 1))
    logits = xp.where(visibility(shape, options), logits, -np.inf)
    sink = -np.inf if sinks is None else xp.asarray(sinks).astype(np.float64)[:, None, None]
    logits = xp.concatenate([logits, xp.broadcast_to(sink, (*shape[:-1], 1))], -1)

    empty = (logits == -np.inf).all(-1, keepdims=True)
    logits = xp.where(empty, 0, logits)
    top = logits.max(-1, keepdims=True)
    total = xp.exp(logits - top).sum(-1, keepdims=True)
    probabilities = xp.where(empty, 0, xp.exp(logits - top) / total)[..., :-1]
    out = (probabilities if keep is None else probabilities * keep) @ v
    lse = xp.where(empty, -np.inf, top + xp.log(total))[..., 0]
    if not options.get("heads_first"):
        out, lse = xp.swapaxes(out, -2, -3), xp.swapaxes(lse, -1, -2)
    return (out, lse) if options.get("return_residual") else out
