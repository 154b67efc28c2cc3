"""Maps numbers to signed integers in the same order."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_INFINITY = int(np.float32(np.inf).view(np.int32))


def ranks(x: Array, descending: bool) -> Array:
    """Returns int32. Both zeros get one, as do all NaNs. Only a 32-bit integer gets the lowest."""
    if jnp.issubdtype(x.dtype, jnp.floating):
        bits = lax.bitcast_convert_type(x.astype(jnp.float32), jnp.int32)
        magnitude = bits & np.iinfo(np.int32).max
        rank = jnp.where(bits < 0, -magnitude, magnitude)
        rank = jnp.where(magnitude > _INFINITY, _INFINITY + 1, rank)
    elif x.dtype == jnp.uint32:
        rank = lax.bitcast_convert_type(x ^ np.uint32(2**31), jnp.int32)
    else:
        rank = x.astype(jnp.int32)
    return ~rank if descending else rank


def mirrored(bits: Array) -> Array:
    """Maps bits to consecutive integers in the total order of their numbers, and back."""
    return jnp.where(bits < 0, bits ^ jnp.iinfo(bits.dtype).max, bits)
