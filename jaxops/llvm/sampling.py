"""Finds the least logit that `top_k` and `top_p` keep, by bisection. A task is a row.

Each round counts and weighs the candidates on either side of a pivot. When few are left between the
bounds, it drops the others, so that only the first rounds read the whole row.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from jaxops.core.backends import Passes
from jaxops.core.cpu import Cpu
from jaxops.llvm import arrays
from jaxops.llvm.codegen.control import Span, Var, branch, loop, vectors, when, while_
from jaxops.llvm.codegen.launch import launch
from jaxops.llvm.codegen.masks import true_lanes
from jaxops.llvm.codegen.tasks import Task
from jaxops.llvm.codegen.values import (
    Value,
    across,
    clip,
    constant,
    index,
    iota,
    lanes,
    maximum,
    minimum,
    splat,
    total,
    where,
)

# Each lane adds so many weights in float32, and those sums are added in float64.
_TERMS = 32
# Candidates are moved one by one, which pays once this many times fewer are left.
_SHRINKAGE = 12
# So many pivots halve the range of values, which suits logits. Later ones halve the range of bits.
_ROUNDS_BY_VALUE = 20


class Call(NamedTuple):
    """The reference's operands, and the processor."""

    logits: Array
    weights: Array
    cpu: Cpu
    top_k: Array | None = None
    top_p: Array | None = None


def _slower_reason(call: Call) -> str | None:
    unused = call.top_k is None and call.top_p is None
    return "without top_k or top_p there is nothing to search for" if unused else None


def _forward(call: Call) -> tuple[Array]:
    *rows, size = call.logits.shape
    given = {"logits": call.logits, "top_k": call.top_k, "top_p": call.top_p}
    given["weights"] = None if call.top_p is None else call.weights
    operands = {
        name: jnp.broadcast_to(x, (*rows, x.shape[-1])).reshape(-1, x.shape[-1])
        for name, x in given.items()
        if x is not None
    }
    tasks = math.prod(rows)
    results = {"cutoff": ShapeDtypeStruct((tasks,), jnp.float32)}
    found = launch(
        "cutoff",
        _kernel,
        call.cpu,
        operands,
        results,
        tasks=tasks,
        nanoseconds=tasks * (size + 300),
    )
    return (found["cutoff"].reshape(*rows, 1),)


def _kernel(task: Task) -> None:
    row, least, candidates = task.number, Var(constant(-math.inf)), _Candidates(task)
    if "top_k" in task.buffers:
        with when((k := index(task.buffers["top_k"][row, 0])) > 0):
            least.value = _search(candidates, least.value, k=k)
    if "top_p" in task.buffers:
        with when((p := task.buffers["top_p"][row, 0]) < 1):
            least.value = _search(candidates, least.value, p=p)
    task.buffers["cutoff"][row] = least.value


