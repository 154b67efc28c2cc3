"""A dropout mask that any tile of any implementation can compute for itself.

Each (query, key) pair's bits are a hash of its position and its head's two seeds, so the mask is
never stored, and does not depend on how the work is tiled or sharded.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

# 2**32 over the golden ratio: consecutive positions land far apart.
_STRIDE = np.uint32(0x9E3779B9)


def draw_seeds(key: Array, heads_shape: tuple[int, ...]) -> Array:
    """Returns `[..., N, 2]`: for each head, a seed for its queries and a seed for its keys."""
    return jax.random.bits(key, (*heads_shape, 2), jnp.uint32)


def shift_seeds(seeds: Array, first_query: Array | int, first_key: Array | int) -> Array:
    """Returns the seeds of the part of the mask that starts at these positions."""
    return seeds + jnp.array([first_query, first_key]).astype(jnp.uint32) * _STRIDE


def keep_mask(seeds: Array, num_queries: int, num_keys: int, rate: float) -> Array:
    """Returns `[..., num_queries, num_keys]`, false with probability `rate`, for `[..., 2]`."""
    queries, keys = (jnp.arange(n, dtype=jnp.uint32) for n in (num_queries, num_keys))
    return is_kept(seeds[..., :1, None], seeds[..., None, 1:], queries[:, None], keys, rate)


def is_kept(query_seed: Any, key_seed: Any, query: Any, key: Any, rate: float) -> Any:
    """Takes uint32 numbers that broadcast: arrays, or the values of a CPU kernel."""
    bits = _mix(_mix(query_seed + query * _STRIDE) + _mix(key_seed + key * _STRIDE))
    return bits >= np.uint32(min(round(rate * 2**32), 2**32 - 1))


def drop(x: Array, keep: Array, rate: float) -> Array:
    """Zeroes `x` outside `keep`, and rescales the rest so that the mean is unchanged."""
    return jnp.where(keep, x * (1 / (1 - rate)), 0)


def _mix(x: Any) -> Any:
    """MurmurHash3's finalizer: a bijection in which every input bit moves every output bit."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)
