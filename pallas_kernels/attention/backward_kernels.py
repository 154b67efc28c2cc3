"""The backward pass: one kernel for the query's gradient, and one for the key's and the value's.

Both recompute the probabilities from the log-sum-exp. Each gradient is summed by the one block
that owns it, in a fixed order and without atomics, so results repeat exactly.

    p = exp(logits - lse)      d_logits = p * (d_out . value - baseline)
    baseline = d_out . out - d_lse

Dropout zeroes or rescales `d_out . value` there, and `p` where it multiplies `d_out`.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.attention import dropout, registers, softmax, visibility
from pallas_kernels.attention.biases import Streams
from pallas_kernels.attention.engine import Engine, Index, Ref, Work, divide, launch_blocks
from pallas_kernels.attention.forward_kernel import Block, pad_operands, plan_blocks, tile_type
from pallas_kernels.attention.operands import (
    Call,
    Operands,
    adjusted_logits,
    by_tile,
    head_of,
    pad_bias,
    pad_to,
    pairs_at,
    part,
    read_scale,
    tile_start,
)
from pallas_kernels.attention.registers import COLUMNS, ROWS, spread
from pallas_kernels.attention.tiles import Tiles
from pallas_kernels.attention.visibility import Span, Visits
from pallas_kernels.gpus import WARPGROUP_SIZE

# Beyond this sum of head sizes, the two gradients do not fit the registers together.
_MAX_JOINT_SIZE = 256


class Upstream(NamedTuple):
    """What the backward kernels need besides the operands."""

    d_out: Array
    lse: Array  # [..., N, T], in the kernel's unit of logits; +inf for a query that sees nothing
    baseline: Array  # [..., N, T]

    def padded(self, call: Call, length: int) -> "Upstream":
        return Upstream(
            call.for_copying(call.pad_vectors("dq", self.d_out, length)),
            pad_to(self.lse, -1, length, constant_values=jnp.inf),
            pad_to(self.baseline, -1, length),
        )


def _d_logits(call: Call, p: Array, d_p: Array, baseline: Array, slope: Array | None) -> Array:
    """Returns the gradient of the scaled products."""
    gradient = p * ((d_p * call.dropout_gain if call.dropout_rate else d_p) - baseline)
    gradient = gradient if slope is None else gradient * slope
    # A function's slope on a hidden pair may be NaN.
    return gradient if call.functions is None else jnp.where(p == 0, 0, gradient)


def _probabilities(call: Call, logits: Array, lse: Array) -> Array:
    p = call.scoring.exp(logits - lse)
    if call.functions is None:
        return p
    # A function may give anything for a query that only fills up a tile.
    return jnp.where((logits == -jnp.inf) | (lse == jnp.inf), 0, p)


def query_gradient(operands: Operands, upstream: Upstream, call: Call) -> Array:
    """Returns dq. Here and for the keys, the caller has zeroed all padding."""
    length, size = operands.query.shape[call.time_axis], operands.query.shape[-1]
    tiles, lengths = call.choose_tiles("dq", operands), (length, operands.key.shape[call.time_axis])
    operands = pad_operands("dq", operands, call, tiles)
    query, key, value = operands[:3]
    grid, tables = plan_blocks(operands, call, tiles, lengths)
    biases = call.stream_biases("dq", operands, tiles, 1)
    [gradient] = launch_blocks(
        call.engine("dq"),
        functools.partial(_describe_dq, call=call, biases=biases),
        (call.inputs(operands), tables, upstream.padded(call, query.shape[call.time_axis])),
        name="attention_dq",
        out_type=[jax.ShapeDtypeStruct(query.shape, query.dtype)],
        grid=grid,
        abreast=call.abreast(grid, key, value),
        tiles=tiles,
        resident=[tile_type(tiles.rows, query), tile_type(tiles.rows, value)],
        streamed=[
            tile_type(tiles.columns, value),
            *biases.types(operands.biases),
            tile_type(tiles.columns, key),
        ],
        capability=call.capability,
        interpret=call.interpret,
        exact_math=call.exact_math,
    )
    return call.crop(gradient, length, size)


def _describe_dq(
    position: Sequence[Index], inputs: Any, d_query: Ref, *, call: Call, biases: Streams
) -> Work:
    refs, tables, upstream = inputs
    block = Block.at(position, refs, tables, call, biases)
    steps = block.visits.count
    value_stream, key_stream = 0, biases.next_stream

    def compute(engine: Engine) -> None:
        row = engine.first_row
        lse, baseline = (registers.load(block.per_query(ref, row)) for ref in upstream[1:])

        def one_step(step: Array, total: Array) -> Array:
            values, keys = engine.wait(value_stream, step), engine.wait(key_stream, step)
            query, d_out = engine.resident()
            products, d_p = engine.products((query, keys), (d_out, values))
            engine.release(value_stream, step)
            logits, slope = block.logits(products, engine, step, with_slope=True)
            p = _probabilities(call, logits, spread(lse, logits.shape))
            d_p = block.dropped(d_p, row, step)
            d_logits = _d_logits(call, p, d_p, spread(baseline, p.shape), slope)
            [total] = engine.accumulate([total], (d_logits, keys))
            engine.release(key_stream, step)
            return total

        zeros = registers.filled((block.tiles.rows, d_query.shape[-1]), 0)
        total = lax.fori_loop(0, steps, one_step, zeros)
        total, length = total * call.scoring.scale, d_query.shape[call.time_axis]
        own = block.queries(d_query, row)
        engine.store_own(own, total, block.first_query, length, engine.resident()[0])

    return Work(
        resident=lambda row: [block.queries(ref, row) for ref in (refs.query, upstream.d_out)],
        streamed=functools.partial(block.streamed, refs.value, refs.key),
        steps=steps,
        compute=compute,
    )


def key_value_gradients(
    operands: Operands, upstream: Upstream, call: Call, wanted: Sequence[str]
) -> dict[str, Array]:
    """Returns the gradients that `wanted` names: "key", "value" or both."""
    tiles, original = call.choose_tiles("dkv", operands), operands
    queries = call.length_in_tiles(operands.query, tiles.columns)
    keys = call.length_in_tiles(operands.key, tiles.block_rows)
    query = call.pad_vectors("dkv", operands.query, queries)
    key, value = (call.pad_vectors("dkv", x, keys) for x in operands[1:3])
    if len(wanted) > 1 and key.shape[-1] + value.shape[-1] > _MAX_JOINT_SIZE:
        return {x: key_value_gradients(operands, upstream, call, [x])[x] for x in wanted}

    # The tiles are transposed here, and a transposed read of global memory would not coalesce.
    biases = tuple(pad_bias(x.swapaxes(-1, -2), keys, queries) for x in operands.biases)
    d_out, lse, baseline = upstream.padded(call, queries)
    key_blocks, spans = -(-keys // tiles.block_rows), None
    ranges = (operands.start, operands.end) if call.band is None else ()
    statistics = _pack(lse, baseline, ranges, tiles.columns)
    if ranges:
        spans = visibility.query_spans(*ranges, tiles.columns, tiles.block_rows, key_blocks)
    unused: Any = dict.fromkeys(("start", "end", "sinks"))
    operands = operands._replace(query=query, key=key, value=value, biases=biases, **unused)

    # A block sums over its group's query heads, unless that would leave the GPU half idle.
    batch, heads = query.shape[:-3], key.shape[call.head_axis]
    if 2 * math.prod(batch) * heads * key_blocks <= call.multiprocessors:
        heads = query.shape[call.head_axis]

    def out_type(x: Array) -> jax.ShapeDtypeStruct:
        shape = (*batch, *((heads, keys) if call.heads_first else (keys, heads)), x.shape[-1])
        return jax.ShapeDtypeStruct(shape, x.dtype if shape == x.shape else jnp.float32)

    streams = call.stream_biases("dkv", operands, tiles, 0)
    gradients = launch_blocks(
        call.engine("dkv"),
        functools.partial(_describe_dkv, call=call, biases=streams, wanted=wanted),
        (call.inputs(operands), spans, _listed(original, call, tiles, heads), d_out, statistics),
        name="attention_d" + "".join(name[0] for name in wanted),
        out_type=[out_type(getattr(operands, name)) for name in wanted],
        grid=(*batch, heads, key_blocks),
        abreast=call.abreast((*batch, heads, key_blocks), query, upstream.d_out),
        tiles=tiles,
        resident=[tile_type(tiles.rows, key), tile_type(tiles.rows, value)],
        streamed=[
            *streams.types(biases),
            jax.ShapeDtypeStruct(statistics.shape[-2:], statistics.dtype),
            tile_type(tiles.columns, value),
            tile_type(tiles.columns, query),
        ],
        capability=call.capability,
        interpret=call.interpret,
        exact_math=call.exact_math,
    )
    return {
        name: _sum_to(gradient, getattr(original, name), call)
        for name, gradient in zip(wanted, gradients, strict=True)
    }


def _listed(operands: Operands, call: Call, tiles: Tiles, heads: int) -> Array | None:
    """Lists the tiles of queries for each block of keys, which serves a share of the heads."""
    if call.functions is None or (blocks := operands.blocks) is None:
        return None
    if blocks.shape[-3] > 1:
        blocks = blocks.reshape(*blocks.shape[:-3], heads, -1, *blocks.shape[-2:])
        blocks = (blocks.max(-3) > 0).astype(jnp.int8) + (blocks.min(-3) > 1)
    queries, keys = (x.shape[call.time_axis] for x in operands[:2])
    count, size = -(-keys // tiles.block_rows), call.functions.block_size
    spans = visibility.query_spans(
        operands.start, operands.end, tiles.columns, tiles.block_rows, count
    )
    tile = (tiles.block_rows, tiles.columns)
    return visibility.listed_tiles(blocks.swapaxes(-1, -2), size, (keys, queries), tile, spans)


def _pack(lse: Array, baseline: Array, ranges: Sequence[Array], columns: int) -> Array:
    """Returns int32 `[..., N, query tiles, 2 or 4, columns]`: one copy brings a step's all."""
    floats = (lax.bitcast_convert_type(by_tile(x, columns), jnp.int32) for x in (lse, baseline))
    ranges = [visibility.pad_range(x, columns)[..., None, :] for x in ranges]
    rows = jnp.broadcast_arrays(*floats, *ranges)
    if len(rows) * columns < WARPGROUP_SIZE:  # `cp.async` needs an element for each thread.
        rows *= 2
    return jnp.stack([x.reshape(*x.shape[:-1], -1, columns) for x in rows], -2)


