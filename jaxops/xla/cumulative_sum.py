"""Running totals. No total takes in a later element, so an infinity or NaN never spreads back."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops.core.arguments import accumulation_dtype
from jaxops.core.backends import Passes
from jaxops.core.sharding import vary_like
from jaxops.numerics.scans import BLOCK, running_totals
from jaxops.xla import tuning


class Call(NamedTuple):
    """The reference's operand and option, and their target."""

    x: Array
    axis: int
    on_cpu: bool
    partitioned: bool


def unsupported_reason(call: Call) -> str | None:
    """Returns why the formula should run instead, or None."""
    if not call.on_cpu:
        return "its forms are tuned for a CPU"
    if call.partitioned:
        return "the axis may be sharded"
    small = call.x.size < tuning.SMALLEST_TUNED or call.x.dtype.kind in "bc"
    return "the formula is as fast" if small else None


def forward(call: Call) -> tuple[Array]:
    """Returns what the reference does."""
    x, axis = call.x, call.axis
    columns = lax.optimization_barrier(x).reshape(math.prod(x.shape[:axis]), x.shape[axis], -1)
    wide = accumulation_dtype(x.dtype) if jnp.issubdtype(x.dtype, jnp.floating) else x.dtype
    by_rows = columns.shape[2] >= tuning.SCANNED_ROW and columns.shape[1] > BLOCK
    totals = _row_by_row(columns) if by_rows else running_totals(columns.astype(wide), 1)
    # A consumer's fusion would take in the additions, and store each of their terms.
    return (lax.optimization_barrier(totals.astype(x.dtype)).reshape(x.shape),)


def backward(call: Call, outputs: Sequence[Array], cotangents: Sequence[Any]) -> dict[str, Array]:
    """Returns the totals from the other end."""
    (d,), axis = cotangents, call.axis
    return {"x": jnp.flip(forward(call._replace(x=jnp.flip(d, axis)))[0], axis)}


def _row_by_row(x: Array) -> Array:
    """The total is float64, since the error of a sum in this order grows with its length."""

    def step(state: tuple[Array, Array], i: Array) -> tuple[Any, None]:
        total = state[0] + lax.dynamic_index_in_dim(x, i, 1).astype(state[0].dtype)
        return (total, lax.dynamic_update_index_in_dim(state[1], total.astype(x.dtype), i, 1)), None

    with jax.enable_x64(True):
        wide = jnp.float64 if jnp.issubdtype(x.dtype, jnp.floating) else x.dtype
        first = vary_like((jnp.zeros_like(x[:, :1], wide), jnp.zeros_like(x)), x)
        return lax.scan(step, first, lax.iota(jnp.int32, x.shape[1]))[0][1]


PASSES = Passes(Call, forward, backward, unsupported_reason)
