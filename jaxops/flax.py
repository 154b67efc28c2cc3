"""An `attention_fn` for Flax's attention modules. It imports no Flax."""

import contextlib
import sys
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxops.ops.attention import dot_product_attention
from jaxops.ops.attention.canonical import attention
from jaxops.ops.attention.validation import read_arguments, read_sizes

__all__ = ["attention_fn"]


def attention_fn(
    query: Array,
    key: Array,
    value: Array,
    bias: Array | None = None,
    mask: Array | None = None,
    broadcast_dropout: bool = True,
    dropout_rng: Array | None = None,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dtype: Any = None,
    precision: Any = None,
    module: Any = None,
    *,
    is_causal: bool = False,
    force_fp32_for_softmax: bool = False,
    qk_attn_weights_einsum: Any = None,
    attn_weights_value_einsum: Any = None,
    **options: Any,
) -> Array:
    """Stands in for the `dot_product_attention` of `flax.nnx` and `flax.linen`.

    The arguments are Flax's. A mask of any type is true where it is not zero. The softmax is
    always at least float32. A query that sees no key gives 0, where Flax gives the mean value, and
    the dropout mask is not the one that Flax draws from the same key. With `module`, as under
    `sow_weights=True`, the weights are computed a second time, whole, and sown.

    Args:
        **options: more options of `jaxops.dot_product_attention`. Bind them with
            `functools.partial`.

    Example:
        >>> from flax import nnx
        >>> layer = nnx.MultiHeadAttention(
        ...     2, 8, decode=False, attention_fn=jaxops.flax.attention_fn, rngs=nnx.Rngs(0)
        ... )
        >>> layer(jnp.ones((1, 5, 8))).shape
        (1, 5, 8)
    """
    if qk_attn_weights_einsum is not None or attn_weights_value_einsum is not None:
        raise ValueError(
            "qk_attn_weights_einsum and attn_weights_value_einsum cannot be replaced in fused "
            "attention; leave them unset, or use Flax's own attention_fn"
        )
    dtype = dtype or jnp.result_type(query, key, value, float)
    q, k, v = (jnp.asarray(x, dtype) for x in (query, key, value))
    implementation = options.pop("implementation", None)
    options |= {"bias": bias, "mask": None if mask is None else jnp.asarray(mask, bool)}
    # Flax aligns a causal mask with the first key.
    options = {"is_causal": is_causal, "query_offset": 0, **options}
    sizes = read_sizes(q, k, v, heads_first=False)
    rate = 0.0 if deterministic else dropout_rate
    arrays, static = read_arguments(
        q, k, v, sizes, dropout_rate=rate, dropout_key=dropout_rng, **options
    )
    with _matmul_precision(precision):
        if module is not None:
            _sow_weights(module, q, k, options)
        static = static._replace(shared_dropout=bool(broadcast_dropout))
        out = attention(arrays, options=static, residual=False, implementation=implementation)
    assert isinstance(out, Array)
    return out


def _matmul_precision(precision: Any) -> contextlib.AbstractContextManager[Any]:
    if precision is None:
        return contextlib.nullcontext()
    if isinstance(precision, tuple):  # One for each operand: the higher serves both.
        precision = max(map(jax.lax.Precision, precision), key=lambda p: p.value)
    if isinstance(precision, jax.lax.Precision):
        precision = precision.name.lower()
    return jax.default_matmul_precision(getattr(precision, "name", precision))


def _sow_weights(module: Any, query: Array, key: Array, options: dict[str, Any]) -> None:
    length, heads = key.shape[-3:-1]
    one_hot = jnp.broadcast_to(jnp.eye(length, dtype=key.dtype)[:, None], (length, heads, length))
    weights = dot_product_attention(query, key, one_hot, **options).swapaxes(-2, -3)
    nnx: Any = sys.modules.get("flax.nnx")
    collection = nnx.Intermediate if nnx and isinstance(module, nnx.Module) else "intermediates"
    module.sow(collection, "attention_weights", weights)
