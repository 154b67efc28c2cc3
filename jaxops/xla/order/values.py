"""Floating-point values in order, sorted as their own bits."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxops.core.backends import Passes
from jaxops.numerics.ranks import mirrored
from jaxops.xla.passes import largest_in_batch


class Call(NamedTuple):
    """The reference's operand and options, and their target."""

    x: Array
    axis: int
    descending: bool
    on_cpu: bool


def unsupported_reason(call: Call) -> str | None:
    """Returns why the formula should run instead, or None."""
    if not call.on_cpu:
        return "its sort is tuned for a CPU"
    floating = jnp.issubdtype(call.x.dtype, jnp.floating) and call.x.itemsize > 1
    return None if floating else "the formula is as fast"


def forward(call: Call) -> tuple[Array]:
    """Returns what the reference does."""
    x, step = jnp.moveaxis(call.x, call.axis, -1), -1 if call.descending else 1
    x = x[..., ::step]
    bits = lax.bitcast_convert_type(x, jnp.dtype(f"int{8 * x.itemsize}"))
    keys = lax.optimization_barrier(mirrored(jnp.where(x != x, jnp.iinfo(bits.dtype).max, bits)))

    def keeping_ties(keys: Array) -> Array:
        negative = keys == -1
        keys, negative = lax.sort((jnp.where(negative, 0, keys), negative), num_keys=1)
        return jnp.where(negative, -1, keys)

    # The two zeros are equal and must keep their order, but their keys are -1 and 0.
    both_zeros = largest_in_batch(keys == 0) & largest_in_batch(keys == -1)
    keys = _if(both_zeros, keeping_ties, keys)
    keys = _if(~both_zeros, lambda keys: lax.sort(keys, is_stable=False), keys)
    values = lax.bitcast_convert_type(mirrored(keys), x.dtype)
    return (jnp.moveaxis(values[..., ::step], -1, call.axis),)


def _if(needed: Array, function: Callable[[Array], Array], x: Array) -> Array:
    """A loop of one step or none works in place, where a branch would copy."""
    return lax.fori_loop(0, needed.astype(jnp.int32), lambda _, x: function(x), x)


PASSES = Passes(Call, forward, unsupported_reason=unsupported_reason)
