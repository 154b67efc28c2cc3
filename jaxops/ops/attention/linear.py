"""Linear attention: Mamba-2, GLA, RetNet, Gated DeltaNet and KDA as one recurrence.

The implementations take `query`, `key`, `value`, `beta` and `state` in the public shapes, and:

- `log_decay` `[..., T, N, 1 or H]`;
- `lengths` `[...]`, int32 from 0 to T;
- `resets` `[..., T]`, true at a step that starts from a state of 0, and never in the padding;
- `dtype` and `state_dtype`, the dtypes of the two results. Computation is in `state_dtype`.
"""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxops.core import dispatch, sharding
from jaxops.core.arguments import (
    accumulation_dtype,
    as_exact,
    as_floating,
    as_integers,
    as_real,
    broadcasts_to,
    check_broadcasts_to,
    clamp_positions,
    is_concrete,
    static_float,
)
from jaxops.core.backends import Implementation, Passes
from jaxops.core.foreign import accepts_foreign
from jaxops.core.op import Layout, Op
from jaxops.core.tracing import compiled
from jaxops.ops.sequence_batch import as_lengths
from jaxops.reference.attention import linear as reference
from jaxops.xla.attention import linear as xla


class LinearAttentionResult(NamedTuple):
    """The result of `linear_attention`.

    Attributes:
        output: `[..., T, N, V]`.
        state: `[..., N, H, V]` after the last step, at least float32.
    """

    output: Array
    state: Array


def _layout(query: Array) -> Layout:
    batch = tuple(f"batch{axis}" for axis in range(query.ndim - 3))
    operands: dict[str, sharding.Labels] = {
        **dict.fromkeys(("query", "key", "log_decay"), (*batch, None, "head", None)),
        "value": (*batch, None, "head", "column"),
        "beta": (*batch, None, "head"),
        "state": (*batch, "head", None, "column"),
        "lengths": batch,
        "resets": (*batch, None),
    }
    return operands, [operands["value"], operands["state"]]


def _llvm() -> Passes[Any]:
    from jaxops.llvm.attention import linear as kernels

    return kernels.PASSES


_OP = Op(
    reference.linear_attention,
    _layout,
    {"llvm": _llvm, "xla": xla.PASSES},
    opaque=False,
    broadcasts=True,
)


@accepts_foreign
def linear_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    *,
    log_decay: ArrayLike | None = None,
    beta: ArrayLike | None = None,
    scale: ArrayLike | None = None,
    initial_state: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
    implementation: Implementation | None = None,
) -> LinearAttentionResult:
    """Causal attention through a state of fixed size, with optional decay and delta rule.

    At each step, each head updates its state `S` `[H, V]`, and then reads it:

        S = exp(log_decay) * S
        S = S + outer(k, v)                     without beta: Mamba-2, GLA, RetNet
        S = S + outer(k, beta * (v - k @ S))    with beta: Gated DeltaNet, KDA
        output = scale * q @ S

    Processing a sequence in pieces and passing the state along gives the same result as one call,
    so decoding is a call with T = 1. The backward pass saves one state per chunk of steps.

    Args:
        query: `[..., T, K, H]`. The batch axes of query, key and value broadcast.
        key: `[..., T, K, H]`. The delta rule is stable if `beta * |k|**2` is from 0 to 2.
        value: `[..., T, N, V]`, N a multiple of K. Consecutive heads share a query and a key.
        log_decay: at most 0; -inf resets the state. It broadcasts to `[..., T, N]`. If it has as
            many axes as the output, it broadcasts to `[..., T, N, H]` instead, with a separate
            decay for each row of `S`.
        beta: broadcasts to `[..., T, N]`, and selects the delta rule.
        scale: a scalar, by default `1 / sqrt(H)`.
        initial_state: `[..., N, H, V]`, by default 0. If it is donated, it is updated in place.
        lengths: `[...]`. Steps past the length output 0, and leave the state unchanged.
        segment_ids: `[..., T]`. The first run of equal ids starts from `initial_state`, and each
            later run from a state of 0.
        implementation: the back end to use; by default the fastest that supports the call.

    Returns:
        The output, in the common dtype of query, key and value, and the last state.

    Example:
        >>> ones = jnp.ones((3, 1, 1))
        >>> output, state = jaxops.linear_attention(ones, ones, ones, segment_ids=[0, 0, 1])
        >>> output.ravel().tolist(), state.shape
        ([1.0, 2.0, 1.0], (1, 1, 1))
    """
    query, key, value, batch = _read_heads(query, key, value)
    steps, size, (heads, value_size) = query.shape[-3], query.shape[-1], value.shape[-2:]
    lengths = as_lengths(lengths, batch, steps)
    if log_decay is not None:
        log_decay = _read_log_decay(log_decay, (*batch, steps, heads, size), lengths)
    if beta is not None:
        beta = as_real(beta, "beta")
        check_broadcasts_to(beta.shape, (*batch, steps, heads), "beta", "[..., T, N]")
    if initial_state is not None:
        initial_state = _read_state(initial_state, (*batch, heads, size, value_size))
    if segment_ids is not None:
        segment_ids = _read_segments(segment_ids, (*batch, steps))
    traced_scale = None
    if scale is None and not isinstance(size, int):  # A symbolic size.
        traced_scale = 1 / jnp.sqrt(jnp.asarray(size, accumulation_dtype(query.dtype)))
    elif not is_concrete(scale) and (traced_scale := as_real(scale, "scale")).ndim:
        raise ValueError(f"scale must be one number, got shape {traced_scale.shape}; scale query")
    if traced_scale is not None:
        scale = 1.0
    return _linear_attention(
        (query, key, value),
        log_decay,
        beta,
        initial_state,
        lengths,
        segment_ids,
        traced_scale,
        scale=1 / math.sqrt(max(size, 1)) if scale is None else static_float(scale, "scale"),
        implementation=implementation,
    )


