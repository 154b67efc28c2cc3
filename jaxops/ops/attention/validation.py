"""Checks attention's arguments, and sorts them into arrays and static options."""

import inspect
import itertools
import math
import traceback
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops.core import arguments
from jaxops.ops.attention.key_range import FARTHEST, Limits, Sizes, Window


class Arrays(NamedTuple):
    """A call's traced arguments, checked but not yet of full rank."""

    query: Array
    key: Array
    value: Array
    limits: Limits
    bias: Array | None
    mask: Array | None
    sinks: Array | None
    scale: Array | None  # A scale that was given as an array.
    dropout_key: Array | None
    key_scale: Array | None
    value_scale: Array | None


class Options(NamedTuple):
    """A call's static arguments."""

    sizes: Sizes
    scale: float
    soft_cap: float | None
    dropout_rate: float
    heads_first: bool
    window: Window
    offset: int | None  # The queries' offset, where it is known without reading an array.
    shared_dropout: bool = False  # One dropout mask for all sequences and heads, as in Flax.


def read_stored(x: Any, name: str, scale: Any, scale_name: str) -> Array:
    """Reads keys or values, which with a scale may be int8."""
    x = arguments.as_array(x, name)
    if x.dtype == jnp.int8 and scale is None:
        raise TypeError(f"{name} is int8, which needs {scale_name}; pass the scale from quantize")
    return x if x.dtype == jnp.int8 else arguments.as_floating(x, name)


def read_vector_scale(scale: Any, name: str, shape: tuple[int, ...], form: str) -> Array | None:
    """Reads what multiplies each stored key or value."""
    return None if scale is None else _fit(arguments.as_real(scale, name), shape, name, form)


def read_sizes(query: Array, key: Array, value: Array, heads_first: bool) -> Sizes:
    """Checks that query, key and value fit together."""
    heads_first = arguments.static_flag(heads_first, "heads_first")
    for name, x, time, head, size in (
        ("query", query, "T", "N", "H"),
        ("key", key, "S", "K", "H"),
        ("value", value, "S", "K", "Hv"),
    ):
        if x.ndim < 3:
            form = f"{head}, {time}, {size}" if heads_first else f"{time}, {head}, {size}"
            raise ValueError(
                f"{name} must have shape [..., {form}], got {x.shape}; "
                "for a single head, add an axis of size 1"
            )
    time_axis, head_axis = (-2, -3) if heads_first else (-3, -2)
    if key.shape[-3:-1] != value.shape[-3:-1]:
        raise ValueError(
            f"key and value must have the same length and number of heads, got shapes {key.shape} "
            f"and {value.shape}; only their last axes may differ"
        )
    if query.shape[-1] != key.shape[-1]:
        raise ValueError(
            f"query and key must have the same head size, got {query.shape[-1]} and "
            f"{key.shape[-1]}; project them to one size"
        )
    heads, key_heads = query.shape[head_axis], key.shape[head_axis]
    if heads % key_heads if key_heads else heads:
        raise ValueError(
            f"query has {heads} heads, which is not a multiple of key's {key_heads} heads; give "
            f"each key head an equal group, and check the layout: heads_first={heads_first}"
        )
    batches = [x.shape[:-3] for x in (query, key, value)]
    try:
        batch = jnp.broadcast_shapes(*batches)
    except ValueError:
        raise ValueError(
            f"the batch axes of query, key and value must broadcast, got {batches}; "
            "give each axis one size or 1"
        ) from None
    return Sizes(batch, query.shape[time_axis], key.shape[time_axis], heads)


def read_arguments(
    query: Array,
    key: Array,
    value: Array,
    sizes: Sizes,
    bias: Any = None,
    mask: Any = None,
    *,
    scale: Any = None,
    is_causal: bool = False,
    query_seq_lengths: Any = None,
    key_value_seq_lengths: Any = None,
    local_window_size: Any = None,
    query_offset: Any = None,
    key_start: Any = None,
    key_end: Any = None,
    segment_ids: Any = None,
    logits_soft_cap: Any = None,
    sinks: Any = None,
    dropout_rate: Any = 0.0,
    dropout_key: Any = None,
    heads_first: bool = False,
    key_scale: Any = None,
    value_scale: Any = None,
) -> tuple[Arrays, Options]:
    """Checks every option of `dot_product_attention` against `sizes`."""
    heads_first = arguments.static_flag(heads_first, "heads_first")
    window = read_window(local_window_size, is_causal)
    offset = _static_offset(query_offset, window, sizes)
    limits = Limits(
        *_window_edges(query_offset, window, sizes),
        _read_per_row(query_seq_lengths, "query_seq_lengths", sizes, low=0, high=sizes.all_queries),
        _read_per_row(
            key_value_seq_lengths, "key_value_seq_lengths", sizes, low=0, high=sizes.keys
        ),
        _read_per_query(key_start, "key_start", sizes),
        _read_per_query(key_end, "key_end", sizes),
        _read_segment_ids(segment_ids, sizes),
    )
    static_scale, traced_scale = read_scale(scale, query.shape[-1])
    rate, dropout_key = arguments.read_dropout(dropout_rate, dropout_key)
    vectors, form = (*sizes.batch, *key.shape[-3:-1]), "the key's shape without its last axis"
    arrays = Arrays(
        query,
        key,
        value,
        limits,
        read_bias(bias, sizes),
        read_mask(mask, sizes),
        read_sinks(sinks, sizes.heads),
        traced_scale,
        dropout_key,
        read_vector_scale(key_scale, "key_scale", vectors, form),
        read_vector_scale(value_scale, "value_scale", vectors, form),
    )
    cap = read_soft_cap(logits_soft_cap, query.dtype, key.dtype, value.dtype)
    return arrays, Options(sizes, static_scale, cap, rate, heads_first, window, offset)


