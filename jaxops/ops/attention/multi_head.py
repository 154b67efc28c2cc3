"""cuDNN's multi-head attention: projections around `dot_product_attention`."""

import functools
from typing import Any, Literal, overload

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxops.core.arguments import (
    accumulation_dtype,
    as_floating,
    as_positions,
    check_broadcasts_to,
    static_flag,
    static_float,
)
from jaxops.core.casts import nan_unless
from jaxops.core.foreign import accepts_foreign
from jaxops.core.sharding import Signature, with_inferred_shardings
from jaxops.core.tracing import compiled
from jaxops.numerics import dropout
from jaxops.ops.attention.canonical import AttentionResult
from jaxops.ops.attention.dot_product import dot_product_attention
from jaxops.ops.attention.multi_head_weights import MultiHeadAttnWeights, checked_weights
from jaxops.ops.sequence_batch import as_sequences, within_lengths


@overload
def multi_head_attention(
    weights: MultiHeadAttnWeights,
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    *,
    skip: ArrayLike | None = None,
    post_dropout_rate: float = 0.0,
    return_residual: Literal[False] = False,
    **options: Any,
) -> Array: ...


@overload
def multi_head_attention(
    weights: MultiHeadAttnWeights,
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    *,
    skip: ArrayLike | None = None,
    post_dropout_rate: float = 0.0,
    return_residual: Literal[True],
    **options: Any,
) -> AttentionResult: ...


@overload
def multi_head_attention(
    weights: MultiHeadAttnWeights,
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    *,
    skip: ArrayLike | None = None,
    post_dropout_rate: float = 0.0,
    return_residual: bool,
    **options: Any,
) -> Array | AttentionResult: ...


@accepts_foreign
def multi_head_attention(
    weights: MultiHeadAttnWeights,
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    *,
    skip: ArrayLike | None = None,
    post_dropout_rate: float = 0.0,
    **options: Any,
) -> Array | AttentionResult:
    """Projects queries, keys and values for each head, attends, and projects the heads back.

        head[n] = attention(Wq[n] query + bq[n], Wk[n] key + bk[n], Wv[n] value + bv[n])
        out = dropout(sum_n Wo[n] head[n] + bo) + skip

    Matmuls accumulate in at least float32, and the result has the query's dtype. A query past its
    length outputs 0, with no bias or skip. Padding may hold any value, including NaN.

    Args:
        weights: see `MultiHeadAttnWeights`.
        query: [..., T, query size]. The batch axes of the three inputs broadcast. For beams that
            share keys and values, give `key` and `value` size 1 on the beam axis.
        key: [..., S, key size].
        value: [..., S, value size].
        skip: the skip connection, cuDNN's `residuals`. It broadcasts to the output.
        post_dropout_rate: the fraction of the output to zero; the rest is rescaled. Its mask is
            drawn from `dropout_key`, independently of the attention dropout.
        **options: any option of `dot_product_attention`, including `bias` and `mask`. `scale` is
            cuDNN's smScaler, `key_start` and `key_end` are cuDNN's windows, and `query_offset` is
            cuDNN's current index.

    Returns:
        [..., T, output size]. With `return_residual`, also the log-sum-exp [..., T, N], or
        [..., N, T] with `heads_first`.

    Example:
        Decoding one step matches that row of the full pass:

        >>> weights = jaxops.MultiHeadAttnWeights.init(jax.random.key(0), 8, 2)
        >>> x = jax.random.normal(jax.random.key(1), (5, 8))
        >>> full = jaxops.multi_head_attention(weights, x, x, x, is_causal=True)
        >>> row = jaxops.multi_head_attention(weights, x[3:4], x, x, is_causal=True, query_offset=3)
        >>> bool(jnp.allclose(row, full[3:4], atol=1e-5))
        True
    """
    weights = checked_weights(weights)
    inputs = (
        as_sequences(query, "query", "[..., T, query size]"),
        as_sequences(key, "key", "[..., S, key size]"),
        as_sequences(value, "value", "[..., S, value size]"),
    )
    shape = _output_shape(weights, *inputs)
    if skip is not None:
        skip = as_floating(skip, "skip")
        check_broadcasts_to(skip.shape, shape, "skip", "the output's shape")
    rate, dropout_key = _read_post_dropout(post_dropout_rate, options.get("dropout_key"))

    heads_first = static_flag(options.get("heads_first"), "heads_first")
    q, k, v = _project(weights, *inputs, heads_first=heads_first)
    result: Array | AttentionResult = dot_product_attention(q, k, v, **options)
    lengths = options.get("query_seq_lengths")
    out = _combine(
        weights,
        result.output if isinstance(result, AttentionResult) else result,
        skip,
        None if lengths is None else as_positions(lengths, "query_seq_lengths"),
        dropout_key,
        rate=rate,
        heads_first=heads_first,
    )
    return result._replace(output=out) if isinstance(result, AttentionResult) else out