def _read_heads(query: Any, key: Any, value: Any) -> tuple[Array, Array, Array, tuple[int, ...]]:
    """Returns the three arrays, and their batch axes."""
    arrays = {"query": query, "key": key, "value": value}
    for name, x in arrays.items():
        arrays[name] = x = as_floating(x, name)
        if x.ndim < 3:
            form = "[..., T, N, V]" if name == "value" else "[..., T, K, H]"
            raise ValueError(f"{name} must have shape {form}, got {x.shape}; add the missing axes")
    query, key, value = arrays.values()
    if key.shape[-3:] != query.shape[-3:]:
        raise ValueError(
            f"key must have the query's [T, K, H] = {query.shape[-3:]}, got shape {key.shape}; "
            "repeat the heads of the one that has fewer, and pass earlier steps as initial_state"
        )
    (steps, key_heads), heads = query.shape[-3:-1], value.shape[-2]
    if value.shape[-3] != steps or (heads % key_heads if key_heads != 0 else heads) != 0:
        raise ValueError(
            f"value must have shape [..., T, N, V] with T = {steps} and N a multiple of the key's "
            f"{key_heads} heads, got {value.shape}; put time before heads"
        )
    try:
        batch = jnp.broadcast_shapes(*(x.shape[:-3] for x in arrays.values()))
    except ValueError:
        raise ValueError(
            "the batch axes of query, key and value must broadcast, got shapes "
            f"{query.shape}, {key.shape} and {value.shape}; give each axis one size or 1"
        ) from None
    return query, key, value, batch


def _read_log_decay(given: Any, shape: tuple[int, ...], lengths: Any) -> Array:
    log_decay = as_real(given, "log_decay")
    by_row = log_decay.ndim == len(shape)
    if not broadcasts_to(log_decay.shape, shape if by_row else shape[:-1]):
        raise ValueError(
            f"log_decay must broadcast to [..., T, N] = {shape[:-1]}, or have all the axes of "
            f"[..., T, N, H] = {shape}, got shape {log_decay.shape}; give each axis that size or 1"
        )
    if is_concrete(lengths) and isinstance(known := as_exact(given, "log_decay"), np.ndarray):
        with np.errstate(invalid="ignore"):  # Padding may hold NaN.
            grows = (known > 0).any(-1) if by_row else known > 0
        if lengths is not None and grows.any():
            grows = grows & (np.arange(shape[-3]) < lengths[..., None])[..., None]
        if grows.any():
            raise ValueError(
                "log_decay must be at most 0, got a positive value; pass the logarithm of the "
                "factor, such as jax.nn.log_sigmoid(gate)"
            )
    return log_decay


