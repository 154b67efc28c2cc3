"""MXNet's transformer operators.

Matmuls of half-precision inputs accumulate in float32, and results have the inputs' dtype.
"""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops.core.arguments import (
    accumulation_dtype,
    as_array,
    as_floating,
    as_positions,
    check_broadcasts_to,
    read_enum,
    static_flag,
    static_int,
)
from jaxops.core.backends import Implementation
from jaxops.core.foreign import accepts_foreign
from jaxops.core.sharding import Signature, with_inferred_shardings
from jaxops.core.tracing import compiled
from jaxops.enums import OpReqType
from jaxops.ops.attention.sliding_window import window_mask, window_product
from jaxops.ops.parameters import as_parameter, positive_size
from jaxops.ops.sequence_batch import as_lengths

__all__ = [
    "div_sqrt_dim",
    "interleaved_matmul_encdec_qk",
    "interleaved_matmul_encdec_valatt",
    "interleaved_matmul_selfatt_qk",
    "interleaved_matmul_selfatt_valatt",
    "sldwin_atten_context",
    "sldwin_atten_mask_like",
    "sldwin_atten_score",
]


@accepts_foreign
def div_sqrt_dim(
    x: ArrayLike, *, previous: ArrayLike | None = None, req: OpReqType | int | str = "write_to"
) -> Array:
    """Divides `x` by the square root of the size of its last axis.

    The root is first cast to the dtype of `x`, which the result has too. For integers both the root
    and the quotient are truncated toward zero.

    Args:
        x: real numbers, with at least one axis.
        previous: what the output buffer holds, of the shape and dtype of `x`.
        req: an `OpReqType`. "write_to" and "write_inplace" give the quotient, "add_to" adds it to
            `previous`, and "null_op" gives `previous`.

    Example:
        >>> jaxops.div_sqrt_dim(jnp.arange(-3, 4)).tolist()
        [-1, -1, 0, 0, 0, 1, 1]
    """
    x, req = as_array(x, "x"), read_enum(OpReqType, req, "req")
    if not (jnp.issubdtype(x.dtype, jnp.floating) or jnp.issubdtype(x.dtype, jnp.integer)):
        raise TypeError(f"x must hold real numbers, got {x.dtype}; cast it to jnp.float32")
    if x.ndim == 0:
        raise ValueError("x must have a last axis, got a scalar; pass x[None]")
    if previous is None and req in (OpReqType.NULL_OP, OpReqType.ADD_TO):
        raise ValueError(f"req={req.name.lower()!r} reads the output buffer; pass it as previous")
    if previous is not None:
        previous = as_array(previous, "previous")
        if previous.shape != x.shape:
            raise ValueError(f"previous must have x's shape {x.shape}, got {previous.shape}")
        if previous.dtype != x.dtype:
            raise TypeError(f"previous must have x's type {x.dtype}, got {previous.dtype}; cast it")
    return _div_sqrt_dim(x, previous, req=req)


@compiled
def _div_sqrt_dim(x: Array, previous: Any, *, req: OpReqType) -> Array:
    if req is OpReqType.NULL_OP:
        return previous
    root = math.sqrt(max(x.shape[-1], 1))
    if jnp.issubdtype(x.dtype, jnp.integer):
        # The root of a long axis may not fit in 8 bits.
        wide = x.astype(jnp.int32) if x.dtype.itemsize < 4 else x
        y = lax.div(wide, wide.dtype.type(root)).astype(x.dtype)
    else:
        y = (x.astype(accumulation_dtype(x.dtype)) / x.dtype.type(root)).astype(x.dtype)
    return previous + y if req is OpReqType.ADD_TO else y


@accepts_foreign
def interleaved_matmul_selfatt_qk(qkv: ArrayLike, *, heads: int) -> Array:
    """Returns `out[b * H + h, t, s] = q[t, b, h] . k[s, b, h] / sqrt(D)`, of shape [B * H, T, T].

    Args:
        qkv: [T, B, H * 3 * D]: for each head its query, key and value.
        heads: H.

    Example:
        >>> from jaxops.ports import mxnet
        >>> mxnet.interleaved_matmul_selfatt_qk(jnp.ones((5, 2, 3 * 3 * 4)), heads=3).shape
        (6, 5, 5)
    """
    heads = positive_size(heads, "heads")
    qkv = _read_interleaved(qkv, "qkv", heads, 3)
    return _qk(qkv, qkv, heads=heads, parts=(3, 3))