class _Candidates:
    """Logits and their weights. A logit of NaN with weight 0 stands for none."""

    def __init__(self, task: Task) -> None:
        self.task, self.group = task, 4 * lanes()
        room = task.buffers["logits"].traced_shape[1] + self.group
        self.logits, self.weights = (task.scratch(name, room) for name in ("logits", "weights"))
        self.size, self.is_weighted = Var(index(0)), False

    def load(self, least: Value, is_weighted: bool) -> tuple[Value, Value]:
        """Takes the row's logits from `least` up, but for -inf. Returns the lowest and highest."""
        logits = self.task.buffers["logits"].specialized().at(self.task.number)
        floor, self.is_weighted = maximum(least, np.finfo(np.float32).min), is_weighted
        low, high = Var(splat(math.inf)), Var(splat(-math.inf))
        for span in vectors(logits.shape[0], unroll=2):
            kept, whole = (
                (logits[span] >= floor) & (iota() < span.length),
                Span(span.start, lanes()),
            )
            self.logits[whole] = x = where(kept, logits[span], math.nan)
            low.value, high.value = minimum(x, low.value), maximum(x, high.value)
            if is_weighted:
                weights = self.task.buffers["weights"].specialized()[self.task.number, span]
                self.weights[whole] = where(kept, weights, 0)
        self._end_at(index(logits.shape[0]))
        return across(minimum, low.value), across(maximum, high.value)

    def _end_at(self, size: Value) -> None:
        self.size.value, rest = size, Span(size, self.group)
        self.logits[rest], self.weights[rest] = splat(math.nan, self.group), splat(0.0, self.group)

    def split(self, pivot: Value) -> tuple[Value, Value]:
        """Returns how many are at least `pivot`, and the weight of the others."""
        count, weight = Var(splat(constant(0, "int32"), self.group)), Var(constant(0, "float64"))
        for first in loop(0, size := self.size.value, _TERMS * self.group):
            sums = Var(splat(0.0, self.group))
            for span in self._groups(first, minimum(first + _TERMS * self.group, size)):
                kept = self.logits[span] >= pivot
                count.value += kept.astype("int32")
                if self.is_weighted:
                    sums.value += where(kept, 0, self.weights[span])
            weight.value += total(sums.value).astype("float64")
        return index(total(count.value)), weight.value

    def _groups(self, first: Value, end: Value) -> Iterator[Span]:
        return (Span(start, self.group) for start in loop(first, end, self.group))

    def keep(self, floor: Value, ceiling: Value) -> tuple[Value, Value]:
        """Drops all below `floor`, and from `ceiling` up. Returns the lowest and highest left."""
        count, low, high = Var(index(0)), Var(constant(math.inf)), Var(constant(-math.inf))
        for span in self._groups(index(0), self.size.value):
            group = self.logits[span]
            for lane in true_lanes((group >= floor) & ~(group >= ceiling)):
                self.logits[count.value] = x = self.logits[span.start + lane]
                low.value, high.value = minimum(x, low.value), maximum(x, high.value)
                if self.is_weighted:
                    self.weights[count.value] = self.weights[span.start + lane]
                count.value += 1
        self._end_at(count.value)
        return low.value, high.value


def _search(
    candidates: _Candidates, least: Value, k: Value | None = None, p: Value | None = None
) -> Value:
    """Returns the highest cutoff that keeps `k` logits, or a share `p` of those from `least`."""
    lowest, highest = candidates.load(least, is_weighted=p is not None)
    present, nothing = candidates.split(lowest)[0], constant(0, "float64")
    # What the candidates must supply: a number to keep, or the most weight to drop.
    needed, allowed = Var(index(1) if k is None else k), Var(nothing)
    if p is not None:
        allowed.value = (1 - p.astype("float64")) * candidates.split(constant(math.nan))[1]
    enough = present >= needed.value
    # The cutoff's rank is from `low` to `high`. `ceiling` is the lowest pivot that failed.
    low, high, ceiling = Var(_rank(lowest)), Var(_rank(highest)), Var(constant(math.nan))
    from_low, above_high, below_low, rounds = (
        Var(present),
        Var(index(0)),
        Var(nothing),
        Var(index(0)),
    )
    with while_(lambda: enough & (low.value < high.value)):
        inside, size = from_low.value - above_high.value, candidates.size.value
        for shrinks in branch(
            (inside * _SHRINKAGE <= size) | ((inside < size) & (size <= candidates.group))
        ):
            if shrinks:
                low.value, high.value = map(
                    _rank, candidates.keep(_number(low.value), ceiling.value)
                )
                needed.value -= above_high.value
                allowed.value -= below_low.value
                from_low.value, above_high.value, below_low.value = candidates.size.value, 0, 0
                continue
            by_value = _rank(_number(low.value) * 0.5 + _number(high.value) * 0.5)
            middle = where(
                rounds.value < _ROUNDS_BY_VALUE, by_value, low.value + high.value + 1 >> 1
            )
            middle = clip(middle, low.value + 1, high.value)
            count, weight = candidates.split(pivot := _number(middle))
            for fits in branch(count >= needed.value if p is None else weight <= allowed.value):
                if fits:
                    low.value, from_low.value, below_low.value = middle, count, weight
                else:
                    high.value, above_high.value, ceiling.value = middle - 1, count, pivot
            rounds.value += 1
    return where(enough, _number(low.value), least)


def _mirrored(bits: Value) -> Value:
    return where(bits < 0, bits ^ 0x7FFFFFFF, bits)


def _rank(x: Value) -> Value:
    """Maps float32 to consecutive integers in the same order."""
    return index(_mirrored(x.view("int32")))


def _number(rank: Value) -> Value:
    return _mirrored(rank.astype("int32")).view("float32")


PASSES = Passes(
    Call, _forward, None, lambda call: arrays.unsupported_reason(logits=call.logits), _slower_reason
)
