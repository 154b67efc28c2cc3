"""Finds where the rows of a packed batch belong, in time linear in rows and sequences."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

# Up to this many pairs, comparing all of them makes one fusion, where a scatter and a scan make
# many.
_MOST_COMPARED = 2**16


def _few(pairs: Any) -> bool:
    return not jax.export.is_symbolic_dim(pairs) and pairs <= _MOST_COMPARED


def edges_passed(edges: Array, rows: Any) -> Array:
    """Returns, for each row index, how many of the non-negative `edges` are at or before it."""
    if _few(edges.shape[0] * rows):
        return (edges <= jnp.arange(rows, dtype=jnp.int32)[:, None]).sum(1, dtype=jnp.int32)
    return lax.cumsum(jnp.zeros(rows, jnp.int32).at[edges].add(1, mode="drop"))


def running_max(edges: Array) -> Array:
    """Returns the cumulative maximum of the non-negative `edges`."""
    if _few(edges.shape[0] ** 2):
        order = jnp.arange(edges.shape[0], dtype=jnp.int32)
        return jnp.where(order <= order[:, None], edges, 0).max(1)
    return lax.cummax(edges)


def tiles_of(starts: Array, counts: Array, length: Any, number: Any) -> tuple[Array, Array, Array]:
    """Cuts the `counts` rows from each sequence's start into tiles of `length`.

    Returns the sequence, the first row and the count of rows of each of `number` tiles. That count
    may exceed `length`. It is 0 or less for the tiles that are left over, which come last.
    """
    tiles = (counts + length - 1) // length
    ends = lax.cumsum(tiles)
    sequence = edges_passed(ends[:-1], number)
    done = (jnp.arange(number, dtype=jnp.int32) - (ends - tiles)[sequence]) * length
    return sequence, starts[sequence] + done, counts[sequence] - done
