"""The matmul of a linear layer."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops.numerics.groups import dequantize


def product(
    *,
    x: Array,
    weight: Array,
    inputs_first: bool,
    operand_dtype: Any,
    dtype: Any,
    scale: Array | None = None,
    offset: Array | None = None,
    bits: int | None = None,
) -> tuple[Array]:
    """Returns the matmul in `dtype`. Axes added by `vmap` come first; the weight's may be 1.

    Only a quantized weight has `bits`. With `inputs_first`, it has 8, and no scale.
    """
    if bits is not None:
        weight = dequantize(weight, scale, offset, bits, x.shape[-1], operand_dtype)
    return (_product(x.astype(operand_dtype), weight.astype(operand_dtype), inputs_first, dtype),)


def _product(x: Array, weight: Array, inputs_first: bool, dtype: Any) -> Array:
    if weight.ndim == 2:
        summed = (x.ndim - 1,), (0 if inputs_first else 1,)
        return lax.dot_general(x, weight, (summed, ((), ())), None, dtype)
    shared = weight.shape[0] == 1
    mapped = jax.vmap(_product, (0, None if shared else 0, None, None))
    return mapped(x, jnp.squeeze(weight, 0) if shared else weight, inputs_first, dtype)
