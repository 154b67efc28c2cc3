"""The forward kernel: a block keeps a tile of queries, and streams keys and values past it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.attention import dropout, functions, registers, softmax, visibility
from pallas_kernels.attention.biases import Streams
from pallas_kernels.attention.engine import Engine, Index, Ref, Work, launch_blocks
from pallas_kernels.attention.hopper import Hopper
from pallas_kernels.attention.operands import (
    Call,
    Operands,
    adjusted_logits,
    head_of,
    pad_bias,
    pairs_at,
    part,
    read_scale,
    tile_start,
)
from pallas_kernels.attention.registers import COLUMNS, spread
from pallas_kernels.attention.softmax import Running
from pallas_kernels.attention.tiles import Pass, Tiles
from pallas_kernels.attention.visibility import Span, Visits

# The first stream. Any biases follow it, and then the values.
KEYS = 0


class Block(NamedTuple):
    """A block of queries, and the key tiles that it visits. The dq kernel has such blocks too."""

    refs: Operands
    call: Call
    tiles: Tiles
    batch: Sequence[Index]
    head: Index
    first_query: Index
    visits: Visits
    biases: Streams

    @classmethod
    def at(
        cls, position: Sequence[Index], refs: Operands, tables: Any, call: Call, biases: Streams
    ) -> "Block":
        tiles, length = biases.tiles, refs.query.shape[call.time_axis]
        (*batch, head, index), (spans, listed) = position, tables
        # Under a causal mask the last queries have the most work, so they start first.
        index = (length - 1) // tiles.block_rows - index
        first = tile_start(index, tiles.block_rows, length)
        if call.band is None:
            span = Span.read(spans, *batch, index)
        else:
            span = Span(*call.band.span(first, tiles.block_rows, tiles.columns))
        visits = Visits(span, None if listed is None else part(listed, *batch, head, index))
        return cls(refs, call, tiles, batch, head, first, visits, biases)

    def queries(self, ref: Ref, row: Index) -> Ref:
        """Returns a warpgroup's part of an array that is shaped like the query."""
        first = self.first_query + row
        return self.call.vectors(ref, self.batch, self.head, first, self.tiles.rows)

    def per_query(self, ref: Ref, row: Index) -> Ref:
        """Returns a warpgroup's part of `[..., N, T]`."""
        rows = pl.ds(self.first_query + row, self.tiles.rows)
        return part(ref, *self.batch, self.head).at[rows]

    def keys(self, ref: Ref, step: Index) -> Ref:
        """Returns a step's part of the key or the value."""
        axis = self.call.head_axis
        head = head_of(self.head, self.refs.query.shape[axis], ref.shape[axis])
        return self.call.vectors(ref, self.batch, head, self._first_key(step), self.tiles.columns)

    def streamed(self, first: Ref, last: Ref, step: Index) -> list[Ref]:
        """Returns a step's parts of the key and the value, in some order, with biases between."""
        column = self.visits.tile(step) * self.tiles.columns
        biases = self.biases.sources(self._matrices(), self.first_query, column)
        return [self.keys(first, step), *biases, self.keys(last, step)]

    def _matrices(self) -> list[Ref]:
        return [part(ref, *self.batch, self.head) for ref in self.refs.biases]

    def ranges(self, row: Index) -> tuple[Array, Array]:
        """Returns the start and end of each of a warpgroup's queries."""
        query, rows = self.first_query + row, self.tiles.rows
        if self.call.band is not None:
            return self.call.band.ranges(query, rows)
        start, end = (
            registers.load(part(ref, *self.batch).at[pl.ds(query, rows)])
            for ref in (self.refs.start, self.refs.end)
        )
        return start, end

    def logits(
        self, products: Array, engine: Engine, step: Index, with_slope: bool = False
    ) -> tuple[Array, Array | None]:
        """Returns a step's logits, -inf where hidden, and their slope as `Scoring` gives it."""
        tile, refs = self.visits.tile(step), self.refs
        column = tile * self.tiles.columns
        biases = self.biases.read(engine, step, self._matrices(), self.first_query, column)
        place = (self.first_query + engine.first_row, column, COLUMNS, products.shape)
        pairs = pairs_at(refs, self.call, self.batch, self.head, *place)
        scale, partial = read_scale(refs, self.batch), self.visits.is_partial(step)
        logits, slope = adjusted_logits(
            self.call, products, biases, scale, pairs, partial, with_slope
        )

        def key_range() -> tuple[Array, Array]:
            start, end = self.ranges(engine.first_row)
            first_key = self._first_key(step)
            return jnp.maximum(start, column) - first_key, end - first_key

        on_edge = self.visits.span.on_edge(tile)
        return softmax.hide_outside_range(logits, on_edge, key_range, COLUMNS), slope

    def dropped(self, x: Array, row: Index, step: Index) -> Array:
        """Zeroes what dropout drops from a step's tile. The caller rescales the rest."""
        if self.refs.dropout_seeds is None:
            return x
        seeds = part(self.refs.dropout_seeds, *self.batch, self.head)
        corner = (self.first_query + row, self._first_key(step))
        keep = dropout.keep_tile(seeds, corner, x.shape, COLUMNS, self.call.dropout_rate)
        return jnp.where(keep, x, 0)

    def _first_key(self, step: Index) -> Any:
        """A last tile may slide back. `logits` hides the keys that it repeats."""
        length = self.refs.key.shape[self.call.time_axis]
        return tile_start(self.visits.tile(step), self.tiles.columns, length)


