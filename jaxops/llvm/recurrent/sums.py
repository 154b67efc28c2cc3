"""The matmuls that follow the loop of the backward pass. They read no padded step.

Arrays of steps are [T, B, features], but the input and its gradient are [B, T, features].
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from jaxops.core import cpu as host
from jaxops.core.cpu import Cpu
from jaxops.llvm.arrays import Arrays, as_one_batch
from jaxops.llvm.codegen import ir
from jaxops.llvm.codegen.buffers import CACHE_LINE, Buffer
from jaxops.llvm.codegen.control import Var, branch, loop, spans, vectors, when
from jaxops.llvm.codegen.launch import launch
from jaxops.llvm.codegen.tasks import Task
from jaxops.llvm.codegen.values import Value, index, minimum
from jaxops.llvm.recurrent.panels import multiply, nanoseconds, packed, strip_width, strips, units

_PADDING = CACHE_LINE // 4  # Keeps the rows of a tile in different sets of the cache.
# The steps of a task that finds the input's gradient.
_STEPS = 96
# A weight's gradient adds up so many steps at a time, in blocks of at most this side.
_TERMS, _BLOCK = 128, 256


def input_gradient(cpu: Cpu, lengths: Array, d_gates: list[Array], weight: Array) -> Array:
    """Returns the gradients of the stages' gates, side by side, times `weight.T`."""

    def run(batched: Arrays, shared: Arrays) -> Arrays:
        steps, batch, _ = batched["0"].shape
        results = {"d_x": ShapeDtypeStruct((batch, steps, size), jnp.float32)}
        time, tasks = nanoseconds(cpu, batch * steps, terms * size), -(-batch * steps // _STEPS)
        kernel = functools.partial(_input_gradient, len(axes))
        return launch(
            "recurrent_inputs",
            kernel,
            cpu,
            batched | shared,
            results,
            tasks=tasks,
            nanoseconds=time,
        )

    (size, terms), arrays = weight.shape, {str(i): d for i, d in enumerate(d_gates)}
    shared, axes = {"weight": packed(cpu, weight.T, size)}, dict.fromkeys(arrays, 1)
    return as_one_batch(run, arrays | {"lengths": lengths}, shared, axes)["d_x"]


def _input_gradient(stages: int, task: Task) -> None:
    d_x, panels = task.buffers["d_x"].specialized(), task.buffers["weight"].specialized(4)
    (batch, steps, _), size, (_, _, terms, width) = (
        d_x.shape,
        d_x.traced_shape[2],
        panels.traced_shape,
    )
    rows, sums = task.scratch("rows", _STEPS, terms + _PADDING), task.scratch("sums", _STEPS, width)
    places, count = task.scratch("places", _STEPS, 2, dtype="int64"), Var(index(0))
    for i in loop(task.number * _STEPS, minimum((task.number + 1) * _STEPS, batch * steps)):
        t, b = i // batch, i % batch
        for valid in branch(t < task.buffers["lengths"][b]):
            if not valid:
                for span in vectors(size):
                    d_x[b, t, span] = 0
                continue
            first = 0
            for d in (task.buffers[str(stage)].specialized() for stage in range(stages)):
                _copy(d.at(t, b), rows.at(count.value).part(first), d.traced_shape[2])
                first += d.traced_shape[2]
            places[count.value, 0], places[count.value, 1] = b, t
            count.value += 1
    for strip in loop(0, strips(size)):
        multiply(rows.part(0, count.value), panels.at(strip, 0), sums)
        for i in loop(0, count.value):
            for span, local in units(strip, size):
                d_x[places[i, 0], places[i, 1], span] = sums[i, local]


def _copy(source: Buffer, target: Buffer, size: int | Value) -> None:
    for span in vectors(size, unroll=4):
        target[span] = source[span]


def weight_gradient(
    cpu: Cpu, lengths: Array, fed: Array, d: Array, batch_first: bool = False
) -> tuple[Array, Array]:
    """Returns the sums over the valid steps of `outer(fed, d)`, and of `d`."""

    def formula(lengths: Array, fed: Array, d: Array) -> tuple[Array, Array]:
        valid = (jnp.arange(len(d))[:, None] < lengths)[:, :, None]
        fed, d = (jnp.where(valid, x, 0) for x in (fed.swapaxes(0, 1) if batch_first else fed, d))
        return jnp.einsum("tbi,tbo->io", fed, d), d.sum((0, 1))

    call = jax.custom_batching.custom_vmap(functools.partial(_by_kernel, cpu, batch_first))

    @call.def_vmap
    def _(size: int, mapped: Any, *arrays: Array) -> Any:
        # XLA merges a sum over the examples into its matmul. A kernel would store each result.
        return jax.vmap(formula, [0 if flag else None for flag in mapped])(*arrays), (True, True)

    return call(lengths, fed, d)


def _by_kernel(
    cpu: Cpu, batch_first: bool, lengths: Array, fed: Array, d: Array
) -> tuple[Array, Array]:
    (steps, batch, columns), rows = d.shape, fed.shape[2]
    width = strip_width(cpu, columns)
    high = min(rows, _BLOCK)
    # Narrower blocks copy `fed` more often, and give more tasks.
    wanted = -(-2 * host.cores() // -(-rows // high))
    wide = min(-(-columns // (wanted * width)) * width, _BLOCK)
    found = launch(
        "recurrent_weights",
        functools.partial(_weight_gradient, batch_first, high, wide),
        cpu,
        {"lengths": lengths, "fed": fed, "d": d},
        {
            "d_weight": ShapeDtypeStruct((rows, columns), jnp.float32),
            "d_bias": ShapeDtypeStruct((columns,), jnp.float32),
        },
        tasks=-(-rows // high) * -(-columns // wide),
        nanoseconds=nanoseconds(cpu, batch * steps, rows * columns),
    )
    return found["d_weight"], found["d_bias"]


def _weight_gradient(batch_first: bool, high: int, wide: int, task: Task) -> None:
    """A task is a block of the result. It copies `_TERMS` valid steps, and then multiplies."""
    fed, d, result = (task.buffers[name].specialized() for name in ("fed", "d", "d_weight"))
    fed, (rows, columns) = fed.transpose(1, 0) if batch_first else fed, result.traced_shape
    width, blocks = strip_width(ir.current().cpu, columns), -(-columns // wide)
    top, first = task.number // blocks * high, task.number % blocks * wide
    height = high if rows % high == 0 else minimum(high, rows - top)
    low, end = first // width, minimum((first + wide) // width, strips(columns))
    # A last row of ones gives the sum of `d`.
    left = task.scratch("left", _TERMS, -(-high // 32) * 32 + _PADDING)
    panels = task.scratch("panels", wide // width, _TERMS + 1, width)
    sums = task.scratch("sums", wide // width, high + 1, width)
    for strip in loop(0, end - low):
        for span in spans(0, width):
            for row in loop(0, height + 1):
                sums[strip, row, span] = 0
            for term in loop(0, _TERMS):
                panels[strip, term, span] = 0

    count, batch = Var(index(0)), d.shape[1]
    for i in loop(0, steps := d.shape[0] * batch):
        t, b = i // batch, i % batch
        with when(t < task.buffers["lengths"][b]):
            _copy(fed.at(t, b).part(top), left.at(count.value), height)
            left[count.value, height] = 1
            for strip in loop(low, end):
                for span, local in units(strip, columns):
                    panels[strip - low, count.value, local] = d[t, b, span]
            count.value += 1
        with when((count.value == _TERMS) | (i == steps - 1)):
            for strip in loop(0, end - low):
                panel, own = panels.at(strip).part(0, count.value), sums.at(strip)
                multiply(left.transpose(1, 0).part(0, height + 1), panel, own, own)
            count.value = 0

    for strip in loop(low, end):
        for span, local in units(strip, columns):
            for row in loop(0, height):
                result[top + row, span] = sums[strip - low, row, local]
            with when(top == 0):
                task.buffers["d_bias"][span] = sums[strip - low, height, local]
