"""Matmuls of a few rows with a weight that is packed as panels: strips of its columns."""

import functools
from collections.abc import Iterator

import jax.numpy as jnp
from jax import Array

from jaxops.core.cpu import Cpu
from jaxops.llvm.codegen import ir
from jaxops.llvm.codegen.buffers import Buffer
from jaxops.llvm.codegen.control import Span, Var, loop, spans, tiles, when
from jaxops.llvm.codegen.tile import tile_shape
from jaxops.llvm.codegen.values import Index, Value, fma, index, lanes, minimum, splat

# So many accumulators hide the latency of an FMA.
_FEWEST_SUMS = 8


def strip_width(cpu: Cpu, size: int) -> int:
    """Returns the columns of a panel, for a matrix of `size` columns."""
    return min(tile_shape(cpu)[1], -(-size // cpu.lanes)) * cpu.lanes


def packed(cpu: Cpu, weight: Array, size: int) -> Array:
    """Turns [K, blocks * size] into [strips, blocks, K, width]. Zeros fill up the last strip."""
    width = strip_width(cpu, size)
    blocks = jnp.pad(weight.reshape(len(weight), -1, size), [(0, 0), (0, 0), (0, -size % width)])
    return blocks.reshape(*blocks.shape[:2], -1, width).transpose(2, 1, 0, 3)


def multiply(left: Buffer, panel: Buffer, target: Buffer, start: Buffer | None = None) -> None:
    """Writes `left @ panel + start` to `target`, which may be `start`. `left` gives the height."""
    tallest, count = tile_shape(ir.current().cpu)[0], index(left.shape[0])
    whole = count - count % tallest
    for row in loop(0, whole, tallest):
        _tile(left, row, tallest, panel, target, start)
    for height in (n for n in (4, 2, 1) if n < tallest):
        with when((count - whole & height) != 0):
            _tile(left, count - (count - whole & 2 * height - 1), height, panel, target, start)


def _tile(
    left: Buffer, first: Value, height: int, panel: Buffer, target: Buffer, start: Buffer | None
) -> None:
    columns, rows = spans(0, panel.traced_shape[1]), [left.at(first + r) for r in range(height)]
    # A low tile keeps several sums for each result, which take the terms in turn.
    copies = min(max(_FEWEST_SUMS // (height * len(columns)), 1), 4)
    sums = [[[Var(splat(0.0)) for _ in range(copies)] for _ in columns] for _ in rows]
    for k, length in _terms(panel.shape[0]):
        for i in range(length):
            right = [panel[k + i, span] for span in columns]
            for row, own in zip(rows, sums, strict=True):
                x = splat(row[k + i])
                for y, each in zip(right, own, strict=True):
                    each[i % copies].value = fma(x, y, each[i % copies].value)
    for r, own in enumerate(sums):
        for span, each in zip(columns, own, strict=True):
            result = functools.reduce(Value.__add__, (x.value for x in each))
            target[first + r, span] = result if start is None else result + start[first + r, span]


def _terms(count: Index, unroll: int = 4) -> Iterator[tuple[Value, int]]:
    if isinstance(count, int):
        yield from tiles(count, unroll)
        return
    yield from ((k, unroll) for k in loop(0, count - count % unroll, unroll))
    yield from ((k, 1) for k in loop(count - count % unroll, count))


def strips(size: int) -> int:
    """Returns the number of strips in a matrix of `size` columns."""
    return -(-size // strip_width(ir.current().cpu, size))


def units(strip: Value, size: int) -> Iterator[tuple[Span, Span]]:
    """Covers a strip: yields each span within the matrix, and within the strip.

    A span is two vectors long, whose long chains of arithmetic then interleave.
    """
    width = strip_width(ir.current().cpu, size)
    step = lanes() if width % (2 * lanes()) else 2 * lanes()
    first, whole = strip * width, size - size % step
    if whole:
        for start in loop(first, minimum(first + width, whole), step):
            yield Span(start, step), Span(start - first, step)
    if whole < size:
        with when(strip == strips(size) - 1):
            yield Span(whole, size - whole), Span(whole % width, size - whole)


def nanoseconds(cpu: Cpu, rows: int, weights: int) -> float:
    """Estimates one core's time to multiply so many rows by a matrix of so many weights."""
    return rows * (weights / (4 * cpu.lanes) + 20)
