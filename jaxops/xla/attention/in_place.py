"""Decoding's two contractions on a CPU, computed without copying the cache.

A matmul would need a copy of each chunk, and with so few rows the copy costs more than the matmul.
Elementwise code reads a slice directly, so each contraction starts with partial sums over a few
slices. Arrays here keep the cache's order of time and heads, with the query rows on the
second-to-last axis.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops.xla import tuning
from jaxops.xla.attention.chunk import Chunk, only
from jaxops.xla.attention.tile import Tile


def suits(query: Array) -> bool:
    """Tells whether the partial sums cost less than a transposed copy of the keys."""
    rows, size = query.shape[-2:]
    return rows * _columns(size) <= tuning.BEGUN_SUMS * size


def products(tile: Tile, query: Array, chunk: Chunk) -> Array:
    """Multiplies `[L, t, h]` by the chunk's keys to give `[L, t, s]`."""
    dtype, width = tile.problem.dtype, _columns(query.shape[-1])
    rows, uses = _in_cache_order(tile, query[:, None].astype(dtype)), query.shape[-2]

    def term(first: int) -> Array:
        keys = tile.keys_as_stored(tile.problem.key, chunk.times, (first, width), uses=uses)
        return keys.astype(dtype) * rows[..., first : first + width]

    sums = _add_up([term(first) for first in range(0, query.shape[-1], width)]).sum(-1)
    sums = tile.merge_kv_heads(tile.head_major(lax.optimization_barrier(sums)))
    return tile.pinned(only(chunk.seen, sums).swapaxes(-1, -2))


def sum_over_keys(tile: Tile, weights: Array, chunk: Chunk) -> Array:
    """Multiplies `[L, t, s]` by the chunk's values to give `[L, t, h]`."""
    problem, (start, length) = tile.problem, chunk.times
    axis, step = -3 if problem.heads_first else -4, length // math.gcd(length, tuning.MOST_SLICES)
    weights = _in_cache_order(tile, weights.swapaxes(-1, -2)[..., None])
    seen = None if chunk.seen is None else _in_cache_order(tile, chunk.seen[..., None])

    def term(first: int) -> Array:
        def part(x: Array) -> Array:
            return lax.slice_in_dim(x, first, first + step, axis=axis)

        values = tile.keys_as_stored(problem.value, (start + first, step), uses=weights.shape[-2])
        return only(seen if seen is None else part(seen), values.astype(problem.dtype)) * part(
            weights
        )

    sums = _add_up([term(first) for first in range(0, length, step)]).sum(axis)
    return sums.reshape(-1, *sums.shape[-2:])


def _columns(size: int) -> int:
    """Returns the width of the equal slices into which a key is cut."""
    least = max(tuning.FEWEST_COLUMNS, size // tuning.MOST_SLICES)
    return next((n for n in range(least, size) if size % n == 0), size)


def _in_cache_order(tile: Tile, x: Array) -> Array:
    """Splits the key heads of `[L, s, t, x]`, and orders time and heads as the cache does."""
    block = tile.plan.block if len(x) > 1 else (1,) * len(tile.plan.block)
    x = x.reshape(block + x.shape[1:])
    x = x if tile.problem.heads_first else x.swapaxes(-3, -4)
    return tile.pinned(lax.collapse(x, -2)).reshape(x.shape)  # A last axis of 1 copies slowly.


def _add_up(terms: list[Array]) -> Array:
    total = sum(terms[1:], terms[0])
    if jax.__version_info__ < (0, 11):
        # Older XLA fuses arithmetic into a reduction across a barrier, but not across a select.
        total = jnp.where(total == 0, 0, total)
    return lax.optimization_barrier(total)
