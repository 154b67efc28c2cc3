"""The one form of attention that every implementation takes, and the implementations."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxops.core import dropout
from jaxops.core.arguments import accumulation_dtype
from jaxops.core.dispatch import Kernel, Op, run
from jaxops.core.preference import Implementation
from jaxops.core.sharding import Signature
from jaxops.core.tracing import compiled
from jaxops.ops.attention.key_range import Limits, key_range
from jaxops.ops.attention.validation import Arrays, Options
from jaxops.reference import attention as reference
from jaxops.xla import attention as xla


class AttentionResult(NamedTuple):
    """Attention's output `[..., T, N, Hv]`, and each query's log-sum-exp `[..., T, N]`."""

    output: Array
    residual: Array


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
    xla=Kernel(xla.forward, xla.backward, xla.needs_residual),
    signature=_signature,
    pallas="pallas_kernels.attention",
    twin=xla.twin,
    broadcasts=True,
    saving={"return_residual": True},
)


@compiled
def attention(
    arrays: Arrays, *, options: Options, residual: bool, implementation: Implementation | None
) -> Array | AttentionResult:
    """Runs a call whose arguments are checked."""
    out, lse = attend(
        make_operands(arrays, options),
        options,
        arrays.limits,
        return_residual=residual,
        implementation=implementation,
    )
    out = out.astype(arrays.query.dtype)
    return AttentionResult(out, lse) if residual else out


def make_operands(arrays: Arrays, options: Options) -> Operands:
    """Brings checked arguments to full rank, and reduces the limits to a range of keys."""
    batch = options.sizes.batch

    def full_rank(x: Any, rank: int) -> Any:
        return None if x is None else jnp.expand_dims(x, range(len(batch) + rank - x.ndim))

    per_row = (None if x is None else x[..., None] for x in arrays.limits[:3])
    limits = Limits(*(full_rank(x, 1) for x in (*per_row, *arrays.limits[3:])))
    start, end = key_range(limits, options.window, options.sizes)

    query, key, value = (full_rank(x, 3) for x in arrays[:3])
    if arrays.scale is not None:
        query = _scaled(query, arrays.scale)
    dtype = accumulation_dtype(query.dtype, key.dtype, value.dtype)
    sinks = None if arrays.sinks is None else arrays.sinks.astype(dtype)
    seeds = None
    if arrays.dropout_key is not None:
        heads = () if options.shared_dropout else (*batch, options.sizes.heads)
        seeds = full_rank(dropout.draw_seeds(arrays.dropout_key, heads), 2)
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
    limits: Limits,
    *,
    return_residual: bool,
    implementation: Implementation | None,
) -> tuple[Array, Array]:
    """Returns the output, and the log-sum-exp if `return_residual`, else a placeholder."""
    empty = any(x.size == 0 for x in operands[:3])
    out, lse = run(
        _ATTENTION.without_kernels("an axis is empty") if empty else _ATTENTION,
        "dot_product_attention",
        operands,
        implementation,
        scale=options.scale,
        soft_cap=options.soft_cap,
        dropout_rate=options.dropout_rate,
        heads_first=options.heads_first,
        return_residual=return_residual,
        **_hints(operands, options, limits),
    )
    return out, lse


def _hints(operands: Operands, options: Options, limits: Limits) -> dict[str, Any]:
    """Returns what is known of the ranges without reading them. `xla.Problem` defines each."""
    before, after = options.window
    num_queries, num_keys = options.sizes.queries, options.sizes.keys
    band, padded = None, True
    if options.offset is not None and all(limit is None for limit in limits[1:]):
        low = -num_queries if before is None else options.offset - before
        high = num_keys if after is None else options.offset + after + 1
        band = (low, high)
        unseen_keys = low > 0 or num_queries - 1 + high < num_keys
        blind_queries = high < 1 or num_queries - 1 + low >= num_keys
        padded = (
            unseen_keys or blind_queries or operands.bias is not None or operands.mask is not None
        )
    per_query = (limits.key_start, limits.key_end, limits.segment_ids)
    return {
        "padded": padded,
        "band": band,
        "reach": num_keys if before is None or after is None else before + after + 1,
        "sloped": options.window != (None, None)
        or any(x is not None and x.shape[-1:] > (1,) for x in per_query),
    }