def _read_state(state: Any, shape: tuple[int, ...]) -> Array:
    state = as_floating(state, "initial_state")
    if state.shape[-3:] != shape[-3:] or not broadcasts_to(state.shape, shape):
        raise ValueError(
            f"initial_state must have shape [..., N, H, V] = {shape}, got {state.shape}; "
            "pass the state of an earlier call, or swap the last axes of one that is [..., V, H]"
        )
    return state


def _read_segments(segment_ids: Any, shape: tuple[int, ...]) -> Any:
    ids = as_integers(segment_ids, "segment_ids")
    if ids.shape[-1:] != shape[-1:] or not broadcasts_to(ids.shape, shape):
        raise ValueError(
            f"segment_ids must have shape [..., T] = {shape}, got {ids.shape}; give each step an id"
        )
    # Renumber them, since distinct 64-bit ids may collide when narrowed.
    if isinstance(ids, np.ndarray):
        return np.cumsum(np.diff(ids, prepend=ids[..., :1]) != 0, -1, np.int32)
    return ids


@compiled
def _linear_attention(
    heads: tuple[Array, Array, Array],
    log_decay: Array | None,
    beta: Array | None,
    state: Array | None,
    lengths: Array | None,
    segment_ids: Array | None,
    traced_scale: Array | None,
    *,
    scale: float,
    implementation: Implementation | None,
) -> LinearAttentionResult:
    query, _, value = heads
    batch = jnp.broadcast_shapes(*(x.shape[:-3] for x in heads))
    steps = value.shape[-3]
    dtype = jnp.result_type(*([x.dtype for x in heads if x.itemsize > 1] or [query.dtype]))
    typed = [x for x in (log_decay, beta, state) if x is not None and not x.weak_type]
    state_dtype = accumulation_dtype(dtype, *(x.dtype for x in typed))

    def batched(x: Array, *axes: int) -> Array:
        return x if x.shape == (*batch, *axes) else jnp.broadcast_to(x, (*batch, *axes))

    operands = {
        name: batched(x, *x.shape[-3:])
        for name, x in zip(("query", "key", "value"), heads, strict=True)
    }
    if log_decay is not None:
        log_decay = log_decay if log_decay.ndim == len(batch) + 3 else log_decay[..., None]
        if not jnp.issubdtype(log_decay.dtype, jnp.floating) or log_decay.weak_type:
            log_decay = log_decay.astype(state_dtype)
        operands["log_decay"] = batched(log_decay, *value.shape[-3:-1], log_decay.shape[-1])
    if beta is not None:
        operands["beta"] = batched(beta.astype(state_dtype), *value.shape[-3:-1])
    if state is not None:
        operands["state"] = batched(state.astype(state_dtype), *state.shape[-3:])
    if lengths is not None:
        operands["lengths"] = lengths = batched(clamp_positions(lengths, 0, steps))
    if segment_ids is not None:
        operands["resets"] = batched(_resets(segment_ids, lengths), steps)
    output, state = dispatch.run(
        _OP,
        "linear_attention",
        operands,
        implementation,
        scale=scale,
        dtype=dtype if traced_scale is None else state_dtype,
        state_dtype=state_dtype,
    )
    if traced_scale is not None:
        output = (output * traced_scale.astype(state_dtype)).astype(dtype)
    return LinearAttentionResult(output, state)


def _resets(segment_ids: Array, lengths: Array | None) -> Array:
    def find(ids: Array, *lengths: Array) -> list[Array]:
        steps = jnp.arange(ids.shape[-1], dtype=jnp.int32)
        resets = (ids != jnp.roll(ids, 1, -1)) & (steps > 0)
        return [resets & (steps < lengths[0][..., None]) if lengths else resets]

    arrays = [segment_ids] if lengths is None else [segment_ids, lengths]
    rank = segment_ids.ndim - 1 if lengths is None else lengths.ndim
    batch = tuple(f"batch{axis}" for axis in range(rank))
    labels = (*batch, None)[-segment_ids.ndim :], batch
    visible = tuple(map(sharding.visible_labels, labels, (x.shape for x in arrays)))
    signature = sharding.Signature(visible, ((*batch, None),))
    return sharding.with_inferred_shardings(find, signature, arrays)[0]
