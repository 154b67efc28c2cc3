"""The kernels of the sum over all paths: the forward algorithm, and the way back.

A step's sum over previous tags is a product of exponentials. A tag whose sum is so small that terms
may have underflowed takes it again, alone, in the log domain.
"""

import math
from collections.abc import Iterator

from jaxops.llvm.codegen.buffers import Buffer
from jaxops.llvm.codegen.control import Var, branch, loop, vectors, when
from jaxops.llvm.codegen.elementary import exp, log
from jaxops.llvm.codegen.tasks import Task
from jaxops.llvm.codegen.values import (
    Value,
    any_lane,
    constant,
    fma,
    index,
    minimum,
    splat,
    total,
    where,
)
from jaxops.llvm.crf import tags
from jaxops.llvm.crf.tags import table

# Beside a sum this large, the terms that underflow are too small to count.
_LEAST_SUM = 2.0**-75
# The transitions' gradient is a matmul over at most so many steps at a time.
_STEPS = 64


class _Step:
    """One step's scores `alpha`, less their maximum, their exponentials, and the sums of those."""

    def __init__(self, task: Task) -> None:
        self.task, (self.count, self.size) = task, table(task, "factors").traced_shape
        names = "alpha", "weights", "sums", "terms"
        self.alpha, self.weights, self.sums, self.terms = (
            task.scratch(x, self.size) for x in names
        )

    def take(self, message: Buffer, emission: Buffer) -> Value:
        """Returns the maximum."""
        shift = tags.arrive(message, emission, self.alpha)
        for span in vectors(self.size):
            self.alpha[span] = x = self.alpha[span] - shift
            self.weights[span] = exp(x)
        factors = table(self.task, "factors")
        for span, y in tags.vector_times_matrix(self.weights, factors, 0.0, fma, Value.__add__):
            self.sums[span] = y
        return shift

    def doubtful_tags(self) -> Iterator[Value]:
        """Yields the tags whose sums are too small to trust."""
        found, tops = Var(splat(constant(False, bool))), table(self.task, "tops")
        for span in vectors(self.size, unroll=2):
            found.value |= (self.sums[span] < _LEAST_SUM) & (tops[span] > -math.inf)
        with when(any_lane(found.value)):
            for tag in loop(0, self.count):
                with when(self.sums[tag] < _LEAST_SUM):
                    yield tag

    def log_sum(self, onward: Buffer) -> tuple[Value, Value]:
        """Returns the log-sum-exp of `alpha + onward`, and the sum of the `terms` it writes."""
        shift = tags.finite(tags.fill(self.terms, lambda span: self.alpha[span] + onward[span]))
        sums = Var(splat(0.0))
        for span in vectors(self.size):
            self.terms[span] = x = exp(self.terms[span] - shift)
            sums.value += x
        return log(whole := total(sums.value)) + shift, whole


def forward(task: Task) -> None:
    """A task is a sequence. `arrived` [T, B, N], if it is present, gets each step's message."""
    b, step = task.number, _Step(task)
    emissions, valid = task.buffers["emissions"].specialized().at(b), task.buffers["valid"].at(b)
    message, shifts = task.scratch("message", step.size), task.buffers["shifts"].at(b)
    for span in vectors(step.size):
        message[span] = step.alpha[span] = table(task, "start")[span]
    for t in loop(0, valid.shape[0]):
        if "arrived" in task.buffers:
            for span, whole in tags.each(step.count):
                task.buffers["arrived"].specialized()[t, b, span] = message[whole]
        shifts[t] = 0
        with when(valid[t]):
            shifts[t] = step.take(message, emissions.at(t))
            for span in vectors(step.size):
                message[span] = log(step.sums[span]) + table(task, "tops")[span]
            for tag in step.doubtful_tags():
                message[tag] = step.log_sum(table(task, "into").at(tag))[0]
    task.buffers["rest"][b] = step.log_sum(table(task, "end"))[0]