def _sum_to(gradient: Array, x: Array, call: Call) -> Array:
    """Crops a gradient, and sums it over the heads and batch rows that share `x`."""
    gradient = call.crop(gradient, x.shape[call.time_axis], x.shape[-1])
    axis = x.ndim + call.head_axis
    grouped = (*gradient.shape[:axis], x.shape[axis], -1, *gradient.shape[axis + 1 :])
    gradient = gradient.reshape(grouped).sum(axis + 1)
    return sum_over_shared(gradient, x)


def sum_over_shared(gradient: Array, x: Array) -> Array:
    """Sums a gradient over the axes along which `x` is broadcast."""
    shared = tuple(axis for axis, size in enumerate(x.shape) if size != gradient.shape[axis])
    return gradient.sum(shared, keepdims=True).astype(x.dtype)


def _describe_dkv(
    position: Sequence[Index],
    inputs: Any,
    *outputs: Ref,
    call: Call,
    biases: Streams,
    wanted: Sequence[str],
) -> Work:
    (*batch, own_head, index), (refs, spans, listed, d_out, statistics) = position, inputs
    tiles, num_queries, num_keys = biases.tiles, *(x.shape[call.time_axis] for x in refs[:2])
    corner_key = tile_start(index, tiles.block_rows, num_keys)
    band = None if call.band is None else call.band.transposed()
    if band is None:
        span = Span.read(spans, *batch, index)
    else:
        span = Span(*band.span(corner_key, tiles.block_rows, tiles.columns))
    own_heads = outputs[0].shape[call.head_axis]
    group = refs.query.shape[call.head_axis] // own_heads
    visits = Visits(span, None if listed is None else part(listed, *batch, own_head, index))
    steps = visits.count * group
    statistics_stream, d_out_stream, query_stream = own_streams = [
        biases.next_stream + i for i in range(3)
    ]

    def locate(step: Index) -> tuple[Index, Index]:
        """Returns a step's query head and tile of queries."""
        tile, member = divide(step, group)
        return own_head * group + member, visits.tile(tile)

    def own_keys(ref: Ref, row: Index) -> Ref:
        head = head_of(own_head, own_heads, ref.shape[call.head_axis])
        return call.vectors(ref, batch, head, corner_key + row, tiles.rows)

    def matrices(head: Index) -> list[Ref]:
        return [part(ref, *batch, head) for ref in refs.biases]

    def streamed(step: Index) -> list[Ref]:
        head, tile = locate(step)
        first = tile_start(tile, tiles.columns, num_queries)
        vectors = [call.vectors(x, batch, head, first, tiles.columns) for x in (d_out, refs.query)]
        sources = biases.sources(matrices(head), corner_key, first)
        return [*sources, part(statistics, *batch, head, tile), *vectors]

    def compute(engine: Engine) -> None:
        first_key = corner_key + engine.first_row

        def probabilities(products: Array, step: Index, numbers: Ref) -> tuple[Array, Array | None]:
            head, tile = locate(step)
            column = tile * tiles.columns
            terms = biases.read(engine, step, matrices(head), corner_key, column)
            pairs = pairs_at(refs, call, batch, head, column, first_key, ROWS, products.shape)
            scale, partial = read_scale(refs, batch), visits.is_partial(divide(step, group)[0])
            logits, slope = adjusted_logits(
                call, products, terms, scale, pairs, partial, "key" in wanted
            )

            def key_range() -> tuple[Array, Array]:
                if band is not None:
                    start, end = band.ranges(first_key, tiles.rows)
                    first = tile_start(tile, tiles.columns, num_queries)
                    return jnp.maximum(start, column) - first, end - first
                start, end = (registers.load(numbers.at[i], COLUMNS) for i in (2, 3))
                return start - first_key, end - first_key

            along = ROWS if band is None else COLUMNS
            logits = softmax.hide_outside_range(logits, span.on_edge(tile), key_range, along)
            return _probabilities(call, logits, _unpack(numbers.at[0], logits.shape)), slope

        def dropped(step: Index, *xs: Array) -> Sequence[Array]:
            if refs.dropout_seeds is None:
                return xs
            head, tile = locate(step)
            seeds = part(refs.dropout_seeds, *batch, head)
            corner = (first_key, tile_start(tile, tiles.columns, num_queries))
            keep = dropout.keep_tile(seeds, corner, xs[0].shape, ROWS, call.dropout_rate)
            return [jnp.where(keep, x, 0) for x in xs]

        def one_step(step: Array, totals: Sequence[Array]) -> Sequence[Array]:
            numbers, d_outs, queries = (engine.wait(stream, step) for stream in own_streams)
            keys, values = engine.resident()
            pairs = [(keys, queries), (values, d_outs)] if "key" in wanted else [(keys, queries)]
            products, *d_p = engine.products(*pairs)
            p, slope = probabilities(products, step, numbers)
            weights, *d_p = dropped(step, p, *d_p)
            terms = {"value": (weights, d_outs)}
            if "key" in wanted:
                baseline = _unpack(numbers.at[1], p.shape)
                terms["key"] = _d_logits(call, p, d_p[0], baseline, slope), queries
            engine.release(statistics_stream, step)
            totals = engine.accumulate(totals, *(terms[name] for name in wanted))
            engine.release(d_out_stream, step)
            engine.release(query_stream, step)
            return list(totals)

        zeros = [registers.filled((tiles.rows, ref.shape[-1]), 0) for ref in outputs]
        totals = lax.fori_loop(0, steps, one_step, zeros)
        keys, values = engine.resident()
        for name, ref, total in zip(wanted, outputs, totals, strict=True):
            gain = call.scoring.scale if name == "key" else call.dropout_gain
            spare = keys if name == "key" else values
            own = own_keys(ref, engine.first_row)
            engine.store_own(own, total * gain, corner_key, num_keys, spare)

    return Work(
        resident=lambda row: [own_keys(refs.key, row), own_keys(refs.value, row)],
        streamed=streamed,
        steps=steps,
        compute=compute,
    )


def _unpack(ref: Ref, shape: tuple[int, ...]) -> Array:
    """Spreads a float32 row of the packed statistics over a tile."""
    vector = lax.bitcast_convert_type(registers.load(ref, COLUMNS), jnp.float32)
    return spread(vector, shape, COLUMNS)
