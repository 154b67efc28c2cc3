"""Cuts one step's operands out of the caller's arrays, and writes its results back.

Nothing is padded or transposed as a whole. A last tile that would overhang slides back instead,
and overlaps the one before it.

A cut is laid out `[..., K, G, t, x]`: the block's sequences and key heads, the query heads of
each, and time. Keys and values lack G. Any axis may be 1, to broadcast. A step computes on
matrices, whose rows are G and t together. On a CPU they have a single batch axis too, since a
reshape inside a fusion slows it by up to a sixth.
"""

import math
from typing import TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops.xla.attention.plan import Plan
from jaxops.xla.attention.problem import Problem
from jaxops.xla.attention.views import Index, Region, cut, fitted

# A number, or one for each matrix.
Scale: TypeAlias = Array | float


def count_tiles(problem: Problem, plan: Plan) -> int:
    """Returns the number of tiles, each a block of key heads by a run of queries."""
    return math.prod(_grid(problem, plan))


def _grid(problem: Problem, plan: Plan) -> list[int]:
    blocks = [size // step for size, step in zip(problem.kv_heads, plan.block, strict=True)]
    return [*blocks, math.ceil(problem.num_queries / plan.queries)]


class Tile:
    """One run of queries in one block of key heads.

    With `once`, queries that the previous tile covered see nothing here, so that sums over
    queries count them once.
    """

    def __init__(self, problem: Problem, plan: Plan, index: Index, once: bool = False) -> None:
        self.problem, self.plan = problem, plan
        coordinates: list[Index] = []
        index = jnp.asarray(index, jnp.int32)
        for count in reversed(_grid(problem, plan)):
            coordinates.insert(0, lax.rem(index, np.int32(count)) if count > 1 else 0)
            index = lax.div(index, np.int32(count))
        *kv_heads, step = coordinates
        *self._batch, self._key_heads = (
            (i * n, n) for i, n in zip(kv_heads, plan.block, strict=True)
        )
        self._heads = (self._key_heads[0] * problem.group, self._key_heads[1] * problem.group)
        self.head_region = [*self._batch, self._heads]
        first = jnp.minimum(step * plan.queries, problem.num_queries - plan.queries)
        self.times = (first, plan.queries)

        # One range for all queries makes each mask a row, and not a matrix.
        ranges = (0, 1) if problem.level else self.times
        self.start, self.end = (
            cut(x, [*self._batch, ranges])[..., None, None, :, None]
            for x in (problem.key_start, problem.key_end)
        )
        self.overlaps = once and problem.num_queries % plan.queries != 0
        self._fresh = (first + jnp.arange(plan.queries) >= step * plan.queries)[:, None]
        if self.overlaps:
            self.end = jnp.where(self._fresh, self.end, 0)

    @property
    def scale(self) -> Scale:
        """The scale of the tile's query-key dot products."""
        if (traced := self.problem.traced_scale) is None:
            return self.problem.scale
        return self.as_matrices(self.heads(traced[..., None, None])) * self.problem.scale

    def key_span(self) -> tuple[Index, Index]:
        """Returns the half-open range that holds every key in range of some query here."""
        if not self.problem.has_ranges:
            return 0, self.problem.num_keys
        end = self.end.max()
        return jnp.where(self.start < self.end, self.start, end).min(), end

    def queries(self, x: Array) -> Array:
        """Cuts matrices from an array that is shaped like the query."""
        piece = self.head_major(cut(x, self._region(self._heads, self.times)))
        return self.as_matrices(self.grouped(piece))

    def keys(self, x: Array, times: tuple[Index, int]) -> Array:
        """Cuts from an array that is shaped like the key."""
        return self.head_major(self.keys_as_stored(x, times))

    def keys_as_stored(
        self, x: Array, times: tuple[Index, int], *columns: tuple[int, int], uses: int | None = None
    ) -> Array:
        """Cuts keys in the array's own order of axes, perhaps for some columns only."""
        return cut(x, [*self._region(self._key_heads, times), *columns], uses)

    def pairs(self, x: Array, times: tuple[Index, int]) -> Array:
        """Cuts from an array that is shaped like the bias."""
        return self.grouped(cut(x, [*self.head_region, self.times, times]))

    def heads(self, x: Array) -> Array:
        """Cuts from `[..., N, 1, x]`."""
        return self.grouped(cut(x, self.head_region))

    def head_major(self, x: Array) -> Array:
        """Goes between the caller's order of time and heads, and heads first."""
        return x if self.problem.heads_first else x.swapaxes(-2, -3)

    def as_matrices(self, x: Array) -> Array:
        """Brings `[..., K, G, t, x]` to matrices. An axis of size 1 grows only if it must."""
        *kv_heads, group, times, size = x.shape
        if group * times > 1:
            x = jnp.broadcast_to(x, (*kv_heads, self.problem.group, self.plan.queries, size))
        return self.merge_kv_heads(x.reshape(*kv_heads, -1, size))

    def merge_kv_heads(self, x: Array) -> Array:
        """Reshapes `[..., K, s, x]` to matrices."""
        if not self.plan.on_cpu:
            return x
        if math.prod(x.shape[:-2]) > 1:
            x = jnp.broadcast_to(x, self.plan.block + x.shape[-2:])
        return x.reshape(-1, *x.shape[-2:])

    def put_queries(self, x: Array, update: Array) -> Array:
        """Overwrites what `queries` would cut, but for queries that another tile covers."""
        if self.overlaps:
            update = jnp.where(
                jnp.tile(self._fresh, (self.problem.group, 1)), update, self.queries(x)
            )
        update = self.pinned(self.head_major(self.by_head(update)).astype(x.dtype))
        return _paste(x, self._region(self._heads, self.times), update)

    def add_keys(self, x: Array, times: tuple[Index, int], update: Array) -> Array:
        """Adds matrices to what `keys` would cut."""
        update = update.reshape(self.plan.block + update.shape[-2:])
        return _add(x, self._region(self._key_heads, times), self.head_major(update))

    def add_pairs(self, x: Array, times: tuple[Index, int], update: Array) -> Array:
        """Adds matrices to what `pairs` would cut."""
        return _add(x, [*self.head_region, self.times, times], self.by_head(update))

    def add_total(self, x: Array, update: Array) -> Array:
        """Adds the sum of each sequence's matrices to `[..., 1]`."""
        return _add(x, self._batch, self.by_head(update).sum((-2, -1)))

    def add_whole(self, x: Array, update: Array) -> Array:
        """Adds to all that the tile's sequences have of `x`."""
        return _add(x, self._batch, update)

    def pinned(self, x: Array) -> Array:
        """On a CPU, makes one row-major copy, or XLA would transpose again for each matmul."""
        if not self.plan.on_cpu:
            return x
        # A bare barrier lets a transposed layout through, and a layout constraint does not export.
        return lax.optimization_barrier(x.reshape(-1, x.shape[-1])).reshape(x.shape)

    def _region(self, heads: tuple[Index, int], times: tuple[Index, int]) -> Region:
        return [*self._batch, *((heads, times) if self.problem.heads_first else (times, heads))]

    def grouped(self, x: Array) -> Array:
        """Brings `[..., N, t, x]` to the layout of a cut."""
        group = self.problem.group if x.shape[-3] > 1 else 1
        return x.reshape(*x.shape[:-3], x.shape[-3] // group, group, *x.shape[-2:])

    def by_head(self, matrices: Array) -> Array:
        """Brings whole matrices to `[..., N, t, x]`."""
        return matrices.reshape(*self.plan.block[:-1], -1, self.plan.queries, matrices.shape[-1])


def _paste(x: Array, region: Region, update: Array) -> Array:
    return lax.dynamic_update_slice(
        x, update, fitted(x.shape, region)[0], allow_negative_indices=False
    )


def _add(x: Array, region: Region, update: Array) -> Array:
    broadcast = tuple(i for i, n in enumerate(x.shape) if n < update.shape[i])
    return _paste(x, region, cut(x, region) + update.sum(broadcast, keepdims=True))
