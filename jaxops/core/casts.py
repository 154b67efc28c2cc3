"""Casts that neither wrap around nor overflow, and roundings that XLA cannot skip."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike


def is_float8(dtype: DTypeLike) -> bool:
    return jnp.issubdtype(dtype, jnp.floating) and jnp.finfo(dtype).bits == 8


def saturate(x: Any, dtype: DTypeLike) -> Any:
    """Casts to `dtype`. A number beyond its range becomes the nearest one in range.

    NaN stays NaN. An infinity stays one too, except in the types of 8 bits or fewer, most of which
    have none. NumPy integers stay in NumPy.
    """
    if jnp.issubdtype(dtype, jnp.integer) and jnp.issubdtype(x.dtype, jnp.integer):
        own, other = jnp.iinfo(x.dtype), jnp.iinfo(dtype)
        if own.min < other.min or own.max > other.max:
            x = x.clip(x.dtype.type(max(own.min, other.min)), x.dtype.type(min(own.max, other.max)))
    elif jnp.issubdtype(dtype, jnp.floating) and x.dtype != dtype and x.dtype.kind not in "bc":
        largest = float(jnp.finfo(dtype).max)
        x = x if jnp.issubdtype(x.dtype, jnp.floating) and x.itemsize > 2 else x.astype(jnp.float32)
        if float(jnp.finfo(x.dtype).max) > largest:
            beyond = (abs(x) > largest) & (jnp.isfinite(x) | (jnp.dtype(dtype).itemsize == 1))
            x = jnp.where(beyond, jnp.sign(x) * largest, x)
    return x.astype(dtype)  # XLA's cast from floating point to integers saturates by itself.


def rounded(x: Array, dtype: DTypeLike) -> Array:
    """Rounds to the precision of `dtype`, but keeps the dtype of `x`.

    XLA may drop a cast to a narrower type and back, in some of a value's uses and not in others.
    """
    digits, own = jnp.finfo(dtype).nmant, jnp.finfo(x.dtype)
    return x if digits >= own.nmant else lax.reduce_precision(x, own.nexp, digits)


def nan_unless(defined: Array, x: Array) -> Array:
    """Returns `x`, or NaN where it is not `defined`. The derivative there is 0.

    The NaN comes from sqrt(-1). `jax.debug_nans` would stop at a literal NaN that is never
    selected, and jax 0.10 compiles 0 / 0 to 0.
    """
    defined = defined | jnp.zeros_like(x, bool)  # So that it is sharded as `x` is.
    return jnp.where(defined, x, jnp.sqrt(defined.astype(x.dtype) - 1))


@jax.custom_jvp
def rescaled(stored: Array, scale: Array) -> Array:
    """Multiplies values by scales. A NaN or inf in either, as in padding, spoils no gradient."""
    return stored * scale


@rescaled.defjvp
def _(factors: Any, tangents: Any) -> tuple[Array, Array]:
    stored, scale = (jnp.where(jnp.isfinite(x), x, 0) for x in factors)
    return rescaled(*factors), tangents[0] * scale + stored * tangents[1]