@accepts_foreign
def interleaved_matmul_selfatt_valatt(qkv: ArrayLike, att: ArrayLike, *, heads: int) -> Array:
    """Returns `out[t, b, h] = sum_s att[b * H + h, t, s] * v[s, b, h]`, of shape [T, B, H * D].

    Args:
        qkv: [T, B, H * 3 * D]: for each head its query, key and value.
        att: [B * H, T, T], used as it is.
        heads: H.
    """
    heads = positive_size(heads, "heads")
    qkv = _read_interleaved(qkv, "qkv", heads, 3)
    steps, batch, _ = qkv.shape
    att = as_parameter(att, "att", "[B * H, T, T]", (batch * heads, steps, steps))
    return _valatt(qkv, att, heads=heads, parts=3)


@accepts_foreign
def interleaved_matmul_encdec_qk(q: ArrayLike, kv: ArrayLike, *, heads: int) -> Array:
    """Returns `out[b * H + h, t, s] = q[t, b, h] . k[s, b, h] / sqrt(D)`, of shape [B * H, T, S].

    Args:
        q: [T, B, H * D].
        kv: [S, B, H * 2 * D]: for each head its key and value.
        heads: H.
    """
    heads = positive_size(heads, "heads")
    q = _read_interleaved(q, "q", heads, 1)
    kv = as_parameter(kv, "kv", "[S, B, H * 2 * D]", (None, q.shape[1], 2 * q.shape[2]))
    return _qk(q, kv, heads=heads, parts=(1, 2))


@accepts_foreign
def interleaved_matmul_encdec_valatt(kv: ArrayLike, att: ArrayLike, *, heads: int) -> Array:
    """Returns `out[t, b, h] = sum_s att[b * H + h, t, s] * v[s, b, h]`, of shape [T, B, H * D].

    Args:
        kv: [S, B, H * 2 * D]: for each head its key and value.
        att: [B * H, T, S], used as it is.
        heads: H.
    """
    heads = positive_size(heads, "heads")
    kv = _read_interleaved(kv, "kv", heads, 2)
    att = as_parameter(att, "att", "[B * H, T, S]", (kv.shape[1] * heads, None, kv.shape[0]))
    return _valatt(kv, att, heads=heads, parts=2)


def _read_interleaved(x: Any, name: str, heads: int, parts: int) -> Array:
    form = f"[steps, B, heads * {parts} * D]".replace(" * 1", "")
    x = as_parameter(x, name, form, (None, None, None))
    if x.shape[2] % (heads * parts):
        raise ValueError(
            f"{name} must have shape {form}, got {x.shape}; with heads={heads} its last axis must "
            f"be a multiple of {heads * parts}"
        )
    return x


def _part(x: Array, heads: int, parts: int, index: int) -> Array:
    """Picks one of the interleaved vectors, as [B, H, steps, D]."""
    shape = *x.shape[:2], heads, parts, x.shape[2] // (heads * parts)

    def pick(x: Array) -> tuple[Array]:
        return (x.reshape(shape)[:, :, :, index].transpose(1, 2, 0, 3),)

    # Only the batch stays split, since every step meets every other.
    signature = Signature(((None, "batch", None),), (("batch", None, None, None),))
    return with_inferred_shardings(pick, signature, [x])[0]


@compiled
def _qk(q: Array, k: Array, *, heads: int, parts: tuple[int, int]) -> Array:
    dtype = jnp.result_type(q, k)
    q, k = _part(q, heads, parts[0], 0), _part(k, heads, parts[1], parts[1] - 2)
    out = jnp.einsum("bhtd,bhsd->bhts", q, k, preferred_element_type=accumulation_dtype(dtype))
    return lax.collapse(out / math.sqrt(max(q.shape[3], 1)), 0, 2).astype(dtype)


@compiled
def _valatt(v: Array, att: Array, *, heads: int, parts: int) -> Array:
    dtype, v = jnp.result_type(v, att), _part(v, heads, parts, parts - 1)
    att = att.reshape(*v.shape[:2], *att.shape[1:])
    out = jnp.matmul(att, v, preferred_element_type=accumulation_dtype(dtype))
    return lax.collapse(out.transpose(2, 0, 1, 3), 2).astype(dtype)