class _Pairs:
    """Sums the transposed gradient of the transitions, in the task's matrix of `d_into`."""

    def __init__(self, step: _Step) -> None:
        self.step, self.taken, shape = step, Var(index(0)), (min(_STEPS, step.size), step.size)
        self.shares, self.weights = (step.task.scratch(x, *shape) for x in ("shares", "weights"))
        self.sums = step.task.buffers["d_into"].specialized(2).at(step.task.number)

    def add(self, shares: Buffer, scale: Value) -> None:
        """Adds the outer product of the shares and the step's weights, times the factors."""
        for span in vectors(self.step.size):
            self.shares[self.taken.value, span] = shares[span] * scale
            self.weights[self.taken.value, span] = self.step.weights[span]
        self.taken.value += 1
        with when(self.taken.value == self.shares.shape[0]):
            self.flush()

    def flush(self) -> None:
        for i in loop(self.taken.value, self.shares.shape[0]):
            for span in vectors(self.step.size):
                self.shares[i, span] = self.weights[i, span] = 0
        products, factors = self.step.terms, table(self.step.task, "factors into")
        for tag in loop(0, where(self.taken.value > 0, self.step.count, 0)):
            shares = self.shares.transpose(1, 0).at(tag)
            for span, y in tags.vector_times_matrix(shares, self.weights, 0.0, fma, Value.__add__):
                products[span] = y * factors[tag, span]
            for span, whole in tags.each(self.step.count):
                self.sums[tag, span] += products[whole]
        self.taken.value = 0


def backward(task: Task) -> None:
    """Sends each tag's probability back to the tags before it, by their shares in its sum.

    A task is a run of `rows` sequences, within a batch of `batch`. Without `d_rest` it finds only
    `d_emissions`, which are then the marginals.
    """
    step, rows, batch = _Step(task), task.sizes["rows"], task.sizes["batch"]
    runs = (batch + rows - 1) // rows
    first, before = task.number % runs * rows, task.number // runs * batch
    pairs = _Pairs(step) if "d_rest" in task.buffers else None
    for b in loop(before + first, before + minimum(first + rows, batch)):
        _walk_back(step, b, pairs)
    if pairs is not None:
        pairs.flush()


def _walk_back(step: _Step, b: Value, pairs: _Pairs | None) -> None:
    task, buffers = step.task, step.task.buffers
    emissions, out = (buffers[name].specialized().at(b) for name in ("emissions", "d_emissions"))
    valid, steps = buffers["valid"].at(b), index(emissions.shape[0])
    later, own, message = (task.scratch(x, step.size) for x in ("later", "own", "message"))
    scale, begun = (
        buffers["d_rest"][b] if pairs is not None else constant(1.0),
        Var(constant(False, bool)),
    )

    def store(target: Buffer) -> None:
        for span, whole in tags.each(step.count):
            target[span] = later[whole] * scale

    for span in vectors(step.size):
        later[span] = 0
    if pairs is not None:
        store(buffers["d_end"].specialized().at(b))
    for t in (steps - 1 - i for i in loop(0, steps)):
        for counts in branch(valid[t]):
            if not counts:
                for span in vectors(step.count):
                    out[t, span] = 0
                continue
            for span, whole in tags.each(step.count):
                message[whole] = buffers["arrived"].specialized()[t, b, span]
            step.take(message, emissions.at(t))
            for follows in branch(begun.value):
                if follows:
                    _send_back(step, later, own, pairs, scale)
                    _normalize(own, later)
                else:
                    step.log_sum(table(task, "end"))
                    _normalize(step.terms, later)
                    if pairs is not None:
                        store(buffers["d_end"].specialized().at(b))
            store(out.at(t))
            begun.value = True
    if pairs is not None:
        store(buffers["d_start"].specialized().at(b))


def _normalize(source: Buffer, target: Buffer) -> None:
    """Probabilities sum to 1, or to 0 if there is no path. Rounding errors would else pile up."""
    sums = Var(splat(0.0))
    for span in vectors(source.shape[0], unroll=2):
        sums.value += source[span]
    whole = total(sums.value)
    for span in vectors(source.shape[0], unroll=2):
        target[span] = source[span] / where(whole == 0, 1, whole)


def _send_back(step: _Step, later: Buffer, own: Buffer, pairs: _Pairs | None, scale: Value) -> None:
    shares, factors = step.task.scratch("shares", step.size), table(step.task, "factors into")
    for span in vectors(step.size):
        shares[span] = where(step.sums[span] < _LEAST_SUM, 0, later[span] / step.sums[span])
    for span, y in tags.vector_times_matrix(shares, factors, 0.0, fma, Value.__add__):
        own[span] = step.weights[span] * y
    if pairs is not None:
        pairs.add(shares, scale)
    for tag in step.doubtful_tags():
        with when(later[tag] != 0):
            factor = later[tag] / step.log_sum(table(step.task, "into").at(tag))[1]
            for span, whole in tags.each(step.count):
                own[whole] += (x := step.terms[whole] * factor)
                if pairs is not None:
                    pairs.sums[tag, span] += x * scale
