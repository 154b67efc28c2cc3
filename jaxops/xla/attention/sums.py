"""The gradient accumulators, and what a chunk adds to them once its softmax is known."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxops.core.arguments import accumulation_dtype
from jaxops.xla.attention import mods
from jaxops.xla.attention.chunk import Chunk, dropped, only, sum_over_keys, sum_over_queries
from jaxops.xla.attention.problem import Problem
from jaxops.xla.attention.tile import Scale, Tile


class Gradients(NamedTuple):
    """The gradients so far, None where one is not wanted. All but the query's are sums."""

    query: Array | None
    key: Array | None
    value: Array | None
    bias: Array | None
    traced_scale: Array | None
    closed_over: tuple[Array | None, ...]  # of the score function, or else of the bias function


class Softmax(NamedTuple):
    """One chunk's logits before the bias, their weights, and the logits' cotangent.

    A row's weights are its probabilities times a factor, by which `d_out` must be divided.
    """

    capped: Array
    weights: Array
    d_logits: Array


def zero_gradients(problem: Problem) -> Gradients:
    """Returns zeros for the gradients that are wanted."""

    def zeros(name: str) -> Array:
        dtype = problem.query.dtype if name == "query" else problem.dtype
        return jnp.zeros(getattr(problem, name).shape, dtype)

    closed_over = tuple(
        jnp.zeros(x.shape, accumulation_dtype(x.dtype)) if name in problem.wanted else None
        for name, x in closed_over_arrays(problem).items()
    )
    own = {name: zeros(name) if name in problem.wanted else None for name in Gradients._fields[:-1]}
    return Gradients(**own, closed_over=closed_over)


def closed_over_arrays(problem: Problem) -> dict[str, Array]:
    """Returns the arrays that may have a gradient. With a score function, `bias_mod` only masks."""
    name = "bias_arrays" if problem.score_mod is None else "score_arrays"
    return {f"{name}.{i}": x for i, x in enumerate(getattr(problem, name))}


def begin_tile(sums: Gradients, query: Array, dtype: jnp.dtype) -> Gradients:
    """Replaces the query's gradient by a sum over one tile's chunks, not yet scaled."""
    needed = sums.query is not None or sums.traced_scale is not None
    return sums._replace(query=jnp.zeros(query.shape, dtype) if needed else None)


def end_tile(tile: Tile, before: Gradients, after: Gradients) -> Gradients:
    """Stores that sum. `before` is what `begin_tile` was given."""
    if (unscaled := after.query) is None:
        return after
    if after.traced_scale is not None:
        # A padded query may hold NaN.
        terms = jnp.where(unscaled == 0, 0, unscaled * tile.queries(tile.problem.query))
        after = after._replace(
            traced_scale=tile.add_total(after.traced_scale, terms * tile.problem.scale)
        )
    if before.query is None:
        return after._replace(query=None)
    return after._replace(query=tile.put_queries(before.query, unscaled * tile.scale))


def add_chunk(
    tile: Tile,
    chunk: Chunk,
    softmax: Softmax,
    query: Array,
    scale: Scale,
    d_out: Array,
    sums: Gradients,
) -> Gradients:
    """Adds one chunk's share. `query` and `d_out` must be zero where they are padding."""
    d_query, d_key, d_value, d_bias, d_scale, d_arrays = sums
    d_logits, live = softmax.d_logits, chunk.live if tile.problem.padded else None
    d_logits, d_arrays = mods.pull_back(
        tile, chunk.times, softmax.capped, chunk.bias, d_logits, d_arrays
    )
    if d_bias is not None:
        d_bias = tile.add_pairs(d_bias, chunk.times, only(live, d_logits))
    if (cap := tile.problem.soft_cap) is not None:
        d_logits *= 1 - jnp.square(softmax.capped / cap)
    if d_query is not None:
        d_query += only(live, sum_over_keys(tile, d_logits, chunk.key))
    if d_key is not None:
        update = sum_over_queries(tile, d_logits, query) * scale
        d_key = tile.add_keys(d_key, chunk.times, only(chunk.seen, update))
    if d_value is not None:
        update = sum_over_queries(tile, dropped(tile, chunk, softmax.weights), d_out)
        d_value = tile.add_keys(d_value, chunk.times, only(chunk.seen, update))
    return Gradients(d_query, d_key, d_value, d_bias, d_scale, d_arrays)
