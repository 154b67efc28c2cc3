"""Running totals on the CPU. Floats are added one after another, in float64.

So a total never falls at a positive term, and its error does not grow with the length. The lanes
are always different sums.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from jaxops.core import cpu as host
from jaxops.core.backends import Passes
from jaxops.core.cpu import Cpu
from jaxops.llvm import arrays
from jaxops.llvm.arrays import Arrays, as_one_batch
from jaxops.llvm.codegen.buffers import Buffer
from jaxops.llvm.codegen.control import Span, Var, branch, loop, vectors
from jaxops.llvm.codegen.launch import launch
from jaxops.llvm.codegen.tasks import Task
from jaxops.llvm.codegen.tile import transposed
from jaxops.llvm.codegen.values import Value, constant, index, iota, lanes, minimum, splat

# Below this many elements, a kernel saves less than it takes to call.
_SMALLEST = 2**10
# A task's columns: enough for whole cache lines, and few enough for their totals to stay in cache.
_FEWEST_COLUMNS, _MOST_COLUMNS = 64, 1024
# Along the last axis a task reads so many rows at once. More would evict each other from the cache.
_MOST_ROWS = 8


class Call(NamedTuple):
    """The reference's operand and option, and the processor."""

    x: Array
    axis: int
    cpu: Cpu


def _unsupported_reason(call: Call) -> str | None:
    return "x is bool" if call.x.dtype == bool else arrays.unsupported_reason(x=call.x)


def _slower_reason(call: Call) -> str | None:
    short = call.x.shape[call.axis] < _MOST_ROWS  # The formula then fuses into one loop.
    return "the formula is as fast at this size" if short or call.x.size < _SMALLEST else None


def _totals(cpu: Cpu, x: Array, axis: int, reverse: bool) -> Array:
    def run(batched: Arrays, _: Arrays) -> Arrays:
        x = batched["x"]
        (rows, _, columns), own = x.shape, cpu
        if columns == 1 and rows > 2:
            own = cpu._replace(lanes=min(cpu.lanes, _MOST_ROWS))
            kernel, tasks = functools.partial(_along_rows, reverse), -(-rows // own.lanes)
        else:
            parts = -(-host.cores() // rows)
            width = min(-(-columns // (parts * _FEWEST_COLUMNS)) * _FEWEST_COLUMNS, _MOST_COLUMNS)
            kernel = functools.partial(_down_columns, reverse, min(width, columns))
            tasks = rows * -(-columns // width)
        results = {"y": ShapeDtypeStruct(x.shape, x.dtype)}
        return launch(
            "cumulative_sum", kernel, own, batched, results, tasks=tasks, nanoseconds=x.size / 2
        )

    columns = x.reshape(math.prod(x.shape[:axis]), x.shape[axis], -1)
    return as_one_batch(run, {"x": columns}, {})["y"].reshape(x.shape)


def _zeros(x: Buffer) -> Value:
    return splat(constant(0, "float64" if jnp.issubdtype(x.dtype, jnp.floating) else x.dtype))


def _down_columns(reverse: bool, width: int, task: Task) -> None:
    """A task takes `width` columns of one matrix."""
    x, y = (task.buffers[name].specialized() for name in "xy")
    columns, zeros = x.traced_shape[2], _zeros(x)
    parts = -(-columns // width)
    first = task.number % parts * width
    x, y = (a.at(task.number // parts).from_column(first) for a in (x, y))
    totals = task.scratch("totals", width + lanes(), dtype=zeros.dtype)
    for whole in branch(first + width <= columns if columns % width else True):
        count = width if whole else columns % width
        for span in vectors(count):
            totals[Span(span.start, lanes())] = zeros
        for i in loop(0, x.shape[0]):
            row = x.shape[0] - 1 - i if reverse else i
            for span in vectors(count, unroll=2):
                term, own = x[row, span], Span(span.start, lanes())
                totals[own] = total = totals[own] + term.astype(zeros.dtype)
                y[row, span] = total.astype(term.dtype)


def _along_rows(reverse: bool, task: Task) -> None:
    """A task takes a row for each lane, and transposes squares. The last row may be repeated."""
    x, y = (task.buffers[name].specialized().transpose(2, 0, 1).at(0) for name in "xy")
    rows = [minimum(task.number * lanes() + i, x.shape[0] - 1) for i in range(lanes())]
    sources, targets = ([a.at(row) for row in rows] for a in (x, y))
    total, size = Var(_zeros(x)), index(x.shape[1])
    whole = size - size % lanes()

    def add(terms: Value) -> Value:
        total.value += terms.astype(total.value.dtype)
        return total.value.astype(terms.dtype)

    def square(span: Span) -> None:
        step = -1 if reverse else 1
        sums = [add(column) for column in transposed([row[span] for row in sources])[::step]]
        for row, own in zip(targets, transposed(sums[::step]), strict=True):
            row[span] = own

    for i in loop(0, whole, lanes()):
        square(Span(size - lanes() - i if reverse else i, lanes()))
    for i in loop(whole, size):
        at = size - 1 - i if reverse else i
        sums = add(x[minimum(task.number * lanes() + index(iota()), x.shape[0] - 1), at])
        for lane, row in enumerate(targets):
            row[at] = sums[lane]


def _forward(call: Call) -> tuple[Array]:
    return (_totals(call.cpu, call.x, call.axis, reverse=False),)


def _backward(call: Call, _: Sequence[Array], cotangents: Sequence[Any]) -> dict[str, Array]:
    return {"x": _totals(call.cpu, cotangents[0], call.axis, reverse=True)}


PASSES = Passes(Call, _forward, _backward, _unsupported_reason, _slower_reason)
