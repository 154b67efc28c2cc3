"""Paged attention as ordinary attention on views, which gather one chunk of keys at a time.

Each sequence's queries are cut into tiles of a length that suits their number. A loop visits the
tiles that exist, and each of them the keys in its range.
"""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxops.core.arguments import accumulation_dtype
from jaxops.core.backends import Passes
from jaxops.numerics.packing import tiles_of
from jaxops.xla import tuning
from jaxops.xla.attention import online, plan, views
from jaxops.xla.attention.problem import Problem

_Results = tuple[Array, Array]


class Call(NamedTuple):
    """The reference's operands and options, and their target.

    Attributes:
        reach: the most keys that a query sees.
    """

    query: Array
    key_pages: Array
    value_pages: Array
    page_table: Array
    key_start: Array
    key_end: Array
    scale: float
    on_cpu: bool
    partitioned: bool
    reach: int
    query_starts: Array | None = None
    sinks: Array | None = None
    key_scale: Array | None = None
    value_scale: Array | None = None
    traced_scale: Array | None = None
    soft_cap: float | None = None


def unsupported_reason(call: Call) -> str | None:
    """Returns why the call cannot be tiled, or None."""
    arrays = (call.query, call.key_pages, call.value_pages, call.page_table)
    return "an axis is empty" if any(0 in x.shape for x in arrays) else None


def forward(call: Call) -> _Results:
    """Returns the output and the log-sum-exp."""
    if call.query_starts is not None:
        longest = dict(tuning.PAGED_TILES)
        return _packed(call, call.query_starts, longest)
    if not call.on_cpu or call.partitioned:
        return _attend(call, call.query, call.page_table, call.key_start, call.key_end)
    # One sequence at a time, so that none waits for a longer one.
    batch, length = call.query.shape[:2]
    packed = call._replace(
        query=lax.collapse(call.query, 0, 2),
        key_start=call.key_start.ravel(),
        key_end=call.key_end.ravel(),
    )
    starts = jnp.arange(batch + 1, dtype=jnp.int32) * length
    out, lse = (
        x.reshape(batch, length, *x.shape[1:]) for x in _packed(packed, starts, {length: math.inf})
    )
    return out, lse


def _packed(call: Call, starts: Array, longest: dict[int, float]) -> _Results:
    """Attends for a packed batch. `longest` maps a tile length to the most queries it handles."""
    tokens, heads, _ = call.query.shape
    dtype = accumulation_dtype(call.query.dtype, call.key_pages.dtype, call.value_pages.dtype)
    nothing = -jnp.inf if call.sinks is None else call.sinks
    results = (
        jnp.zeros((tokens, heads, call.value_pages.shape[-1]), call.query.dtype),
        jnp.broadcast_to(jnp.asarray(nothing, dtype), (tokens, heads)),
    )
    counts, served = jnp.diff(starts), 0.0
    for length, most in longest.items():
        if served < tokens:
            own = jnp.where((served < counts) & (counts <= most), counts, 0)
            results = _over_tiles(call, starts, own, min(length, tokens), results)
        served = most
    return results


def _over_tiles(
    call: Call, starts: Array, counts: Array, length: int, results: _Results
) -> _Results:
    """Fills in the first `counts` queries of each sequence, in tiles of `length`."""
    tokens = len(call.query)
    # On an accelerator each step costs kernel launches, so one step handles many tiles.
    at_once = (
        1 if call.on_cpu else min(-(-tokens // length), len(counts) if length == 1 else tokens)
    )

    most = (tokens + len(counts) * (length - 1)) // length
    tiles = tiles_of(starts, counts, length, -(-most // at_once) * at_once)
    times = jnp.arange(length, dtype=jnp.int32)

    def step(i: Array, results: _Results) -> _Results:
        sequence, first, count = (lax.dynamic_slice_in_dim(x, i * at_once, at_once) for x in tiles)
        real = times < count[:, None]
        rows = jnp.where(real, first[:, None] + times, tokens)
        start, end = (jnp.where(real, _rows(x, rows), 0) for x in (call.key_start, call.key_end))
        parts = _attend(call, _rows(call.query, rows), _rows(call.page_table, sequence), start, end)
        out, lse = (x.at[rows].set(y, mode="drop") for x, y in zip(results, parts, strict=True))
        return out, lse

    steps = (tiles[2][::at_once] > 0).sum(dtype=jnp.int32)
    return lax.fori_loop(0, steps, step, results)


def _rows(x: Array, index: Array) -> Array:
    return x.at[index].get(mode="clip", wrap_negative_indices=False)


def _attend(call: Call, query: Array, table: Array, start: Array, end: Array) -> _Results:
    """Attends for a plain batch."""
    pool, page = call.key_pages.shape[:2]
    shape = (len(table), table.shape[1] * page)

    def entries(starts: list[Array], sizes: list[int]) -> tuple[Array, Array]:
        """Returns the page and the row in it of each key in a piece of `[B, S]`."""
        positions = starts[1] + jnp.arange(sizes[1], dtype=jnp.int32)
        sequences = starts[0] + jnp.arange(sizes[0], dtype=jnp.int32)[:, None]
        column, row = lax.div(positions, jnp.int32(page)), lax.rem(positions, jnp.int32(page))
        return _rows(table, (sequences, column)), row  # type: ignore[arg-type]

    def gather(pages: Array, starts: list[Array], sizes: list[int], uses: int | None) -> Array:
        # A gather clamps its indices, which also serves where a scale's axis has size 1.
        corners = jnp.stack(jnp.broadcast_arrays(*entries(starts, sizes), *starts[2:]), -1)
        corners = jnp.repeat(corners[:, :, None], uses or 1, 2)
        axes = lax.GatherDimensionNumbers((3, 4), (0, 1), (0, 1, 2, 3))
        piece = lax.gather(pages, corners, axes, (1, 1, *sizes[2:]), mode="clip")
        return piece[:, :, 0] if uses is None else piece.swapaxes(2, 3)

    def in_order(pages: Array, scale: Array | None) -> Any:
        def view(x: Array) -> views.View:
            return views.viewed(x, (*shape, *x.shape[2:]), call.on_cpu, gather)

        return views.scaled(view(pages), None if scale is None else view(scale[..., None]))

    def in_the_pool(_: Array, starts: list[Array], sizes: list[int], __: Any) -> Array:
        number, _ = entries(starts[::3], sizes[::3])
        return ((number >= 0) & (number < pool))[:, None, None]

    mask: Any = views.viewed(table, (shape[0], 1, 1, shape[1]), call.on_cpu, in_the_pool)
    problem = Problem(
        query,
        in_order(call.key_pages, call.key_scale),
        in_order(call.value_pages, call.value_scale),
        start,
        end,
        call.scale,
        heads_first=False,
        unrounded=False,
        needs_residual=True,
        padded=True,
        reach=call.reach,
        sloped=True,
        on_cpu=call.on_cpu,
        partitioned=call.partitioned,
        wanted=frozenset(),
        mask=mask,
        sinks=None if call.sinks is None else call.sinks[None],
        traced_scale=None if call.traced_scale is None else call.traced_scale[None],
        soft_cap=call.soft_cap,
    )
    tiles = plan.online_plan(problem)
    if tiles.on_cpu and plan.is_decoding(problem.group * tiles.queries, tiles.keys):
        tiles = tiles._replace(keys=min(tiles.keys, tuning.PAGED_DECODING_CHUNK))
    return online.forward(problem, tiles)


PASSES = Passes(Call, forward, unsupported_reason=unsupported_reason)
