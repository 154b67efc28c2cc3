"""Scaled dot-product attention."""

from typing import Literal, TypedDict, Unpack, overload

from jax import Array
from jax.typing import ArrayLike

from jaxops.core.arguments import as_floating, static_flag
from jaxops.core.backends import Implementation
from jaxops.core.foreign import accepts_foreign
from jaxops.ops.attention.canonical import AttentionResult, attention
from jaxops.ops.attention.validation import read_arguments, read_sizes, read_stored


class AttentionOptions(TypedDict, total=False):
    """The keyword arguments of `dot_product_attention` that do not change its return type."""

    scale: ArrayLike | None
    is_causal: bool
    query_seq_lengths: ArrayLike | None
    key_value_seq_lengths: ArrayLike | None
    local_window_size: int | tuple[int | None, int | None] | None
    implementation: Implementation | None
    query_offset: ArrayLike | None
    key_start: ArrayLike | None
    key_end: ArrayLike | None
    segment_ids: ArrayLike | None
    logits_soft_cap: float | None
    sinks: ArrayLike | None
    dropout_rate: float
    dropout_key: Array | None
    heads_first: bool
    key_scale: ArrayLike | None
    value_scale: ArrayLike | None


@overload
def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    return_residual: Literal[False] = False,
    **options: Unpack[AttentionOptions],
) -> Array: ...


@overload
def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    return_residual: Literal[True],
    **options: Unpack[AttentionOptions],
) -> AttentionResult: ...


@overload
def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    return_residual: bool,
    **options: Unpack[AttentionOptions],
) -> Array | AttentionResult: ...


@accepts_foreign
def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int | None, int | None] | None = None,
    return_residual: bool = False,
    implementation: Implementation | None = None,
    query_offset: ArrayLike | None = None,
    key_start: ArrayLike | None = None,
    key_end: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
    logits_soft_cap: float | None = None,
    sinks: ArrayLike | None = None,
    dropout_rate: float = 0.0,
    dropout_key: Array | None = None,
    heads_first: bool = False,
    key_scale: ArrayLike | None = None,
    value_scale: ArrayLike | None = None,
) -> Array | AttentionResult:
    """Computes `softmax(logits) @ value`, with memory linear in the sequence lengths.

    `logits = cap * tanh(scale * query . key / cap) + bias`, without the tanh if there is no cap.
    Half-precision inputs accumulate in float32.

    A query attends to a key only if every masking option allows it. A query that attends to no key,
    or lies past its sequence length, has zero output and zero gradient. Such queries, and keys that
    no query attends to, are padding: they may hold any value, including NaN.

    Args:
        query: `[..., T, N, H]`. The batch axes of query, key and value broadcast.
        key: `[..., S, K, H]`, with N a multiple of K. Query head n uses key head `n // (N // K)`.
        value: `[..., S, K, Hv]`. Key and value may have a narrower dtype than the query.
        bias: added to the logits; broadcasts to `[..., N, T, S]`. A bias of -inf masks a key.
        mask: boolean, true where a query attends to a key; broadcasts to `[..., N, T, S]`.
        scale: multiplies the query-key dot products. The default is `1 / sqrt(H)`. A Python number
            is static; an array is traced, and can be learned.
        is_causal: whether to mask keys after the query's own position.
        query_seq_lengths: `[...]`, the number of real queries in each sequence.
        key_value_seq_lengths: `[...]`, the number of real keys in each sequence.
        local_window_size: `(before, after)`, the number of keys that a query attends to on each
            side of its own position. None means unlimited, and a single number applies to both
            sides.
        return_residual: also return the log-sum-exp of each query's logits and sink.
        implementation: the back end to use; by default the fastest that supports the call.
        query_offset: scalar or `[...]`. Query t is at key position `t + query_offset`. Required
            with `is_causal` or a window when T != S.
        key_start: the first key that each query attends to. A scalar, or `[..., T]` at full rank,
            where any axis may have size 1. For left padding, pass `key_start=pad[:, None]`.
        key_end: one past the last key that each query attends to, shaped like `key_start`.
        segment_ids: `[..., T]`, with T == S. A query attends only to the keys in its own contiguous
            run of equal ids.
        logits_soft_cap: `cap` above, which smoothly bounds the scaled dot products.
        sinks: `[N]`, an extra logit per head that is added only to the softmax's denominator.
        dropout_rate: the fraction of attention probabilities to zero; the rest are rescaled.
        dropout_key: a PRNG key. It gives the same mask in every implementation.
        heads_first: swaps the time and head axes of the inputs, the output and the residual.
        key_scale: dequantization scales for `key`, which may then be int8. It broadcasts to the
            key's shape without its last axis, and multiplies the stored key. `quantize` returns
            values and scales.
        value_scale: dequantization scales for `value`, like `key_scale`.

    Returns:
        The output `[..., T, N, Hv]` in the query's dtype. With `return_residual`, an
        `AttentionResult`, whose residual is at least float32, and differentiable.

    Example:
        One query at the end of a cache, with equal logits:

        >>> value = jnp.array([10.0, 20.0, 60.0]).reshape(3, 1, 1)
        >>> query, key = jnp.zeros((1, 1, 1)), jnp.zeros((3, 1, 1))
        >>> jaxops.dot_product_attention(query, key, value, is_causal=True, query_offset=2).item()
        30.0
    """
    q = as_floating(query, "query")
    k = read_stored(key, "key", key_scale, "key_scale")
    v = read_stored(value, "value", value_scale, "value_scale")
    arrays, options = read_arguments(
        q,
        k,
        v,
        read_sizes(q, k, v, heads_first),
        bias,
        mask,
        scale=scale,
        is_causal=is_causal,
        query_seq_lengths=query_seq_lengths,
        key_value_seq_lengths=key_value_seq_lengths,
        local_window_size=local_window_size,
        query_offset=query_offset,
        key_start=key_start,
        key_end=key_end,
        segment_ids=segment_ids,
        logits_soft_cap=logits_soft_cap,
        sinks=sinks,
        dropout_rate=dropout_rate,
        dropout_key=dropout_key,
        heads_first=heads_first,
        key_scale=key_scale,
        value_scale=value_scale,
    )
    residual = static_flag(return_residual, "return_residual")
    return attention(arrays, options=options, residual=residual, implementation=implementation)