def pad_operands(kind: Pass, operands: Operands, call: Call, tiles: Tiles) -> Operands:
    """Pads the queries to whole blocks, and the keys to whole steps."""
    queries = call.length_in_tiles(operands.query, tiles.block_rows)
    keys = call.length_in_tiles(operands.key, tiles.columns)
    return operands._replace(
        query=call.pad_vectors(kind, operands.query, queries),
        key=call.pad_vectors(kind, operands.key, keys),
        value=call.pad_vectors(kind, operands.value, keys),
        start=visibility.pad_range(operands.start, queries),
        end=visibility.pad_range(operands.end, queries),
        biases=tuple(pad_bias(bias, queries, keys) for bias in operands.biases),
    )


def plan_blocks(
    operands: Operands, call: Call, tiles: Tiles, lengths: tuple[int, int]
) -> tuple[tuple[int, ...], tuple[Array | None, Array | None]]:
    """Returns the grid for padded operands, and the tables of the blocks' spans and listed tiles.

    `lengths` are those before padding. A block needs no table for what it can work out.
    """
    shape, tile = operands.query.shape, (tiles.block_rows, tiles.columns)
    grid = (*shape[:-3], shape[call.head_axis], pl.cdiv(shape[call.time_axis], tiles.block_rows))
    spans, listed = visibility.key_spans(operands.start, operands.end, *tile), None
    if call.functions is not None and operands.blocks is not None:
        size = call.functions.block_size
        listed = visibility.listed_tiles(operands.blocks, size, lengths, tile, spans)
    return grid, (spans if call.band is None else None, listed)


def attend(operands: Operands, call: Call) -> tuple[Array, Array]:
    """Returns the output, and the log-sum-exp as `[..., N, T]`."""
    length, size = operands.query.shape[call.time_axis], operands.value.shape[-1]
    lengths = length, operands.key.shape[call.time_axis]
    if call.functions is not None:
        # Which keys they hide is not known. So a value that is not finite moves into its key,
        # whose logits are either hidden or spoil their rows.
        usable = functions.finite(operands.value)
        key, value = jnp.where(usable, operands.key, jnp.nan), jnp.where(usable, operands.value, 0)
        operands = operands._replace(key=key, value=value)
    elif call.padded:
        seen = visibility.seen_keys(operands, call)
        operands = operands._replace(value=visibility.zero_padding(operands.value, seen, call))
    tiles = call.choose_tiles("forward", operands)
    operands = pad_operands("forward", operands, call, tiles)
    grid, tables = plan_blocks(operands, call, tiles, lengths)
    query, value = operands.query, operands.value
    biases = call.stream_biases("forward", operands, tiles, KEYS + 1)
    out, lse = launch_blocks(
        call.engine("forward"),
        functools.partial(_describe, call=call, biases=biases),
        (call.inputs(operands), tables),
        name="attention_forward",
        out_type=[
            jax.ShapeDtypeStruct((*query.shape[:-1], value.shape[-1]), call.output_dtype),
            jax.ShapeDtypeStruct((*grid[:-1], query.shape[call.time_axis]), jnp.float32),
        ],
        grid=grid,
        abreast=call.abreast(grid, operands.key, value),
        tiles=tiles,
        resident=[tile_type(tiles.rows, query)],
        streamed=[
            tile_type(tiles.columns, operands.key),
            *biases.types(operands.biases),
            tile_type(tiles.columns, value),
        ],
        capability=call.capability,
        interpret=call.interpret,
        exact_math=call.exact_math,
    )
    return call.crop(out, length, size), lse[..., :length]


