"""Paged attention by gathering every page that the table names."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxops.core.arguments import accumulation_dtype
from jaxops.numerics.packing import tiles_of
from jaxops.reference.attention.dot_product import attention


def paged_attention(
    *,
    query: Array,
    key_pages: Array,
    value_pages: Array,
    page_table: Array,
    key_start: Array,
    key_end: Array,
    scale: float,
    query_starts: Array | None = None,
    sinks: Array | None = None,
    key_scale: Array | None = None,
    value_scale: Array | None = None,
    traced_scale: Array | None = None,
    soft_cap: float | None = None,
) -> tuple[Array, Array]:
    """Returns the output and the log-sum-exp."""
    pool, page = key_pages.shape[:2]

    def plain(query: Array, table: Array, start: Array, end: Array) -> tuple[Array, Array]:
        shape = table.shape[0], table.shape[1] * page

        def in_order(pages: Array | None) -> Any:
            if pages is None:
                return None
            pages = jnp.broadcast_to(pages, (pool, page, *pages.shape[2:]))
            return jnp.take(pages, table, 0, mode="clip").reshape(*shape, *pages.shape[2:])

        return attention(
            query=query,
            key=in_order(key_pages),
            value=in_order(value_pages),
            key_start=start,
            key_end=end,
            scale=scale,
            heads_first=False,
            unrounded=False,
            mask=jnp.repeat((table >= 0) & (table < pool), page, 1)[:, None, None],
            sinks=sinks,
            key_scale=in_order(key_scale),
            value_scale=in_order(value_scale),
            traced_scale=traced_scale,
            soft_cap=soft_cap,
        )

    if query_starts is None:
        return plain(query, page_table, key_start, key_end)

    tokens, heads, _ = query.shape
    dtype = accumulation_dtype(query.dtype, key_pages.dtype, value_pages.dtype)
    out = jnp.zeros((tokens, heads, value_pages.shape[-1]), query.dtype)
    lse = jnp.full((tokens, heads), -jnp.inf if sinks is None else sinks, dtype)
    if 0 in (tokens, page_table.shape[0]):
        return out, lse
    sequence, rows = _as_plain_batch(query_starts, tokens)
    tiles, start, end = (
        x.at[rows].get(mode="fill", fill_value=0) for x in (query, key_start, key_end)
    )
    parts = plain(tiles, page_table[sequence], start, end)
    return out.at[rows].set(parts[0], mode="drop"), lse.at[rows].set(parts[1], mode="drop")


def _as_plain_batch(starts: Array, tokens: Any) -> tuple[Array, Array]:
    """Returns the sequence and the rows of each tile of queries. The row `tokens` is padding.

    No tile holds two sequences, or a NaN in one would reach the other. At the sequences' mean
    length there are fewer than two tiles for each, however uneven they are.
    """
    batch = starts.shape[0] - 1
    length, number = (tokens + batch - 1) // batch, 2 * batch
    if not jax.export.is_symbolic_dim(length):
        number = (tokens + batch * (length - 1)) // length
    sequence, first, count = tiles_of(starts, starts[1:] - starts[:-1], length, number)
    times = jnp.arange(length, dtype=jnp.int32)
    return sequence, jnp.where(times < count[:, None], first[:, None] + times, tokens)
