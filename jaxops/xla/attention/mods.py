"""A call's score and mask functions on one tile, and the blocks that the mask hides."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxops.numerics.pairs import Pairs
from jaxops.xla.attention.tile import Tile
from jaxops.xla.attention.views import Index, cut

Times = tuple[Index, int]


def _pairs(tile: Tile, times: Times) -> Pairs:
    indices = [cut(x, tile.head_region) for x in tile.problem.indices]
    queries, keys = (first + jnp.arange(n, dtype=jnp.int32) for first, n in (tile.times, times))
    return Pairs.of(indices, queries, keys)


def _own(tile: Tile, arrays: Sequence[Array]) -> list[Array]:
    return [cut(x, tile.head_region[:-1]) for x in arrays]


def kept(tile: Tile, times: Times) -> Array:
    """Returns the mask, as `Tile.pairs` would cut it."""
    problem = tile.problem
    return tile.grouped(_pairs(tile, times).run(problem.mask_mod, _own(tile, problem.mask_arrays)))


def with_own_bias(tile: Tile, times: Times, bias: Array | None) -> Array:
    """Adds `bias_mod` to a bias in the tile's layout. Masked pairs stay masked."""
    problem, pairs = tile.problem, _pairs(tile, times)
    arrays, bias = _own(tile, problem.bias_arrays), _or_zero(tile, bias)
    if problem.gated:
        term = pairs.run_visible(problem.bias_mod, arrays, _ungrouped(tile, bias != -jnp.inf))
    else:
        term = pairs.run(problem.bias_mod, arrays)
    return jnp.where(bias == -jnp.inf, -jnp.inf, bias + tile.grouped(term))


def _or_zero(tile: Tile, bias: Array | None) -> Array:
    rank = len(tile.plan.block) + 3
    return jnp.zeros((1,) * rank, tile.problem.dtype) if bias is None else bias


def _ungrouped(tile: Tile, x: Array) -> Array:
    if x.shape[-4:-2] != (1, 1):
        x = jnp.broadcast_to(
            x, (*x.shape[:-4], tile.plan.block[-1], tile.problem.group, *x.shape[-2:])
        )
    return jax.lax.collapse(x, -4, -2)


def scored(
    tile: Tile, times: Times, logits: Array, bias: Array | None, arrays: Any = None
) -> Array:
    """Applies the score function to logits that include their `bias`. Masked pairs stay masked.

    With `arrays`, which stand for the tile's own, the result can be differentiated.
    """
    problem, pairs, score = tile.problem, _pairs(tile, times), tile.by_head(logits)
    visible, own = _visible(tile, logits, bias), _own(tile, problem.score_arrays)
    if problem.gated or arrays is not None:
        result = pairs.run_visible(problem.score_mod, arrays or own, visible, score)
    else:
        result = jnp.where(visible, pairs.run(problem.score_mod, own, score), -jnp.inf)
    return result.reshape(logits.shape)


def _visible(tile: Tile, logits: Array, bias: Array | None) -> Array:
    return tile.by_head(jnp.broadcast_to(True if bias is None else bias != -jnp.inf, logits.shape))


def pull_back(
    tile: Tile, times: Times, capped: Array, bias: Array | None, d_logits: Array, sums: Any
) -> tuple[Array, Any]:
    """Returns the cotangent of the logits before the score function, and the arrays' new sums."""
    problem = tile.problem
    scores, wanted = problem.score_mod is not None, [i for i, x in enumerate(sums) if x is not None]
    if not (scores or wanted):
        return d_logits, sums
    own = _own(tile, problem.score_arrays if scores else problem.bias_arrays)

    def function(logits: Array, moving: dict[int, Array]) -> Array:
        arrays = [moving.get(i, x) for i, x in enumerate(own)]
        if scores:
            return scored(tile, times, logits, bias, arrays)
        visible = _visible(tile, logits, bias)
        term = _pairs(tile, times).run_visible(problem.bias_mod, arrays, visible)
        return logits + term.reshape(logits.shape)

    moving = {i: own[i].astype(sums[i].dtype) for i in wanted}
    _, pull = jax.vjp(function, capped if bias is None else capped + bias, moving)
    d_logits, terms = pull(d_logits)
    return d_logits, tuple(
        x if x is None else tile.add_whole(x, terms[i]) for i, x in enumerate(sums)
    )


def open_keys(tile: Tile) -> Array:
    """Tells for each block of keys whether any query in the tile attends to a key in it."""
    (first, length), size, blocks = tile.times, tile.problem.block_size, tile.problem.blocks
    assert blocks is not None
    count = min((length + size - 2) // size + 1, blocks.shape[-2])
    top = jnp.minimum(first // size, blocks.shape[-2] - count)
    rows = (top + jnp.arange(count, dtype=jnp.int32))[:, None]
    own = (rows >= first // size) & (rows * size < first + length)
    flags = own & (cut(blocks, [*tile.head_region, (top, count)]) > 0)
    return flags.any(tuple(range(flags.ndim - 1)))


def next_open_key(tile: Tile, flags: Array, position: Index) -> Array:
    """Returns the first key from `position` on whose block is flagged, or one past all keys."""
    size = tile.problem.block_size
    starts = jnp.arange(len(flags), dtype=jnp.int32) * size
    ahead = flags & (starts + size > position)
    return jnp.where(ahead, jnp.maximum(starts, position), tile.problem.num_keys).min()