def read_window(size: Any, is_causal: bool) -> Window:
    """Reads how far a query sees on each side."""
    sides = tuple(size) if isinstance(size, Sequence) or np.ndim(size) else (size, size)
    read = [n if n is None else arguments.static_int(n, "local_window_size") for n in sides]
    if len(read) != 2 or any(n is not None and n < 0 for n in read):
        raise ValueError(
            f"local_window_size must be a count or a pair (before, after), none negative, got "
            f"{size!r}; (n, 0) sees the query's own key and the n before it"
        )
    before, after = read
    return before, 0 if arguments.static_flag(is_causal, "is_causal") else after


def read_offset(offset: Any, sizes: Sizes) -> Any:
    """Reads the key position of each sequence's first query, at its full width."""
    offset = arguments.as_integers(0 if offset is None else offset, "query_offset")
    return _fit(offset, sizes.batch, "query_offset", "the batch shape")


def _window_edges(offset: Any, window: Window, sizes: Sizes) -> tuple[Any, Any]:
    """Returns the first query's window. A huge offset and a huge window size may cancel."""
    offset, (before, after) = read_offset(offset, sizes), window
    return (
        None if before is None else arguments.shift_positions(offset, -before, FARTHEST),
        None if after is None else arguments.shift_positions(offset, after + 1, FARTHEST),
    )


def _static_offset(offset: Any, window: Window, sizes: Sizes) -> int | None:
    queries, keys = sizes.all_queries, sizes.keys
    if offset is not None:
        # Only the two offsets that follow from the shapes are static. If every concrete offset were
        # static, an eager decoding loop would recompile at each step.
        usual = (0, keys - queries)
        return offset if isinstance(offset, int) and offset in usual and queries != 1 else None
    if window != (None, None) and queries != keys:
        raise ValueError(
            f"is_causal or local_window_size with {queries} queries and {keys} keys needs "
            "query_offset, the key position of the first query: pass query_offset=0 to align the "
            f"starts (as jax.nn does), or query_offset={keys - queries} (S - T) to align the ends, "
            "as in decoding"
        )
    return 0


def _fit(x: Any, target: tuple[int, ...], name: str, form: str) -> Any:
    """Checks that `x` broadcasts to `target`. Drops extra leading axes of size 1, like jax.nn."""
    extra = x.ndim - len(target)
    if extra > 0 and math.prod(x.shape[:extra]) == 1:
        x = x.reshape(x.shape[extra:])
    arguments.check_broadcasts_to(x.shape, target, name, form)
    return x


def _read_per_row(x: Any, name: str, sizes: Sizes, **bounds: int) -> Any:
    if x is None:
        return None
    return _fit(arguments.as_positions(x, name, **bounds), sizes.batch, name, "the batch shape")


def _read_per_query(x: Any, name: str, sizes: Sizes) -> Any:
    if x is None:
        return None
    x, target = arguments.as_positions(x, name), (*sizes.batch, sizes.queries)
    # At a lower rank, [B] and [T] could not be told apart.
    if x.ndim not in (0, len(target)):
        raise ValueError(
            f"{name} must be a scalar or have the full rank of [..., T] = {target}, got shape "
            f"{x.shape}; use {name}[:, None] for one value a sequence, {name}[None] for one a query"
        )
    return _fit(x, target, name, "[..., T]")


def _read_segment_ids(ids: Any, sizes: Sizes) -> Array | None:
    if ids is None:
        return None
    if isinstance(ids, np.ndarray) and ids.dtype.kind in "iu" and ids.dtype.itemsize == 8:
        # JAX may narrow them, which could make two ids equal.
        ids = np.unique(ids, return_inverse=True)[1].reshape(ids.shape)
    ids = arguments.as_array(ids, "segment_ids")
    if jnp.issubdtype(ids.dtype, jnp.inexact):
        raise TypeError(f"segment_ids must be integers, got {ids.dtype}; use astype(jnp.int32)")
    if sizes.all_queries != sizes.keys or ids.shape[-1:] != (sizes.queries,):
        raise ValueError(
            f"segment_ids needs shape [..., T] and as many queries as keys, got {ids.shape} with "
            f"T = {sizes.all_queries} and S = {sizes.keys}; otherwise use key_start and key_end"
        )
    return _fit(ids, (*sizes.batch, sizes.queries), "segment_ids", "[..., T]")


