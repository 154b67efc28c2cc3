"""Attention over a paged KV cache."""

from typing import Any, Literal, NamedTuple, TypedDict, Unpack, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxops.core import arguments
from jaxops.core.backends import Implementation, Passes
from jaxops.core.dispatch import run
from jaxops.core.foreign import accepts_foreign
from jaxops.core.op import Layout, Op
from jaxops.core.tracing import compiled
from jaxops.ops.attention import validation
from jaxops.ops.attention.canonical import AttentionResult
from jaxops.ops.attention.key_range import FARTHEST, Window
from jaxops.ops.attention.page_table import Paging, key_ranges, read_paging
from jaxops.reference.attention import paged as reference
from jaxops.xla.attention import paged as xla


class _Options(TypedDict, total=False):
    query_starts: ArrayLike | None
    is_causal: bool
    scale: ArrayLike | None
    local_window_size: int | tuple[int | None, int | None] | None
    logits_soft_cap: float | None
    sinks: ArrayLike | None
    key_scale: ArrayLike | None
    value_scale: ArrayLike | None
    implementation: Implementation | None


class _Arrays(NamedTuple):
    """The operands other than the page table and each query's range of keys."""

    query: Array
    key_pages: Array
    value_pages: Array
    key_scale: Array | None  # [P, page, K], any axis 1
    value_scale: Array | None
    sinks: Array | None
    traced_scale: Array | None  # [1]


def _layout(query: Array) -> Layout:
    rows, sequences = ((None,), None) if query.ndim == 3 else (("batch", None), "batch")
    vectors = (*rows, "head", None)
    operands = {
        "query": vectors,
        **dict.fromkeys(("key_pages", "value_pages"), (None, None, "head", None)),
        **dict.fromkeys(("key_scale", "value_scale"), (None, None, "head")),
        **dict.fromkeys(("key_start", "key_end"), rows),
        **dict.fromkeys(("query_starts", "traced_scale"), (None,)),
        "page_table": (sequences, None),
        "sinks": ("head",),
    }
    return operands, (vectors, vectors[:-1])


def _pallas() -> Passes[Any]:
    from pallas_kernels.attention import paged as kernels

    return Passes(kernels.Call, kernels.forward, unsupported_reason=kernels.unsupported_reason)


def _llvm() -> Passes[Any]:
    from jaxops.llvm.attention import paged

    return paged.PASSES


_OP = Op(
    reference.paged_attention,
    _layout,
    {"pallas": _pallas, "llvm": _llvm, "xla": xla.PASSES},
    hints=frozenset({"reach"}),
    loops_over_batch=True,
)


@overload
def paged_attention(
    query: ArrayLike,
    key_pages: ArrayLike,
    value_pages: ArrayLike,
    page_table: ArrayLike,
    key_lengths: ArrayLike,
    *,
    return_residual: Literal[True],
    **options: Unpack[_Options],
) -> AttentionResult: ...


@overload
def paged_attention(
    query: ArrayLike,
    key_pages: ArrayLike,
    value_pages: ArrayLike,
    page_table: ArrayLike,
    key_lengths: ArrayLike,
    *,
    return_residual: Literal[False] = False,
    **options: Unpack[_Options],
) -> Array: ...


