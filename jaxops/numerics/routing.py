"""Sorts rows by their expert, and cuts each expert's rows into blocks.

`ops.experts` defines the operands. Here rows and experts are numbered in row-major order, so the
batch axes that `vmap` adds only make more of each.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxops.numerics.packing import edges_passed, tiles_of


class Routes(NamedTuple):
    """Rows sorted by expert. Rows with no expert come last, as one more group.

    Attributes:
        shape: the rows' axes.
        order: `[M]`, the original row at each sorted position, or place.
        starts, counts: `[E + 1]`, each group's first place and its number of rows.
    """

    shape: tuple[int, ...]
    order: Array
    starts: Array
    counts: Array

    def sources(self, x: Array) -> Array:
        """Returns for each place its row in `matrix(x)`, where `x` broadcasts to the rows."""
        if x.shape[:-1] == self.shape:
            return self.order
        return jnp.broadcast_to(_numbered(x.shape[:-1]), self.shape).ravel()[self.order]

    def blocks(self, height: int, groups: int) -> tuple[Array, Array, Array]:
        """Returns the group, first place and rows of each block of the first `groups`.

        There are as many blocks as any routing can need. The spare ones come last, with no rows.
        """
        rows = len(self.order)
        most = min((rows + min(groups, rows) * (height - 1)) // height, rows)
        group, first, count = tiles_of(self.starts[:groups], self.counts[:groups], height, most)
        return group, first, count.clip(0, height)


def _numbered(shape: tuple[int, ...]) -> Array:
    return jnp.arange(math.prod(shape), dtype=jnp.int32).reshape(shape)


def matrix(x: Array) -> Array:
    """Merges all axes but the last."""
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def stacked(*stored: Array | None) -> tuple[tuple[int, ...], list[Array | None]]:
    """Returns the common leading axes of a weight's arrays, and each with those merged."""
    leading = jnp.broadcast_shapes(*(a.shape[:-2] for a in stored if a is not None))

    def merged(a: Array) -> Array:
        own = a.shape[-2:]
        return jnp.broadcast_to(a, leading + own).reshape(math.prod(leading), *own)

    return leading, [None if a is None else merged(a) for a in stored]


def local_ids(numbers: Array, experts: Array, leading: tuple[int, ...]) -> Array:
    """Returns each row's place among the `leading` axes of the weights, or else their size."""
    rows = (None,) * (experts.ndim - numbers.ndim + 1)
    count, total = leading[-1], math.prod(leading)
    own = experts - numbers[..., :1].sum(-1, dtype=jnp.int32)[(..., *rows)]
    ids = own + count * _numbered(leading[:-1])[(..., *rows)]
    return jnp.where((own >= 0) & (own < count), ids, total)


def route(numbers: Array, experts: Array, leading: tuple[int, ...]) -> Routes:
    """Sorts the rows, stably."""
    ids, total = local_ids(numbers, experts, leading), math.prod(leading)
    order = lax.sort_key_val(ids.ravel(), _numbered((ids.size,)))[1]
    ends = edges_passed(ids.ravel(), total + 1)
    starts = jnp.pad(ends[:-1], (1, 0))
    return Routes(ids.shape, order, starts, ends - starts)
