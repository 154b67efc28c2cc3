"""Attention for a few queries on a long cache, which is read once and never copied.

A group's query heads become the rows of one tile, and the keys are split among enough blocks to
fill the GPU. XLA merges the splits.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from pallas_kernels.attention import registers, visibility
from pallas_kernels.attention.biases import FEW_ROWS, Streams
from pallas_kernels.attention.engine import Index, Ref, Work, divide, launch_blocks
from pallas_kernels.attention.forward_kernel import Block, in_sequence, tile_type
from pallas_kernels.attention.mma import Mma
from pallas_kernels.attention.operands import Call, Operands, by_tile, pad_to, part, round_up
from pallas_kernels.attention.splits import count_splits, join, own_steps
from pallas_kernels.attention.tiles import Tiles
from pallas_kernels.attention.visibility import Span, Visits

# With more queries than this, the forward kernel's tiles are at least half full without folding.
FEW_QUERIES = 32
# A chunk of a prompt: two blocks of the forward kernel, on a cache many times as long.
_CHUNK_QUERIES, _KEYS_PER_QUERY = 256, 16
# A block reads so many ranges, and so many rows of queries, one by one. XLA then prepares no table.
_FEW_RANGES, _FEW_FOLDED_ROWS = 8, 16


class _Folded(Block):
    """A block whose queries are always heads first, whatever the cache's layout."""

    def queries(self, ref: Ref, row: Index) -> Ref:
        few = ref.shape[-2] < self.tiles.rows
        return part(ref, *self.batch, self.head) if few else self.per_query(ref, row)

    def keys(self, ref: Ref, step: Index) -> Ref:
        """`head` counts groups here, as the cache's heads do."""
        first = self._first_key(step)
        return self.call.vectors(ref, self.batch, self.head, first, self.tiles.columns)


class _FewRanges(_Folded):
    """Its `refs.start` holds each query's start and then each one's end, and there is no table."""

    def pairs(self) -> list[tuple[Array, Array]]:
        ref = part(self.refs.start, *self.batch)
        count = ref.shape[0] // 2
        return [(ref[t], ref[count + t]) for t in range(count)]

    def find_span(self) -> Span:
        pairs, width = self.pairs(), self.tiles.columns
        starts, ends = zip(*pairs, strict=True)
        last = functools.reduce(jnp.maximum, ends)
        columns = (
            functools.reduce(jnp.minimum, (jnp.where(a < b, a, last) for a, b in pairs)),
            last + width - 1,
            functools.reduce(jnp.maximum, starts) + width - 1,
            functools.reduce(jnp.minimum, ends),
        )
        return Span(*(divide(column, width)[0] for column in columns))

    def ranges(self, row: Index) -> tuple[Array, Array]:
        pairs, rows = self.pairs(), registers.positions(self.tiles.rows) + self.first_query
        time = jax.lax.rem(rows, jnp.int32(len(pairs)))
        start, end = (
            sum(jnp.where(time == t, pair[i], 0) for t, pair in enumerate(pairs)) for i in (0, 1)
        )
        return jnp.asarray(start), jnp.asarray(end)

    def in_some_range(self, step: Index) -> Array:
        keys = registers.positions(self.tiles.columns) + self._first_key(step)
        return functools.reduce(jnp.logical_or, ((keys >= a) & (keys < b) for a, b in self.pairs()))


def suits(operands: Operands, call: Call) -> bool:
    """Tells whether this kernel should serve, rather than the forward kernel."""
    queries, keys = (x.shape[call.time_axis] for x in operands[:2])
    if call.dropout_rate:  # Its mask depends on a query's position, which folding changes.
        return False
    if queries <= FEW_QUERIES:
        return True
    if queries > _CHUNK_QUERIES or keys < _KEYS_PER_QUERY * queries:
        return False
    if any(bias.shape[-3:-1] != (1, 1) for bias in operands.biases):  # Folding would expand it.
        return False
    # The forward kernel would copy the values to zero their padding, or leave the GPU half idle.
    rows = operands.query.size // operands.query.shape[-1]
    block_rows = call.choose_tiles("forward", operands).block_rows
    return call.padded or 2 * rows <= block_rows * call.multiprocessors


