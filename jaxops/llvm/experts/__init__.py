"""The expert ops on the CPU's kernels: which calls they take, and how work is cut into tasks."""

import functools
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from jaxops.core import cpu as host
from jaxops.core.backends import Passes
from jaxops.core.cpu import Cpu
from jaxops.llvm.codegen.launch import launch
from jaxops.llvm.codegen.tile import tile_shape
from jaxops.llvm.experts import outer, product
from jaxops.llvm.linear import along_inputs, along_outputs, matmul
from jaxops.llvm.linear.matmul import unsupported_reason
from jaxops.numerics.routing import matrix, route, stacked

# The most numbers in a thread's copy of a block of rows, or of its results.
_BLOCK = 2**20
# With so many rows, `linear` plans for its tallest tiles, and for blocks of any height.
_SOME_ROWS = 8
# With fewer tasks for each core, the last ones would leave cores idle.
_TASKS_PER_CORE = 8


class Product(NamedTuple):
    """The operands and options of `reference.experts.product`, and the processor."""

    numbers: Array
    weight: Array
    x: Array
    experts: Array
    inputs_first: bool
    operand_dtype: Any
    dtype: Any
    cpu: Cpu
    scale: Array | None = None
    offset: Array | None = None
    packing: tuple[int, int] | None = None


class Outer(NamedTuple):
    """The same for `reference.experts.outer`."""

    numbers: Array
    weight: Array
    left: Array
    right: Array
    experts: Array
    dtype: Any
    cpu: Cpu


def _unsupported_reason(call: Product | Outer) -> str | None:
    return unsupported_reason(call, call.experts)


def _product(call: Product) -> tuple[Array]:
    leading, (weight, scale, offset) = stacked(call.weight, call.scale, call.offset)
    routes = route(call.numbers, call.experts, leading)
    rows, experts, inputs = len(routes.order), math.prod(leading), call.x.shape[-1]
    bits, columns = call.packing or (8 * call.weight.dtype.itemsize, call.weight.shape[-1])
    outputs = columns if call.inputs_first else call.weight.shape[-2]
    # Among so few rows, as in decoding, few share an expert.
    usual = 1 if 2 * rows <= experts else max(rows // experts, _SOME_ROWS)
    problem = matmul.Problem(call.cpu, min(rows, experts), usual, inputs, outputs, bits)
    if call.inputs_first:
        form, _, sizes = matmul.plan_along_outputs(problem)
        step = along_outputs.strip_width(call.cpu.lanes, tile_shape(call.cpu)[1], form.height)
        kernel = functools.partial(along_outputs.kernel, form)
    else:
        form, method, sizes = matmul.plan_along_inputs(problem, rounds=call.packing is not None)
        step = math.lcm(along_inputs.WHOLE_TILES, call.cpu.lanes)
        kernel = functools.partial(along_inputs.kernel, form, method)
    block = max(min(form.block, _BLOCK // max(inputs, outputs)), 1)
    expert, first, count = routes.blocks(block, experts + 1)
    # There are more blocks if the rows are spread evenly, but half the experts may have none.
    pieces = -(-host.cores() * _TASKS_PER_CORE // max(-(-rows // block), problem.matrices // 2))
    span = -(-min(sizes["span"], -(-outputs // pieces)) // step) * step
    spans = -(-outputs // span)
    operands = {"x": matrix(call.x.astype(call.operand_dtype)), "weight": weight}
    operands |= {"scale": scale, "offset": offset, "expert": expert, "first": first, "count": count}
    y = launch(
        "expert_linear",
        functools.partial(product.kernel, kernel, block),
        call.cpu,
        operands | {"sources": routes.sources(call.x), "targets": routes.order},
        {"y": ShapeDtypeStruct((rows, outputs), jnp.float32)},
        tasks=len(count) * spans,
        nanoseconds=problem._replace(rows=-(-rows // experts)).nanoseconds,
        span=span,
        spans=spans,
    )["y"]
    return (y.reshape(*routes.shape, outputs),)


def _outer(call: Outer) -> tuple[Array]:
    routes, experts = route(call.numbers, call.experts, call.numbers.shape), call.numbers.size
    height, width = call.weight.shape[-2:]
    operands = {"starts": routes.starts, "counts": routes.counts}
    for name, x in {"left": call.left, "right": call.right}.items():
        operands |= {name: matrix(x), f"{name}_rows": routes.sources(x)}
    sums = launch(
        "expert_weight_gradient",
        outer.kernel,
        call.cpu,
        operands,
        {"sums": ShapeDtypeStruct((experts, height, width), call.weight.dtype)},
        tasks=experts * -(-height // outer.HEIGHT) * -(-width // outer.WIDTH),
        nanoseconds=height * width * (experts / 2 + len(routes.order) / (4 * call.cpu.lanes)),
    )["sums"]
    return (sums.reshape(*call.numbers.shape, height, width),)


PRODUCT = Passes(Product, _product, None, _unsupported_reason)
OUTER = Passes(Outer, _outer, None, _unsupported_reason)
