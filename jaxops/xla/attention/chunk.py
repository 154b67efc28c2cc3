"""A tile of queries against one run of keys: who sees whom, and the products."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxops.core import dropout
from jaxops.xla.attention.plan import FEW_ROWS, cpu_has_bfloat16
from jaxops.xla.attention.tile import Index, Tile


class Chunk(NamedTuple):
    """A run of keys as one tile sees it.

    Attributes:
        times: its first key and its length.
        key, value: zero wherever no query of the tile looks, since padding may hold NaN.
        bias: what to add to the logits, -inf where a key is hidden. None for nothing.
        live: which queries see a key here. None if all do.
        seen: which keys a query sees here. None if no key is padding.
    """

    times: tuple[Index, int]
    key: Array
    value: Array
    bias: Array | None
    live: Array | None
    seen: Array | None


def load_chunk(tile: Tile, first: Index, length: int, spare_columns: int = 0) -> Chunk:
    """Loads the keys from `first` on, and appends `spare_columns` of zeros to their values."""
    problem = tile.problem
    start = jnp.minimum(first, problem.num_keys - length) if length < problem.num_keys else 0
    times = (start, length)

    bias = None if problem.bias is None else tile.pairs(problem.bias, times).astype(problem.dtype)
    live = seen = None
    if problem.has_ranges or tile.overlaps or problem.num_keys % length:
        position = start + jnp.arange(length, dtype=jnp.int32)
        low, high = jnp.maximum(tile.start, first), jnp.minimum(tile.end, start + length)
        bias, live = _hide(tile, bias, (low <= position) & (position < high)), low < high
    if problem.mask is not None:
        bias = _hide(tile, bias, tile.pairs(problem.mask, times))

    # Floating-point maxima are far faster on a CPU than `any`.
    if bias is not None and (problem.bias is not None or problem.mask is not None):
        live = lax.stop_gradient(bias).max(-1, keepdims=True) != -jnp.inf
    if bias is not None and problem.padded:
        seen = (lax.stop_gradient(bias).max((-3, -2)) != -jnp.inf)[..., None]

    key, value = (
        tile.pinned(only(seen, tile.keys(x, times)).astype(_operand_dtype(tile)))
        for x in (problem.key, problem.value)
    )
    if spare_columns:
        # Joining two finished arrays is a block copy. A `pad` would go element by element.
        zeros = tile.pinned(jnp.zeros((*value.shape[:-1], spare_columns), value.dtype))
        value = jnp.concatenate([value, zeros], -1)
    return Chunk(times, key, value, bias, live, seen)


def load_queries(tile: Tile) -> tuple[Array, float]:
    """Returns the tile's queries, and the factor that their products still lack."""
    dtype, scale = _operand_dtype(tile), tile.problem.scale
    query = tile.queries(tile.problem.query).astype(dtype)
    # Scaling the queries saves a pass over the logits, but would round a half-precision query.
    if dtype == tile.problem.dtype:
        query, scale = query * scale, 1.0
    return tile.pinned(query), scale


def only(condition: Array | None, x: Array, otherwise: float = 0) -> Array:
    """Keeps `x` where `condition` holds, or everywhere if there is none."""
    return x if condition is None else jnp.where(condition, x, otherwise)


def capped_products(tile: Tile, query: Array, scale: float, chunk: Chunk) -> Array:
    """Returns the logits before the bias."""
    logits = pairwise(tile, query, chunk.key)
    if (cap := tile.problem.soft_cap) is not None:
        return cap * jnp.tanh(logits * (scale / cap))
    return logits if scale == 1 else logits * scale


def with_bias(logits: Array, chunk: Chunk) -> Array:
    """Adds the bias, which also hides keys. A `where` would keep XLA from fusing the softmax."""
    return logits if chunk.bias is None else logits + chunk.bias


def dropped(tile: Tile, chunk: Chunk, x: Array) -> Array:
    """Applies the call's dropout, if it has any, to an array shaped like the chunk's logits."""
    seeds, rate = tile.problem.dropout_seeds, tile.problem.dropout_rate
    if seeds is None:
        return x
    seeds = tile.heads(seeds[..., None, :])[..., 0, :]
    seeds = dropout.shift_seeds(seeds, tile.times[0], chunk.times[0])
    return dropout.drop(x, dropout.keep_mask(seeds, x.shape[-2], x.shape[-1], rate), rate)


def pairwise(tile: Tile, rows: Array, keys: Array) -> Array:
    """`[..., G, t, h]` by `[..., s, h]` gives `[..., G, t, s]`."""
    folded = _folded(rows)
    if tile.plan.on_cpu and folded.shape[-2] < FEW_ROWS:
        # A product repacks its right operand, which should then be the small one.
        keys = jnp.broadcast_to(keys, folded.shape[:-2] + keys.shape[-2:])
        result = tile.pinned(_product(tile, "...sh,...th->...st", keys, folded))
        result = tile.pinned(result.swapaxes(-1, -2))
    else:
        result = _product(tile, "...th,...sh->...ts", folded, keys)
    return result.reshape(*rows.shape[:-1], -1)


def sum_over_keys(tile: Tile, weights: Array, keys: Array) -> Array:
    """`[..., G, t, s]` by `[..., s, h]` gives `[..., G, t, h]`."""
    result = _product(tile, "...ts,...sh->...th", _folded(weights), keys)
    return result.reshape(*weights.shape[:-1], -1)


def sum_over_queries(tile: Tile, weights: Array, rows: Array) -> Array:
    """`[..., G, t, s]` by `[..., G, t, h]` gives `[..., s, h]`."""
    return _product(tile, "...ts,...th->...sh", _folded(weights), _folded(rows))


def _folded(x: Array) -> Array:
    """Makes the queries of a group's heads the rows of one matrix."""
    return x.reshape(*x.shape[:-3], -1, x.shape[-1])


def _product(tile: Tile, subscripts: str, a: Array, b: Array) -> Array:
    """Multiplies in the operands' type, and accumulates in the problem's."""
    lanes = a.shape[:-2]
    a, b = a.astype(_operand_dtype(tile)), b.astype(_operand_dtype(tile))
    if tile.plan.on_cpu:
        # With more than one batch axis, XLA would first copy the keys into transposed order.
        b = jnp.broadcast_to(b, lanes + b.shape[-2:])
        a, b = (x.reshape(math.prod(lanes), *x.shape[-2:]) for x in (a, b))
    result = jnp.einsum(subscripts, a, b, preferred_element_type=tile.problem.dtype)
    return result.reshape(lanes + result.shape[-2:])


def _operand_dtype(tile: Tile) -> jnp.dtype:
    problem = tile.problem
    shared = problem.query.dtype == problem.key.dtype == problem.value.dtype
    native = not tile.plan.on_cpu or (problem.query.dtype == jnp.bfloat16 and cpu_has_bfloat16())
    return problem.query.dtype if shared and native else problem.dtype


def _hide(tile: Tile, bias: Array | None, visible: Array) -> Array:
    return jnp.where(visible, jnp.zeros((), tile.problem.dtype) if bias is None else bias, -jnp.inf)