def attend(operands: Operands, call: Call) -> tuple[Array, Array]:
    """Returns the output, and the log-sum-exp as `[..., N, T]`."""
    query, key, value = operands[:3]
    call = call._replace(band=None)  # Folded, a row's number is not its query's position.
    batch, heads, length = query.shape[:-3], query.shape[call.head_axis], operands.start.shape[-1]
    tiles = call.choose_tiles("decode", operands)
    folded = _fold(operands, call, tiles)
    spans = seen = None
    if length > _FEW_RANGES:
        spans = visibility.key_spans(folded.start, folded.end, tiles.rows, tiles.columns)
    else:
        ranges = jnp.concatenate(jnp.broadcast_arrays(operands.start, operands.end), -1)
        folded = folded._replace(start=ranges, end=None)  # type: ignore[arg-type]
    if call.padded and (length > _FEW_RANGES or operands.biases):
        seen = by_tile(visibility.seen_keys(operands, call), tiles.columns).astype(jnp.int32)

    grid = (*batch, key.shape[call.head_axis], pl.cdiv(folded.query.shape[-2], tiles.rows))
    keys = key.shape[call.time_axis]
    steps = min(keys, (call.reach or keys) + length) // tiles.columns
    splits = count_splits(math.prod(grid), steps, call.multiprocessors)
    rows = (splits, *grid[:-1], grid[-1] * tiles.rows)
    partial_results = launch_blocks(
        Mma,
        functools.partial(_describe, call=call, tiles=tiles),
        (call.inputs(folded)._replace(query=folded.query), spans, seen),
        name="attention_decode",
        out_type=[
            jax.ShapeDtypeStruct(shape, jnp.float32)
            for shape in ((*rows, folded.value.shape[-1]), rows, rows)
        ],
        grid=(*grid, splits),
        tiles=tiles,
        resident=[tile_type(min(tiles.rows, folded.query.shape[-2]), folded.query)],
        streamed=[tile_type(tiles.columns, folded.key), tile_type(tiles.columns, folded.value)],
        capability=call.capability,
        interpret=call.interpret,
    )

    def unfold(x: Array) -> Array:
        x = jax.lax.slice_in_dim(x, 0, heads // grid[-2] * length, axis=len(rows) - 1)
        return x.reshape(splits, *batch, heads, length, *x.shape[len(rows) :])

    totals, peaks, masses = map(unfold, partial_results)
    sinks = None if operands.sinks is None else operands.sinks[..., None]
    out, lse = join(totals, peaks, masses, sinks)
    out = out[..., : value.shape[-1]].astype(call.output_dtype)
    return (out if call.heads_first else out.swapaxes(-2, -3)), lse


def _fold(operands: Operands, call: Call, tiles: Tiles) -> Operands:
    """Makes the query `[..., K, group * T, H]`, in a few rows or whole tiles, and so the rest."""
    query = operands.query if call.heads_first else operands.query.swapaxes(-2, -3)
    *batch, heads, length, size = query.shape
    groups = operands.key.shape[call.head_axis]
    group = heads // groups
    rows = round_up(group * length, tiles.rows)

    def fold_bias(bias: Array) -> Array:
        *leading, own_heads, own_length, keys = bias.shape
        if own_heads * own_length > 1:
            own_groups = min(own_heads, groups)
            bias = bias.reshape(*leading, own_groups, -1, own_length, keys)
            bias = jnp.broadcast_to(bias, (*leading, own_groups, group, length, keys))
            bias = bias.reshape(*leading, own_groups, -1, keys)
        bias = bias if bias.shape[-2] <= FEW_ROWS else pad_to(bias, -2, rows)
        return bias if keys == 1 else by_tile(bias, tiles.columns)

    # These pad, and so copy, only a cache shorter than a tile or of an odd head size.
    key, value = (call.pad_vectors("decode", x, tiles.columns) for x in operands[1:3])
    query = query.reshape(*batch, groups, group * length, size)
    query = query if group * length <= _FEW_FOLDED_ROWS else pad_to(query, -2, rows)
    return Operands(
        pad_to(query, -1, key.shape[-1]),
        key,
        value,
        start=visibility.pad_range(jnp.tile(operands.start, group), rows),
        end=visibility.pad_range(jnp.tile(operands.end, group), rows),
        biases=tuple(map(fold_bias, operands.biases)),
        sinks=None,
        traced_scale=operands.traced_scale,
    )


def _describe(
    position: Sequence[Index], inputs: Any, *outputs: Ref, call: Call, tiles: Tiles
) -> Work:
    (*batch, head, index, split), (refs, spans, seen) = position, inputs
    place = (refs, call, tiles, batch, head, index * tiles.rows)
    form = _FewRanges if spans is None else _Folded
    block = form(*place, Visits(Span(0, 0, 0, 0), None), Streams((), 1, tiles))
    span = block.find_span() if isinstance(block, _FewRanges) else Span.read(spans, *batch, index)
    skipped, steps = own_steps(span.stop - span.first, split, outputs[0].shape[0])
    block = block._replace(visits=Visits(span._replace(first=span.first + skipped), None))

    def compute(engine: Mma) -> None:
        def zero_padding(values: Ref, step: Index) -> None:
            tile = block.visits.tile(step)

            @pl.when(bool(refs.biases) or span.on_edge(tile))
            def _() -> None:
                if seen is None and isinstance(block, _FewRanges):
                    engine.keep_rows(values, block.in_some_range(step))
                    return
                keys = pl.ds(tile * tiles.columns, tiles.columns)
                flags = registers.load(part(seen, *block.batch, block.head).at[keys])
                engine.keep_rows(values, flags != 0)

        total, state = in_sequence(engine, block, steps, zero_padding if call.padded else None)
        results = (total, state.peak * call.scoring.unit, state.mass)
        for ref, result in zip(outputs, results, strict=True):
            registers.store(block.per_query(ref.at[split], 0), result)

    return Work(
        resident=lambda row: [block.queries(refs.query, row)],
        streamed=functools.partial(block.streamed, refs.key, refs.value),
        steps=steps,
        compute=compute,
    )
