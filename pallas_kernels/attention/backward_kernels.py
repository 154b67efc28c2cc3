"""The backward pass: one kernel for the query's gradient, and one for the key's and the value's.

Both recompute the probabilities from the log-sum-exp. Each gradient is summed by the one block
that owns it, in a fixed order and without atomics, so results repeat exactly.

    p = exp(logits - lse)      d_logits = p * (d_out . value - baseline)
    baseline = d_out . out - d_lse
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.attention import registers, softmax, visibility
from pallas_kernels.attention.engine import Engine, Index, Ref, Work, divide, launch_blocks
from pallas_kernels.attention.forward_kernel import Block, pad_operands, tile_type
from pallas_kernels.attention.operands import (
    Call,
    Operands,
    head_of,
    pad_bias,
    pad_to,
    part,
    read_scale,
    round_up,
)
from pallas_kernels.attention.registers import COLUMNS, ROWS, spread
from pallas_kernels.attention.tiles import Tiles
from pallas_kernels.attention.visibility import Span
from pallas_kernels.gpus import limits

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


def _d_logits(p: Array, d_p: Array, baseline: Array, slope: Array | None) -> Array:
    """Returns the gradient of the scaled products."""
    gradient = p * (d_p - baseline)
    return gradient if slope is None else gradient * slope


def query_gradient(operands: Operands, upstream: Upstream, call: Call) -> Array:
    """Returns dq. Here and for the keys, the caller has zeroed all padding."""
    length, size = operands.query.shape[call.time_axis], operands.query.shape[-1]
    tiles = call.choose_tiles("dq", operands)
    operands = pad_operands("dq", operands, call, tiles)
    query, key, value = operands[:3]
    spans = visibility.key_spans(operands.start, operands.end, tiles.block_rows, tiles.columns)
    [gradient] = launch_blocks(
        call.engine("dq"),
        functools.partial(_describe_dq, call=call, tiles=tiles),
        (call.inputs(operands), spans, upstream.padded(call, query.shape[call.time_axis])),
        name="attention_dq",
        out_type=[jax.ShapeDtypeStruct(query.shape, query.dtype)],
        grid=(*query.shape[:-3], query.shape[call.head_axis], spans.shape[-2]),
        tiles=tiles,
        resident=[tile_type(tiles.rows, query), tile_type(tiles.rows, value)],
        streamed=[tile_type(tiles.columns, value), tile_type(tiles.columns, key)],
        capability=call.capability,
        interpret=call.interpret,
    )
    return call.crop(gradient, length, size)


def _describe_dq(
    position: Sequence[Index], inputs: Any, d_query: Ref, *, call: Call, tiles: Tiles
) -> Work:
    refs, spans, upstream = inputs
    block = Block.at(position, refs, spans, call, tiles)
    steps = block.span.stop - block.span.first
    value_stream, key_stream = range(2)

    def compute(engine: Engine) -> None:
        row = engine.first_row
        lse, baseline = (registers.load(block.per_query(ref, row)) for ref in upstream[1:])

        def one_step(step: Array, total: Array) -> Array:
            values, keys = engine.wait(value_stream, step), engine.wait(key_stream, step)
            query, d_out = engine.resident()
            products, d_p = engine.products((query, keys), (d_out, values))
            engine.release(value_stream, step)
            logits, slope = block.logits(products, row, step)
            p = call.scoring.exp(logits - spread(lse, logits.shape))
            d_logits = _d_logits(p, d_p, spread(baseline, p.shape), slope)
            [total] = engine.accumulate([total], (d_logits, keys))
            engine.release(key_stream, step)
            return total

        zeros = registers.filled((tiles.rows, d_query.shape[-1]), 0)
        total = lax.fori_loop(0, steps, one_step, zeros)
        engine.store(block.queries(d_query, row), total * call.scoring.scale, engine.resident()[0])

    return Work(
        resident=lambda row: [block.queries(ref, row) for ref in (refs.query, upstream.d_out)],
        streamed=lambda step: [block.keys(refs.value, step), block.keys(refs.key, step)],
        steps=steps,
        compute=compute,
    )


def key_value_gradients(
    operands: Operands, upstream: Upstream, call: Call, wanted: Sequence[str]
) -> dict[str, Array]:
    """Returns the gradients that `wanted` names: "key", "value" or both."""
    tiles, original = call.choose_tiles("dkv", operands), operands
    queries = round_up(operands.query.shape[call.time_axis], tiles.columns)
    keys = round_up(operands.key.shape[call.time_axis], tiles.block_rows)
    query = call.pad_vectors("dkv", operands.query, queries)
    key, value = (call.pad_vectors("dkv", x, keys) for x in operands[1:3])
    if len(wanted) > 1 and key.shape[-1] + value.shape[-1] > _MAX_JOINT_SIZE:
        return {x: key_value_gradients(operands, upstream, call, [x])[x] for x in wanted}

    # The tiles are transposed here, and a transposed read of global memory would not coalesce.
    biases = tuple(pad_bias(x.swapaxes(-1, -2), keys, queries) for x in operands.biases)
    d_out, lse, baseline = upstream.padded(call, queries)
    statistics = _pack(lse, baseline, operands.start, operands.end, tiles.columns)
    key_blocks = keys // tiles.block_rows
    spans = visibility.query_spans(
        operands.start, operands.end, tiles.columns, tiles.block_rows, key_blocks
    )
    operands = Operands(query, key, value, None, None, biases, None, operands.traced_scale)  # type: ignore[arg-type]

    # A block sums over its group's query heads, unless that would leave the GPU half idle.
    batch, heads = query.shape[:-3], key.shape[call.head_axis]
    if 2 * math.prod(batch) * heads * key_blocks <= limits(call.capability).multiprocessors:
        heads = query.shape[call.head_axis]

    def out_type(x: Array) -> jax.ShapeDtypeStruct:
        shape = (*batch, *((heads, keys) if call.heads_first else (keys, heads)), x.shape[-1])
        return jax.ShapeDtypeStruct(shape, x.dtype if shape == x.shape else jnp.float32)

    gradients = launch_blocks(
        call.engine("dkv"),
        functools.partial(_describe_dkv, call=call, tiles=tiles, wanted=wanted),
        (call.inputs(operands), spans, d_out, statistics),
        name="attention_d" + "".join(name[0] for name in wanted),
        out_type=[out_type(getattr(operands, name)) for name in wanted],
        grid=(*batch, heads, key_blocks),
        tiles=tiles,
        resident=[tile_type(tiles.rows, key), tile_type(tiles.rows, value)],
        streamed=[
            jax.ShapeDtypeStruct(statistics.shape[-2:], statistics.dtype),
            tile_type(tiles.columns, value),
            tile_type(tiles.columns, query),
        ],
        capability=call.capability,
        interpret=call.interpret,
    )
    return {
        name: _sum_to(gradient, getattr(original, name), call)
        for name, gradient in zip(wanted, gradients, strict=True)
    }


def _pack(lse: Array, baseline: Array, start: Array, end: Array, columns: int) -> Array:
    """Returns int32 `[..., N, query tiles, 4, columns]`, so that one copy brings a step's all."""
    floats = (lax.bitcast_convert_type(x, jnp.int32) for x in (lse, baseline))
    ranges = (visibility.pad_range(x, columns)[..., None, :] for x in (start, end))
    rows = jnp.broadcast_arrays(*floats, *ranges)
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
    tiles: Tiles,
    wanted: Sequence[str],
) -> Work:
    (*batch, own_head, index), (refs, spans, d_out, statistics) = position, inputs
    span = Span.read(spans, *batch, index)
    own_heads = outputs[0].shape[call.head_axis]
    group = refs.query.shape[call.head_axis] // own_heads
    steps = (span.stop - span.first) * group
    statistics_stream, d_out_stream, query_stream = range(3)

    def locate(step: Index) -> tuple[Index, Index]:
        """Returns a step's query head and tile of queries."""
        tile, member = divide(step, group)
        return own_head * group + member, span.first + tile

    def own_keys(ref: Ref, row: Index) -> Ref:
        head = head_of(own_head, own_heads, ref.shape[call.head_axis])
        return call.vectors(ref, batch, head, index * tiles.block_rows + row, tiles.rows)

    def streamed(step: Index) -> list[Ref]:
        head, tile = locate(step)
        first = tile * tiles.columns
        vectors = [call.vectors(x, batch, head, first, tiles.columns) for x in (d_out, refs.query)]
        return [part(statistics, *batch, head, tile), *vectors]

    def compute(engine: Engine) -> None:
        first_key = index * tiles.block_rows + engine.first_row

        def probabilities(products: Array, step: Index, numbers: Ref) -> tuple[Array, Array | None]:
            head, tile = locate(step)
            corner = (first_key, tile * tiles.columns)
            biases = [
                softmax.load_bias(part(ref, *batch, head), *corner, products.shape)
                for ref in refs.biases
            ]
            logits, slope = call.scoring.logits(products, biases, read_scale(refs, batch))

            def key_range() -> tuple[Array, Array]:
                start, end = (registers.load(numbers.at[i], COLUMNS) for i in (2, 3))
                return start - first_key, end - first_key

            logits = softmax.hide_outside_range(logits, span.on_edge(tile), key_range, ROWS)
            return call.scoring.exp(logits - _unpack(numbers.at[0], logits.shape)), slope

        def one_step(step: Array, totals: Sequence[Array]) -> Sequence[Array]:
            numbers, d_outs, queries = (engine.wait(stream, step) for stream in range(3))
            keys, values = engine.resident()
            pairs = [(keys, queries), (values, d_outs)] if "key" in wanted else [(keys, queries)]
            products, *d_p = engine.products(*pairs)
            p, slope = probabilities(products, step, numbers)
            terms = {"value": (p, d_outs)}
            if "key" in wanted:
                baseline = _unpack(numbers.at[1], p.shape)
                terms["key"] = _d_logits(p, d_p[0], baseline, slope), queries
            engine.release(statistics_stream, step)
            totals = engine.accumulate(totals, *(terms[name] for name in wanted))
            engine.release(d_out_stream, step)
            engine.release(query_stream, step)
            return list(totals)

        zeros = [registers.filled((tiles.rows, ref.shape[-1]), 0) for ref in outputs]
        totals = lax.fori_loop(0, steps, one_step, zeros)
        keys, values = engine.resident()
        for name, ref, total in zip(wanted, outputs, totals, strict=True):
            result, spare = (total * call.scoring.scale, keys) if name == "key" else (total, values)
            engine.store(own_keys(ref, engine.first_row), result, spare)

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
