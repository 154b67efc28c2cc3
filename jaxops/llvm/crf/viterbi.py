"""Viterbi's algorithm, and the trellis of Paddle's `crfdecoding`."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from jaxops.core.backends import Passes
from jaxops.core.casts import nan_unless
from jaxops.core.cpu import Cpu
from jaxops.llvm import arrays
from jaxops.llvm.arrays import Arrays, as_one_batch
from jaxops.llvm.codegen.buffers import Buffer
from jaxops.llvm.codegen.control import Var, branch, loop, vectors, when
from jaxops.llvm.codegen.launch import launch
from jaxops.llvm.codegen.tasks import Task
from jaxops.llvm.codegen.values import (
    Value,
    across,
    any_lane,
    constant,
    index,
    iota,
    maximum,
    minimum,
    splat,
    where,
)
from jaxops.llvm.crf import tags
from jaxops.llvm.crf.tags import Call, padded, table


def _best_path(call: Call) -> tuple[Array, Array]:
    def run(batched: Arrays, shared: Arrays) -> Arrays:
        batch, steps = batched["valid"].shape
        results = {
            "tags": ShapeDtypeStruct((batch, steps), jnp.int32),
            "score": ShapeDtypeStruct((batch,), jnp.float32),
            "alphas": ShapeDtypeStruct((batch, steps, len(shared["start"])), jnp.float32),
        }
        time = tags.nanoseconds(call.cpu, batched["emissions"])
        found = launch(
            "viterbi", _kernel, call.cpu, batched | shared, results, tasks=batch, nanoseconds=time
        )
        return {name: found[name] for name in ("tags", "score")}

    shared = {
        "from": call.transitions,
        "into": call.transitions.T,
        "start": call.start,
        "end": call.end,
    }
    shared = {name: padded(call.cpu, x) for name, x in shared.items()}
    found = as_one_batch(run, {"emissions": call.emissions, "valid": call.valid}, shared)
    spoilt = jnp.isnan(call.transitions).any() & (call.valid.sum(1) > 1)
    score = nan_unless(~(spoilt | jnp.isnan(call.end).any()), found["score"])
    return found["tags"].astype(jax.dtypes.result_type(int)), score


def _kernel(task: Task) -> None:
    """The way forward keeps maxima alone. The way back redoes the sums of the one tag chosen."""
    emissions, alphas = (
        task.buffers[x].specialized().at(task.number) for x in ("emissions", "alphas")
    )
    valid, path = (task.buffers[name].at(task.number) for name in ("valid", "tags"))
    size, steps = alphas.traced_shape[1], index(valid.shape[0])
    message = task.scratch("message", size)
    tags.fill(message, table(task, "start").__getitem__)
    total, nans = Var(constant(0, "float64")), Var(splat(constant(False, bool)))
    for t in loop(0, steps):
        with when(valid[t]):
            shift = tags.arrive(message, emissions.at(t), alpha := alphas.at(t))
            total.value += shift.astype("float64")
            for span in vectors(size, unroll=2):
                alpha[span] = x = alpha[span] - shift
                nans.value |= x != x
            for span, top in tags.vector_times_matrix(
                alpha, table(task, "from"), -math.inf, lambda a, b, c: maximum(a + b, c), maximum
            ):
                message[span] = top

    later = Var(constant(-1, "int32"))
    for t in (steps - 1 - i for i in loop(0, steps)):
        with when(valid[t]):
            for is_last in branch(later.value < 0):
                onward = table(task, "end") if is_last else table(task, "into").at(later.value)
                later.value, top = _first_largest(alphas.at(t), onward, message)
                if is_last:
                    total.value += top.astype("float64")
        path[t] = maximum(later.value, 0)
    task.buffers["score"][task.number] = where(
        any_lane(nans.value), math.nan, total.value.astype("float32")
    )


def _first_largest(a: Buffer, b: Buffer, sums: Buffer) -> tuple[Value, Value]:
    """Returns the lowest tag with the largest sum, or 0 if all are NaN, and that sum."""
    top, size = tags.fill(sums, lambda span: a[span] + b[span]), sums.traced_shape[0]
    first = Var(splat(constant(size, "int32")))
    for span in vectors(size, unroll=2):
        tag = iota() + index(span.start).astype("int32")
        first.value = minimum(first.value, where(sums[span] == top, tag, size))
    return where(top > -math.inf, across(minimum, first.value), 0), top


class TrellisCall(NamedTuple):
    """The operands and the option of the reference's `trellis`, and the processor."""

    emissions: Array
    transitions: Array
    start: Array
    lowest: float
    cpu: Cpu


def _trellis(call: TrellisCall) -> tuple[Array, Array]:
    def run(batched: Arrays, shared: Arrays) -> Arrays:
        x = batched["emissions"]
        results = {
            "alpha": ShapeDtypeStruct(x.shape, x.dtype),
            "track": ShapeDtypeStruct(x.shape, jax.dtypes.result_type(int)),
        }
        kernel, time = (
            functools.partial(_trellis_kernel, call.lowest),
            2 * tags.nanoseconds(call.cpu, x),
        )
        return launch(
            "trellis", kernel, call.cpu, batched | shared, results, tasks=len(x), nanoseconds=time
        )

    shared = {"from": padded(call.cpu, call.transitions), "start": padded(call.cpu, call.start)}
    found = as_one_batch(run, {"emissions": call.emissions}, shared)
    return found["alpha"], found["track"]


def _trellis_kernel(lowest: float, task: Task) -> None:
    emissions, alphas, tracks = (
        task.buffers[name].specialized().at(task.number) for name in ("emissions", "alpha", "track")
    )
    count, size = (transitions := table(task, "from")).traced_shape
    message, sources = task.scratch("message", size), task.scratch("sources", size, dtype="int32")
    for span in vectors(size):
        message[span], sources[span] = table(task, "start")[span], -1
    for t in loop(0, emissions.shape[0]):
        for span, whole in tags.each(count):
            alphas[t, span], tracks[t, span] = message[whole] + emissions[t, span], sources[whole]
        for block in tags.blocks(size, most=4):
            best = [(Var(splat(lowest)), Var(splat(constant(0, "int32")))) for _ in block]
            for i in loop(0, count):
                alpha, tag = splat(alphas[t, i]), splat(i.astype("int32"))
                for span, (top, source) in zip(block, best, strict=True):
                    x = alpha + transitions[i, span]
                    # Tags rise, so a maximum takes the new one. It costs less than a blend.
                    source.value = maximum(where(x > top.value, tag, 0), source.value)
                    top.value = maximum(x, top.value)
            for span, (top, source) in zip(block, best, strict=True):
                message[span], sources[span] = top.value, source.value


BEST_PATH = Passes(Call, _best_path, None, tags.unsupported_reason)
TRELLIS = Passes(
    TrellisCall, _trellis, None, lambda call: arrays.unsupported_reason(emissions=call.emissions)
)