@accepts_foreign
def sldwin_atten_score(
    query: ArrayLike,
    key: ArrayLike,
    dilation: ArrayLike,
    *,
    w: int,
    symmetric: bool,
    implementation: Implementation | None = None,
) -> Array:
    """Returns `out[t, h, j] = query[t, h] . key[p, h]` for `p = t + dilation[h] * (j - w)`.

    The dot products are not scaled, and are 0 where p is out of range. Memory is proportional to
    length times window size, in the backward pass too.

    Args:
        query: [..., T, H, D].
        key: of the same shape.
        dilation: [H], integers of at least 1.
        w: the number of window slots before the query's own position.
        symmetric: whether the window also has w slots after that position. It has W = 2w + 1 slots
            if so, and otherwise w + 1.
        implementation: the back end to use; by default the fastest that supports the call.

    Returns:
        [..., T, H, W].

    Example:
        >>> from jaxops.ports import mxnet
        >>> key = jnp.array([1.0, 2.0, 3.0]).reshape(3, 1, 1)
        >>> mxnet.sldwin_atten_score(key**0, key, [1], w=1, symmetric=False)[:, 0].tolist()
        [[0.0, 1.0], [1.0, 2.0], [2.0, 3.0]]
    """
    query, dilation, w, slots = _read_window(query, "query", "D", dilation, w, symmetric)
    key = as_parameter(key, "key", "[..., T, H, D]", query.shape)
    return window_product(
        query, key, dilation, which="score", w=w, slots=slots, implementation=implementation
    )


@accepts_foreign
def sldwin_atten_context(
    score: ArrayLike,
    value: ArrayLike,
    dilation: ArrayLike,
    *,
    w: int,
    symmetric: bool,
    implementation: Implementation | None = None,
) -> Array:
    """Returns `out[t, h] = sum_j score[t, h, j] * value[p, h]`, over the p that are in range.

    `score` is [..., T, H, W]; `value` and the result are [..., T, H, D]. The position p, the other
    arguments and the use of memory are those of `sldwin_atten_score`.
    """
    score, dilation, w, slots = _read_window(score, "score", "W", dilation, w, symmetric)
    value = as_parameter(value, "value", "[..., T, H, D]", (*score.shape[:-1], None))
    return window_product(
        score, value, dilation, which="context", w=w, slots=slots, implementation=implementation
    )


@accepts_foreign
def sldwin_atten_mask_like(
    score: ArrayLike, dilation: ArrayLike, lengths: ArrayLike, *, w: int, symmetric: bool
) -> Array:
    """Returns 1 where `t < length` and `0 <= p < length`, and else 0.

    The result has the shape [..., T, H, W] and the dtype of `score`, whose values are not read.
    `lengths` is [...]. The position p and the other arguments are as in `sldwin_atten_score`.
    """
    score, dilation, w, _ = _read_window(score, "score", "W", dilation, w, symmetric)
    lengths = as_lengths(as_positions(lengths, "lengths"), score.shape[:-3], score.shape[-3])
    return window_mask(score, dilation, lengths, w=w)


def _read_window(
    x: Any, name: str, last: str, dilation: Any, w: Any, symmetric: Any
) -> tuple[Array, Any, int, int]:
    """Checks `x`, whose last axis is "D" or "W"; returns it, the dilation, w and W."""
    x, w = as_floating(x, name), static_int(w, "w")
    if not 0 <= w < 2**30:
        raise ValueError(
            f"w must be at least 0 and below 2**30, got {w}; it counts the earlier slots"
        )
    slots = 2 * w + 1 if static_flag(symmetric, "symmetric") else w + 1
    if x.ndim < 3:
        raise ValueError(f"{name} must have shape [..., T, H, {last}], got {x.shape}")
    if last == "W" and x.shape[-1] != slots:
        raise ValueError(
            f"{name} must have {slots} slots in its last axis for w={w} and symmetric={symmetric}, "
            f"got shape {x.shape}"
        )
    dilation = as_positions(dilation, "dilation", low=1)
    check_broadcasts_to(dilation.shape, x.shape[-2:-1], "dilation", "[H]")
    return x, dilation, w, slots
