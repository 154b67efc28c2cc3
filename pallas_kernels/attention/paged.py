"""Paged attention: the calls that its kernel takes, and how their rows are dealt to blocks."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_kernels.attention import paged_kernel, splits
from pallas_kernels.attention.engine import launch_blocks
from pallas_kernels.attention.forward_kernel import tile_type
from pallas_kernels.attention.gathering import Gathering
from pallas_kernels.attention.softmax import Scoring
from pallas_kernels.attention.tiles import MAX_HEAD_SIZE, Tiles, head_multiple, paged_tiles
from pallas_kernels.gpus import Capability, limits

_FLOAT8, _FIRST_WITH_FLOAT8 = (jnp.float8_e4m3fn, jnp.float8_e5m2), (8, 9)
_FEW_PAIRS = 2**20


class Call(NamedTuple):
    """A call as jaxops names it. The query is `[B, T, N, H]`, or packed with `query_starts`."""

    query: Array
    key_pages: Array
    value_pages: Array
    page_table: Array
    key_start: Array
    key_end: Array
    scale: float
    reach: int
    capability: Capability
    interpret: bool
    multiprocessors: int | None = None
    query_starts: Array | None = None
    sinks: Array | None = None
    key_scale: Array | None = None
    value_scale: Array | None = None
    traced_scale: Array | None = None
    soft_cap: float | None = None

    @property
    def families(self) -> tuple[str, ...]:
        narrow = 1 in (self.key_pages.dtype.itemsize, self.value_pages.dtype.itemsize)
        return ("8-bit paged attention" if narrow else "paged attention",)


def unsupported_reason(call: Call) -> str | None:
    """Returns why the kernel cannot take a call, or None."""
    query, pools = call.query, (call.key_pages, call.value_pages)
    if any(0 in x.shape for x in (query, *pools, call.page_table)):
        return "an axis is empty"
    if query.dtype not in (jnp.float16, jnp.bfloat16):
        return f"the kernel takes float16 and bfloat16, and the query is {query.dtype}"
    for pool in pools:
        if pool.dtype not in (query.dtype, jnp.int8, *_FLOAT8):
            return (
                f"the pages must be {query.dtype} as the query is, int8 or float8, not {pool.dtype}"
            )
        if pool.dtype in _FLOAT8 and call.capability < _FIRST_WITH_FLOAT8:
            return "float8 needs compute capability 8.9"
        if (size := pool.shape[-1]) > MAX_HEAD_SIZE or size % head_multiple(wgmma=False):
            return f"the kernel takes head sizes in steps of 16 up to {MAX_HEAD_SIZE}, not {size}"
    if max(math.prod(x.shape[:-1]) for x in (query, *pools)) > np.iinfo(np.int32).max:
        return "the kernel numbers vectors in 32 bits"
    return "its tiles do not fit this GPU's shared memory" if _tiles(call) is None else None


def _tiles(call: Call) -> Tiles | None:
    pools = [(x.shape[-1], x.dtype.itemsize) for x in (call.key_pages, call.value_pages)]
    return paged_tiles(call.capability, *pools)


def forward(call: Call) -> tuple[Array, Array]:
    """Returns the output and the log-sum-exp."""
    query, keys, values, tiles = call.query, call.key_pages, call.value_pages, _tiles(call)
    assert tiles is not None
    rows, (pool, page, key_heads, _) = query.shape[:-1], keys.shape
    group, scales = rows[-1] // key_heads, (call.key_scale, call.value_scale)
    runs = _runs(call, group, tiles.rows)
    count = splits.count_splits(
        len(runs) * key_heads,
        call.reach // tiles.columns,
        call.multiprocessors or limits(call.capability).multiprocessors,
    )
    operands = paged_kernel.Operands(
        query.reshape(-1, query.shape[-1]),
        keys.reshape(-1, keys.shape[-1]),
        values.reshape(-1, values.shape[-1]),
        call.page_table,
        call.key_start.ravel(),
        call.key_end.ravel(),
        runs,
        *(x if x is None else x.ravel() for x in (*scales, call.traced_scale)),
    )
    geometry = paged_kernel.Geometry(
        pool,
        page,
        key_heads,
        group,
        tuple(() if x is None else _broadcast_strides(x.shape) for x in scales),
        Scoring(call.scale, call.soft_cap, adjusted=call.traced_scale is not None),
        tiles,
    )
    shape = (count, math.prod(rows))
    parts = launch_blocks(
        Gathering,
        functools.partial(paged_kernel.describe, geometry=geometry),
        operands,
        name="paged_attention",
        out_type=[
            jax.ShapeDtypeStruct(x, jnp.float32) for x in ((*shape, values.shape[-1]), shape, shape)
        ],
        grid=(len(runs), key_heads, count),
        tiles=tiles,
        resident=[tile_type(tiles.rows, query)],
        streamed=[tile_type(tiles.columns, keys), tile_type(tiles.columns, values)],
        capability=call.capability,
        interpret=call.interpret,
    )
    totals, peaks, masses = (x.reshape(count, *rows, *x.shape[2:]) for x in parts)
    out, lse = splits.join(totals, peaks, masses, call.sinks)
    return out.astype(query.dtype), lse


def _runs(call: Call, group: int, length: int) -> Any:
    """Cuts each sequence's rows into runs of at most `length`, as `paged_kernel.Operands` has them.

    The last come first, since they see the most keys. Any that are left over are empty.
    """
    batch, tokens = len(call.page_table), call.key_start.size
    xp: Any = np if call.query_starts is None else jnp
    if call.query_starts is None:
        starts = xp.arange(batch + 1) * (tokens // batch)
        count = batch * -(-starts[1] * group // length)
    else:  # The padding at either end counts as a sequence, so that its results are written too.
        starts = jnp.pad(call.query_starts, 1, constant_values=(0, tokens))
        count = tokens * group // length + min(batch + 2, tokens)
    first, stop = starts[:-1] * group, starts[1:] * group
    own = (stop - first + length - 1) // length
    ends, number = xp.cumsum(own), xp.arange(count)[::-1]
    if call.query_starts is None:
        owner = number // own[0]
    else:  # Comparing all pairs takes one launch, but its work grows with their square.
        method = "compare_all" if count * len(own) <= _FEW_PAIRS else "scan_unrolled"
        owner = jnp.searchsorted(ends[:-1], number, "right", method=method)
    first, stop = first[owner] + (number - (ends - own)[owner]) * length, stop[owner]
    sequence = (owner - (call.query_starts is not None)).clip(0, batch - 1)
    fields = (sequence, first, xp.minimum(first + length, stop))
    return xp.stack([xp.where(first < stop, x, 0) for x in fields], 1).astype(np.int32)


def _broadcast_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[i + 1 :]) * (n > 1) for i, n in enumerate(shape))
