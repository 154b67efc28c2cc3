"""Floating-point values in order."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxops.xla.order import ranks
from jaxops.xla.order.positions import in_order
from jaxops.xla.passes import redo_unless


class Call(NamedTuple):
    """The reference's operand and options, and their target."""

    x: Array
    axis: int
    descending: bool
    on_cpu: bool


def refusal(call: Call) -> str | None:
    """Returns why the formula should run instead, or None."""
    if not call.on_cpu:
        return "its sort is tuned for a CPU"
    return None if jnp.issubdtype(call.x.dtype, jnp.floating) else "the formula is as fast"


def forward(call: Call) -> tuple[Array]:
    """Returns what the reference does."""
    x, descending = jnp.moveaxis(call.x, call.axis, -1), call.descending
    rank, bits = ranks.ranks(x, descending), ranks.bits_of(x)

    def keeping_zeros_in_order() -> Array:
        if x.itemsize > 4:
            return jnp.sort(x, descending=descending)
        return jnp.take_along_axis(x, in_order(rank), -1, mode="promise_in_bounds")

    values = ranks.floats_of(lax.sort(rank, is_stable=False), descending, x.dtype)
    negative_zero = bits == jnp.iinfo(bits.dtype).min
    return (
        jnp.moveaxis(redo_unless(~negative_zero, values, keeping_zeros_in_order), -1, call.axis),
    )
