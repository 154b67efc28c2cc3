"""Sums the rows that share an id in float64, widening a cache-sized block of them at a time."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops.core.arguments import accumulation_dtype
from jaxops.core.backends import Passes
from jaxops.numerics.reductions import ADD, Reduction

# The elements in a block: enough to repay a step, and few enough to stay in cache.
_BLOCK = 2**15


class Call(NamedTuple):
    """The reference's operands and options, and their target."""

    x: Array
    ids: Array
    reduction: Reduction
    count: int  # type: ignore[assignment]
    dtype: Any
    in_order: bool
    indexed: bool
    on_cpu: bool
    partitioned: bool


def unsupported_reason(call: Call) -> str | None:
    """Returns why the formula should run instead, or None."""
    if not call.on_cpu or call.partitioned:
        return "its form is tuned for one CPU"
    single = jnp.issubdtype(call.dtype, jnp.floating) and accumulation_dtype(call.dtype) == "f4"
    if call.reduction.operator != ADD or call.reduction.takes_root or not single:
        return "the formula is as fast"
    return (
        "the formula is as fast at this size" if call.x.size <= _BLOCK or not call.count else None
    )


def forward(call: Call) -> tuple[Array]:
    """Returns what the reference does."""
    x, ids = call.x, call.ids
    rows = max(_BLOCK // math.prod(x.shape[1:]), 1)
    blocks, rest = divmod(len(x), rows)

    def add(totals: Array, ids: Array, terms: Any) -> Array:
        return totals.at[ids].add(terms, mode="drop", wrap_negative_indices=False)

    def add_block(totals: Array, first: Any, length: int) -> Array:
        block, own = (lax.dynamic_slice_in_dim(a, first, length) for a in (x, ids))
        return add(totals, own, call.reduction.terms(block, call.dtype).astype(totals.dtype))

    with jax.enable_x64(True):
        totals = jnp.zeros((call.count, *x.shape[1:]), jnp.float64)
        starts = lax.iota(jnp.int32, blocks) * rows
        totals, _ = lax.scan(lambda t, first: (add_block(t, first, rows), None), totals, starts)
        totals = add_block(totals, blocks * rows, rest)
        if call.reduction.averaged:
            sizes = add(jnp.zeros(call.count, jnp.int32), ids, 1).clip(1)
            totals /= jnp.expand_dims(sizes, range(1, x.ndim))
        return (totals.astype(call.dtype),)


PASSES = Passes(Call, forward, unsupported_reason=unsupported_reason)