@accepts_foreign
def paged_attention(
    query: ArrayLike,
    key_pages: ArrayLike,
    value_pages: ArrayLike,
    page_table: ArrayLike,
    key_lengths: ArrayLike,
    *,
    query_starts: ArrayLike | None = None,
    is_causal: bool = True,
    scale: ArrayLike | None = None,
    local_window_size: int | tuple[int | None, int | None] | None = None,
    logits_soft_cap: float | None = None,
    sinks: ArrayLike | None = None,
    key_scale: ArrayLike | None = None,
    value_scale: ArrayLike | None = None,
    return_residual: bool = False,
    implementation: Implementation | None = None,
) -> Array | AttentionResult:
    """Computes attention over a paged KV cache, reading the pages in place.

    The queries are the last positions of each sequence, and their keys must already be in the pool.
    Sequences may share pages. Entries that no query attends to may hold any value: other pages, the
    rest of a last page, and table entries past the length or before the window.

    A concrete length beyond the table raises an error, as does a concrete out-of-range table entry
    that a query would attend to. If the value is traced, those keys are masked instead, and query
    positions are unchanged. Derivatives use the reference implementation, which gathers every page
    in the table, so train with `dot_product_attention`.

    Args:
        query: `[B, T, N, H]`; or with `query_starts`, `[tokens, N, H]`.
        key_pages: `[P, page, K, H]`, with N a multiple of K.
        value_pages: `[P, page, K, Hv]`.
        page_table: `[B, max pages]`. Key s of sequence b is row `s % page` of the page
            `page_table[b, s // page]`.
        key_lengths: `[B]`, each sequence's number of keys, including those of the current queries.
        query_starts: `[B + 1]`. Sequence b has the rows from `query_starts[b]` up to
            `query_starts[b + 1]`, which may be none. All other rows are padding, and output 0.
        is_causal: whether to mask keys after the query's own position.
        scale: as in `dot_product_attention`.
        local_window_size: as in `dot_product_attention`.
        logits_soft_cap: as in `dot_product_attention`.
        sinks: as in `dot_product_attention`.
        key_scale: dequantization scales for `key_pages`, which may then be int8. It broadcasts to
            `[P, page, K]`, and multiplies the stored key.
        value_scale: dequantization scales for `value_pages`, like `key_scale`.
        return_residual: also return the log-sum-exp of each query's logits and sink.
        implementation: the back end to use; by default the fastest that supports the call.

    Returns:
        The output, with the query's dtype and shape, except that the last axis is Hv. With
        `return_residual`, an `AttentionResult`.

    Example:
        Three keys with equal logits, in the pages 2 and 0:

        >>> values = jnp.array([[60, jnp.nan], [0, 0], [10, 20]]).reshape(3, 2, 1, 1)
        >>> query, keys = jnp.zeros((1, 1, 1, 1)), jnp.zeros((3, 2, 1, 1))
        >>> jaxops.paged_attention(query, keys, values, [[2, 0]], [3]).item()
        30.0
    """
    q = arguments.as_floating(query, "query")
    k = validation.read_stored(key_pages, "key_pages", key_scale, "key_scale")
    v = validation.read_stored(value_pages, "value_pages", value_scale, "value_scale")
    _check_shapes(q, k, v, packed=query_starts is not None)
    before, after = (
        n if n is None else min(n, FARTHEST)
        for n in validation.read_window(local_window_size, is_causal)
    )
    paging = read_paging(page_table, key_lengths, query_starts, q.shape[:-2], k.shape[:2], before)
    static_scale, traced_scale = validation.read_scale(scale, q.shape[-1])
    arrays = _Arrays(
        q,
        k,
        v,
        validation.read_vector_scale(key_scale, "key_scale", k.shape[:3], "[P, page, K]"),
        validation.read_vector_scale(value_scale, "value_scale", k.shape[:3], "[P, page, K]"),
        validation.read_sinks(sinks, q.shape[-2]),
        traced_scale,
    )
    result = _paged_attention(
        arrays,
        paging,
        scale=static_scale,
        window=(before, after),
        soft_cap=validation.read_soft_cap(logits_soft_cap, q.dtype, k.dtype, v.dtype),
        implementation=implementation,
    )
    return result if arguments.static_flag(return_residual, "return_residual") else result.output


def _check_shapes(query: Array, keys: Array, values: Array, packed: bool) -> None:
    if query.ndim != 4 - packed:
        raise ValueError(
            "query must have shape [B, T, N, H], or [tokens, N, H] with query_starts, got "
            f"{query.shape} {'with' if packed else 'without'} it; to decode, keep a T of 1"
        )
    if keys.ndim != 4 or keys.shape[-1] != query.shape[-1]:
        raise ValueError(
            f"key_pages must have shape [P, page, K, H] with the query's H = {query.shape[-1]}, "
            f"got {keys.shape}; pass one layer's pool, with a page's rows before its heads"
        )
    if values.shape[:-1] != keys.shape[:-1]:
        raise ValueError(
            f"value_pages must have the shape of key_pages, {keys.shape}, got {values.shape}; "
            "only their last axes may differ"
        )
    heads, key_heads = query.shape[-2], keys.shape[-2]
    if heads % key_heads if key_heads else heads:
        raise ValueError(
            f"query has {heads} heads, which is not a multiple of the {key_heads} of key_pages; "
            "give each key head an equal group, and check the layout: [P, page, K, H]"
        )


@compiled
def _paged_attention(
    arrays: _Arrays,
    paging: Paging,
    *,
    scale: float,
    window: Window,
    soft_cap: float | None,
    implementation: Implementation | None,
) -> AttentionResult:
    dtype = arguments.accumulation_dtype(*(x.dtype for x in arrays[:3]))

    def widened(x: Array | None, rank: int) -> Array | None:
        return None if x is None else jnp.expand_dims(x.astype(dtype), range(rank - x.ndim))

    arrays = _Arrays(*arrays[:3], *map(widened, arrays[3:], (3, 3, 1, 1)))
    pool, page = arrays.key_pages.shape[:2]
    table = arguments.clamp_positions(paging.table, -1, np.iinfo(np.int32).max)
    table = table[:, :0] if pool == 0 else table  # An empty pool has no valid entry.
    room = table.shape[1] * page
    starts, start, end = key_ranges(paging, arrays.query.shape[:-2], room, window)
    before, after = window
    reach = None
    if not jax.export.is_symbolic_dim(room):
        reach = room if before is None or after is None else min(before + after + 1, room)
    tables = {"page_table": table, "query_starts": starts, "key_start": start, "key_end": end}
    results = run(
        _OP,
        "paged_attention",
        arrays._asdict() | tables,
        implementation,
        scale=scale,
        soft_cap=soft_cap,
        reach=reach,
    )
    return AttentionResult(*results)
