"""Vectors over the tags. Each is filled up to whole vectors, with scores of -inf."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxops.core.cpu import Cpu
from jaxops.llvm import arrays
from jaxops.llvm.codegen.buffers import Buffer
from jaxops.llvm.codegen.control import Span, Var, spans, tiles, vectors
from jaxops.llvm.codegen.tasks import Task
from jaxops.llvm.codegen.values import Value, across, iota, is_finite, lanes, maximum, splat, where


class Call(NamedTuple):
    """The operands and options of the reference, and the processor."""

    emissions: Array
    valid: Array
    transitions: Array
    start: Array
    end: Array
    cpu: Cpu
    marginals: bool = False
    saving: bool = False


def unsupported_reason(call: Call) -> str | None:
    return arrays.unsupported_reason(emissions=call.emissions)


def nanoseconds(cpu: Cpu, emissions: Array) -> float:
    """Estimates one core's time for a walk over the batch."""
    batch, steps, tags = emissions.shape
    return batch * steps * (20 + tags * tags / (2 * cpu.lanes))


def padded(cpu: Cpu, x: Array, fill: float = -math.inf) -> Array:
    """Fills up the last axis."""
    widths = [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % cpu.lanes)]
    return jnp.pad(x, widths, constant_values=fill)


def table(task: Task, name: str) -> Buffer:
    """Returns an operand whose axes are all tags."""
    return task.buffers[name].specialized(len(task.buffers[name].shape))


def each(count: int) -> Iterator[tuple[Span, Span]]:
    """Yields each span of `count` tags, and the whole vector that holds it."""
    for span in vectors(count, unroll=2):
        yield span, Span(span.start, lanes())


def scores(x: Buffer, span: Span) -> Value:
    """Loads from a row that is not filled up."""
    return x[span] if span.length == lanes() else where(iota() < span.length, x[span], -math.inf)


def fill(target: Buffer, function: Callable[[Span], Value]) -> Value:
    """Writes a vector of scores, and returns the largest that is not NaN."""
    top = Var(splat(-math.inf))
    for span in vectors(target.shape[0], unroll=2):
        target[span] = x = function(span)
        top.value = maximum(x, top.value)
    return across(maximum, top.value)


def finite(top: Value) -> Value:
    """Returns what to take out of scores, given their maximum."""
    return where(is_finite(top), top, 0)


def arrive(message: Buffer, emission: Buffer, alpha: Buffer) -> Value:
    """Writes the sum of the message and the emissions to `alpha`. Returns its `finite` maximum."""
    top = Var(splat(-math.inf))
    for span, whole in each(emission.traced_shape[0]):
        alpha[whole] = x = message[whole] + scores(emission, span)
        top.value = maximum(x, top.value)
    return finite(across(maximum, top.value))


def blocks(size: int, most: int = 8) -> Iterator[list[Span]]:
    """Cuts a filled-up vector into runs of `most` vectors, whose results stay in registers."""
    for start, length in tiles(size, most * lanes()):
        yield spans(start, length)


def vector_times_matrix(
    x: Buffer,
    matrix: Buffer,
    identity: float,
    step: Callable[[Value, Value, Value], Value],
    join: Callable[[Value, Value], Value],
) -> Iterator[tuple[Span, Value]]:
    """Yields the totals of the columns. `step` takes `x[i]`, a part of row i, and a total."""
    rows, columns = matrix.traced_shape
    for block in blocks(columns):
        copies = min(8 // len(block), 4)  # Independent totals hide a step's latency.
        totals = [[Var(splat(identity)) for _ in range(copies)] for _ in block]
        for first, length in tiles(rows, 4):
            for i in range(length):
                factor = splat(x[first + i])
                for span, own in zip(block, totals, strict=True):
                    total = own[i % copies]
                    total.value = step(factor, matrix[first + i, span], total.value)
        for span, own in zip(block, totals, strict=True):
            yield span, functools.reduce(join, (total.value for total in own))
