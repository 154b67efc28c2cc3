"""Reduces causality, windows, lengths, offsets and segments to one range of keys per query."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops.core.arguments import clamp_positions
from jaxops.core.sharding import Signature, visible_labels, with_inferred_shardings

# A window's edges are clamped to this, so that their sum with a position fits in int32.
FARTHEST = 2**29

# How many keys a query sees before and after its own position. None is unlimited.
Window = tuple[int | None, int | None]


class Sizes(NamedTuple):
    """The sizes of one call: the broadcast batch shape, T, S and N.

    Where the time axis is sharded over the mesh axis `ring`, T is one shard's and S is global.
    """

    batch: tuple[int, ...]
    queries: int
    keys: int
    heads: int
    ring: Hashable | None = None

    @property
    def all_queries(self) -> int:
        """The number of queries on all shards."""
        return self.queries * (1 if self.ring is None else lax.axis_size(self.ring))

    def first_query(self) -> Array | int:
        """Returns the global index of this shard's first query."""
        return 0 if self.ring is None else lax.axis_index(self.ring) * self.queries


class Limits(NamedTuple):
    """The arrays that limit what a query sees, each `[..., T]` with any axis 1, or None.

    Query t's window holds the keys from `t + window_start` up to `t + window_end`.
    """

    window_start: Any = None
    window_end: Any = None
    query_length: Any = None
    key_length: Any = None
    key_start: Any = None
    key_end: Any = None
    segment_ids: Any = None


def key_range(limits: Limits, sizes: Sizes) -> tuple[Array, Array]:
    """Returns int32 `start, end`, `[..., T]`. Both are 0 for a query that sees nothing."""
    arrays, tree = jax.tree.flatten(limits)
    # Each limit may be sharded differently. The ranges are sharded like the batch, and not over
    # time.
    labels = (*(f"batch{i}" for i in range(len(sizes.batch))), None)
    signature = Signature(tuple(visible_labels(labels, x.shape) for x in arrays), (labels,) * 2)
    start, end = with_inferred_shardings(
        lambda *xs: _intersection(jax.tree.unflatten(tree, xs), sizes), signature, arrays
    )
    return start, end


def _intersection(limits: Limits, sizes: Sizes) -> tuple[Array, Array]:
    num_keys = sizes.keys
    index = jnp.arange(sizes.queries, dtype=jnp.int32) + sizes.first_query()
    index = jnp.expand_dims(index, range(len(sizes.batch)))
    start, end = jnp.zeros_like(index), jnp.full_like(index, num_keys)

    if limits.window_start is not None:
        start = jnp.maximum(start, index + limits.window_start)
    if limits.window_end is not None:
        end = jnp.minimum(end, index + limits.window_end)
    if limits.key_start is not None:
        start = jnp.maximum(start, clamp_positions(limits.key_start, 0, num_keys))
    for bound in (limits.key_end, limits.key_length):
        if bound is not None:
            end = jnp.minimum(end, clamp_positions(bound, 0, num_keys))
    if limits.segment_ids is not None:
        ids = limits.segment_ids
        if sizes.ring is not None:
            ids = lax.all_gather(ids, sizes.ring, axis=ids.ndim - 1, tiled=True)
        first, last = (
            lax.dynamic_slice_in_dim(x, sizes.first_query(), sizes.queries, -1) for x in _runs(ids)
        )
        start, end = jnp.maximum(start, first), jnp.minimum(end, last)

    live = start < end
    if limits.query_length is not None:
        live &= index < clamp_positions(limits.query_length, 0, sizes.all_queries)
    return jnp.where(live, start, 0), jnp.where(live, end, 0)


def _runs(ids: Array) -> tuple[Array, Array]:
    """Returns, for each position, the half-open run of equal ids that it lies in."""
    axis, length = ids.ndim - 1, ids.shape[-1]
    index = jnp.arange(length, dtype=jnp.int32)
    # The wrap-around comparison is harmless: it marks an end that is a boundary anyway.
    first = jnp.where(ids != jnp.roll(ids, 1, axis), index, 0)
    last = jnp.where(ids != jnp.roll(ids, -1, axis), index + 1, length)
    return lax.cummax(first, axis), lax.cummin(last, axis, reverse=True)
