"""`segment_reduce` on the CPU. A task owns a run of the segments, and takes their rows in order.

Sums accumulate in float64, where no square of a float32 leaves the range.
"""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from jaxops.core import cpu as host
from jaxops.core.backends import Passes
from jaxops.core.cpu import Cpu
from jaxops.llvm import arrays
from jaxops.llvm.codegen import formulas
from jaxops.llvm.codegen.control import Span, loop, vectors
from jaxops.llvm.codegen.launch import launch
from jaxops.llvm.codegen.masks import true_lanes
from jaxops.llvm.codegen.tasks import Task
from jaxops.llvm.codegen.values import Value, constant, intrinsic, maximum, minimum, where
from jaxops.numerics.reductions import ADD, LARGEST, NORM2, Reduction

# Each task reads all ids, so many at a time. That is little beside its share of so many columns.
_GROUP, _COLUMNS_PER_TASK = 32, 4
# With rows of fewer numbers, the tasks would read the same cache lines.
_FEWEST_SHARED_COLUMNS = 16
# A task's totals should stay in its core's cache.
_TOTALS = 2**15


class Call(NamedTuple):
    """The reference's operands and options, and the processor."""

    x: Array
    ids: Array
    reduction: Reduction
    count: int  # type: ignore[assignment]
    dtype: Any
    in_order: bool
    indexed: bool
    cpu: Cpu


def _unsupported_reason(call: Call) -> str | None:
    if call.x.dtype not in (jnp.float32, jnp.float16, jnp.bfloat16):
        return f"x is {call.x.dtype}"
    return arrays.unsupported_shape(call.x) if call.count else "an axis is empty"


def _slower_reason(call: Call) -> str | None:
    plain = call.reduction.operator != ADD and not call.indexed
    return "XLA's scatter is as fast" if plain else None


def _forward(call: Call) -> list[Array]:
    x = call.x.reshape(len(call.x), -1)
    shape = count, columns = call.count, x.shape[1]
    results = {"values": ShapeDtypeStruct(shape, call.dtype)}
    if call.indexed:
        results["winners"] = ShapeDtypeStruct(shape, jnp.int32)
    tasks = -(-count * columns // (_TOTALS * host.cores())) * host.cores()
    tasks = min(tasks, columns // _COLUMNS_PER_TASK) if columns >= _FEWEST_SHARED_COLUMNS else 1
    run = -(-count // tasks)
    found = launch(
        "segment_reduce",
        functools.partial(_kernel, call.reduction, run),
        call.cpu,
        {"x": x, "ids": jnp.pad(call.ids, (0, -len(x) % _GROUP), constant_values=-1)},
        results,
        tasks=-(-count // run),
        nanoseconds=(x.size + 2 * count * columns) / 4,
    )
    return [y.reshape(count, *call.x.shape[1:]) for y in found.values()]


def _kernel(reduction: Reduction, run: int, task: Task) -> None:
    x, values = (task.buffers[name].specialized() for name in ("x", "values"))
    wide, columns = "float64" if reduction.operator == ADD else "float32", x.traced_shape[1]
    first, ids = task.number * run, task.buffers["ids"]
    count = minimum(run, values.shape[0] - first)
    totals = task.scratch("totals", run, columns, dtype=wide)
    sizes = task.scratch("sizes", run * reduction.averaged, dtype="int32")
    winners = (
        task.buffers["winners"].specialized().part(first) if "winners" in task.buffers else None
    )
    for segment in loop(0, count):
        if reduction.averaged:
            sizes[segment] = 0
        for span in vectors(columns):
            totals[segment, span] = constant(reduction.identity(jnp.float32), wide)
            if winners is not None:
                winners[segment, span] = -1

    for start in loop(0, ids.shape[0], _GROUP):
        own = (ids[Span(start, _GROUP)] - first.astype("int32")).astype("uint32")
        for row in (start + lane for lane in true_lanes(own < count.astype("uint32"))):
            segment = ids[row] - first
            if reduction.averaged:
                sizes[segment] += 1
            for span in vectors(columns, unroll=4):
                term = x[row, span]
                term = term if reduction is NORM2 else formulas.apply(reduction.lift, term)
                total = totals[segment, span]
                totals[segment, span] = new = _combined(reduction, total, term.astype(wide))
                if winners is not None:
                    earlier = winners[segment, span]
                    wins = ((new != total) & (total == total)) | (earlier < 0)
                    winners[segment, span] = maximum(where(wins, row.astype("int32"), -1), earlier)

    for segment in loop(0, count):
        for span in vectors(columns):
            total = totals[segment, span]
            if reduction.averaged:
                total /= maximum(sizes[segment], 1).astype(wide)
            total = intrinsic("sqrt", total) if reduction is NORM2 else total
            values[first + segment, span] = total.astype("float32")


def _combined(reduction: Reduction, total: Value, term: Value) -> Value:
    if reduction.operator == ADD:
        return total + (term * term if reduction is NORM2 else term)
    if not reduction.picks:
        return total * term
    better = (maximum if reduction.operator == LARGEST else minimum)(term, total)
    # All bits set is a NaN. LLVM would make a select a masked store, which is slow on AMD's cores.
    return (better.view("int32") | where(term != term, constant(-1, "int32"), 0)).view("float32")


PASSES = Passes(Call, _forward, None, _unsupported_reason, _slower_reason)
