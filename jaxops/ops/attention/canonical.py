"""The canonical attention call that every implementation takes, and the implementations."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxops.core.arguments import accumulation_dtype
from jaxops.core.backends import Implementation, Passes
from jaxops.core.dispatch import run
from jaxops.core.op import Layout, Op, Saving
from jaxops.core.tracing import compiled
from jaxops.numerics import dropout
from jaxops.ops.attention.key_range import Limits, key_range
from jaxops.ops.attention.validation import Arrays, Options
from jaxops.reference.attention import dot_product as reference
from jaxops.xla.attention import dot_product as xla


class AttentionResult(NamedTuple):
    """Attention's output `[..., T, N, Hv]`, and each query's log-sum-exp `[..., T, N]`."""

    output: Array
    residual: Array


class Operands(NamedTuple):
    """Attention's arrays. The query has the full batch shape; the others may broadcast to it."""

    query: Array  # [..., T, N, H], or [..., N, T, H] with `heads_first`, as are key and value.
    key: Array
    value: Array
    key_start: Array  # int32 [..., T]
    key_end: Array
    bias: Array | None  # [..., N, T, S], any axis 1
    mask: Array | None
    sinks: Array | None  # [..., N]
    dropout_seeds: Array | None  # uint32 [..., N, 2]
    traced_scale: Array | None  # [..., 1]. It multiplies the static `scale`.
    key_scale: Array | None = None  # The key's shape without its last axis, any axis 1
    value_scale: Array | None = None


class Functions(NamedTuple):
    """The operands and options that `flex_attention` adds, by name. `xla.Problem` defines them."""

    operands: Mapping[str, Any]
    options: Mapping[str, Any]


# The names of the output and the log-sum-exp in a `jax.checkpoint` policy.
CHECKPOINT_NAMES = ("attention_output", "attention_log_sum_exp")


def _layout(
    query: Array,
    heads_first: bool,
    mask_arrays: Sequence[Array] = (),
    bias_arrays: Sequence[Array] = (),
    score_arrays: Sequence[Array] = (),
) -> Layout:
    batch = tuple(f"batch{i}" for i in range(query.ndim - 3))
    rows = (*batch, "head", None) if heads_first else (*batch, None, "head")
    vectors, per_head = (*rows, None), (*batch, "head")
    operands = {
        **dict.fromkeys(("query", "key", "value"), vectors),
        **dict.fromkeys(("key_start", "key_end", "traced_scale"), (*batch, None)),
        **dict.fromkeys(("bias", "mask", "blocks"), (*per_head, None, None)),
        **dict.fromkeys(("key_scale", "value_scale"), rows),
        **dict.fromkeys(("sinks", "indices.0", "indices.1", "indices.2"), per_head),
        "dropout_seeds": (*per_head, None),
    }
    for name, arrays in (("mask", mask_arrays), ("bias", bias_arrays), ("score", score_arrays)):
        for i, x in enumerate(arrays):
            operands[f"{name}_arrays.{i}"] = (*batch, *[None] * (x.ndim - len(batch)))
    return operands, (vectors, rows)


def _rounded(saved: Sequence[Array], query: Array, unrounded: bool) -> Sequence[Array]:
    return saved if unrounded else (saved[0].astype(query.dtype), saved[1])


def _pallas() -> Passes[Any]:
    from pallas_kernels.attention import dot_product as kernels

    return Passes(
        kernels.Call,
        kernels.forward,
        kernels.backward,
        kernels.unsupported_reason,
        kernels.slower_reason,
    )


def _llvm() -> Passes[Any]:
    from jaxops.llvm.attention import dot_product

    return dot_product.PASSES


_ATTENTION = Op(
    reference.attention,
    _layout,
    {"pallas": _pallas, "llvm": _llvm, "xla": xla.PASSES},
    # `xla.Problem` defines each. The log-sum-exp is a placeholder unless `needs_residual`.
    hints=frozenset(
        {"padded", "band", "reach", "sloped", "level"}
        | {"needs_residual", "saving", "blocks", "block_size"}
    ),
    broadcasts=True,
    loops_over_batch=True,
    outlined=True,
    # The backward pass subtracts sum(output * cotangent) from terms that nearly equal it.
    saving=Saving({"saving": True, "unrounded": True}, _rounded),
    checkpoint_names=CHECKPOINT_NAMES,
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
        needs_residual=residual,
        implementation=implementation,
    )
    return AttentionResult(out, lse) if residual else out


