"""Extremes and their positions, sums, norms and variances, each from one read of a stored input."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops.core.backends import Passes
from jaxops.core.casts import saturate
from jaxops.core.cpu import Cpu
from jaxops.core.origin import Origin
from jaxops.llvm.codegen import formats
from jaxops.llvm.codegen.values import Value, constant, intrinsic, where
from jaxops.llvm.moments import merge_moments, moments
from jaxops.llvm.rows import combiners, plan
from jaxops.llvm.rows.block import Block, Elements
from jaxops.llvm.rows.call import Program, run
from jaxops.llvm.rows.combiners import NOWHERE, State
from jaxops.numerics.reductions import ADD, LARGEST, MEAN, SUM, Reduction

# LLVM unrolls XLA's loop over a shorter row.
_SHORTEST_SEARCH = 16
# A block of columns with fewer elements does not repay finding its place.
_SMALLEST_BLOCK = 32


class Call(NamedTuple):
    """The operands and options that `ops.reductions.canonical` describes, and their target."""

    x: Array
    reduction: Reduction
    axes: tuple[int, ...]
    propagate_nan: bool
    dtype: Any
    cpu: Cpu
    origin: Origin
    insisted: bool = False
    where: Array | None = None
    index_dtype: Any = None


class BooleanCall(NamedTuple):
    """The same for `any`, `all` and `count_nonzero`."""

    x: Array
    kind: str
    axes: tuple[int, ...]
    cpu: Cpu
    origin: Origin
    insisted: bool = False
    where: Array | None = None


def _computed_in(dtype: Any) -> np.dtype[Any]:
    """Returns the dtype of at least 32 bits that holds `dtype`."""
    if jnp.issubdtype(dtype, jnp.floating):
        return np.dtype(np.float32)
    return np.dtype(dtype if dtype.itemsize >= 4 else np.int32)


def _magnitude(x: Value) -> Value:
    """That of a signed integer is unsigned, so that the most negative one has its own."""
    if x.dtype.kind == "i":
        return abs(x).astype(f"u{x.dtype.name}")
    return abs(x) if x.dtype.kind == "f" else x


def _key_dtype(reduction: Reduction, dtype: Any) -> np.dtype[Any]:
    wide = _computed_in(dtype)
    return np.dtype(f"u{wide.name}") if reduction.order and wide.kind == "i" else wide


def _write_extreme(reduction: Reduction, propagate_nan: bool, block: Block) -> None:
    dtype, largest = block.dtype("x"), reduction.operator == LARGEST
    identity = constant(reduction.identity(dtype), block.dtype("values"))
    skips_nan = not propagate_nan and identity.dtype.kind == "f"
    masked = skips_nan or block.has("where")
    combiner = combiners.extreme(largest, identity)
    if block.has("indices"):
        combiner = combiners.first_extreme(largest, identity, masked)

    def term(at: Elements) -> State:
        x = at["x"].astype(_computed_in(dtype))
        state = [_magnitude(x) if reduction.order else x]
        if block.has("indices"):
            state.append(at.position)
        if skips_nan:
            return [where(x != x, a, b) for a, b in zip(combiner.identity, state, strict=True)]
        return state

    found = block.reduce(combiner, term)
    with block.joined(combiner.merge, found):
        block.store(values=found[0])
        if block.has("indices"):
            tie = -1 if masked else 0
            block.store(indices=block.compute(lambda i: [where(i == NOWHERE, tie, i)], found[1])[0])


def _write_sum(reduction: Reduction, block: Block) -> None:
    dtype = block.dtype("values")
    counts = reduction.averaged and block.has("where")

    def term(at: Elements) -> State:
        x = at["x"].astype(dtype if dtype.kind == "f" else _computed_in(block.dtype("x")))
        if reduction.order == 0:
            x = where(x != x, x, (x != 0).astype(dtype))
        return [
            (_magnitude(x) if reduction.order == 1 else x).astype(dtype),
            *[constant(1)] * counts,
        ]

    totals = block.reduce(
        combiners.sums(1 + counts, "float64" if dtype.kind == "f" else dtype), term
    )
    if reduction.averaged and not counts:
        totals += block.compute(lambda: [block.length.astype("float64")])
    with block.joined(combiners.add, totals):
        if reduction.averaged:
            totals = block.compute(lambda total, count: [total / count], *totals)
        block.store(values=totals[0])


def _write_squares(reduction: Reduction, block: Block) -> None:
    def finish(count: Value, _: Value, squares: Value) -> State:
        total = squares / count if reduction.averaged else squares
        return [intrinsic("sqrt", total) if reduction.takes_root else total]

    found = moments(block, reduction.centered)
    with block.joined(merge_moments, found):
        block.store(values=block.compute(finish, *found)[0])


def _forward(call: Call) -> tuple[Array, ...]:
    reduction, dtype = call.reduction, np.dtype(call.dtype)
    results: dict[str, Any] = {"values": _computed_in(dtype)}
    if reduction.picks:
        write = functools.partial(_write_extreme, reduction, call.propagate_nan)
        results = {"values": _key_dtype(reduction, call.x.dtype)}
        if call.index_dtype is not None:
            results["indices"] = jnp.int32
    else:
        write = functools.partial(_write_squares if reduction.order == 2 else _write_sum, reduction)
    program = Program(reduction.name, write, 1, per_slice=results)
    found = run(program, call.cpu, call.axes, {"x": call.x, "where": call.where})
    # The magnitude of the most negative integer does not fit, and a sum wraps round.
    cast = saturate if reduction.picks and dtype.kind in "iu" else jnp.astype
    indices = [found["indices"].astype(call.index_dtype)] if "indices" in found else []
    return cast(found["values"], dtype), *indices


def _unsupported_reason(call: Call) -> str | None:
    reduction, dtype = call.reduction, np.dtype(call.dtype)
    if not (reduction.picks or (reduction.operator == ADD and reduction.order in (None, 0, 1, 2))):
        return f"there is no kernel for {reduction.name}"
    if not formats.is_supported(dtype) or (dtype.kind == "b" and not reduction.picks):
        return f"the result is {dtype}"
    reason = plan.unsupported_reason(call.axes, x=call.x, where=call.where)
    return reason or plan.storing_reason(call.origin, call.insisted, call.index_dtype is None)


def _slower_reason(call: Call) -> str | None:
    plain_sum = call.reduction in (SUM, MEAN) and call.where is None
    if plain_sum and call.x.dtype in (jnp.float32, jnp.bfloat16):
        return "the formula is as fast, and XLA can fuse it with its neighbours"
    layout = plan.layout_of(call.x.shape, call.axes)
    if layout.by_rows:
        plain_search = call.index_dtype is not None and call.where is None and call.propagate_nan
        if plain_search and layout.length < _SHORTEST_SEARCH:
            return "XLA vectorizes a search across rows as short as these"
    elif layout.length * layout.shape[-1] < _SMALLEST_BLOCK and not call.reduction.centered:
        return "the slices are too short, and too few lie side by side"
    return plan.slower_reason(call.x, call.axes)


def _write_count(zeros: bool, block: Block) -> None:
    def term(at: Elements) -> State:
        return [(at["x"] == 0 if zeros else at["x"] != 0).astype("int32")]

    count = block.reduce(combiners.sums(1, "int32"), term)
    with block.joined(combiners.add, count):
        block.store(count=count[0])


def _boolean_forward(call: BooleanCall) -> tuple[Array]:
    write = functools.partial(_write_count, call.kind == "all")
    program = Program("count", write, 1, per_slice={"count": jnp.int32})
    count = run(program, call.cpu, call.axes, {"x": call.x, "where": call.where})["count"]
    return ({"any": count > 0, "all": count == 0}.get(call.kind, count.astype(int)),)


def _boolean_unsupported_reason(call: BooleanCall) -> str | None:
    reason = plan.unsupported_reason(call.axes, x=call.x, where=call.where)
    return reason or plan.storing_reason(call.origin, call.insisted, fuses_products=True)


def _boolean_slower_reason(call: BooleanCall) -> str | None:
    if call.x.dtype == bool and call.kind != "count_nonzero":
        return "the formula is as fast"
    return plan.slower_reason(call.x, call.axes)


PASSES = Passes(Call, _forward, None, _unsupported_reason, _slower_reason, gathers=True)
BOOLEAN_PASSES = Passes(
    BooleanCall,
    _boolean_forward,
    None,
    _boolean_unsupported_reason,
    _boolean_slower_reason,
    gathers=True,
)
