"""The cross-entropy of given logits on the CPU's kernels."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxops.core.backends import Passes
from jaxops.core.cpu import Cpu
from jaxops.core.origin import Origin
from jaxops.llvm.codegen.elementary import log, softmax_exp, tanh
from jaxops.llvm.codegen.values import Value, fma, where
from jaxops.llvm.rows import combiners, plan
from jaxops.llvm.rows.block import Block, Elements
from jaxops.llvm.rows.call import Program, run
from jaxops.llvm.rows.combiners import State
from jaxops.llvm.softmax import merge_totals, peaks
from jaxops.numerics.entropy import Statistics, upstream


class Call(NamedTuple):
    """The reference's operands and options, and what dispatch adds to them."""

    logits: Array
    labels: Array
    smoothed: bool
    cpu: Cpu
    origin: Origin
    insisted: bool = False
    soft_cap: float | None = None

    @property
    def axes(self) -> tuple[int]:
        return (self.labels.ndim,)


def capped(z: Value, cap: float | None) -> Value:
    return z if cap is None else where(z == -math.inf, z, cap * tanh(z / cap))


def _merge(a: State, b: State) -> State:
    """Joins the (peak, total) of two parts, and perhaps their (summed shortfall, length)."""
    peak, total = merge_totals(a, b)
    if len(a) == 2:
        return peak, total
    ours, theirs = (x[2] + (peak - x[0]).astype("float64") * x[3] for x in (a, b))
    return peak, total, ours + theirs, a[3] + b[3]


def _write_forward(smoothed: bool, cap: float | None, block: Block) -> None:
    def term(at: Elements, peak: Value) -> State:
        gap = capped(at["x"], cap) - peak
        return [softmax_exp(gap), *[-gap] * smoothed]

    def finish(label: Value, picked: Value, peak: Value, total: Value, *rest: Value) -> State:
        shortfall = (rest[0] / rest[1]).astype("float32") if smoothed else 0.0
        found = peak, log(total.astype("float32")), capped(picked, cap), shortfall
        return [where(label >= 0, x, 0.0) for x in found]

    peak = peaks(block, lambda at: capped(at["x"], cap))
    statistics = [peak, *block.reduce(combiners.sums(1 + smoothed), term, peak)]
    if smoothed:
        statistics += block.compute(lambda: [block.length.astype("float64")])
    with block.joined(_merge, statistics):
        labels = block.load("labels")
        found = block.compute(finish, labels, block.sample(labels), *statistics)
        block.store(**dict(zip(Statistics._fields, found, strict=True)))


def _forward(call: Call) -> Statistics:
    write = functools.partial(_write_forward, call.smoothed, call.soft_cap)
    results = dict.fromkeys(Statistics._fields, jnp.float32)
    program = Program("cross_entropy", write, 3, per_slice=results)
    return Statistics(
        **run(program, call.cpu, call.axes, {"x": call.logits}, {"labels": call.labels})
    )


def logit_gradient(z: Value, hit: Value, rows: State, cap: float | None) -> Value:
    """Takes the capped logits, where they are the label's, and the fields of `Upstream`.

    Those are the peak, the share, what is picked, and with smoothing what each logit gets.
    """
    peak, share, picked, *each = rows
    gradient = fma(softmax_exp(z - peak), share, where(hit, picked, 0))
    gradient = gradient + each[0] if each else gradient
    return (
        gradient if cap is None else gradient * where(z == -math.inf, 1, 1 - (z / cap) * (z / cap))
    )


def _write_backward(cap: float | None, block: Block) -> None:
    def write(at: Elements, label: Value, *rows: Value) -> None:
        gradient = logit_gradient(capped(at["x"], cap), at.position == label, rows, cap)
        at["x"] = where(label >= 0, gradient, 0)

    names = ("labels", "peak", "share", "picked", "each")
    block.each(write, *(block.load(name) for name in names if block.has(name)))


def _backward(call: Call, outputs: Sequence[Array], cotangents: Sequence[Any]) -> dict[str, Array]:
    rows = upstream(outputs, cotangents, call.logits.shape[-1], call.smoothed)
    write = functools.partial(_write_backward, call.soft_cap)
    program = Program("cross_entropy_backward", write, 3, overwritten="x")
    per_slice = {"labels": call.labels, **rows._asdict()}
    return {"logits": run(program, call.cpu, call.axes, {"x": call.logits}, per_slice)["x"]}


def _unsupported_reason(call: Call) -> str | None:
    reason = plan.unsupported_reason(call.axes, logits=call.logits)
    return reason or plan.storing_reason(call.origin, call.insisted)


PASSES = Passes(
    Call,
    _forward,
    _backward,
    _unsupported_reason,
    lambda call: plan.slower_reason(call.logits, call.axes),
    gathers=True,
)
