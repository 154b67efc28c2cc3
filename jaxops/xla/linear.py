"""A linear layer for a CPU without its kernels, as in an exported program.

XLA:CPU transposes and packs a matmul's right operand in every call, and converts a narrow operand
as a whole first. So the weight goes on the left, and is converted a strip of its rows at a time.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxops.core.backends import Passes
from jaxops.numerics.groups import dequantize
from jaxops.xla import narrow, tuning

# Beyond this many rows, packing the weight is a small part of the matmul.
_FEW_ROWS = 32
# Elements per strip: enough to amortize a step's overhead, and few enough to stay in cache.
_STRIP = 2**18


class Call(NamedTuple):
    """The reference's operands and options, and their target."""

    x: Array
    weight: Array
    inputs_first: bool
    operand_dtype: Any
    dtype: Any
    on_cpu: bool
    partitioned: bool
    scale: Array | None = None
    offset: Array | None = None
    bits: int | None = None

    @property
    def stored(self) -> list[Array]:
        return [a for a in (self.weight, self.scale, self.offset) if a is not None]


def _unsupported_reason(call: Call) -> str | None:
    """Returns why the reference should run instead, or None."""
    if not call.on_cpu or call.partitioned:
        return "its forms are tuned for one CPU"
    if not jnp.issubdtype(call.dtype, jnp.floating) or 0 in (*call.x.shape, *call.weight.shape):
        return "its forms are for real numbers, and for axes that are not empty"
    if any(math.prod(a.shape[:-2]) > 1 for a in call.stored):
        return "its forms are for one weight"
    if call.bits is None and math.prod(call.x.shape[:-1]) > _FEW_ROWS:
        return f"the formula is as fast beyond {_FEW_ROWS} rows"
    if call.inputs_first and call.weight.dtype == call.dtype:
        return "the formula reads such a weight where it lies"
    return None


def _forward(call: Call) -> tuple[Array]:
    return (_product(call, call.x.astype(call.operand_dtype), call.inputs_first),)


def _backward(call: Call, _: Any, cotangents: Any) -> dict[str, Array]:
    """Returns the gradient of `x`, which is the same matmul with the weight's other layout."""
    return {"x": _product(call, cotangents[0], not call.inputs_first).astype(call.x.dtype)}


def _product(call: Call, x: Array, inputs_first: bool) -> Array:
    rows, count = x.reshape(-1, x.shape[-1]).astype(call.dtype), call.weight.shape[-2]
    columns = call.weight.shape[-1] if call.inputs_first else call.x.shape[-1]
    strip = _strips(call, columns)
    size = min(max(tuning.for_all_cores(_STRIP) // columns, 1), count)
    whole, rest = divmod(count, size)

    def add(first: Any, length: int, y: Array) -> Array:
        return y + lax.dynamic_slice_in_dim(rows, first, length, 1) @ strip(first, length)

    def write(first: Any, length: int, y: Array) -> Array:
        return lax.dynamic_update_slice_in_dim(y, strip(first, length) @ rows.T, first, 0)

    stored = call.weight.dtype
    if stored == call.dtype:  # The barrier keeps XLA from swapping the operands back.
        y = lax.optimization_barrier(strip(0, count) @ rows.T)
    elif not inputs_first and stored == jnp.bfloat16 and narrow.is_converted_whole(stored):
        # It would be copied for the strips, but not for a sum of products or one row's matmul.
        weight = call.weight.reshape(count, columns).astype(call.dtype)
        y = (rows @ weight.T if len(rows) == 1 else (rows[:, None] * weight).sum(-1)).T
    else:
        step, shape = (add, (len(rows), columns)) if inputs_first else (write, (count, len(rows)))
        y = jnp.zeros(shape, call.dtype)
        y = lax.fori_loop(0, whole, lambda i, y: step(i * size, size, y), y)
        y = step(whole * size, rest, y) if rest else y
    return (y if inputs_first else y.T).reshape(*x.shape[:-1], -1)


def _strips(call: Call, columns: int) -> Callable[[Any, int], Array]:
    """Returns a function that converts a strip of the weight's rows."""
    readers = [
        narrow.as_integers(a) if narrow.is_converted_whole(a.dtype) else (a, lambda piece: piece)
        for a in (a.reshape(a.shape[-2:]) for a in call.stored)
    ]

    def strip(first: Any, length: int) -> Array:
        pieces = [read(lax.dynamic_slice_in_dim(a, first, length)) for a, read in readers]
        values, scale, offset = (*pieces, None, None)[:3]
        assert values is not None
        return dequantize(values, scale, offset, call.bits or 8, columns, call.dtype)

    return strip


PASSES = Passes(Call, _forward, None, _unsupported_reason)
QUANTIZED_PASSES = Passes(Call, _forward, _backward, _unsupported_reason)