def _output_shape(
    weights: MultiHeadAttnWeights, query: Array, key: Array, value: Array
) -> tuple[int, ...]:
    """Checks the inputs against each other and the weights."""
    sizes = []
    for name, x in (("query", query), ("key", key), ("value", value)):
        matrix = weights[f"{name[0]}_weights"]
        if matrix is not None and matrix.shape[2] != x.shape[-1]:
            raise ValueError(
                f"{name} must have a last axis of size {matrix.shape[2]} to match "
                f"{name[0]}_weights of shape {matrix.shape}, got shape {x.shape}"
            )
        sizes.append(x.shape[-1] if matrix is None else matrix.shape[1])
    if sizes[0] != sizes[1]:
        raise ValueError(
            f"query and key must have one size after projection, got {sizes[0]} and {sizes[1]}; "
            "give q_weights and k_weights the same middle axis"
        )
    out = weights.o_weights
    if out is not None and out.shape[2] != sizes[2]:
        raise ValueError(
            f"o_weights must have shape [num_heads, outputs, {sizes[2]}] to match the size of a "
            f"projected value, got {out.shape}"
        )
    try:
        batch = jnp.broadcast_shapes(query.shape[:-2], key.shape[:-2], value.shape[:-2])
    except ValueError:
        batch = None
    if batch is None or key.shape[-2] != value.shape[-2]:
        raise ValueError(
            f"query, key and value must have batch axes that broadcast, and key and value one "
            f"length; got shapes {query.shape}, {key.shape} and {value.shape}"
        )
    return (*batch, query.shape[-2], weights.num_heads * sizes[2] if out is None else out.shape[1])


def _read_post_dropout(rate: Any, key: Any) -> tuple[float, Array | None]:
    rate = static_float(rate, "post_dropout_rate")
    if not 0 <= rate < 1:
        raise ValueError(f"post_dropout_rate must lie in [0, 1), got {rate}")
    if rate and key is None:
        raise ValueError(
            f"post_dropout_rate={rate} needs a dropout_key; pass dropout_key=jax.random.key(seed)"
        )
    return rate, key if rate else None


@compiled
def _project(
    weights: MultiHeadAttnWeights, query: Array, key: Array, value: Array, *, heads_first: bool
) -> list[Array]:
    def heads(x: Array, matrix: Array | None, bias: Array | None, count: int) -> Array:
        if matrix is None:
            y = jnp.repeat(x[..., None, :], count, axis=-2)
        else:
            # Padding has a cotangent of 0, but 0 times NaN would make the weight gradient NaN. So
            # the matmul gets only finite values, and the affected rows are set to NaN afterwards.
            finite = jnp.isfinite(x)
            y = _product("...e,nhe->...nh", jnp.where(finite, x, 0), matrix, x.ndim - 1)
            y += nan_unless(finite.all(-1), jnp.zeros((), y.dtype))[..., None, None]
            y = (y if bias is None else y + bias).astype(query.dtype)
        return y.swapaxes(-2, -3) if heads_first else y

    n = weights.num_heads
    # Attention itself broadcasts a single key and value head to all query heads.
    key_heads = 1 if weights.k_weights is None and weights.v_weights is None else n
    return [
        heads(query, weights.q_weights, weights.q_biases, n),
        heads(key, weights.k_weights, weights.k_biases, key_heads),
        heads(value, weights.v_weights, weights.v_biases, key_heads),
    ]


@compiled
def _combine(
    weights: MultiHeadAttnWeights,
    heads: Array,
    skip: Array | None,
    lengths: Array | None,
    dropout_key: Array | None,
    *,
    rate: float,
    heads_first: bool,
) -> Array:
    heads = heads.swapaxes(-2, -3) if heads_first else heads
    if weights.o_weights is None:
        out = jax.lax.collapse(heads, heads.ndim - 2).astype(accumulation_dtype(heads.dtype))
    else:
        out = _product("...nh,noh->...o", heads, weights.o_weights, heads.ndim - 2)
    if weights.o_biases is not None:
        out += weights.o_biases[0]
    if dropout_key is not None:
        # Attention draws from the key itself, so a folded key is independent of it.
        seeds = dropout.draw_seeds(jax.random.fold_in(dropout_key, 1), out.shape[:-2])
        out = dropout.drop(out, dropout.keep_mask(seeds, out.shape[-2], out.shape[-1], rate), rate)
    if skip is not None:
        out += skip
    if lengths is not None:
        real = within_lengths(lengths, out.shape[-2])[..., None]
        out = jnp.where(real, out, 0).reshape(out.shape)  # Lengths may have spare axes of size 1.
    return out.astype(heads.dtype)


def _product(equation: str, x: Array, matrix: Array, leading: int) -> Array:
    """Multiplies in a wide dtype. The `leading` axes of `x` and the heads keep their sharding."""
    dtype = accumulation_dtype(x.dtype, matrix.dtype)
    einsum = functools.partial(jnp.einsum, equation, preferred_element_type=dtype)
    rows = tuple(f"row{axis}" for axis in range(leading))
    of_x, of_matrix, of_result = (
        tuple("head" if letter == "n" else None for letter in term)
        for term in equation.replace("...", "").replace("->", ",").split(",")
    )
    signature = Signature((rows + of_x, of_matrix), (rows + of_result,))
    return with_inferred_shardings(lambda *xs: [einsum(*xs)], signature, [x, matrix])[0]