def tile_type(rows: int, vectors: Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((rows, vectors.shape[-1]), vectors.dtype)


def _describe(
    position: Sequence[Index], inputs: Any, out: Ref, lse: Ref, *, call: Call, biases: Streams
) -> Work:
    refs, tables = inputs
    block = Block.at(position, refs, tables, call, biases)
    # The overlapped loop needs a step. A block that sees nothing takes one, with every key hidden.
    steps = jnp.maximum(block.visits.count, 1)

    def compute(engine: Engine) -> None:
        if isinstance(engine, Hopper):
            total, state = _overlapped(engine, block, steps)
        else:
            total, state = in_sequence(engine, block, steps)
        sink = None if refs.sinks is None else part(refs.sinks, *block.batch, block.head)[...]
        factor, log_sum = softmax.normalizer(state.peak * call.scoring.unit, state.mass, sink)
        result = total * spread(factor * call.dropout_gain, total.shape)
        if call.padded:  # A query that sees nothing gets 0, whatever NaN its neighbours see.
            result = jnp.where(spread(state.mass, total.shape) == 0, 0, result)
        row, place = engine.first_row, (block.first_query, lse.shape[-1])
        engine.store_own(block.queries(out, row), result, *place, engine.resident()[0])
        engine.store_own(block.per_query(lse, row), log_sum, *place)

    return Work(
        resident=lambda row: [block.queries(refs.query, row)],
        streamed=functools.partial(block.streamed, refs.key, refs.value),
        steps=steps,
        compute=compute,
    )


def in_sequence(
    engine: Engine, block: Block, steps: Array, clean: Callable[[Ref, Index], None] | None = None
) -> tuple[Array, Running]:
    """Returns the weighted sum of the values, not yet normalized, and the softmax's state.

    `clean` may change each step's tile of values before it is used.
    """
    value_stream = block.biases.next_stream

    def one_step(step: Array, carry: tuple[Array, Running]) -> tuple[Array, Running]:
        total, state = carry
        [products] = engine.products((*engine.resident(), engine.wait(KEYS, step)))
        engine.release(KEYS, step)
        logits, _ = block.logits(products, engine, step)
        state, weights, decay = state.absorb(logits, block.call.scoring)
        weights = block.dropped(weights, engine.first_row, step)
        values = engine.wait(value_stream, step)
        if clean is not None:
            clean(values, step)
        [total] = engine.accumulate([total * spread(decay, total.shape)], (weights, values))
        engine.release(value_stream, step)
        return total, state

    rows = block.tiles.rows
    zeros = registers.filled((rows, block.refs.value.shape[-1]), 0)
    return lax.fori_loop(0, steps, one_step, (zeros, Running.empty(rows)))


def _overlapped(engine: Hopper, block: Block, steps: Array) -> tuple[Array, Running]:
    """Runs `in_sequence`'s steps, but overlaps each softmax with the previous matmul."""
    [query], rows = engine.resident(), block.tiles.rows
    value_stream = block.biases.next_stream

    def absorb(state: Running, step: Index, products: Array) -> tuple[Running, Array, Array]:
        engine.release(KEYS, step)
        logits, _ = block.logits(products, engine, step)
        state, weights, decay = state.absorb(logits, block.call.scoring)
        weights = block.dropped(weights, engine.first_row, step)
        absorbed = lax.optimization_barrier((state, weights, decay))
        # The values are not needed yet. But this wait is a loop, and ptxas, which would otherwise
        # await the running product ahead of the exponentials, does not move code across one.
        engine.wait(value_stream, step)
        return absorbed

    def one_step(total: Ref, step: Array, carry: tuple[Running, Array]) -> tuple[Running, Array]:
        keys = engine.wait(KEYS, step)

        def start_both(products: Ref) -> Array:
            plgpu.wgmma(products, query, keys.transpose((1, 0)))
            plgpu.wgmma(total, carry[1], engine.tile(value_stream, step - 1))
            engine.end_turn()
            return plgpu.wgmma_accumulator_load(products, wait_n=1)

        engine.await_turn()
        products = pl.run_scoped(start_both, plgpu.ACC((rows, block.tiles.columns), jnp.float32))
        state, weights, decay = absorb(carry[0], step, products)
        so_far = total[...]
        engine.release(value_stream, step - 1)
        total[...] = so_far * spread(decay, total.shape)
        return state, weights.astype(query.dtype)

    def later_steps(carry: tuple[Running, Array], total: Ref) -> tuple[Array, Running]:
        state, weights = lax.fori_loop(1, steps, functools.partial(one_step, total), carry)
        plgpu.wgmma(total, weights, engine.tile(value_stream, steps - 1))
        result = total[...]
        engine.release(value_stream, steps - 1)
        engine.stop_turns()
        return result, state

    engine.start_turns()
    [products] = engine.products((query, engine.wait(KEYS, 0)))
    state, weights, _ = absorb(Running.empty(rows), 0, products)
    return pl.run_scoped(
        functools.partial(later_steps, (state, weights.astype(query.dtype))),
        plgpu.ACC((rows, block.refs.value.shape[-1]), jnp.float32),
    )
