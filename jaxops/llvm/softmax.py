"""Softmax, log-softmax and log-sum-exp on the CPU's kernels."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops.core.backends import Passes
from jaxops.core.cpu import Cpu
from jaxops.core.origin import Origin
from jaxops.llvm.codegen.buffers import Buffer
from jaxops.llvm.codegen.elementary import log, softmax_exp
from jaxops.llvm.codegen.values import Value, fma, maximum, minimum, where
from jaxops.llvm.rows import combiners, plan
from jaxops.llvm.rows.block import Block, Elements
from jaxops.llvm.rows.call import Program, run
from jaxops.llvm.rows.combiners import State, product
from jaxops.numerics.moments import masked

_LARGEST = float(np.finfo(np.float32).max)


class Call(NamedTuple):
    """The operands, of one rank, the options, and what dispatch adds to them."""

    x: Array
    kind: str
    axes: tuple[int, ...]
    cpu: Cpu
    origin: Origin
    insisted: bool = False
    where: Array | None = None


def peaks(block: Block, read: Callable[[Elements], Value] = lambda at: at["x"]) -> Buffer:
    """Returns each slice's largest logit. Over nothing but -inf it is finite, so terms are 0."""
    largest = block.reduce(combiners.peak(), lambda at: [read(at)])
    return block.compute(lambda x: [maximum(x, -_LARGEST)], *largest)[0]


def merge_totals(a: State, b: State) -> State:
    """Joins the (peak, sum of exponentials) of two parts of a slice."""
    peak = maximum(a[0], b[0])
    ours, theirs = (
        total * where(own == peak, 1, softmax_exp(own - peak)).astype("float64")
        for own, total, *_ in (a, b)
    )
    return peak, ours + theirs


def _term(at: Elements, peak: Value) -> Value:
    return softmax_exp(at["x"] - peak)


def _share(total: Value) -> State:
    """A total is at least 1, or 0 where nothing takes part."""
    return [1 / maximum(0.5, total.astype("float32"))]


def _write_softmax(block: Block) -> None:
    keeps = block.dtype("y") == np.float32  # A narrower result would round the terms twice.

    def term(at: Elements, peak: Value) -> State:
        e = _term(at, peak)
        if block.layout.by_rows:  # This pass is bound by arithmetic, so the next row loads free.
            at.prefetch(block.shape[-1], 1)
        if keeps:
            at["y"] = e
        return [e]

    def write(at: Elements, peak: Value, share: Value) -> None:
        at["y"] = at.masked((at["y"] if keeps else _term(at, peak)) * share)

    peak = peaks(block)
    block.each(write, peak, *block.compute(_share, *block.reduce(combiners.sums(), term, peak)))


def _write_statistics(kind: str, block: Block) -> None:
    """Finds each slice's peak, and its log-sum-exp less that."""

    def term(at: Elements, peak: Value) -> State:
        if kind == "log_softmax":
            return [_term(at, peak)]
        return [softmax_exp(minimum(0, at["x"] - minimum(peak, _LARGEST)))]  # +inf gives no NaN.

    peak = peaks(block)
    (total,) = block.reduce(combiners.sums(), term, peak)
    with block.joined(merge_totals, [peak, total]):
        (log_total,) = block.compute(lambda x: [log(x.astype("float32"))], total)
        block.store(peak=peak, log_total=log_total)


def _forward(call: Call) -> tuple[Array]:
    x, kind, axes = call.x, call.kind, call.axes
    if kind == "softmax":
        program = Program(kind, _write_softmax, 4, {"y": x.dtype})
        return (run(program, call.cpu, axes, {"x": x, "where": call.where})["y"],)
    x = lax.optimization_barrier(x)  # XLA must not compute it again below, with other rounding.
    results = dict.fromkeys(("peak", "log_total"), jnp.float32)
    program = Program(kind, functools.partial(_write_statistics, kind), 3, per_slice=results)
    found = run(program, call.cpu, axes, {"x": x, "where": call.where})
    if kind == "logsumexp":
        return (found["peak"] + found["log_total"],)
    # This pass is left to XLA, which fuses it with a loss that picks a few entries.
    peak, log_total = (jnp.expand_dims(found[name], axes) for name in results)
    y = x.astype(jnp.float32) - peak - jnp.maximum(log_total, 0)
    return (masked(y, call.where, -math.inf).astype(x.dtype),)


def _write_from_probabilities(block: Block) -> None:
    """Writes softmax's gradient, given its result as "x"."""

    def write(at: Elements, mean: Value) -> None:
        at["dy"] = at.masked(at["x"] * (at["dy"] - mean))

    total = block.reduce(combiners.sums(), lambda at: [product(at["x"], at["dy"])])
    block.each(write, *block.compute(lambda x: [x.astype("float32")], *total))


def _write_backward(kind: str, block: Block) -> None:
    def term(at: Elements, peak: Value) -> State:
        e = _term(at, peak)
        if kind == "logsumexp":
            return [e]
        return [e, product(e, at["dy"]) if kind == "softmax" else at["dy"]]

    def weights(total: Value, other: Value) -> State:
        (share,) = _share(total)
        live = where(total == 0, 0.0, 1.0)
        weight = other.astype("float32") * share
        return (share if kind == "softmax" else live), where(total == 0, 0, weight)

    def write(at: Elements, peak: Value, factor: Value, weight: Value) -> None:
        e = _term(at, peak)
        if kind == "softmax":
            dx = e * factor * (at["dy"] - weight)
        else:
            dx = e * weight if kind == "logsumexp" else fma(e, -weight, at["dy"] * factor)
        at["x" if kind == "logsumexp" else "dy"] = at.masked(dx)

    peak = peaks(block)
    totals = block.reduce(combiners.sums(1 if kind == "logsumexp" else 2), term, peak)
    if kind == "logsumexp":
        totals.append(block.load("d_total"))
    block.each(write, peak, *block.compute(weights, *totals))


def _backward(
    call: Call, outputs: Sequence[Array], cotangents: Sequence[Array]
) -> dict[str, Array]:
    x, (y,), (dy,) = call.x, outputs, cotangents
    write: Callable[[Block], None] = functools.partial(_write_backward, call.kind)
    if call.kind == "softmax" and y.dtype == jnp.float32:  # Half precision is too coarse to serve.
        x, write = y, _write_from_probabilities
    operands, per_slice = {"x": x, "where": call.where}, {}
    if call.kind == "logsumexp":
        per_slice["d_total"], overwritten = dy, "x"
    else:
        operands["dy"], overwritten = dy, "dy"
    program = Program(f"{call.kind}_backward", write, 4, overwritten=overwritten)
    return {"x": run(program, call.cpu, call.axes, operands, per_slice)[overwritten]}


def _unsupported_reason(call: Call) -> str | None:
    reason = plan.unsupported_reason(call.axes, x=call.x, where=call.where)
    return reason or plan.storing_reason(call.origin, call.insisted or call.kind == "softmax")


PASSES = Passes(
    Call,
    _forward,
    _backward,
    _unsupported_reason,
    lambda call: plan.slower_reason(call.x, call.axes),
    gathers=True,
)