def _logits_shape(sizes: Sizes) -> tuple[int, ...]:
    return (*sizes.batch, sizes.heads, sizes.queries, sizes.keys)


def _per_sequence_index(shape: tuple[int, ...], sizes: Sizes) -> str | None:
    """Returns the index that gives `[B, S]` or `[B, T, S]` its other axes, if `shape` is one."""
    rank = len(sizes.batch)
    if shape[:rank] != sizes.batch or math.prod(sizes.batch) == 1:
        return None
    if shape[rank:] == (sizes.keys,):
        return ":, " * rank + "None, None, :"
    return ":, " * rank + "None" if shape[rank:] == (sizes.queries, sizes.keys) else None


def _fit_logits(x: Array, name: str, sizes: Sizes) -> Array:
    target, index = _logits_shape(sizes), _per_sequence_index(x.shape, sizes)
    if index is not None and not arguments.broadcasts_to(x.shape, target):
        raise ValueError(
            f"{name} must broadcast to [..., N, T, S] = {target}, got shape {x.shape}; "
            f"if it has one row for each sequence, pass {name}[{index}]"
        )
    return _fit(x, target, name, "[..., N, T, S]")


def read_bias(bias: Any, sizes: Sizes) -> Array | None:
    """Reads what is added to the logits."""
    if bias is None:
        return None
    bias = arguments.as_array(bias, "bias")
    if jnp.issubdtype(bias.dtype, jnp.integer):
        bias = bias.astype(float)
    if not jnp.issubdtype(bias.dtype, jnp.floating):
        raise TypeError(f"bias must hold real numbers, got {bias.dtype}; pass booleans as mask")
    return _fit_logits(bias, "bias", sizes)


def read_mask(mask: Any, sizes: Sizes) -> Array | None:
    """Reads which keys are seen."""
    if mask is None:
        return None
    mask = arguments.as_array(mask, "mask")
    if mask.dtype != bool:
        raise TypeError(
            f"mask must be boolean, true where a key is seen, got {mask.dtype}; pass mask != 0, "
            "or pass numbers to add to the logits as bias"
        )
    fitted = _fit_logits(mask, "mask", sizes)
    if (index := _per_sequence_index(mask.shape, sizes)) is not None:
        shared = ", ".join(["None"] * (len(_logits_shape(sizes)) - mask.ndim))
        warnings.warn(
            f"mask of shape {mask.shape} is ambiguous, and is read as shared by all sequences; "
            f"pass mask[{index}] if it has one row for each sequence, or else mask[{shared}]",
            stacklevel=_callers_level(),
        )
    return fitted


def _callers_level() -> int:
    """Returns the `stacklevel` of the user's line, which each op reaches at its own depth."""
    frames = traceback.walk_stack(inspect.currentframe())
    modules = (frame.f_globals.get("__name__", "") for frame, _ in frames)
    return len([*itertools.takewhile(lambda name: name.startswith("jaxops."), modules)])


def read_sinks(sinks: Any, heads: int) -> Array | None:
    """Reads each head's extra logit."""
    if sinks is None:
        return None
    sinks = arguments.as_real(sinks, "sinks")
    if sinks.shape != (heads,):
        raise ValueError(
            f"sinks must have shape [N] = ({heads},), got {sinks.shape}; "
            "give one logit for each query head"
        )
    return sinks


def read_scale(scale: Any, head_size: int) -> tuple[float, Array | None]:
    """Returns the static factor of the logits' scale, and optionally a traced one."""
    if scale is None:
        if not jax.export.is_symbolic_dim(head_size):
            return 1 / math.sqrt(max(head_size, 1)), None
        scale = jnp.asarray(head_size) ** -0.5
    # If a concrete array were static too, each new value would recompile.
    if not isinstance(scale, jax.Array | np.ndarray):
        return arguments.static_float(scale, "scale"), None
    if scale.ndim:
        error = TypeError if arguments.is_concrete(scale) else ValueError
        raise error(f"scale must be one real number, got shape {scale.shape}; scale the query")
    return 1.0, arguments.as_real(scale, "scale")


def read_soft_cap(cap: Any, *dtypes: Any) -> float | None:
    """Reads the cap on logits that are computed from arrays of these dtypes."""
    if cap is None:
        return None
    cap = arguments.static_float(cap, "logits_soft_cap")
    if not cap > 0:
        raise ValueError(f"logits_soft_cap must be positive, got {cap}; pass None for no cap")
    # Dividing by a cap outside these bounds would overflow or underflow. A larger cap changes no
    # logit that still has a fractional part, and a smaller one makes every logit effectively 0.
    bound = math.sqrt(jnp.finfo(arguments.accumulation_dtype(*dtypes)).max)
    return None if cap > bound else max(cap, 1 / bound)
