"""Weights of 8- or 4-bit integers, with a scale and an optional offset for each group."""

from typing import Any

import jax.numpy as jnp
from jax import Array

# For each bit width, the candidate scales are a group's largest magnitude divided by these. The
# first never clips. The largest magnitude maps to a negative integer, since that side has one more
# value.
DIVISORS = {8: (127, 127.5, 128, 128.5), 4: (7, 7.25, 7.5, 7.75, 8, 8.25, 8.45)}


def pack(values: Array) -> Array:
    """Stores two int8 or uint8 numbers of 4 bits in each byte, the first in its low half."""
    padding = [(0, 0)] * (values.ndim - 1) + [(0, values.shape[-1] % 2)]
    pairs = jnp.pad(values, padding).reshape(*values.shape[:-1], (values.shape[-1] + 1) // 2, 2)
    return pairs[..., 0] & 15 | pairs[..., 1] << 4


def dequantize(
    values: Array, scale: Array | None, offset: Array | None, bits: int, columns: int, dtype: Any
) -> Array:
    """Returns the rows of `columns` numbers, by elementwise steps that XLA fuses."""
    if bits == 4:
        halves = values[..., None] << jnp.array([4, 0], values.dtype) >> 4
        values = halves.reshape(*values.shape[:-1], 2 * values.shape[-1])[..., :columns]
    if scale is None:
        return values.astype(dtype)
    wide, groups = jnp.promote_types(dtype, jnp.float32), scale.shape[-1]
    grouped = values.reshape(*values.shape[:-1], groups, columns // max(groups, 1))
    weight = grouped.astype(wide) * scale[..., None].astype(wide)
    if offset is not None:
        weight += offset[..., None].astype(wide)
    return weight.reshape(*weight.shape[:-2], columns).astype(dtype)
