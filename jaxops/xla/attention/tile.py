"""Cuts one step's operands out of the caller's arrays, and writes its results back.

Nothing is padded or transposed as a whole. A last tile that would overhang slides back instead,
and overlaps the one before it.

Within a step, arrays are laid out `[..., K, G, t, x]`: the block's sequences and key heads, the
query heads of each, and time. Keys and values lack G. Any axis may be 1, to broadcast.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.layout import Layout, with_layout_constraint

from jaxops.core import dropout
from jaxops.xla.attention.plan import Plan
from jaxops.xla.attention.problem import Problem

Index: TypeAlias = Array | int
# A start and a size on each of an array's leading axes.
Region: TypeAlias = Sequence[tuple[Index, int]]


def count_tiles(problem: Problem, plan: Plan) -> int:
    """Returns the number of tiles, each a block of lanes by a run of queries."""
    return math.prod(_grid(problem, plan))


def _grid(problem: Problem, plan: Plan) -> list[int]:
    blocks = [size // step for size, step in zip(problem.lanes, plan.block, strict=True)]
    return [*blocks, math.ceil(problem.num_queries / plan.queries)]


class Tile:
    """One run of queries in one block of lanes.

    With `once`, queries that the previous tile covered see nothing here, so that sums over
    queries count them once.
    """

    def __init__(self, problem: Problem, plan: Plan, index: Array, once: bool = False) -> None:
        self.problem, self.plan = problem, plan
        coordinates: list[Index] = []
        for count in reversed(_grid(problem, plan)):
            coordinates.insert(0, index % count if count > 1 else 0)
            index //= count
        *lanes, step = coordinates
        *self._batch, self._key_heads = ((i * n, n) for i, n in zip(lanes, plan.block, strict=True))
        self._heads = (self._key_heads[0] * problem.group, self._key_heads[1] * problem.group)
        first = jnp.minimum(step * plan.queries, problem.num_queries - plan.queries)
        self._times = (first, plan.queries)

        self.start, self.end = (
            _cut(x, [*self._batch, self._times])[..., None, None, :, None]
            for x in (problem.key_start, problem.key_end)
        )
        self.overlaps = once and problem.num_queries % plan.queries != 0
        self.fresh = (first + jnp.arange(plan.queries) >= step * plan.queries)[:, None]
        if self.overlaps:
            self.end = jnp.where(self.fresh, self.end, 0)

    def key_span(self) -> tuple[Index, Index]:
        """Returns the half-open range that holds every key in range of some query here."""
        if not self.problem.has_ranges:
            return 0, self.problem.num_keys
        end = self.end.max()
        return jnp.where(self.start < self.end, self.start, end).min(), end

    def queries(self, x: Array) -> Array:
        """Cuts from an array that is shaped like the query."""
        return self._grouped(self._head_major(_cut(x, self._region(self._heads, self._times))))

    def keys(self, x: Array, times: tuple[Index, int]) -> Array:
        """Cuts from an array that is shaped like the key."""
        return self._head_major(_cut(x, self._region(self._key_heads, times)))

    def pairs(self, x: Array, times: tuple[Index, int]) -> Array:
        """Cuts from an array that is shaped like the bias."""
        return self._grouped(_cut(x, [*self._batch, self._heads, self._times, times]))

    def heads(self, x: Array) -> Array:
        """Cuts from `[..., N, 1, x]`."""
        return self._grouped(_cut(x, [*self._batch, self._heads]))

    def put_queries(self, x: Array, update: Array) -> Array:
        """Overwrites what `queries` would cut."""
        update = self.pinned(self._head_major(_ungrouped(update)).astype(x.dtype))
        return _paste(x, self._region(self._heads, self._times), update)

    def add_queries(self, x: Array, update: Array) -> Array:
        """Adds to what `queries` would cut."""
        if self.overlaps:
            update = jnp.where(self.fresh, update, self.queries(x))
        return self.put_queries(x, update)

    def add_keys(self, x: Array, times: tuple[Index, int], update: Array) -> Array:
        """Adds to what `keys` would cut."""
        return _add(x, self._region(self._key_heads, times), self._head_major(update))

    def add_pairs(self, x: Array, times: tuple[Index, int], update: Array) -> Array:
        """Adds to what `pairs` would cut."""
        return _add(x, [*self._batch, self._heads, self._times, times], _ungrouped(update))

    def pinned(self, x: Array) -> Array:
        """On a CPU, makes one row-major copy. XLA would else transpose again for each product."""
        if not self.plan.on_cpu:
            return x
        return lax.optimization_barrier(with_layout_constraint(x, Layout(tuple(range(x.ndim)))))

    def _region(self, heads: tuple[Index, int], times: tuple[Index, int]) -> Region:
        return [*self._batch, *((heads, times) if self.problem.heads_first else (times, heads))]

    def _head_major(self, x: Array) -> Array:
        return x if self.problem.heads_first else x.swapaxes(-2, -3)

    def _grouped(self, x: Array) -> Array:
        group = self.problem.group if x.shape[-3] > 1 else 1
        return x.reshape(*x.shape[:-3], x.shape[-3] // group, group, *x.shape[-2:])


class Chunk(NamedTuple):
    """A run of keys as one tile sees it.

    Attributes:
        times: its first key and its length.
        key, value: zero wherever no query of the tile looks, since padding may hold NaN.
        bias: what to add to the logits, -inf where a key is hidden. None for nothing.
        live: which queries see a key here. None if padding need not be feared.
        seen: which keys a query sees, likewise.
    """

    times: tuple[Index, int]
    key: Array
    value: Array
    bias: Array | None
    live: Array | None
    seen: Array | None


def load_chunk(tile: Tile, first: Index, length: int, may_repeat: bool = True) -> Chunk:
    """Loads the keys from `first` on. With `may_repeat`, earlier ones were already counted."""
    problem = tile.problem
    start = jnp.minimum(first, problem.num_keys - length) if length < problem.num_keys else 0
    times = (start, length)
    position = start + jnp.arange(length, dtype=jnp.int32)

    conditions = []
    if problem.has_ranges or tile.overlaps or (may_repeat and problem.num_keys % length):
        conditions.append((jnp.maximum(tile.start, first) <= position) & (position < tile.end))
    if problem.mask is not None:
        conditions.append(tile.pairs(problem.mask, times))
    bias = None if problem.bias is None else tile.pairs(problem.bias, times).astype(problem.dtype)
    for condition in conditions:
        bias = jnp.where(
            condition, jnp.zeros((), problem.dtype) if bias is None else bias, -jnp.inf
        )

    key, value = (tile.keys(x, times) for x in (problem.key, problem.value))
    live = seen = None
    if problem.padded and bias is not None:
        # Floating-point maxima are far faster on a CPU than `any`.
        steady = lax.stop_gradient(bias)
        live = steady.max(-1, keepdims=True) != -jnp.inf
        seen = (steady.max((-3, -2)) != -jnp.inf)[..., None]
        key, value = only(seen, key), only(seen, value)
    key, value = (tile.pinned(x.astype(operand_dtype(tile))) for x in (key, value))
    return Chunk(times, key, value, bias, live, seen)


def only(condition: Array | None, x: Array, otherwise: float = 0) -> Array:
    """Keeps `x` where `condition` holds, or everywhere if there is none."""
    return x if condition is None else jnp.where(condition, x, otherwise)


def operand_dtype(tile: Tile) -> jnp.dtype:
    """Returns the type in which products take their operands."""
    problem = tile.problem
    shared = problem.query.dtype == problem.key.dtype == problem.value.dtype
    # CPUs have no fast float16 product.
    if shared and not (tile.plan.on_cpu and problem.query.dtype == jnp.float16):
        return problem.query.dtype
    return problem.dtype


def product(tile: Tile, subscripts: str, a: Array, b: Array) -> Array:
    """Multiplies in the operands' type, and accumulates in the problem's."""
    a, b = a.astype(operand_dtype(tile)), b.astype(operand_dtype(tile))
    return jnp.einsum(subscripts, a, b, preferred_element_type=tile.problem.dtype)


def load_queries(tile: Tile) -> tuple[Array, float]:
    """Returns the tile's queries, and the factor that their products still lack."""
    dtype, scale = operand_dtype(tile), tile.problem.scale
    query = tile.queries(tile.problem.query).astype(dtype)
    # Scaling the queries saves a pass over the logits, but would round a half-precision query.
    if dtype == tile.problem.dtype:
        query, scale = query * scale, 1.0
    return tile.pinned(query), scale


