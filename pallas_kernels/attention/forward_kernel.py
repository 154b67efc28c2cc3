"""The forward kernel: a block keeps a tile of queries, and streams keys and values past it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.attention import registers, softmax, visibility
from pallas_kernels.attention.engine import Engine, Index, Ref, Work, launch_blocks
from pallas_kernels.attention.hopper import Hopper
from pallas_kernels.attention.operands import (
    Call,
    Operands,
    head_of,
    pad_bias,
    part,
    read_scale,
    round_up,
)
from pallas_kernels.attention.registers import COLUMNS, spread
from pallas_kernels.attention.softmax import Running
from pallas_kernels.attention.tiles import Pass, Tiles
from pallas_kernels.attention.visibility import Span

KEYS, VALUES = range(2)


class Block(NamedTuple):
    """A block of queries, and the key tiles that it visits. The dq kernel has such blocks too."""

    refs: Operands
    call: Call
    tiles: Tiles
    batch: Sequence[Index]
    head: Index
    first_query: Index
    span: Span

    @classmethod
    def at(
        cls, position: Sequence[Index], refs: Operands, spans: Ref, call: Call, tiles: Tiles
    ) -> "Block":
        *batch, head, index = position
        # Under a causal mask the last queries have the most work, so they start first.
        index = spans.shape[-2] - 1 - index
        span = Span.read(spans, *batch, index)
        return cls(refs, call, tiles, batch, head, index * tiles.block_rows, span)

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

    def logits(self, products: Array, row: Index, step: Index) -> tuple[Array, Array | None]:
        """Returns a step's logits, -inf where hidden, and their slope as `Scoring` gives it."""
        query, tile = self.first_query + row, self.span.first + step
        column = tile * self.tiles.columns
        biases = [
            softmax.load_bias(part(ref, *self.batch, self.head), query, column, products.shape)
            for ref in self.refs.biases
        ]
        logits, slope = self.call.scoring.logits(
            products, biases, read_scale(self.refs, self.batch)
        )

        def key_range() -> tuple[Array, Array]:
            start, end = (
                registers.load(part(ref, *self.batch).at[pl.ds(query, self.tiles.rows)])
                for ref in (self.refs.start, self.refs.end)
            )
            first_key = self._first_key(step)
            return jnp.maximum(start, column) - first_key, end - first_key

        on_edge = self.span.on_edge(tile)
        return softmax.hide_outside_range(logits, on_edge, key_range, COLUMNS), slope

    def _first_key(self, step: Index) -> Any:
        """A last tile that would overhang slides back. `logits` hides the keys that it repeats.

        Only decoding has such a tile: the other kernels' keys are padded.
        """
        first = (self.span.first + step) * self.tiles.columns
        length = self.refs.key.shape[self.call.time_axis]
        if length % self.tiles.columns == 0:
            return first
        return jnp.minimum(first, length - self.tiles.columns)


def pad_operands(kind: Pass, operands: Operands, call: Call, tiles: Tiles) -> Operands:
    """Pads the queries to whole blocks, and the keys to whole steps."""
    queries = round_up(operands.query.shape[call.time_axis], tiles.block_rows)
    keys = round_up(operands.key.shape[call.time_axis], tiles.columns)
    return operands._replace(
        query=call.pad_vectors(kind, operands.query, queries),
        key=call.pad_vectors(kind, operands.key, keys),
        value=call.pad_vectors(kind, operands.value, keys),
        start=visibility.pad_range(operands.start, queries),
        end=visibility.pad_range(operands.end, queries),
        biases=tuple(pad_bias(bias, queries, keys) for bias in operands.biases),
    )


def attend(operands: Operands, call: Call) -> tuple[Array, Array]:
    """Returns the output, and the log-sum-exp as `[..., N, T]`."""
    length, size = operands.query.shape[call.time_axis], operands.value.shape[-1]
    if call.padded:
        seen = visibility.seen_keys(operands, call)
        operands = operands._replace(value=visibility.zero_padding(operands.value, seen, call))
    tiles = call.choose_tiles("forward", operands)
    operands = pad_operands("forward", operands, call, tiles)
    spans = visibility.key_spans(operands.start, operands.end, tiles.block_rows, tiles.columns)
    query, value = operands.query, operands.value
    heads = (*query.shape[:-3], query.shape[call.head_axis])
    out, lse = launch_blocks(
        call.engine("forward"),
        functools.partial(_describe, call=call, tiles=tiles),
        (call.inputs(operands), spans),
        name="attention_forward",
        out_type=[
            jax.ShapeDtypeStruct((*query.shape[:-1], value.shape[-1]), call.output_dtype),
            jax.ShapeDtypeStruct((*heads, query.shape[call.time_axis]), jnp.float32),
        ],
        grid=(*heads, spans.shape[-2]),
        tiles=tiles,
        resident=[tile_type(tiles.rows, query)],
        streamed=[tile_type(tiles.columns, operands.key), tile_type(tiles.columns, value)],
        capability=call.capability,
        interpret=call.interpret,
    )
    return call.crop(out, length, size), lse[..., :length]


