"""A linear layer on a few rows, where reading the weight is the whole cost.

XLA:CPU transposes and packs a product's right operand in every call, and widens a narrow operand
as a whole first. So the weight goes on the left, and is widened a piece at a time.
"""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxops.core.backends import Passes
from jaxops.numerics.moments import masked
from jaxops.xla import narrow, tuning
from jaxops.xla.passes import separate_copies
from jaxops.xla.reductions import folding


class Call(NamedTuple):
    """The reference's operands and options, and their target."""

    x: Array
    weight: Array
    inputs_first: bool
    operand_dtype: Any
    dtype: Any
    on_cpu: bool
    partitioned: bool


def unsupported_reason(call: Call) -> str | None:
    """Returns why the formula should run instead, or None."""
    if not call.on_cpu or call.partitioned:
        return "its forms are tuned for one CPU"
    if not jnp.issubdtype(call.dtype, jnp.floating) or 0 in (*call.x.shape, *call.weight.shape):
        return "its forms are for real numbers, and for axes that are not empty"
    if math.prod(call.x.shape[:-1]) > tuning.LINEAR_ROWS or math.prod(call.weight.shape[:-2]) > 1:
        return f"the formula is as fast beyond {tuning.LINEAR_ROWS} rows on one weight"
    if call.inputs_first and call.weight.dtype == call.dtype:
        return "the formula reads such a weight where it lies"
    if call.inputs_first and call.weight.dtype == jnp.bfloat16 and not tuning.XLA_INDEXES_BFLOAT16:
        return "this XLA would widen the whole weight to cut strips from it"
    return None


def forward(call: Call) -> tuple[Array]:
    """Returns what the reference does."""
    weight = call.weight.reshape(call.weight.shape[-2:])
    x = call.x.reshape(-1, call.x.shape[-1]).astype(call.dtype)
    if call.inputs_first:
        y = _by_strips_of_inputs(x, weight)
    elif weight.dtype == x.dtype:
        y = lax.optimization_barrier(weight @ x.T).T  # Or XLA would swap the operands back.
    elif not tuning.XLA_FUSES_BROADCASTS and len(x) <= tuning.SEPARATE_LINEAR_ROWS:
        # That XLA widens in registers for one row, as long as no other row shares the result.
        pairs = zip(x[:, None], separate_copies(weight), strict=False)
        y = jnp.concatenate([row @ w.T.astype(row.dtype) for row, w in pairs])
    elif len(x) <= tuning.FOLDED_LINEAR_ROWS:
        y = jnp.stack([_by_folding(row, weight) for row in x[:, None]])
    else:
        y = _by_strips(x, weight)
    return (y.reshape(*call.x.shape[:-1], -1),)


def _by_folding(row: Array, weight: Array) -> Array:
    """Widens in registers: elementwise code begins each sum, and leaves a small part of it."""
    packed, widen = narrow.packed(weight, row.dtype)
    row = lax.optimization_barrier(row)  # Or XLA would compute it again for each output.
    terms = [
        masked(widen(part.take(packed)) * part.take(row), part.fresh)
        for part in folding.cut(packed, 1, stored=packed is weight)
    ]
    return folding.finish(folding.pairwise(jnp.add, terms), 2).sum(1)


def _by_strips(x: Array, weight: Array) -> Array:
    """Widens a cache-sized strip of rows at a time. The last strip slides back to fit."""
    weight, widen = narrow.packed(weight, x.dtype)
    outputs, inputs = weight.shape
    count = -(-outputs // max(tuning.for_all_cores(tuning.LINEAR_STRIP) // inputs, 1))
    rows = -(-outputs // count)

    def step(i: Array, y: Array) -> Array:
        first = jnp.minimum(i * rows, outputs - rows)
        strip = widen(lax.dynamic_slice_in_dim(weight, first, rows))
        return lax.dynamic_update_slice_in_dim(y, strip @ x.T, first, 0)

    return lax.fori_loop(0, count, step, jnp.zeros((outputs, len(x)), x.dtype)).T


def _by_strips_of_inputs(x: Array, weight: Array) -> Array:
    """Does the same for a weight `[I, O]`, whose strips each give a part of every sum."""
    weight, widen = narrow.packed(weight, x.dtype)
    inputs, outputs = weight.shape
    rows = min(max(tuning.for_all_cores(tuning.LINEAR_STRIP) // outputs, 1), inputs)
    count, rest = divmod(inputs, rows)

    def part(first: Any, length: int) -> Array:
        strip = widen(lax.dynamic_slice_in_dim(weight, first, length))
        return lax.dynamic_slice_in_dim(x, first, length, 1) @ strip

    return lax.fori_loop(0, count, lambda i, y: y + part(i * rows, rows), part(count * rows, rest))


PASSES = Passes(Call, forward, unsupported_reason=unsupported_reason)
