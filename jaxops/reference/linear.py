"""The product of a linear layer."""

from typing import Any

import jax
from jax import Array, lax


def product(
    *, x: Array, weight: Array, inputs_first: bool, operand_dtype: Any, dtype: Any
) -> tuple[Array]:
    """Returns the product in `dtype`. Axes that `vmap` adds lead both; the weight's may be 1."""
    if weight.ndim == 2:
        x, weight = x.astype(operand_dtype), weight.astype(operand_dtype)
        summed = (x.ndim - 1,), (0 if inputs_first else 1,)
        return (lax.dot_general(x, weight, (summed, ((), ())), None, dtype),)

    def one(x: Array, weight: Array) -> tuple[Array]:
        return product(
            x=x, weight=weight, inputs_first=inputs_first, operand_dtype=operand_dtype, dtype=dtype
        )

    return (
        jax.vmap(one, (0, None))(x, weight[0]) if weight.shape[0] == 1 else jax.vmap(one)(x, weight)
    )
