"""Reduces causality, windows, lengths, offsets and segments to one range of keys per query."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxops.core.arguments import clamp_positions

# Offsets and window sides are clamped to this, so that their sum with a position fits in int32.
FARTHEST = 2**29

# How many keys a query sees before and after its own position. None is unlimited.
Window = tuple[int | None, int | None]


class Limits(NamedTuple):
    """The arrays that limit what a query sees, each `[..., T]` with any axis 1, or None."""

    query_offset: Any = None
    query_length: Any = None
    key_length: Any = None
    key_start: Any = None
    key_end: Any = None
    segment_ids: Any = None


def key_range(
    limits: Limits, window: Window, batch_rank: int, num_queries: int, num_keys: int
) -> tuple[Array, Array]:
    """Returns int32 `start, end`, `[..., T]`. Both are 0 for a query that sees nothing."""
    index = jnp.arange(num_queries, dtype=jnp.int32).reshape((1,) * batch_rank + (num_queries,))
    start, end = jnp.zeros_like(index), jnp.full_like(index, num_keys)

    position = index
    if limits.query_offset is not None:
        position += clamp_positions(limits.query_offset, -FARTHEST, FARTHEST)
    before, after = window
    if before is not None:
        start = jnp.maximum(start, position - before)
    if after is not None:
        end = jnp.minimum(end, position + after + 1)

    if limits.key_start is not None:
        start = jnp.maximum(start, clamp_positions(limits.key_start, 0, num_keys))
    for bound in (limits.key_end, limits.key_length):
        if bound is not None:
            end = jnp.minimum(end, clamp_positions(bound, 0, num_keys))
    if limits.segment_ids is not None:
        first, last = _runs(limits.segment_ids)
        start, end = jnp.maximum(start, first), jnp.minimum(end, last)

    live = start < end
    if limits.query_length is not None:
        live &= index < clamp_positions(limits.query_length, 0, num_queries)
    return jnp.where(live, start, 0), jnp.where(live, end, 0)


def _runs(ids: Array) -> tuple[Array, Array]:
    """Returns, for each position, the half-open run of equal ids that it lies in."""
    axis, length = ids.ndim - 1, ids.shape[-1]
    index = jnp.arange(length, dtype=jnp.int32)
    # The comparison that wraps round is harmless: it marks an end that is a boundary anyway.
    first = jnp.where(ids != jnp.roll(ids, 1, axis), index, 0)
    last = jnp.where(ids != jnp.roll(ids, -1, axis), index + 1, length)
    return lax.cummax(first, axis), lax.cummin(last, axis, reverse=True)
