"""`segment_reduce` on the CPU. A task owns a run of the segments, and takes their rows in order.

Sums accumulate in float64, where no square of a float32 leaves the range.
"""

import functools
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from jaxops.core import cpu as host
from jaxops.core.backends import Passes
from jaxops.core.cpu import Cpu
from jaxops.llvm import arrays
from jaxops.llvm.codegen import formulas
from jaxops.llvm.codegen.buffers import Buffer
from jaxops.llvm.codegen.control import Span, loop, vectors, when
from jaxops.llvm.codegen.launch import launch
from jaxops.llvm.codegen.tasks import Task
from jaxops.llvm.codegen.values import Value, constant, index, intrinsic, maximum, where
from jaxops.numerics.reductions import ADD, LARGEST, NORM2, Reduction

# Each task reads all ids. With narrower rows, that is most of the work.
_FEWEST_SHARED_COLUMNS = 16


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


def _forward(call: Call) -> list[Array]:
    x, reduction = call.x.reshape(len(call.x), -1), call.reduction
    shape = call.count, x.shape[1]
    # Without 64-bit types, JAX cannot name an array of float64.
    results = {
        "values": ShapeDtypeStruct(shape, call.dtype),
        "totals": ShapeDtypeStruct((*shape, 1 + (reduction.operator == ADD)), jnp.uint32),
    }
    if call.indexed:
        results["winners"] = ShapeDtypeStruct(shape, jnp.int32)
    if reduction.averaged:
        results["sizes"] = jnp.zeros(call.count, jnp.int32)
    found = launch(
        "segment_reduce",
        functools.partial(_kernel, reduction),
        call.cpu,
        {"x": x, "ids": call.ids},
        results,
        tasks=min(host.cores(), call.count) if shape[1] >= _FEWEST_SHARED_COLUMNS else 1,
        nanoseconds=(x.size + 2 * math.prod(shape)) / 4,
    )
    names = ("values", "winners")[: 1 + call.indexed]
    return [found[name].reshape(call.count, *call.x.shape[1:]) for name in names]


def _kernel(reduction: Reduction, task: Task) -> None:
    x, values = (task.buffers[name].specialized() for name in ("x", "values"))
    winners = task.buffers["winners"].specialized() if "winners" in task.buffers else None
    wide, columns = "float64" if reduction.operator == ADD else "float32", x.traced_shape[1]
    totals = arrays.viewed(task.buffers["totals"], wide, *values.shape)
    first, end = (values.shape[0] * (task.number + i) // task.sizes["tasks"] for i in range(2))
    for segment in loop(first, end):
        for span in vectors(columns):
            totals[segment, span] = constant(reduction.identity(jnp.float32), wide)
            if winners is not None:
                winners[segment, span] = -1

    for row in loop(0, x.shape[0]):
        segment = index(task.buffers["ids"][row])
        with when((segment >= first) & (segment < end)):
            if reduction.averaged:
                task.buffers["sizes"][segment] += 1
            for span in vectors(columns, unroll=4):
                term = x[row, span]
                term = term if reduction is NORM2 else formulas.apply(reduction.lift, term)
                _add(
                    reduction,
                    term.astype(wide),
                    row,
                    span,
                    totals.at(segment),
                    winners and winners.at(segment),
                )

    for segment in loop(first, end):
        for span in vectors(columns):
            total = totals[segment, span]
            if reduction.averaged:
                total /= maximum(task.buffers["sizes"][segment], 1).astype(wide)
            total = intrinsic("sqrt", total) if reduction is NORM2 else total
            values[segment, span] = total.astype("float32")


def _add(
    reduction: Reduction,
    term: Value,
    row: Value,
    span: Span,
    totals: Buffer,
    winners: Buffer | None,
) -> None:
    total = totals[span]
    if reduction.operator == ADD:
        totals[span] = total + (term * term if reduction is NORM2 else term)
    elif not reduction.picks:
        totals[span] = total * term
    else:  # The first NaN wins.
        wins = ~(term <= total if reduction.operator == LARGEST else term >= total) & (
            total == total
        )
        totals[span] = where(wins, term, total)
        if winners is not None:
            winners[span] = where(wins | (winners[span] < 0), row.astype("int32"), winners[span])


PASSES = Passes(Call, _forward, None, _unsupported_reason)
