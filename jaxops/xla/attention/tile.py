"""Cuts one step's operands out of the caller's arrays, and writes its results back.

Nothing is padded or transposed as a whole. A last tile that would overhang slides back instead,
and overlaps the one before it.

Within a step, arrays are laid out `[..., K, G, t, x]`: the block's sequences and key heads, the
query heads of each, and time. Keys and values lack G. Any axis may be 1, to broadcast.
"""

import math
from collections.abc import Sequence
from typing import TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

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
        index = jnp.asarray(index, jnp.int32)
        for count in reversed(_grid(problem, plan)):
            coordinates.insert(0, lax.rem(index, np.int32(count)) if count > 1 else 0)
            index = lax.div(index, np.int32(count))
        *lanes, step = coordinates
        *self._batch, self._key_heads = ((i * n, n) for i, n in zip(lanes, plan.block, strict=True))
        self._heads = (self._key_heads[0] * problem.group, self._key_heads[1] * problem.group)
        first = jnp.minimum(step * plan.queries, problem.num_queries - plan.queries)
        self.times = (first, plan.queries)

        self.start, self.end = (
            _cut(x, [*self._batch, self.times])[..., None, None, :, None]
            for x in (problem.key_start, problem.key_end)
        )
        self.overlaps = once and problem.num_queries % plan.queries != 0
        self._fresh = (first + jnp.arange(plan.queries) >= step * plan.queries)[:, None]
        if self.overlaps:
            self.end = jnp.where(self._fresh, self.end, 0)

    def key_span(self) -> tuple[Index, Index]:
        """Returns the half-open range that holds every key in range of some query here."""
        if not self.problem.has_ranges:
            return 0, self.problem.num_keys
        end = self.end.max()
        return jnp.where(self.start < self.end, self.start, end).min(), end

    def queries(self, x: Array) -> Array:
        """Cuts from an array that is shaped like the query."""
        return self._grouped(self._head_major(_cut(x, self._region(self._heads, self.times))))

    def keys(self, x: Array, times: tuple[Index, int]) -> Array:
        """Cuts from an array that is shaped like the key."""
        return self._head_major(_cut(x, self._region(self._key_heads, times)))

    def pairs(self, x: Array, times: tuple[Index, int]) -> Array:
        """Cuts from an array that is shaped like the bias."""
        return self._grouped(_cut(x, [*self._batch, self._heads, self.times, times]))

    def heads(self, x: Array) -> Array:
        """Cuts from `[..., N, 1, x]`."""
        return self._grouped(_cut(x, [*self._batch, self._heads]))

    def put_queries(self, x: Array, update: Array) -> Array:
        """Overwrites what `queries` would cut, but for queries that another tile covers."""
        if self.overlaps:
            update = jnp.where(self._fresh, update, self.queries(x))
        update = self.pinned(self._head_major(_ungrouped(update)).astype(x.dtype))
        return _paste(x, self._region(self._heads, self.times), update)

    def add_keys(self, x: Array, times: tuple[Index, int], update: Array) -> Array:
        """Adds to what `keys` would cut."""
        return _add(x, self._region(self._key_heads, times), self._head_major(update))

    def add_pairs(self, x: Array, times: tuple[Index, int], update: Array) -> Array:
        """Adds to what `pairs` would cut."""
        return _add(x, [*self._batch, self._heads, self.times, times], _ungrouped(update))

    def pinned(self, x: Array) -> Array:
        """On a CPU, makes one row-major copy. XLA would else transpose again for each product."""
        if not self.plan.on_cpu:
            return x
        # A bare barrier lets a transposed layout through, and a layout constraint does not export.
        return lax.optimization_barrier(x.reshape(-1, x.shape[-1])).reshape(x.shape)

    def _region(self, heads: tuple[Index, int], times: tuple[Index, int]) -> Region:
        return [*self._batch, *((heads, times) if self.problem.heads_first else (times, heads))]

    def _head_major(self, x: Array) -> Array:
        return x if self.problem.heads_first else x.swapaxes(-2, -3)

    def _grouped(self, x: Array) -> Array:
        group = self.problem.group if x.shape[-3] > 1 else 1
        return x.reshape(*x.shape[:-3], x.shape[-3] // group, group, *x.shape[-2:])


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
