"""Paged attention by gathering every page that the table names."""

import jax.numpy as jnp
from jax import Array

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
    length = page_table.shape[1] * page
    # Packed, it is one long sequence, in which each query's range lies within its own part.
    shape = (page_table.shape[0], length) if query_starts is None else (page_table.size * page,)
    if query_starts is not None:
        sequence = (query_starts[1:-1] <= jnp.arange(query.shape[0])[:, None]).sum(1)
        key_start, key_end = (x + sequence * length for x in (key_start, key_end))

    def in_order(pages: Array | None) -> Array | None:
        if pages is None:
            return None
        pages = jnp.broadcast_to(pages, (pool, page, *pages.shape[2:]))
        return jnp.take(pages, page_table, 0, mode="clip").reshape(*shape, *pages.shape[2:])

    in_the_pool = jnp.repeat((page_table >= 0) & (page_table < pool), page, 1).reshape(shape)
    return attention(
        query=query,
        key=in_order(key_pages),  # type: ignore[arg-type]
        value=in_order(value_pages),  # type: ignore[arg-type]
        key_start=key_start,
        key_end=key_end,
        scale=scale,
        heads_first=False,
        unrounded=False,
        mask=in_the_pool[..., None, None, :],
        sinks=sinks,
        key_scale=in_order(key_scale),
        value_scale=in_order(value_scale),
        traced_scale=traced_scale,
        soft_cap=soft_cap,
    )
