"""One tile of queries against one chunk of keys: the masking and the matmuls."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxops.numerics import dropout
from jaxops.xla import tuning
from jaxops.xla.attention import mods
from jaxops.xla.attention.plan import is_decoding
from jaxops.xla.attention.tile import Scale, Tile
from jaxops.xla.attention.views import Index


class Chunk(NamedTuple):
    """A chunk of keys and values, laid out as matrices for one tile.

    Attributes:
        times: its first key and its length.
        key, value: zero for keys that no query in the tile attends to, since padding may hold NaN.
        bias: added to the logits, and -inf for a masked key. None if there is nothing to add.
        live: which queries see a key here. None if all do.
        seen: which keys a query sees here. None if no key is padding.
    """

    times: tuple[Index, int]
    key: Array
    value: Array
    bias: Array | None
    live: Array | None
    seen: Array | None


def load_chunk(tile: Tile, first: Index, length: int) -> Chunk:
    """Loads `length` keys from `first` on."""
    problem = tile.problem
    start = jnp.minimum(first, problem.num_keys - length) if length < problem.num_keys else 0
    times = (start, length)

    bias = None if problem.bias is None else tile.pairs(problem.bias, times).astype(problem.dtype)
    live = seen = None
    uneven = problem.num_keys % length or tile.plan.long_keys or problem.blocks is not None
    if problem.has_ranges or tile.overlaps or uneven:
        position = start + jnp.arange(length, dtype=jnp.int32)
        low, high = jnp.maximum(tile.start, first), jnp.minimum(tile.end, start + length)
        bias, live = _hide(tile, bias, (low <= position) & (position < high)), low < high
    if problem.mask is not None:
        bias = _hide(tile, bias, tile.pairs(problem.mask, times))
    if problem.mask_mod is not None:
        bias = _hide(tile, bias, mods.kept(tile, times))
    if problem.bias_mod is not None:
        bias = tile.pinned(mods.with_own_bias(tile, times, bias))  # It has several readers.

    # Floating-point maxima are far faster on a CPU than `any`.
    hiding = (problem.bias, problem.mask, problem.mask_mod, problem.bias_mod)
    if bias is not None and any(x is not None for x in hiding):
        live = lax.stop_gradient(bias).max(-1, keepdims=True) != -jnp.inf
    if bias is not None and problem.padded:
        seen = (lax.stop_gradient(bias).max((-3, -2)) != -jnp.inf)[..., None]

    key, value = (
        tile.pinned(
            tile.merge_kv_heads(only(seen, tile.keys(x, times)).astype(operand_dtype(tile)))
        )
        for x in (problem.key, problem.value)
    )
    bias, live = (x if x is None else tile.pinned(tile.as_matrices(x)) for x in (bias, live))
    return Chunk(times, key, value, bias, live, seen if seen is None else tile.merge_kv_heads(seen))


def load_queries(tile: Tile, live: Array | None = None, scaled: bool = True) -> tuple[Array, Scale]:
    """Returns the tile's queries, 0 unless `live`, and the scale still to apply to the logits."""
    dtype, scale = operand_dtype(tile), tile.scale
    query = only(live, tile.queries(tile.problem.query)).astype(dtype)
    # Scaling the queries saves a pass over the logits, but would round a half-precision query.
    if scaled and dtype == tile.problem.dtype:
        query, scale = query * scale, 1.0
    return tile.pinned(query), scale


def load_sinks(tile: Tile) -> Array:
    """Returns the sink of each of the tile's queries."""
    assert tile.problem.sinks is not None
    return tile.as_matrices(tile.heads(tile.problem.sinks[..., None, None]))


def only(condition: Array | None, x: Array, otherwise: float = 0) -> Array:
    """Keeps `x` where `condition` holds, or everywhere if there is none."""
    return x if condition is None else jnp.where(condition, x, otherwise)


def capped_products(tile: Tile, query: Array, scale: Scale, chunk: Chunk) -> Array:
    """Returns the logits before the bias."""
    return scale_and_cap(tile, pairwise(tile, query, chunk.key), scale)


def scale_and_cap(tile: Tile, logits: Array, scale: Scale) -> Array:
    """Turns query-key dot products into logits, by applying the scale and the soft cap."""
    if (cap := tile.problem.soft_cap) is not None:
        return cap * jnp.tanh(logits * (scale / cap))
    return logits if isinstance(scale, float) and scale == 1 else logits * scale


def adjusted(tile: Tile, logits: Array, chunk: Chunk) -> Array:
    """Adds the bias, which also hides keys, and applies any score function.

    A `where` would keep XLA from fusing the softmax.
    """
    logits = logits if chunk.bias is None else logits + chunk.bias
    if tile.problem.score_mod is None:
        return logits
    return mods.scored(tile, chunk.times, logits, chunk.bias)


def dropped(tile: Tile, chunk: Chunk, x: Array) -> Array:
    """Applies the call's dropout, if it has any, to an array shaped like the chunk's logits."""
    seeds, rate = tile.problem.dropout_seeds, tile.problem.dropout_rate
    if seeds is None:
        return x
    seeds = tile.heads(seeds[..., None, :])[..., 0, :]
    seeds = dropout.shift_seeds(seeds, tile.times[0], chunk.times[0])
    keep = dropout.keep_mask(seeds, tile.times[1], chunk.times[1], rate)
    return dropout.drop(x, tile.as_matrices(keep), rate)


def pairwise(tile: Tile, rows: Array, keys: Array) -> Array:
    """Multiplies `[..., t, h]` by `[..., s, h]` to give `[..., t, s]`."""
    if not (tile.plan.on_cpu and is_decoding(rows.shape[-2], keys.shape[-2])):
        return _product(tile, "...th,...sh->...ts", rows, keys)
    # A matmul repacks its right operand, which should therefore be the small one.
    transposed = tile.pinned(_product(tile, "...sh,...th->...st", keys, rows))
    return tile.pinned(transposed.swapaxes(-1, -2))


def sum_over_keys(tile: Tile, weights: Array, keys: Array) -> Array:
    """Multiplies `[..., t, s]` by `[..., s, h]` to give `[..., t, h]`."""
    return _product(tile, "...ts,...sh->...th", weights, keys)


def sum_over_queries(tile: Tile, weights: Array, rows: Array) -> Array:
    """Multiplies `[..., t, s]` by `[..., t, h]` to give `[..., s, h]`."""
    return _product(tile, "...ts,...th->...sh", weights, rows)


def _product(tile: Tile, subscripts: str, *operands: Array) -> Array:
    """Multiplies in the operands' dtype, and accumulates in `problem.dtype`."""
    a, b = (x.astype(operand_dtype(tile)) for x in operands)
    if tile.plan.on_cpu:
        a, b = (jnp.broadcast_to(x, (max(len(a), len(b)), *x.shape[1:])) for x in (a, b))
    return jnp.einsum(subscripts, a, b, preferred_element_type=tile.problem.dtype)


def operand_dtype(tile: Tile) -> jnp.dtype:
    """Returns the dtype of the matmuls' operands."""
    problem = tile.problem
    shared = problem.query.dtype == problem.key.dtype == problem.value.dtype
    native = not tile.plan.on_cpu or (problem.query.dtype == jnp.bfloat16 and tuning.has_bfloat16())
    return problem.query.dtype if shared and native else problem.dtype


def _hide(tile: Tile, bias: Array | None, visible: Array) -> Array:
    return jnp.where(visible, jnp.zeros((), tile.problem.dtype) if bias is None else bias, -jnp.inf)
