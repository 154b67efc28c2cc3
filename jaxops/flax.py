"""An `attention_fn` for Flax's attention modules. This module does not import Flax."""

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops.core.arguments import as_array, static_flag
from jaxops.ops.attention.canonical import attention
from jaxops.ops.attention.dot_product import AttentionOptions, dot_product_attention
from jaxops.ops.attention.validation import read_arguments, read_bias, read_mask, read_sizes

__all__ = ["attention_fn", "make_attention_fn"]

# Flax controls dropout, the layout and the cache.
_OPTIONS = {"bias", "mask", *AttentionOptions.__annotations__} - {
    "dropout_rate",
    "dropout_key",
    "heads_first",
    "key_scale",
    "value_scale",
}
_FROM_MASK = "from_mask"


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
    promote_dtype: Callable[..., Any] | None = None,
    input_positions: Array | None = None,
    einsum_dot_general: Any = None,
    **options: Any,
) -> Array:
    """A drop-in replacement for `dot_product_attention` in `flax.nnx` and `flax.linen`.

    It takes Flax's arguments. A mask of any dtype is true where it is nonzero. The softmax is
    always at least float32. A fully masked query outputs 0, where Flax outputs the mean of the
    values. The dropout mask differs from the one that Flax draws from the same key. With `module`,
    as under `sow_weights=True`, the full attention weights are computed a second time and sown.
    `input_positions` is for a rotary embedding that wraps this function, and has no effect here.

    Args:
        **options: more options of `jaxops.dot_product_attention`. Bind them with
            `make_attention_fn`: Flax overrides an `is_causal` or `mask` that is bound with
            `functools.partial`.

    Example:
        >>> from flax import nnx
        >>> layer = nnx.MultiHeadAttention(
        ...     2, 8, decode=False, attention_fn=jaxops.flax.attention_fn, rngs=nnx.Rngs(0)
        ... )
        >>> layer(jnp.ones((1, 5, 8))).shape
        (1, 5, 8)
    """
    if (qk_attn_weights_einsum, attn_weights_value_einsum, einsum_dot_general) != (None,) * 3:
        raise ValueError(
            "qk_attn_weights_einsum, attn_weights_value_einsum and einsum_dot_general cannot be "
            "replaced in fused attention; leave them unset, or use Flax's own attention_fn"
        )
    if promote_dtype is None:
        dtype = dtype or jnp.result_type(query, key, value, float)
        q, k, v = (jnp.asarray(x, dtype) for x in (query, key, value))
    else:
        q, k, v = map(jnp.asarray, promote_dtype((query, key, value), dtype=dtype))
    sizes = read_sizes(q, k, v, heads_first=False)
    bound_mask, bound_bias = options.pop("bound", (None, None))
    implementation = options.pop("implementation", None)
    mask, bound_mask = (read_mask(_as_flags(x), sizes) for x in (mask, bound_mask))
    options["is_causal"] = static_flag(is_causal, "is_causal")
    options |= _placement(options, mask if sizes.queries == 1 != sizes.keys else None)
    options["mask"] = _joined(jnp.logical_and, mask, bound_mask)
    options["bias"] = _joined(jnp.add, read_bias(bias, sizes), read_bias(bound_bias, sizes))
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


