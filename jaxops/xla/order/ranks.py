"""Maps numbers to signed integers in the same order."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def ranks(x: Array, descending: bool) -> Array:
    """Both zeros get one rank, and so do all NaNs. Only an integer as wide gets the lowest."""
    if jnp.issubdtype(x.dtype, jnp.floating):
        bits = bits_of(x)
        infinity = _infinity(bits.dtype)
        magnitude = bits & np.iinfo(bits.dtype).max
        rank = jnp.where(bits < 0, -magnitude, magnitude)
        rank = jnp.where(magnitude > infinity, infinity + 1, rank)
    elif x.dtype == jnp.uint32:
        rank = lax.bitcast_convert_type(x ^ np.uint32(2**31), jnp.int32)
    else:
        rank = x.astype(jnp.int32)
    return ~rank if descending else rank


def floats_of(rank: Array, descending: bool, dtype: Any) -> Array:
    """Is the way back, but for the sign of a zero."""
    rank = ~rank if descending else rank
    infinity = _infinity(rank.dtype)
    bits = jnp.where(rank < 0, -rank | np.iinfo(rank.dtype).min, rank)
    bits = jnp.where(rank > infinity, infinity | infinity >> 1, bits)  # A quiet NaN.
    return lax.bitcast_convert_type(bits, jnp.dtype(f"float{8 * bits.itemsize}")).astype(dtype)


def bits_of(x: Array) -> Array:
    """Returns the bits of floating-point numbers, as integers at least 32 bits wide."""
    x = x if x.itemsize >= 4 else x.astype(jnp.float32)
    return lax.bitcast_convert_type(x, jnp.dtype(f"int{8 * x.itemsize}"))


def mirrored(bits: Array) -> Array:
    """Maps bits to consecutive integers in the total order of their numbers, and back."""
    return jnp.where(bits < 0, bits ^ jnp.iinfo(bits.dtype).max, bits)


def _infinity(dtype: Any) -> int:
    return int(np.array(np.inf, f"float{8 * dtype.itemsize}").view(dtype))
