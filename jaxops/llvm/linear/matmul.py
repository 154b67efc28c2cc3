"""`linear` on the CPU's kernels: which calls they take, and how the work is cut into tasks."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxops.core import cpu as host
from jaxops.core.backends import Passes
from jaxops.core.cpu import Cpu
from jaxops.llvm import arrays
from jaxops.llvm.codegen.launch import launch
from jaxops.llvm.codegen.tile import tile_shape
from jaxops.llvm.linear import along_inputs, along_outputs
from jaxops.llvm.linear.along_inputs import FEWEST_TO_CONVERT, WHOLE_TILES, Method
from jaxops.llvm.linear.work import Form

# The numbers of x in a task's block of rows, which stay in the second-level cache.
_BLOCK = 2**15
# The most rows that share one converted copy of a weight.
_MOST_ROWS = 512
# With fewer tasks for each core, the last ones would leave cores idle. But each task starts by
# waiting for memory, so a call of under so many nanoseconds has half as many.
_TASKS_PER_CORE, _SHORT_CALL = 4, 500_000
# The fewest outputs that repay rounding x, and the fewest inputs that repay a partial sum.
_FEWEST_OUTPUTS, _FEWEST_INPUTS = 48, 64
# The most outputs of a task. With `inputs_first`, their sums stay in cache.
_MOST_OUTPUTS = 2048
# A smaller weight is best left to XLA, which may fuse the product.
_FEWEST_WEIGHTS = 2**12
# From so many rows, packing a weight that it need not convert is a small part of XLA's matmul.
_MANY_ROWS = 64


class Call(NamedTuple):
    """The operands and options of `reference.linear.product`, and the processor."""

    x: Array
    weight: Array
    inputs_first: bool
    operand_dtype: Any
    dtype: Any
    cpu: Cpu
    scale: Array | None = None
    offset: Array | None = None
    bits: int | None = None


def unsupported_reason(call: Any, rows: Array) -> str | None:
    """Takes any call with a `dtype`, a `weight`, and perhaps its `scale` and `offset`."""
    if call.dtype != jnp.float32:
        return f"the accumulator is {jnp.dtype(call.dtype)}"
    dtype = call.weight.dtype
    if not (jnp.issubdtype(dtype, jnp.floating) or dtype in (jnp.int8, jnp.uint8)):
        return f"weight is {dtype}"
    stored = {name: getattr(call, name, None) for name in ("weight", "scale", "offset")}
    return arrays.unsupported_reason(**stored) or arrays.unsupported_shape(rows)


def _unsupported_reason(call: Call) -> str | None:
    if not (reason := unsupported_reason(call, call.x)) and math.prod(call.x.shape[:-1]) >= 2**30:
        return "x has too many rows"
    return reason


def _slower_reason(call: Call) -> str | None:
    weight, rows = call.weight, _matrices(call.x, call.weight).shape[-2]
    if math.prod(weight.shape[-2:]) < _FEWEST_WEIGHTS:
        return "the formula is as fast on so small a weight"
    if call.bits is None and rows >= _MANY_ROWS:
        if rows >= weight.shape[call.inputs_first - 2]:
            return "x is as large as the weight, and XLA may fuse the code that computes it"
        narrow = call.operand_dtype == weight.dtype == jnp.bfloat16
        if weight.dtype == jnp.float32 or (narrow and call.cpu.has("avx512bf16")):
            return f"XLA's matmul is as fast from {_MANY_ROWS} rows of {weight.dtype}"
    return None


def _matrices(x: Array, *stored: Array | None) -> Any:
    """Returns the shape of x in which the rows that share a weight are one axis."""
    own = [axis for a in jax.tree.leaves(stored) for axis, n in enumerate(a.shape[:-2]) if n != 1]
    batch = max(own, default=-1) + 1
    shape = *x.shape[:batch], math.prod(x.shape[batch:-1]), x.shape[-1]
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def _forward(call: Call) -> tuple[Array]:
    columns = call.weight.shape[-1] if call.inputs_first else call.x.shape[-1]
    return (_product(call, call.x.astype(call.operand_dtype), call.inputs_first, columns),)


def _backward(call: Call, _: Any, cotangents: Any) -> dict[str, Array]:
    """x's gradient is the same product in the other layout."""
    columns = call.weight.shape[-1] if call.inputs_first else call.x.shape[-1]
    d_x = _product(call, cotangents[0], not call.inputs_first, columns)
    return {"x": d_x.astype(call.x.dtype)}


