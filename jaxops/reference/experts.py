"""Every expert on every row, masked. `ops.experts` defines the operands."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxops.core.sharding import vary_like
from jaxops.numerics.groups import dequantize
from jaxops.numerics.routing import local_ids, matrix, stacked


def product(
    *,
    numbers: Array,
    weight: Array,
    x: Array,
    experts: Array,
    inputs_first: bool,
    operand_dtype: Any,
    dtype: Any,
    scale: Array | None = None,
    offset: Array | None = None,
    packing: tuple[int, int] | None = None,
) -> tuple[Array]:
    """Returns each row times its expert's weight."""
    leading, stored = stacked(weight, scale, offset)
    ids = local_ids(numbers, experts, leading)[..., None]

    def step(y: Array, expert: Any) -> tuple[Array, None]:
        number, w, own_scale, own_offset = expert
        if packing:
            w = dequantize(w, own_scale, own_offset, *packing, operand_dtype)
        w = w.astype(operand_dtype)
        rows = jnp.where(ids == number, x.astype(operand_dtype), 0)
        own = jnp.matmul(rows, w if inputs_first else w.T, preferred_element_type=dtype)
        return jnp.where(ids == number, own, y), None

    columns = packing[1] if packing else weight.shape[-1]
    zeros = jnp.zeros((*ids.shape[:-1], columns if inputs_first else weight.shape[-2]), dtype)
    each = jnp.arange(math.prod(leading), dtype=jnp.int32)
    return (lax.scan(step, vary_like(zeros, x), (each, *stored))[0],)


def outer(
    *, numbers: Array, weight: Array, left: Array, right: Array, experts: Array, dtype: Any
) -> tuple[Array]:
    """Returns for each expert the sum of its rows' outer products."""
    ids = local_ids(numbers, experts, numbers.shape)[..., None]

    def of_expert(number: Array) -> Array:
        a, b = (matrix(jnp.where(ids == number, x.astype(dtype), 0)) for x in (left, right))
        return (a.T @ b).astype(weight.dtype)

    sums = lax.map(of_expert, jnp.arange(numbers.size, dtype=jnp.int32))
    return (sums.reshape(numbers.shape + weight.shape[-2:]),)
