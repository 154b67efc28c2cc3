"""What every implementation of a minimum or maximum agrees on."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

# Each combining step that picks one element, and whether it picks the largest.
PICKS_LARGEST = {"max": True, "absmax": True, "min": False, "absmin": False}
# Older versions of XLA:CPU can pass a NaN over in a minimum or maximum of a large array.
XLA_KEEPS_NAN = jax.__version_info__ >= (0, 12)


def extreme(keys: Array, largest: bool, axes: tuple[int, ...], initial: Any) -> Array:
    """Returns the maximum or minimum, keeping the axes. A NaN wins."""
    best = (jnp.max if largest else jnp.min)(keys, axes, keepdims=True, initial=initial)
    if XLA_KEEPS_NAN or not jnp.issubdtype(keys.dtype, jnp.floating):
        return best
    return jnp.where(jnp.isnan(keys).any(axes, keepdims=True), keys.dtype.type(math.nan), best)


def ranked(x: Array, combine: str) -> Array:
    """Returns what is compared: `x`, or its magnitude, which for integers is unsigned."""
    if not combine.startswith("abs"):
        return x
    if jnp.issubdtype(x.dtype, jnp.signedinteger):
        return jnp.abs(x).astype(f"u{x.dtype.name}")
    return jnp.abs(x)


def from_ranked(values: Array, dtype: Any, combine: str) -> Array:
    """Casts to `dtype`. The magnitude of the most negative integer saturates."""
    if combine.startswith("abs") and jnp.issubdtype(dtype, jnp.signedinteger):
        values = jnp.minimum(values, values.dtype.type(jnp.iinfo(dtype).max))
    return values.astype(dtype)


def identity(combine: str, dtype: Any) -> Any:
    """Returns the result over no elements, as a scalar of `dtype`."""
    lowest: float = 0
    highest: float = 1
    if jnp.issubdtype(dtype, jnp.floating):
        # Some 8-bit types have no infinity.
        highest = math.inf if jnp.dtype(dtype).type(math.inf) > 0 else float(jnp.finfo(dtype).max)
        lowest = -highest
    elif jnp.issubdtype(dtype, jnp.integer):
        lowest, highest = jnp.iinfo(dtype).min, jnp.iinfo(dtype).max
    return jnp.dtype(dtype).type({"max": lowest, "absmax": 0}.get(combine, highest))


def taking_part(x: Array, where: Array | None, propagate_nan: bool) -> Array | None:
    """Returns `where`, less the NaNs unless they propagate. None stands for all."""
    if propagate_nan or not jnp.issubdtype(x.dtype, jnp.floating):
        return where
    return ~jnp.isnan(x) if where is None else where & ~jnp.isnan(x)


def positions(shape: tuple[int, ...], axes: tuple[int, ...], dtype: Any) -> Array:
    """Numbers the elements of a slice in row-major order. The other axes have size 1."""
    slice_shape = [n if a in axes else 1 for a, n in enumerate(shape)]
    return jnp.arange(math.prod(slice_shape), dtype=dtype).reshape(slice_shape)
