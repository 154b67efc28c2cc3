"""Maps numbers to signed integers in the same order.

A CPU compares subnormal numbers as zeros. Their bits keep them apart.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def float_ranks(x: Array) -> Array:
    """Returns integers of at least 16 bits. Both zeros get one, and all NaNs the highest."""
    x = x if x.itemsize > 1 else x.astype(jnp.float32)
    dtype = jnp.dtype(f"int{8 * x.itemsize}")
    bits, infinity = lax.bitcast_convert_type(x, dtype), np.array(np.inf, x.dtype).view(dtype)
    magnitude = bits & np.iinfo(dtype).max
    rank = jnp.where(bits < 0, -magnitude, magnitude)
    return jnp.where(magnitude > infinity, infinity + dtype.type(1), rank)


def ranks(x: Array, descending: bool) -> Array:
    """Returns int32, for types of at most 32 bits. Only a 32-bit integer gets the lowest."""
    if jnp.issubdtype(x.dtype, jnp.floating):
        rank = float_ranks(x).astype(jnp.int32)
    elif x.dtype == jnp.uint32:
        rank = lax.bitcast_convert_type(x ^ np.uint32(2**31), jnp.int32)
    else:
        rank = x.astype(jnp.int32)
    return ~rank if descending else rank


def mirrored(bits: Array) -> Array:
    """Maps bits to consecutive integers in the total order of their numbers, and back."""
    return jnp.where(bits < 0, bits ^ jnp.iinfo(bits.dtype).max, bits)
