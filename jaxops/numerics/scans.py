"""A parallel cumulative sum with the monotonicity of a sequential one.

The total never decreases at a positive term, never increases at a negative one, and is unchanged at
a zero. A plain parallel scan computes neighbouring totals in different orders, and so breaks all
three.
"""

import functools

import jax.numpy as jnp
from jax import Array, lax

# The block length. Sums within a block are unrolled, which costs this many loads per result.
BLOCK = 8


def running_totals(x: Array, axis: int) -> Array:
    """Adds the total of the earlier blocks to the running total within each block."""
    before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    length = min(BLOCK, size)

    def padded(x: Array, low: int, high: int) -> Array:
        return jnp.pad(x, [(low, high) if a == axis else (0, 0) for a in range(x.ndim)])

    blocks = padded(x, 0, -size % length).reshape(*before, -(-size // length), length, *after)
    terms = [lax.index_in_dim(blocks, i, axis + 1) for i in range(length)]
    steps = lax.broadcasted_iota(jnp.int32, (length, *[1] * len(after)), 0)
    zero = x.dtype.type(0)
    totals = functools.reduce(
        jnp.add, (jnp.where(steps >= i, t, zero) for i, t in enumerate(terms))
    )
    if size > length:
        sums = lax.optimization_barrier(functools.reduce(jnp.add, terms))
        ends = lax.optimization_barrier(running_totals(sums, axis))
        starts = padded(lax.slice_in_dim(ends, 0, -1, axis=axis), 1, 0)
        # With the padding fused into it, XLA would not vectorize the last step.
        totals = _joined(totals, sums, lax.optimization_barrier(starts), ends)
    return lax.slice_in_dim(lax.collapse(totals, axis, axis + 2), 0, size, axis=axis)


def _joined(within: Array, sums: Array, starts: Array, ends: Array) -> Array:
    """Returns `starts + within`, which reaches `ends` exactly where `within` reaches `sums`.

    NaN fails every comparison, so one that lies later in the block does not spread back.
    """
    totals = starts + within
    if not jnp.issubdtype(totals.dtype, jnp.floating):
        return totals
    early = ((within < sums) & (totals > ends)) | ((within > sums) & (totals < ends))
    return jnp.where(early | ((within == sums) & jnp.isfinite(sums)), ends, totals)