def make_operands(arrays: Arrays, options: Options) -> Operands:
    """Brings checked arguments to full rank, and reduces the limits to a range of keys."""
    batch = options.sizes.batch

    def full_rank(x: Any, rank: int) -> Any:
        return None if x is None else jnp.expand_dims(x, range(len(batch) + rank - x.ndim))

    per_row = (None if x is None else x[..., None] for x in arrays.limits[:4])
    limits = Limits(*(full_rank(x, 1) for x in (*per_row, *arrays.limits[4:])))
    start, end = key_range(limits, options.sizes)

    query, key, value = (full_rank(x, 3) for x in arrays[:3])
    dtype = accumulation_dtype(query.dtype, key.dtype, value.dtype)
    factors = (arrays.sinks, arrays.scale, arrays.key_scale, arrays.value_scale)
    sinks, *scales = (
        x if x is None else full_rank(x.astype(dtype), rank)
        for x, rank in zip(factors, (1, 1, 2, 2), strict=True)
    )
    seeds = None
    if arrays.dropout_key is not None:
        heads = () if options.shared_dropout else (*batch, options.sizes.heads)
        seeds = full_rank(dropout.draw_seeds(arrays.dropout_key, heads), 2)
    query = jnp.broadcast_to(query, batch + query.shape[-3:])
    bias, mask = full_rank(arrays.bias, 3), full_rank(arrays.mask, 3)
    return Operands(query, key, value, start, end, bias, mask, sinks, seeds, *scales)


def attend(
    operands: Operands,
    options: Options,
    limits: Limits,
    *,
    needs_residual: bool,
    implementation: Implementation | None,
    unrounded: bool = False,
    functions: Functions | None = None,
) -> tuple[Array, Array]:
    """Returns the output, and the log-sum-exp if it is needed, else a placeholder.

    The output has the query's dtype, or the log-sum-exp's dtype if `unrounded`.
    """
    more_operands, more_options = functions or ({}, {})
    hints = _hints(operands, options, limits)
    if hints and more_options.keys() & {"mask_mod", "bias_mod"}:
        hints["padded"] = True
    out, lse = run(
        _ATTENTION,
        "dot_product_attention" if functions is None else "flex_attention",
        {**operands._asdict(), **more_operands},
        implementation,
        scale=options.scale,
        soft_cap=options.soft_cap,
        dropout_rate=options.dropout_rate or None,
        heads_first=options.heads_first,
        unrounded=unrounded,
        needs_residual=needs_residual,
        **hints,
        **more_options,
    )
    return out, lse


def _hints(operands: Operands, options: Options, limits: Limits) -> dict[str, Any]:
    """Returns what is known about the key ranges at trace time."""
    before, after = options.window
    num_queries, num_keys = options.sizes.queries, options.sizes.keys
    if any(map(jax.export.is_symbolic_dim, (num_queries, num_keys))):
        return {}
    band, padded = None, True
    if options.offset is not None and all(limit is None for limit in limits[2:]):
        low = -num_queries if before is None else max(options.offset - before, -num_queries)
        high = num_keys if after is None else min(options.offset + after + 1, num_keys)
        band = (low, high)
        unseen_keys = low > 0 or num_queries - 1 + high < num_keys
        blind_queries = high < 1 or num_queries - 1 + low >= num_keys
        padded = (
            unseen_keys or blind_queries or operands.bias is not None or operands.mask is not None
        )
    per_query = (limits.key_start, limits.key_end, limits.segment_ids)
    sloped = options.window != (None, None) or any(
        x is not None and x.shape[-1:] > (1,) for x in per_query
    )
    return {
        "padded": padded,
        "band": band,
        "reach": num_keys if before is None or after is None else min(before + after + 1, num_keys),
        "sloped": sloped,
        "level": not sloped and limits.query_length is None,
    }
