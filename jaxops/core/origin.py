"""Tells, at lowering, whether an operand is stored in memory anyway, or could be fused away.

XLA never stores the elementwise code before a formula such as `jnp.sum(x * x)`: it computes `x`
as it reads. A kernel, or code with a barrier, a branch or a loop, makes it store `x`. For a
pairwise difference that is gigabytes. Only the program around the op shows which case holds.

Only reductions ask, since their result is small. JAX lowers a helper's `jit`, `scan` or
`checkpoint` apart from its caller, so its arguments may be anything, and count as fused.
"""

import enum
import math
from typing import Any

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

# How many times larger than its sources a value must be to count as expanded.
_EXPANSION = 4
# Bounds the search. XLA stores some part of a longer chain anyway.
_MOST_STEPS = 256
_PRODUCTS = ("dot_general", "convolution")
# These only rename their operand's elements.
_VIEWS = ("reshape", "sharding_constraint")
# The results of these are written out, and so is anything that they make up a large part of.
_WRITTEN = (
    *("while", "case", "if", "custom_call", "optimization_barrier", "manual_computation"),
    *("reduce", "reduce_window", "sort", "scatter", "dynamic_update_slice", "concatenate"),
    *("all_reduce", "all_gather", "all_to_all", "reduce_scatter", "collective_permute"),
)


class Origin(enum.Enum):
    """Where an operand comes from."""

    STORED = enum.auto()  # It is in memory, or can take the place of a temporary as large.
    PRODUCT = enum.auto()  # It is a matmul of much smaller arrays, which a sum or maximum fuses.
    FUSED = enum.auto()  # It is computed element by element as it is read, or it may be.


def origin_of(value: Any, functions: Any) -> Origin:
    """Follows an MLIR value back to its sources. `functions` is the module's symbol table."""
    size, computed, has_product = _size(value), False, False
    # Each value comes with the calls that were entered on the way to it.
    pending: list[tuple[Any, tuple[Any, ...]]] = [(value, ())]
    seen = set()
    while pending:
        value, calls = step = pending.pop()
        if step in seen or _size(value) * _EXPANSION <= size:
            continue
        seen.add(step)
        if isinstance(value.owner, ir.Block):
            if calls:
                pending.append((calls[-1].operands[ir.BlockArgument(value).arg_number], calls[:-1]))
            else:
                computed |= _is_helper(value.owner.owner.operation)
            continue
        op = value.owner.operation
        kind = op.name.rpartition(".")[2]
        contracts = kind in _PRODUCTS and any(_size(x) * _EXPANSION > size for x in op.operands)
        if kind in _WRITTEN or contracts or len(seen) > _MOST_STEPS:
            return Origin.STORED
        if kind == "call":
            body = functions[ir.FlatSymbolRefAttr(op.attributes["callee"]).value].regions[0]
            results = body.blocks[0].operations[len(body.blocks[0].operations) - 1].operands
            pending.append((results[ir.OpResult(value).result_number], (*calls, op)))
        elif kind != "constant":
            has_product |= kind == "dot_general" and _contracted_size(op) > 1
            computed |= kind not in _VIEWS
            pending += [(x, calls) for x in op.operands]
    if not computed:
        return Origin.STORED
    return Origin.PRODUCT if has_product else Origin.FUSED


def _contracted_size(op: Any) -> int:
    """XLA turns a matmul that contracts one element into elementwise code."""
    numbers = stablehlo.DotDimensionNumbers(op.attributes["dot_dimension_numbers"])
    return math.prod(op.operands[0].type.shape[a] for a in numbers.lhs_contracting_dimensions)


def _is_helper(op: Any) -> bool:
    """Tells whether XLA may fuse code into the body of `op`. A loop's operands are stored."""
    if op.name == "func.func":
        return ir.StringAttr(op.attributes["sym_name"]).value != "main"
    return op.name.endswith("manual_computation")


def _size(value: Any) -> int:
    """Counts a size that is symbolic as 1."""
    return math.prod(max(n, 1) for n in getattr(value.type, "shape", ()))