def _product(call: Call, x: Array, inputs_first: bool, columns: int) -> Array:
    stored = {"weight": call.weight, "scale": call.scale, "offset": call.offset}
    *batch, rows, inputs = shape = _matrices(x, *stored.values()).shape
    operands = {"x": x.astype(jnp.float32).reshape(shape)} | {
        name: a.reshape(*a.shape[: len(batch)], *a.shape[-2:])
        for name, a in stored.items()
        if a is not None
    }
    outputs = columns if inputs_first else call.weight.shape[-2]
    bits = call.bits or 8 * call.weight.dtype.itemsize
    problem = Problem(call.cpu, math.prod(batch), rows, inputs, outputs, bits)
    if inputs_first:
        form, parts, sizes = plan_along_outputs(problem)
        kernel = functools.partial(along_outputs.kernel, form)
    else:
        rounds = call.bits is not None and jnp.issubdtype(call.weight.dtype, jnp.integer)
        (form, method, sizes), parts = plan_along_inputs(problem, rounds), 1
        kernel = functools.partial(along_inputs.kernel, form, method)
    results = {"y": jax.ShapeDtypeStruct((parts, *batch, rows, outputs), jnp.float32)}
    y = launch("linear", kernel, call.cpu, operands, results, **sizes)["y"]
    return (y.sum(0) if parts > 1 else y).reshape(*x.shape[:-1], outputs)


class Problem(NamedTuple):
    """So many `matrices` of x, each with `rows`, and each with a weight of so many `bits`."""

    cpu: Cpu
    matrices: int
    rows: int
    inputs: int
    outputs: int
    bits: int

    @property
    def nanoseconds(self) -> float:
        """Estimates one core's time: reading the weights, and multiplying."""
        weights = self.matrices * self.inputs * self.outputs
        return weights * (self.bits / 64 + self.rows / (4 * self.cpu.lanes))


def _ceiling(x: int, step: int) -> int:
    return -(-x // step)


def _row_blocks(problem: Problem, tallest: int, most: int) -> tuple[int, int, dict[str, Any]]:
    """Returns a `Form`'s height and block, and the sizes that cut the rows."""
    height = min(1 << problem.rows.bit_length() - 1, 4) if problem.rows < tallest else tallest
    block = height if problem.rows == height else max(most // height, 1) * height
    blocks = _ceiling(problem.rows, block)
    rows = _ceiling(problem.rows, blocks * height) * height
    return height, block, {"rows": rows, "blocks": _ceiling(problem.rows, rows)}


def _sizes(problem: Problem, sizes: dict[str, Any], span: int, parts: int) -> dict[str, Any]:
    spans = _ceiling(problem.outputs, span)
    tasks = problem.matrices * sizes["blocks"] * spans * parts
    return sizes | {
        "span": span,
        "spans": spans,
        "tasks": tasks,
        "nanoseconds": problem.nanoseconds,
    }


def _pieces(problem: Problem, sizes: dict[str, Any]) -> int:
    """Returns the number of tasks that each block of rows should give."""
    each = _TASKS_PER_CORE // (2 if problem.nanoseconds < _SHORT_CALL else 1)
    return _ceiling(host.cores() * each, problem.matrices * sizes["blocks"])


def plan_along_inputs(problem: Problem, rounds: bool) -> tuple[Form, Method, dict[str, Any]]:
    """Returns the kernel's form and method, and the arguments of `launch`.

    With `rounds`, the weights are integers, and x may be rounded.
    """
    method: Method = "rounded" if rounds else "direct"
    most_rows = _BLOCK // problem.inputs
    if problem.rows >= FEWEST_TO_CONVERT and problem.bits < 32:
        method, most_rows = "converted", _MOST_ROWS
    height, block, sizes = _row_blocks(problem, 4, most_rows)
    span = max(_ceiling(problem.outputs, _pieces(problem, sizes)), _FEWEST_OUTPUTS)
    span = _ceiling(min(span, _MOST_OUTPUTS), WHOLE_TILES) * WHOLE_TILES
    form = Form(problem.inputs, problem.bits, height, block)
    return form, method, _sizes(problem, sizes, span, 1)


def plan_along_outputs(problem: Problem) -> tuple[Form, int, dict[str, Any]]:
    """Returns the kernel's form, the number of partial sums, and the arguments of `launch`."""
    tallest, columns = tile_shape(problem.cpu)
    height, block, sizes = _row_blocks(problem, tallest, _MOST_ROWS // 2)
    width, pieces = (
        along_outputs.strip_width(problem.cpu.lanes, columns, height),
        _pieces(problem, sizes),
    )
    # Parts of the inputs lie in one piece of memory, but many rows would give large partial sums.
    most_parts = max(problem.inputs // (_FEWEST_INPUTS * problem.rows), 1)
    spans = _ceiling(problem.outputs, max(_MOST_OUTPUTS // _ceiling(sizes["rows"], 16), width))
    parts = min(_ceiling(pieces, spans), most_parts)
    span = _ceiling(problem.outputs, max(spans, _ceiling(pieces, parts)) * width) * width
    depth = _ceiling(problem.inputs, parts)
    form = Form(problem.outputs, problem.bits, height, block)
    return form, parts, _sizes(problem, sizes, span, parts) | {"depth": depth}


PASSES = Passes(Call, _forward, None, _unsupported_reason, _slower_reason)
QUANTIZED_PASSES = Passes(Call, _forward, _backward, _unsupported_reason, _slower_reason)
