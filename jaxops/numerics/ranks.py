"""Maps numbers to signed integer sort keys, called ranks, that have the same order.

A CPU compares subnormal numbers as zeros, but their bit patterns distinguish them.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def float_ranks(x: Array) -> Array:
    """Returns ranks of at least 16 bits. Both zeros share a rank, and all NaNs get the highest."""
    x = x if x.itemsize > 1 else x.astype(jnp.float32)
    dtype = jnp.dtype(f"int{8 * x.itemsize}")
    bits, infinity = lax.bitcast_convert_type(x, dtype), np.array(np.inf, x.dtype).view(dtype)
    magnitude = bits & np.iinfo(dtype).max
    rank = jnp.where(bits < 0, -magnitude, magnitude)
    return jnp.where(magnitude > infinity, infinity + dtype.type(1), rank)


def ranks(x: Array, descending: bool) -> Array:
    """Returns int32 ranks, for dtypes up to 32 bits. Only 32-bit integers use the lowest rank."""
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
