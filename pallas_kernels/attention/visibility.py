"""Works out, in XLA and before a kernel runs, which tiles it visits and what counts as padding."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels.attention.engine import Index, Ref
from pallas_kernels.attention.operands import Call, Operands, pad_to, part, round_up

# With this few queries, comparing every pair beats a scatter and a scan.
_FEW_QUERIES = 64
_SKIPPED = np.int32(2**30)


class Span(NamedTuple):
    """The streamed tiles that one block visits, and the inner ones, which need no masking."""

    first: Any
    stop: Any
    first_inner: Any
    stop_inner: Any

    @classmethod
    def read(cls, table: Ref, *position: Index) -> "Span":
        return cls(*(part(table, *position)[i] for i in range(len(cls._fields))))

    def on_edge(self, tile: Index) -> Array:
        return (tile < self.first_inner) | (tile >= self.stop_inner)


class Visits(NamedTuple):
    """The tiles that a block streams: its whole span, or those that `listed_tiles` has for it."""

    span: Span
    listed: Ref | None

    @property
    def count(self) -> Any:
        return self.span.stop - self.span.first if self.listed is None else self.listed[0]

    def tile(self, step: Index) -> Any:
        return self.span.first + step if self.listed is None else self.listed[step + 1] >> 1

    def is_partial(self, step: Index) -> Array | None:
        """Tells whether the mask function may hide a pair there, if that is known."""
        return None if self.listed is None else self.listed[step + 1] & 1 != 0


def listed_tiles(
    blocks: Array, size: int, lengths: tuple[int, int], tile: tuple[int, int], spans: Array
) -> Array:
    """Returns `[..., N, row tiles, 1 + column tiles]`, for a matrix of `blocks` of `size`.

    First comes the number of tiles that are neither hidden nor outside the row's span, and then
    those tiles, each as twice its number, plus 1 unless all of it is open.
    """
    least = most = blocks
    for axis, length, step in zip((-2, -1), lengths, tile, strict=True):
        first = np.arange(0, length, step)[:, None]
        last = (np.minimum(first + step, length) - 1) // size
        touched = np.minimum(first // size + np.arange((step + size - 2) // size + 1), last)
        least, most = least.take(touched, axis).min(axis), most.take(touched, axis).max(axis)
    number = jnp.arange(most.shape[-1], dtype=jnp.int32)
    start, stop = (spans[..., None, :, i, None] for i in range(2))
    skipped = (most == 0) | (number < start) | (number >= stop)
    # Sorting moves the skipped ones to the end.
    entries = jnp.sort(2 * number + (least < 2) + skipped * _SKIPPED, stable=False) & _SKIPPED - 1
    return jnp.concatenate([(~skipped).sum(-1, jnp.int32, keepdims=True), entries], -1)


def pad_range(x: Array, queries: int) -> Array:
    """Gives added queries the last one's range, so that they change no span."""
    return pad_to(x, -1, round_up(x.shape[-1], queries), mode="edge")


def key_spans(start: Array, end: Array, queries: int, keys: int) -> Array:
    """Returns `[..., query tiles, 4]`: a `Span` of key tiles for each tile of queries."""
    start, end = jnp.broadcast_arrays(start, end)
    start, end = (pad_range(x, queries).reshape(*x.shape[:-1], -1, queries) for x in (start, end))
    stop = -(-end.max(-1) // keys)
    first = jnp.where(start < end, start, jnp.iinfo(jnp.int32).max).min(-1) // keys
    span = Span(jnp.minimum(first, stop), stop, -(-start.max(-1) // keys), end.min(-1) // keys)
    return jnp.stack(span, -1)


def query_spans(start: Array, end: Array, queries: int, keys: int, key_tiles: int) -> Array:
    """Returns `[..., key tiles, 4]`: a `Span` of query tiles for each tile of keys."""
    by_query = Span(*jnp.unstack(key_spans(start, end, queries, keys)[..., None, :, :], axis=-1))
    count = by_query.first.shape[-1]
    query_tile = jnp.arange(count, dtype=jnp.int32)
    key_tile = jnp.arange(key_tiles, dtype=jnp.int32)[:, None]
    visited = (key_tile >= by_query.first) & (key_tile < by_query.stop)
    on_edge = by_query.on_edge(key_tile)

    def first_where(flags: Array) -> Array:
        return jnp.where(flags, query_tile, count).min(-1)

    stop = jnp.where(visited, query_tile + 1, 0).max(-1)
    # Ranges need not be monotonic, so inner tiles may be scattered. Only their first run counts.
    first_inner = first_where(~on_edge)
    stop_inner = first_where(on_edge & (query_tile > first_inner[..., None]))
    return jnp.stack(
        Span(jnp.minimum(first_where(visited), stop), stop, first_inner, stop_inner), -1
    )


def seen_keys(operands: Operands, call: Call) -> Array:
    """Returns `[..., K|1, S]`: whether any query of its head group sees each key."""
    keys, heads = operands.key.shape[call.time_axis], operands.key.shape[call.head_axis]
    if operands.start.shape[-1] <= _FEW_QUERIES or any(x.shape[-2] > 1 for x in operands.biases):
        seen = _visible_pairs(operands, keys).any(-2)
    else:
        furthest = jnp.vectorize(
            lambda start, end: jnp.zeros(keys, jnp.int32).at[start].max(end),
            signature="(t),(t)->(s)",
        )(operands.start, operands.end)
        covered = lax.cummax(furthest, furthest.ndim - 1) > jnp.arange(keys, dtype=jnp.int32)
        seen = _and_not_hidden(covered[..., None, None, :], operands.biases)[..., 0, :]
    if seen.shape[-2] == 1:
        return seen
    return seen.reshape(*seen.shape[:-2], heads, -1, keys).any(-2)


def live_queries(operands: Operands, call: Call) -> Array:
    """Returns `[..., N|1, T]`: whether each query sees any key."""
    if not operands.biases:
        return (operands.start < operands.end)[..., None, :]
    return _visible_pairs(operands, operands.key.shape[call.time_axis]).any(-1)


def zero_padding(x: Array, matters: Array, call: Call) -> Array:
    """Zeroes the vectors that do not matter, since a weight of 0 would not cancel their NaNs.

    A vector that batch rows share matters if it does to any of them.
    """
    shared = tuple(axis for axis, size in enumerate(x.shape[:-3]) if size == 1)
    return jnp.where(call.time_last(matters.any(shared, keepdims=True))[..., None], x, 0)


def _visible_pairs(operands: Operands, keys: int) -> Array:
    """Returns `[..., N|1, T, S]`, which XLA fuses into the reduction that follows."""
    key = lax.iota(jnp.int32, keys)
    start, end = (x[..., None, :, None] for x in (operands.start, operands.end))
    return _and_not_hidden((key >= start) & (key < end), operands.biases)


def _and_not_hidden(visible: Array, biases: tuple[Array, ...]) -> Array:
    return functools.reduce(jnp.logical_and, (bias != -jnp.inf for bias in biases), visible)