def make_attention_fn(**options: Any) -> Callable[..., Array]:
    """Returns an `attention_fn` with options of `jaxops.dot_product_attention` bound.

    The options are combined with Flax's: attention is causal if either sets `is_causal`, masks are
    intersected, and biases are added. Flax still controls dropout.

    Flax decodes with one query and a mask over its whole cache, and does not pass the position.
    Causal masking does not need the position, but a window does, and raises `ValueError` unless
    `query_offset="from_mask"` is bound too. The query's position is then taken to be that of the
    last unmasked key, which is correct unless your own mask excludes the newest token.

    Example:
        >>> from flax import nnx
        >>> local = jaxops.flax.make_attention_fn(is_causal=True, local_window_size=(2, 0))
        >>> layer = nnx.MultiHeadAttention(2, 8, decode=False, attention_fn=local, rngs=nnx.Rngs(0))
        >>> layer(jnp.ones((1, 5, 8))).shape
        (1, 5, 8)
    """
    if unknown := sorted(set(options) - _OPTIONS):
        raise TypeError(
            f"make_attention_fn cannot bind {unknown[0]!r}: it takes "
            f"{', '.join(sorted(_OPTIONS))}. Set dropout on the Flax module"
        )
    causal = static_flag(options.pop("is_causal", False), "is_causal")
    options["bound"] = options.pop("mask", None), options.pop("bias", None)

    @functools.wraps(attention_fn)  # Linen passes only the arguments that the signature names.
    def bound(*args: Any, is_causal: bool = False, **kwargs: Any) -> Array:
        is_causal = static_flag(is_causal, "is_causal") or causal
        return attention_fn(*args, is_causal=is_causal, **options | kwargs)

    return bound


def _as_flags(mask: Any) -> Array | None:
    return None if mask is None else as_array(mask, "mask").astype(bool)


def _joined(
    join: Callable[[Array, Array], Array], a: Array | None, b: Array | None
) -> Array | None:
    return b if a is None else a if b is None else join(a, b)


def _placement(options: dict[str, Any], decoding_mask: Array | None) -> dict[str, Any]:
    """Returns the options that give the queries' positions. Flax starts at the first key."""
    offset = options.get("query_offset")
    from_mask = isinstance(offset, str) and offset == _FROM_MASK
    if offset is not None and not from_mask:
        return {}
    if decoding_mask is None:
        return {"query_offset": 0}
    if from_mask:
        shown = jnp.expand_dims(decoding_mask, range(3 - decoding_mask.ndim)).any((-3, -2))
        return {"query_offset": jnp.where(shown, jnp.arange(shown.shape[-1]), 0).max(-1)}
    if options.get("local_window_size") is not None:
        raise ValueError(
            "local_window_size needs the query's position, which Flax does not pass when it "
            f"decodes; use make_attention_fn(local_window_size=..., query_offset={_FROM_MASK!r}) "
            "to take the last key that the mask shows, or bind the query_offset itself"
        )
    return {"query_offset": 0, "is_causal": False}  # The mask already ends at the query.


def _matmul_precision(precision: Any) -> contextlib.AbstractContextManager[Any]:
    """Converts any `precision` that `lax.dot_general` accepts."""
    if precision is None:
        return contextlib.nullcontext()
    if isinstance(precision, lax.DotAlgorithm):
        precision = _preset_of(precision)
    if isinstance(precision, lax.DotAlgorithmPreset):
        precision = precision.name
    if isinstance(precision, str) and precision in lax.DotAlgorithmPreset.__members__:
        return jax.default_matmul_precision("default" if precision == "DEFAULT" else precision)
    # Given one precision per operand, use the higher for both.
    each = precision if isinstance(precision, tuple | list) else [precision]
    highest = max(map(lax.Precision, each), key=lambda p: p.value)
    return jax.default_matmul_precision(highest.name.lower())


def _preset_of(algorithm: lax.DotAlgorithm) -> str:
    """Names the preset of an algorithm, or else a precision that is no lower."""
    short = {"float16": "F16", "bfloat16": "BF16", "float32": "F32", "float64": "F64"}
    name = "_".join(short.get(jnp.dtype(t).name, "") for t in algorithm[:3])
    name += f"_X{count}" if (count := algorithm.num_primitive_operations) > 1 else ""
    return name if name in lax.DotAlgorithmPreset.__members__ else "highest"


def _sow_weights(module: Any, query: Array, key: Array, options: dict[str, Any]) -> None:
    length, heads = key.shape[-3:-1]
    one_hot = jnp.broadcast_to(jnp.eye(length, dtype=key.dtype)[:, None], (length, heads, length))
    weights = dot_product_attention(query, key, one_hot, **options).swapaxes(-2, -3)
    nnx: Any = sys.modules.get("flax.nnx")
    collection = nnx.Intermediate if nnx and isinstance(module, nnx.Module) else "intermediates"
    module.sow(collection, "attention_weights", weights)
