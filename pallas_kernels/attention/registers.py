"""Tiles and vectors in a warpgroup's registers. `wgmma` and `mma` lay their results out alike."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir.dialects import arith, memref

TILE = plgpu.Layout.WGMMA
# The axis of a tile that a vector runs along.
ROWS, COLUMNS = 0, 1


def filled(shape: tuple[int, ...], value: Any, dtype: Any = jnp.float32) -> Array:
    """Returns a tile, or a vector along a tile's rows."""
    layout = TILE if len(shape) == 2 else TILE.reduce(COLUMNS)
    return plgpu.layout_cast(jnp.full(shape, value, dtype), layout)


def spread(vector: Array, shape: tuple[int, ...], along: int = ROWS) -> Array:
    """Repeats a vector to fill a tile."""
    return plgpu.layout_cast(lax.broadcast_in_dim(vector, shape, (along,)), TILE)


def indices(shape: tuple[int, ...], along: int) -> Array:
    return plgpu.broadcasted_iota(jnp.int32, shape, along, layout=TILE)


def positions(size: int, along: int = ROWS) -> Array:
    """Returns 0, 1, 2 and so on, as a vector that runs `along` an axis of a tile."""
    return plgpu.broadcasted_iota(jnp.int32, (size,), 0, layout=TILE.reduce(1 - along))


def load(ref: Any, along: int = ROWS) -> Array:
    """Reads a tile, or a vector that runs `along` an axis of one, from unswizzled memory."""
    layout = TILE if len(ref.shape) == 2 else TILE.reduce(1 - along)
    return plgpu.load(ref, layout=layout, optimized=False)


def load_rows(ref: Any, column: Any, shape: tuple[int, ...]) -> Array:
    """Reads a float32 tile from a matrix of a few rows, or one column. Row 0 fills the rest."""

    def repeated_row(i: int) -> Array:
        if ref.shape[COLUMNS] == 1:
            return filled(shape, 0) + ref[i, 0].astype(jnp.float32)
        vector = load(ref.at[i, pl.ds(column, shape[COLUMNS])], COLUMNS)
        return spread(vector.astype(jnp.float32), shape, COLUMNS)

    tile = repeated_row(0)
    for i in range(1, ref.shape[ROWS]):
        tile = jnp.where(indices(shape, ROWS) == i, repeated_row(i), tile)
    return tile


def store(ref: Any, value: Array) -> None:
    """Writes a tile or a vector straight to global memory."""
    if hasattr(plgpu, "store"):
        plgpu.store(ref, value.astype(ref.dtype), optimized=False)
    else:  # jax 0.11
        ref[...] = value.astype(ref.dtype)


def store_tail(ref: Any, value: Array, rows: int) -> None:
    """Writes the last `rows` alone, for which Mosaic has no masked store."""
    skipped = value.shape[ROWS] - rows

    def store_last_rows(_: Any, tail: Any, tile: Any) -> None:
        def store_element(element: Any, index: Any) -> None:
            first = mgpu.c(skipped, index[ROWS].type)
            with mgpu.when(arith.cmpi(arith.CmpIPredicate.uge, index[ROWS], first)):
                memref.store(element, tail, [arith.subi(index[ROWS], first), *index[1:]])

        tile.foreach(store_element)

    layout = TILE if value.ndim == 2 else TILE.reduce(COLUMNS)
    write = plgpu.inline_mgpu(arg_types=(plgpu.RefType(), layout))(store_last_rows)
    write(ref.at[skipped:], value.astype(ref.dtype))
