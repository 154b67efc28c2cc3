"""`quantize_weight` in one pass. A task is a row, and the scales to try lie along the lanes."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops.core.backends import Passes
from jaxops.core.cpu import Cpu
from jaxops.llvm.arrays import unsupported_reason
from jaxops.llvm.codegen import formats
from jaxops.llvm.codegen.buffers import Buffer
from jaxops.llvm.codegen.control import Span, Var, loop, vectors
from jaxops.llvm.codegen.launch import launch
from jaxops.llvm.codegen.tasks import Task
from jaxops.llvm.codegen.values import (
    Value,
    across,
    any_lane,
    clip,
    fma,
    iota,
    is_finite,
    lanes,
    maximum,
    minimum,
    shuffle,
    splat,
    where,
)
from jaxops.numerics.groups import DIVISORS

_ATTEMPTS = 8
# Adding it and taking it away rounds to the nearest integer.
_ROUNDER = 1.5 * 2**23


class Call(NamedTuple):
    """The reference's operand and options, and the processor."""

    weight: Array
    bits: int
    groups: int
    cpu: Cpu


def _kernel(bits: int, groups: int, task: Task) -> None:
    row, values, scales = (
        task.buffers[name].specialized().at(task.number) for name in ("weight", "values", "scale")
    )
    size, limit = row.traced_shape[0] // groups, 2 ** (bits - 1)
    for group in loop(0, groups):
        x = row.part(group * size, size)
        low, high, bad = Var(splat(0.0)), Var(splat(0.0)), Var(splat(0.0) != 0)
        for span in vectors(size):
            low.value, high.value = maximum(-x[span], low.value), maximum(x[span], high.value)
            bad.value |= ~is_finite(x[span])
        sides, broken = [across(maximum, side.value) for side in (low, high)], any_lane(bad.value)
        scale = _best_size(x, size, bits, maximum(*sides), minimum(*sides))
        scale = where(sides[1] > sides[0], -scale, scale)
        scales[group] = where(broken, np.nan, scale)
        for span in vectors(size):
            rounded = clip(x[span] * _inverse(scale) + _ROUNDER - _ROUNDER, -limit, limit - 1)
            codes, start = where(broken, 0, rounded).astype("int32"), group * size + span.start
            if bits == 8:
                values[Span(start, span.length)] = codes
            else:
                even, odd = (shuffle(codes, range(i, 2 * lanes(), 2)) for i in (0, 1))
                values[Span(start // 2, (span.length + 1) // 2)] = even & 15 | odd << 4


def _inverse(x: Value) -> Value:
    return where(x == 0, 0, 1 / x)


def _best_size(x: Buffer, count: int, bits: int, largest: Value, other: Value) -> Value:
    """Returns the magnitude of the scale, given the largest magnitudes of the two signs."""
    factors, limit = splat(1 / DIVISORS[bits][0], _ATTEMPTS), 2 ** (bits - 1)
    for lane, divisor in enumerate(DIVISORS[bits]):
        factors = where(iota(_ATTEMPTS) == lane, 1 / divisor, factors)
    stored = np.dtype(jnp.bfloat16)
    sizes = formats.decode(formats.encode(largest * factors, stored), stored)
    inverse, squares = _inverse(sizes), [Var(splat(0.0, _ATTEMPTS)) for _ in range(2 - count % 2)]
    for first in loop(0, count, len(squares)):
        for i, total in enumerate(squares):
            exact = x[first + i] * inverse
            error = exact - (exact + _ROUNDER - _ROUNDER)
            total.value = fma(error, error, total.value)
    share = sizes * _inverse(largest)
    errors = functools.reduce(Value.__add__, (total.value for total in squares)) * (share * share)
    fits = (largest * inverse <= limit + 0.5) & (other * inverse <= limit - 0.5)
    errors = where(fits, errors, math.inf)
    best, least = sizes[0], errors[0]
    for lane in range(1, len(DIVISORS[bits])):
        best, least = where(errors[lane] < least, sizes[lane], best), minimum(errors[lane], least)
    return best


def _forward(call: Call) -> list[Array]:
    *leading, inputs = call.weight.shape
    rows = math.prod(leading)
    results = {
        "values": jax.ShapeDtypeStruct((rows, -(-inputs * call.bits // 8)), jnp.int8),
        "scale": jax.ShapeDtypeStruct((rows, call.groups), jnp.bfloat16),
    }
    kernel = functools.partial(_kernel, call.bits, call.groups)
    operands, time = {"weight": call.weight.reshape(rows, inputs)}, rows * inputs
    found = launch("quantize", kernel, call.cpu, operands, results, tasks=rows, nanoseconds=time)
    return [y.reshape(*leading, -1) for y in found.values()]


PASSES = Passes(
    Call, _forward, unsupported_reason=lambda call: unsupported_reason(weight=call.weight)
)
