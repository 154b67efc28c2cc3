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

from pallas_kernels.attention import registers, softmax, visibility
from pallas_kernels.attention.engine import Index, Ref, Work, divide, launch_blocks
from pallas_kernels.attention.forward_kernel import Block, in_sequence, tile_type
from pallas_kernels.attention.mma import Mma
from pallas_kernels.attention.operands import Call, Operands, pad_to, part, round_up
from pallas_kernels.attention.tiles import Tiles
from pallas_kernels.gpus import limits

# With more queries than this, the forward kernel's tiles are at least half full without folding.
MAX_QUERIES = 32
# Two blocks fit a multiprocessor's shared memory at head size 128.
_BLOCKS_PER_MULTIPROCESSOR = 2
# A split writes as many bytes as one step reads, so it should take several steps.
_LEAST_STEPS = 4


class _Folded(Block):
    """A block whose queries are always heads first, whatever the cache's layout."""

    def queries(self, ref: Ref, row: Index) -> Ref:
        return self.per_query(ref, row)

    def keys(self, ref: Ref, step: Index) -> Ref:
        """`head` counts groups here, as the cache's heads do."""
        first = self._first_key(step)
        return self.call.vectors(ref, self.batch, self.head, first, self.tiles.columns)


def attend(operands: Operands, call: Call) -> tuple[Array, Array]:
    """Returns the output, and the log-sum-exp as `[..., N, T]`."""
    query, key, value = operands[:3]
    batch, heads, length = query.shape[:-3], query.shape[call.head_axis], operands.start.shape[-1]
    tiles = call.choose_tiles("decode", operands)
    folded = _fold(operands, call, tiles)
    spans = visibility.key_spans(folded.start, folded.end, tiles.rows, tiles.columns)
    seen = None
    if call.padded:
        seen = _by_tile(visibility.seen_keys(operands, call), tiles.columns).astype(jnp.int32)

    grid = (*batch, key.shape[call.head_axis], spans.shape[-2])
    room = _BLOCKS_PER_MULTIPROCESSOR * limits(call.capability).multiprocessors
    steps = key.shape[call.time_axis] // tiles.columns
    splits = max(1, min(room // math.prod(grid), steps // _LEAST_STEPS))
    rows = (splits, *folded.query.shape[:-1])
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
        resident=[tile_type(tiles.rows, folded.query)],
        streamed=[tile_type(tiles.columns, folded.key), tile_type(tiles.columns, folded.value)],
        capability=call.capability,
        interpret=call.interpret,
    )

    def unfold(x: Array) -> Array:
        x = jax.lax.slice_in_dim(x, 0, heads // grid[-2] * length, axis=len(rows) - 1)
        return x.reshape(splits, *batch, heads, length, *x.shape[len(rows) :])

    totals, peaks, masses = map(unfold, partial_results)
    out, lse = _merge(totals, peaks, masses, operands.sinks)
    out = out[..., : value.shape[-1]].astype(call.output_dtype)
    return (out if call.heads_first else out.swapaxes(-2, -3)), lse


def _fold(operands: Operands, call: Call, tiles: Tiles) -> Operands:
    """Makes the query `[..., K, group * T, H]`, padded to whole tiles, and the rest to match."""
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
        bias = bias if bias.shape[-2] <= softmax.FEW_ROWS else pad_to(bias, -2, rows)
        return bias if keys == 1 else _by_tile(bias, tiles.columns)

    # These pad, and so copy, only a cache shorter than a tile or of an odd head size.
    key, value = (call.pad_vectors("decode", x, tiles.columns) for x in operands[1:3])
    query = query.reshape(*batch, groups, group * length, size)
    return Operands(
        pad_to(pad_to(query, -2, rows), -1, key.shape[-1]),
        key,
        value,
        start=visibility.pad_range(jnp.tile(operands.start, group), rows),
        end=visibility.pad_range(jnp.tile(operands.end, group), rows),
        biases=tuple(map(fold_bias, operands.biases)),
        sinks=None,
        traced_scale=operands.traced_scale,
    )


def _by_tile(x: Array, columns: int) -> Array:
    """Lays out `[..., S]` as the kernel meets the keys: with the last tile slid back."""
    x = pad_to(x, -1, columns)
    whole = x.shape[-1] // columns * columns
    return x if whole == x.shape[-1] else jnp.concatenate([x[..., :whole], x[..., -columns:]], -1)


def _describe(
    position: Sequence[Index], inputs: Any, *outputs: Ref, call: Call, tiles: Tiles
) -> Work:
    (*position, split), (refs, spans, seen) = position, inputs
    block = _Folded.at(position, refs, spans, call, tiles)
    # The splits share the tiles in range, not the whole cache, so all have work at any position.
    span, splits = block.span, outputs[0].shape[0]
    share, _ = divide(span.stop - span.first + splits - 1, splits)
    block = block._replace(span=span._replace(first=span.first + split * share))
    steps = jnp.clip(span.stop - block.span.first, 0, share)

    def compute(engine: Mma) -> None:
        def zero_padding(values: Ref, step: Index) -> None:
            tile = block.span.first + step

            @pl.when(bool(refs.biases) or span.on_edge(tile))
            def _() -> None:
                keys = pl.ds(tile * tiles.columns, tiles.columns)
                flags = registers.load(part(seen, *block.batch, block.head).at[keys])
                engine.keep_rows(values, flags != 0)

        total, state = in_sequence(engine, block, steps, None if seen is None else zero_padding)
        results = (total, state.peak * call.scoring.unit, state.mass)
        for ref, result in zip(outputs, results, strict=True):
            registers.store(block.per_query(ref.at[split], 0), result)

    return Work(
        resident=lambda row: [block.queries(refs.query, row)],
        streamed=lambda step: [block.keys(refs.key, step), block.keys(refs.value, step)],
        steps=steps,
        compute=compute,
    )


def _merge(totals: Array, peaks: Array, masses: Array, sinks: Array | None) -> tuple[Array, Array]:
    """Joins the splits, which lie along the first axis, into the output and the log-sum-exp."""
    peak = peaks.max(0)
    shares = jnp.exp(peaks - softmax.finite_origin(peak))
    mass = (masses * shares).sum(0)
    factor, lse = softmax.normalizer(peak, mass, None if sinks is None else sinks[..., None])
    out = (totals * (shares * factor)[..., None]).sum(0)
    return jnp.where(mass[..., None] == 0, 0, out), lse