def capped_products(tile: Tile, query: Array, scale: float, chunk: Chunk) -> Array:
    """Returns the logits before the bias."""
    logits = product(tile, "...gth,...sh->...gts", query, chunk.key)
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
    seeds = dropout.shift_seeds(seeds, tile._times[0], chunk.times[0])
    return dropout.drop(x, dropout.keep_mask(seeds, *x.shape[-2:], rate), rate)


def _ungrouped(x: Array) -> Array:
    return x.reshape(*x.shape[:-4], x.shape[-4] * x.shape[-3], *x.shape[-2:])


def _fitted(x: Array, region: Region) -> tuple[list[Array], list[int]]:
    """Returns the starts and sizes of `region` in `x`, whose axes of size 1 are broadcast."""
    region = [*region, *((0, n) for n in x.shape[len(region) :])]
    fitted = [
        (0, n) if n <= size else (i, size) for (i, size), n in zip(region, x.shape, strict=True)
    ]
    return [jnp.asarray(i, jnp.int32) for i, _ in fitted], [size for _, size in fitted]


def _cut(x: Array, region: Region) -> Array:
    return lax.dynamic_slice(x, *_fitted(x, region), allow_negative_indices=False)


def _paste(x: Array, region: Region, update: Array) -> Array:
    return lax.dynamic_update_slice(x, update, _fitted(x, region)[0], allow_negative_indices=False)


def _add(x: Array, region: Region, update: Array) -> Array:
    broadcast = tuple(i for i, n in enumerate(x.shape) if n < update.shape[i])
    return _paste(x, region, _cut(x, region) + update.sum(broadcast, keepdims=True))