def tile_type(rows: int, vectors: Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((rows, vectors.shape[-1]), vectors.dtype)


def _describe(
    position: Sequence[Index], inputs: Any, out: Ref, lse: Ref, *, call: Call, tiles: Tiles
) -> Work:
    refs, spans = inputs
    block = Block.at(position, refs, spans, call, tiles)
    # The overlapped loop needs a step. A block that sees nothing takes one, with every key hidden.
    steps = jnp.maximum(block.span.stop - block.span.first, 1)

    def compute(engine: Engine) -> None:
        if isinstance(engine, Hopper):
            total, state = _overlapped(engine, block, steps)
        else:
            total, state = in_sequence(engine, block, steps)
        sink = None if refs.sinks is None else part(refs.sinks, *block.batch, block.head)[...]
        factor, log_sum = softmax.normalizer(state.peak * call.scoring.unit, state.mass, sink)
        result = total * spread(factor, total.shape)
        if call.padded:  # A query that sees nothing gets 0, whatever NaN its neighbours see.
            result = jnp.where(spread(state.mass, total.shape) == 0, 0, result)
        engine.store(block.queries(out, engine.first_row), result, *engine.resident())
        registers.store(block.per_query(lse, engine.first_row), log_sum)

    return Work(
        resident=lambda row: [block.queries(refs.query, row)],
        streamed=lambda step: [block.keys(refs.key, step), block.keys(refs.value, step)],
        steps=steps,
        compute=compute,
    )


def in_sequence(
    engine: Engine, block: Block, steps: Array, clean: Callable[[Ref, Index], None] | None = None
) -> tuple[Array, Running]:
    """Returns the weighted sum of the values, not yet normalized, and the softmax's state.

    `clean` may change each step's tile of values before it is used.
    """

    def one_step(step: Array, carry: tuple[Array, Running]) -> tuple[Array, Running]:
        total, state = carry
        [products] = engine.products((*engine.resident(), engine.wait(KEYS, step)))
        engine.release(KEYS, step)
        logits, _ = block.logits(products, engine.first_row, step)
        state, weights, decay = state.absorb(logits, block.call.scoring)
        values = engine.wait(VALUES, step)
        if clean is not None:
            clean(values, step)
        [total] = engine.accumulate([total * spread(decay, total.shape)], (weights, values))
        engine.release(VALUES, step)
        return total, state

    rows = block.tiles.rows
    zeros = registers.filled((rows, block.refs.value.shape[-1]), 0)
    return lax.fori_loop(0, steps, one_step, (zeros, Running.empty(rows)))


def _overlapped(engine: Hopper, block: Block, steps: Array) -> tuple[Array, Running]:
    """Is `in_sequence`, except that a step's softmax runs under the last one's product."""
    [query], rows = engine.resident(), block.tiles.rows

    def absorb(state: Running, step: Index, products: Array) -> tuple[Running, Array, Array]:
        engine.release(KEYS, step)
        logits, _ = block.logits(products, engine.first_row, step)
        absorbed = lax.optimization_barrier(state.absorb(logits, block.call.scoring))
        # The values are not needed yet. But this wait is a loop, and ptxas, which would otherwise
        # await the running product ahead of the exponentials, does not move code across one.
        engine.wait(VALUES, step)
        return absorbed

    def one_step(total: Ref, step: Array, carry: tuple[Running, Array]) -> tuple[Running, Array]:
        keys = engine.wait(KEYS, step)

        def start_both(products: Ref) -> Array:
            plgpu.wgmma(products, query, keys.transpose((1, 0)))
            plgpu.wgmma(total, carry[1], engine.tile(VALUES, step - 1))
            engine.end_turn()
            return plgpu.wgmma_accumulator_load(products, wait_n=1)

        engine.await_turn()
        products = pl.run_scoped(start_both, plgpu.ACC((rows, block.tiles.columns), jnp.float32))
        state, weights, decay = absorb(carry[0], step, products)
        so_far = total[...]
        engine.release(VALUES, step - 1)
        total[...] = so_far * spread(decay, total.shape)
        return state, weights.astype(query.dtype)

    def later_steps(carry: tuple[Running, Array], total: Ref) -> tuple[Array, Running]:
        state, weights = lax.fori_loop(1, steps, functools.partial(one_step, total), carry)
        plgpu.wgmma(total, weights, engine.tile(VALUES, steps - 1))
        result = total[...]
        engine.release(VALUES, steps - 1)
        engine.stop_turns()
        return result, state

    engine.start_turns()
    [products] = engine.products((query, engine.wait(KEYS, 0)))
    state, weights, _ = absorb(Running.empty(rows), 0, products)
    return pl.run_scoped(
        functools.partial(later_steps, (state, weights.astype(query.dtype))),
        plgpu.ACC((rows, block.refs.value.shape[-1]), jnp.float32),
    )
