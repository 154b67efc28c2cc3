"""Running totals."""

import jax.numpy as jnp
from jax import Array

from jaxops.core.arguments import accumulation_dtype


def cumulative_sum(*, x: Array, axis: int) -> tuple[Array]:
    """Returns them in the type of `x`."""
    wide = accumulation_dtype(x.dtype) if jnp.issubdtype(x.dtype, jnp.inexact) else x.dtype
    return (jnp.cumsum(x, axis, wide).astype(x.dtype),)
