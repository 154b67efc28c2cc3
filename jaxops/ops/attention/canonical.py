"""The one form of attention that every implementation takes, and the implementations."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxops.core import dropout
from jaxops.core.arguments import accumulation_dtype
from jaxops.core.dispatch import Kernel, Op, run
from jaxops.core.preference import Implementation
from jaxops.core.sharding import Signature
from jaxops.ops.attention.key_range import Limits, key_range
from jaxops.ops.attention.validation import Arrays, Options
from jaxops.reference import attention as reference
from jaxops.xla import attention as xla


class Operands(NamedTuple):
    """All share their batch axes. The query has them in full; the others may have size 1 there."""

    query: Array  # [..., T, N, H], or [..., N, T, H] with `heads_first`; key and value likewise.
    key: Array
    value: Array
    key_start: Array  # int32 [..., T]
    key_end: Array
    bias: Array | None  # [..., N, T, S], any axis 1
    mask: Array | None
    sinks: Array | None  # [..., N]
    dropout_seeds: Array | None  # uint32 [..., N, 2]


def _signature(query: Array, *_: Any, heads_first: bool, **__: Any) -> Signature:
    batch = tuple(f"batch{i}" for i in range(query.ndim - 3))
    rows = (*batch, "head", None) if heads_first else (*batch, None, "head")
    vectors, ranges, logits = (*rows, None), (*batch, None), (*batch, "head", None, None)
    operands = (*[vectors] * 3, ranges, ranges, logits, logits, logits[:-2], logits[:-1])
    return Signature(operands, (vectors, rows))


_ATTENTION = Op(
    reference=reference.attention,
    xla=Kernel(xla.forward, xla.backward),
    signature=_signature,
    pallas="pallas_kernels.attention",
    twin=xla.twin,
    broadcasts=True,
    saving={"return_residual": True},
)


def make_operands(arrays: Arrays, options: Options) -> Operands:
    """Brings checked arguments to full rank, and reduces the limits to a range of keys."""
    batch, num_queries, num_keys, num_heads = options.sizes

    def full_rank(x: Any, rank: int) -> Any:
        return None if x is None else jnp.expand_dims(x, range(len(batch) + rank - x.ndim))

    per_row = (None if x is None else x[..., None] for x in arrays.limits[:3])
    limits = Limits(*(full_rank(x, 1) for x in (*per_row, *arrays.limits[3:])))
    start, end = key_range(limits, options.window, len(batch), num_queries, num_keys)

    query, key, value = (full_rank(x, 3) for x in arrays[:3])
    if arrays.scale is not None:
        query = _scaled(query, arrays.scale)
    dtype = accumulation_dtype(query.dtype, key.dtype, value.dtype)
    sinks = None if arrays.sinks is None else arrays.sinks.astype(dtype)
    seeds = None
    if arrays.dropout_key is not None:
        seeds = dropout.draw_seeds(arrays.dropout_key, (*batch, num_heads))
    query = jnp.broadcast_to(query, batch + query.shape[-3:])
    bias, mask = full_rank(arrays.bias, 3), full_rank(arrays.mask, 3)
    return Operands(query, key, value, start, end, bias, mask, full_rank(sinks, 1), seeds)


def _scaled(query: Array, scale: Array) -> Array:
    """Applies a traced scale. NaN padding passes by, or it would reach the scale's gradient."""
    finite, dtype = jnp.isfinite(query), accumulation_dtype(query.dtype)
    return jnp.where(finite, jnp.where(finite, query, 0).astype(dtype) * scale.astype(dtype), query)


def attend(
    operands: Operands,
    options: Options,
    *,
    limited: bool,
    return_residual: bool,
    implementation: Implementation | None,
) -> tuple[Array, Array]:
    """Returns the output, and the log-sum-exp if `return_residual`, else a placeholder.

    `limited` tells that more than the window and a static offset went into the range of keys.
    """
    if not all(math.prod(x.shape) for x in operands[:3]):
        implementation = "reference"  # No kernel need cope with an empty axis.
    before, after = options.window
    band, num_queries, num_keys = None, options.sizes.queries, options.sizes.keys
    padded = limited or operands.bias is not None or operands.mask is not None
    if not limited and options.offset is not None:
        # Query t sees exactly the keys from t + band[0] up to, but not including, t + band[1].
        low = -num_queries if before is None else options.offset - before
        high = num_keys if after is None else options.offset + after + 1
        band = (low, high)
        padded |= low > 0 or high < 1 or num_queries + low > num_keys
        padded |= num_queries - 1 + high < num_keys
    out, lse = run(
        _ATTENTION,
        "dot_product_attention",
        operands,
        implementation,
        scale=options.scale,
        soft_cap=options.soft_cap,
        dropout_rate=options.dropout_rate,
        heads_first=options.heads_first,
        return_residual=return_residual,
        padded=padded or band is None,
        band=band,
        reach=num_keys if before is None or after is None else before + after + 1,
    )
    return out, lse
