"""Slices a float8 array on a CPU, where XLA would otherwise convert the whole array first."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxops.core.casts import is_float8
from jaxops.xla import tuning


def is_converted_whole(dtype: Any) -> bool:
    """Tells whether XLA:CPU converts all of such an array to index it."""
    return is_float8(dtype) or (dtype == jnp.bfloat16 and not tuning.XLA_INDEXES_BFLOAT16)


def as_integers(x: Array) -> tuple[Array, Callable[[Array], Array]]:
    """Like `packed`, for any array that XLA converts whole. Pieces are widened to float32."""
    if is_float8(x.dtype):
        return packed(x, jnp.float32)
    return lax.bitcast_convert_type(x, jnp.int16), lambda piece: lax.bitcast_convert_type(
        piece.astype(jnp.int32) << 16, jnp.float32
    )


def packed(x: Array, dtype: Any) -> tuple[Array, Callable[[Array], Array]]:
    """Returns an array to cut the pieces of `x` from, and the function that widens one.

    A float8 array is cut as bytes. They go through float16, which a CPU converts.
    """

    def from_e5m2(byte: Array) -> Array:
        return lax.bitcast_convert_type(byte.astype(jnp.int16) << 8, jnp.float16).astype(dtype)

    def from_e4m3(byte: Array) -> Array:
        # The exponent lacks its top bit, and so a factor of 2**8. Only NaN has all bits set.
        bits = jnp.where(byte & 0x7F == 0x7F, 0x7E00, byte.astype(jnp.int16) << 7 & ~0x4000)
        return lax.bitcast_convert_type(bits, jnp.float16).astype(dtype) * 2**8

    def from_other(byte: Array) -> Array:
        return lax.bitcast_convert_type(byte, x.dtype).astype(dtype)

    if not is_float8(x.dtype):
        return x, lambda piece: piece.astype(dtype)
    widen = {"float8_e5m2": from_e5m2, "float8_e4m3fn": from_e4m3}.get(x.dtype.name, from_other)
    return lax.bitcast_convert_type(x, jnp.int8), widen
