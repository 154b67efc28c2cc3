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
from jaxops.xla import tuning
from jaxops.xla.reductions.folding import pairwise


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
    by_rows = columns.shape[2] >= tuning.SCANNED_ROW and columns.shape[1] > tuning.SCANNED_BLOCK
    totals = _row_by_row(columns) if by_rows else _by_blocks(columns.astype(wide))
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


def _by_blocks(x: Array) -> Array:
    """Adds the running total of the earlier blocks to that within each block, along axis 1."""
    (outer, size, inner), length = x.shape, min(tuning.SCANNED_BLOCK, x.shape[1])
    blocks = jnp.pad(x, [(0, 0), (0, -size % length), (0, 0)]).reshape(outer, -1, length, inner)
    steps, zero = jnp.arange(length)[:, None], x.dtype.type(0)
    terms = [jnp.where(steps >= i, blocks[:, :, i, None], zero) for i in range(length)]
    totals = pairwise(jnp.add, terms)
    if size > length:
        sums = pairwise(jnp.add, [blocks[:, :, i] for i in range(length)])
        earlier = _by_blocks(
            lax.optimization_barrier(jnp.pad(sums[:, :-1], [(0, 0), (1, 0), (0, 0)]))
        )
        totals += lax.optimization_barrier(earlier)[:, :, None]
    return lax.collapse(totals, 1, 3)[:, :size]


PASSES = Passes(Call, forward, backward, unsupported_reason)
