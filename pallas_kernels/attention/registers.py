"""Tiles and vectors in a warpgroup's registers. `wgmma` and `mma` lay their results out alike."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

TILE = plgpu.Layout.WGMMA
# The axis of a tile that a vector runs along.
ROWS, COLUMNS = 0, 1


def filled(shape: tuple[int, ...], value: float) -> Array:
    """Returns a float32 tile, or a vector along a tile's rows."""
    layout = TILE if len(shape) == 2 else TILE.reduce(COLUMNS)
    return plgpu.layout_cast(jnp.full(shape, value, jnp.float32), layout)


def spread(vector: Array, shape: tuple[int, ...], along: int = ROWS) -> Array:
    """Repeats a vector to fill a tile."""
    return plgpu.layout_cast(lax.broadcast_in_dim(vector, shape, (along,)), TILE)


def indices(shape: tuple[int, ...], along: int) -> Array:
    return plgpu.broadcasted_iota(jnp.int32, shape, along, layout=TILE)


def load(ref: Any, along: int = ROWS) -> Array:
    """Reads a tile, or a vector that runs `along` an axis of one, from unswizzled memory."""
    layout = TILE if len(ref.shape) == 2 else TILE.reduce(1 - along)
    return plgpu.load(ref, layout=layout, optimized=False)


def store(ref: Any, value: Array) -> None:
    """Writes a tile or a vector straight to global memory."""
    if hasattr(plgpu, "store"):
        plgpu.store(ref, value.astype(ref.dtype), optimized=False)
    else:  # jax 0.11
        ref[...] = value.astype(ref.dtype)
