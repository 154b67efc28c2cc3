"""A tile of the dropout mask that `jaxops.numerics.dropout` defines, computed in registers."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_kernels.attention import registers
from pallas_kernels.attention.engine import Index, Ref
from pallas_kernels.attention.registers import COLUMNS, ROWS

_STRIDE = np.uint32(0x9E3779B9)


def keep_tile(
    seeds: Ref, corner: tuple[Index, Index], shape: tuple[int, ...], keys_along: int, rate: float
) -> Array:
    """Returns the tile from the row and column `corner`, for a head's two seeds."""

    def hashes(axis: int) -> Array:
        positions = (registers.positions(shape[axis], axis) + corner[axis]).astype(jnp.uint32)
        seed = seeds[int(axis == keys_along)]
        return registers.spread(_mix(positions * _STRIDE + seed), shape, axis)

    return _mix(hashes(ROWS) + hashes(COLUMNS)) >= np.uint32(min(round(rate * 2**32), 2**32 - 1))


def _mix(x: Array) -> Array:
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        x = (x ^ (x >> shift)) * np.uint32(factor)
    return x ^ (x >> 16)
