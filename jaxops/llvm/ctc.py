"""CTC on the CPU. A task is a sequence, and the lanes are places in its labels.

Place u has a blank and the label after it, as in `xla.ctc`. `state` [B, 2, 2, places] holds their
scores before and after a step, in turn, from column 1 on: column 0 stands for "no earlier label".
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from jaxops.core.backends import Passes
from jaxops.core.cpu import Cpu
from jaxops.llvm import arrays
from jaxops.llvm.arrays import Arrays, as_one_batch
from jaxops.llvm.codegen.buffers import Buffer
from jaxops.llvm.codegen.control import Span, Var, loop, vectors, when
from jaxops.llvm.codegen.elementary import softmax_exp
from jaxops.llvm.codegen.launch import launch
from jaxops.llvm.codegen.tasks import Kernel, Task
from jaxops.llvm.codegen.values import (
    Value,
    across,
    constant,
    fma,
    index,
    iota,
    is_finite,
    lanes,
    maximum,
    minimum,
    splat,
    total,
    where,
)

_SHARES = {"stayed blank": 1, "stayed": 1}  # They are [T, B, U + 1].
_NANOSECONDS_PER_PLACE = 4
# Joins the scores of staying and of moving on. Returns the new score, and what the way back needs.
Join = Callable[[Value, Value], tuple[Value, Value]]


class Call(NamedTuple):
    """The reference's operands and options, and the processor."""

    log_probs: Array
    labels: Array
    lengths: Array
    label_lengths: Array
    blank: int
    cpu: Cpu
    saving: bool = False


def _unsupported_reason(call: Call) -> str | None:
    return arrays.unsupported_reason(log_probs=call.log_probs, labels=call.labels)


def _run(
    call: Call, name: str, kernel: Kernel, operands: Arrays, shapes: Callable[[int], Arrays]
) -> Arrays:
    """Launches a kernel, given the results for a batch of any size."""
    # Blanks stand before the labels and after them, so that any place starts a whole vector.
    labels = jnp.pad(call.labels, [(0, 0), (1, call.cpu.lanes + 1)], constant_values=call.blank)
    steps, places = call.log_probs.shape[1], labels.shape[1]

    def run(batched: Arrays, _: Arrays) -> Arrays:
        batch = len(batched["labels"])
        results, time = shapes(batch), batch * steps * places * _NANOSECONDS_PER_PLACE
        state = {"state": ShapeDtypeStruct((batch, 2, 2, places), jnp.float32)}
        found = launch(
            name,
            kernel,
            call.cpu,
            batched,
            results | state,
            tasks=batch,
            nanoseconds=time,
            blank=call.blank,
        )
        return {key: found[key] for key in results}

    lengths = {"lengths": call.lengths, "label_lengths": call.label_lengths}
    return as_one_batch(run, operands | lengths | {"labels": labels.astype(jnp.int32)}, {}, _SHARES)


class _Sequence:
    def __init__(self, task: Task, empty: float) -> None:
        self.task, self.b = task, task.number
        self.labels, self.state = self["labels"], self["state"]
        self.steps, self.count = (
            index(task.buffers[x][self.b]) for x in ("lengths", "label_lengths")
        )
        for i in loop(0, 4):
            for span in vectors(self.state.shape[2]):
                self.state[i >> 1, i & 1, span] = empty

    def __getitem__(self, name: str) -> Buffer:
        return self.task.buffers[name].at(self.b)

    def places(self) -> Iterator[tuple[Value, Span, Span, Span]]:
        """Yields the first of each vector of places, and the spans before, at and after it."""
        for u in loop(0, self.count + 1, lanes()):
            yield u, Span(u, lanes()), Span(u + 1, lanes()), Span(u + 2, lanes())

    def shares(self, t: Value, u: Value) -> Iterator[tuple[Buffer, Span]]:
        for x in (self.task.buffers[name].at(t, self.b) for name in _SHARES):
            yield x, Span(u, minimum(x.shape[0] - u, lanes()))

    def walk(
        self, join: Join, keep: Callable[[Value, Value, Value, Value], None]
    ) -> tuple[Value, Value, Value]:
        """Returns the scores of ending in the blank and in the last label, and the sum taken out.

        `keep` takes the step, the place, and the second results of the blank's and label's joins.
        """
        self.state[0, 0, 1] = 0
        shift, taken = Var(constant(0.0)), Var(constant(0, "float64"))
        for t in loop(0, self.steps):
            row, top = self["log_probs"].at(t), Var(splat(-math.inf))
            old, new = (self.state.at(t + i & 1) for i in range(2))
            of_blank = row[self.task.sizes["blank"]]
            taken.value += shift.value.astype("float64")
            for u, before, here, _ in self.places():
                blanks, own, earlier = (
                    x - shift.value for x in (old[0, here], old[1, here], old[1, before])
                )
                arrived, of_blanks = join(blanks, earlier)
                may_skip = self.labels[here] != self.labels[before]
                label, of_labels = join(own, where(may_skip, arrived, blanks))
                keep(t, u, of_blanks, of_labels)
                left = (self.count - u).astype("int32")
                new[0, here] = arrived = where(iota() <= left, arrived + of_blank, -math.inf)
                new[1, here] = label = where(
                    iota() < left, label + row[self.labels[here]], -math.inf
                )
                top.value = maximum(maximum(arrived, label), top.value)
            largest = across(maximum, top.value)
            shift.value = where(is_finite(largest), largest, 0)
        last = self.state.at(self.steps & 1)
        return last[0, self.count + 1], last[1, self.count], taken.value


def _log1p(x: Value) -> Value:
    """Takes x from 0 to 1, for which the series of 2 atanh(s) is short, since s <= 1/3."""
    s, series = x / (2 + x), constant(2 / 13)
    for n in range(11, 0, -2):
        series = fma(series, s * s, 2 / n)
    return s * series


def _add(a: Value, b: Value) -> tuple[Value, Value]:
    """Returns log(exp(a) + exp(b)), and the share of `a` in that sum."""
    stays = ~(a < b)
    top = where(stays, a, b)
    ratio = softmax_exp(where(stays, b, a) - where(top == -math.inf, 0, top))
    return top + _log1p(ratio), where(stays, 1, ratio) / (1 + ratio)


def _likelihood_kernel(task: Task) -> None:
    sequence, saving = _Sequence(task, -math.inf), "in blank" in task.buffers

    def keep(t: Value, u: Value, *shares: Value) -> None:
        for (x, span), share in zip(sequence.shares(t, u) if saving else (), shares, strict=False):
            x[span] = share

    *ends, taken = sequence.walk(_add, keep)
    rest, in_blank = _add(*ends)
    task.buffers["total"][task.number] = taken + rest.astype("float64")
    if saving:
        task.buffers["in blank"][task.number] = in_blank
        steps, _, places = task.buffers["stayed"].shape
        for t in loop(0, steps):
            for u in loop(
                where(t < sequence.steps, (sequence.count | lanes() - 1) + 1, 0), places, lanes()
            ):
                keep(t, u, splat(0.0), splat(0.0))


def _likelihood(call: Call) -> list[Array]:
    def shapes(batch: int) -> Arrays:
        results: Arrays = {"total": (batch,)}
        if call.saving:
            by_step = call.log_probs.shape[1], batch, call.labels.shape[1] + 1
            results |= dict.fromkeys(_SHARES, by_step) | {"in blank": (batch,)}
        return {name: ShapeDtypeStruct(shape, jnp.float32) for name, shape in results.items()}

    found = _run(call, "ctc", _likelihood_kernel, {"log_probs": call.log_probs}, shapes)
    return [found[name] for name in shapes(1)]


def _gradient_kernel(task: Task) -> None:
    """Sends each state's probability back to its sources, by their shares."""
    sequence, b = _Sequence(task, 0.0), task.number
    state, gradient, scale = sequence.state, sequence["gradient"], task.buffers["d_total"][b]
    for t in loop(0, gradient.shape[0]):
        for span in vectors(gradient.shape[1]):
            gradient[t, span] = 0
    # The third row holds what each blank sends to the label before it.
    (blanks, own), sent = (state.at(0, i) for i in range(2)), state.at(1, 0)
    in_blank = task.buffers["in blank"][b]
    blanks[sequence.count + 1], own[sequence.count] = in_blank, 1 - in_blank
    steps = where(task.buffers["total"][b] == -math.inf, 0, sequence.steps)
    for t in (steps - 1 - i for i in loop(0, steps)):
        for u in loop(1, sequence.count + 1):
            gradient[t, sequence.labels[u]] += own[u] * scale
        in_blanks = Var(splat(0.0))
        for u, before, here, _ in sequence.places():
            stayed_blank, stayed = (x[span] for x, span in sequence.shares(t, u))
            may_skip, moved = (
                sequence.labels[here] != sequence.labels[before],
                own[here] * (1 - stayed),
            )
            in_blanks.value += blanks[here]
            arrived = blanks[here] + where(may_skip, moved, 0)
            blanks[here] = arrived * stayed_blank + where(may_skip, 0, moved)
            own[here], sent[here] = own[here] * stayed, arrived * (1 - stayed_blank)
        for _, _, here, after in sequence.places():
            own[here] += sent[after]
        gradient[t, task.sizes["blank"]] += total(in_blanks.value) * scale


def _gradient(call: Call, outputs: Sequence[Array], cotangents: Sequence[Any]) -> dict[str, Array]:
    def shapes(batch: int) -> Arrays:
        return {"gradient": ShapeDtypeStruct((batch, *call.log_probs.shape[1:]), jnp.float32)}

    operands = dict(zip(("total", *_SHARES, "in blank"), outputs, strict=True))
    operands["d_total"] = jnp.zeros_like(outputs[0]) if cotangents[0] is None else cotangents[0]
    return {"log_probs": _run(call, "ctc_backward", _gradient_kernel, operands, shapes)["gradient"]}


def _larger(a: Value, b: Value) -> tuple[Value, Value]:
    """Returns the larger, and whether that is `b`. A tie stays, and so does a NaN."""
    return where(a < b, b, a), a < b


def _alignment_kernel(task: Task) -> None:
    """A byte of `moves` tells whether the best paths moved to a place's blank and its label."""
    sequence = _Sequence(task, -math.inf)
    moves, classes, blank = sequence["moves"], sequence["classes"], task.sizes["blank"]

    def keep(t: Value, u: Value, blank_moved: Value, label_moved: Value) -> None:
        moves[t, Span(u, lanes())] = blank_moved.astype("uint8") | label_moved.astype("uint8") << 1

    in_blank, in_label, _ = sequence.walk(_larger, keep)
    top, ends_in_blank = _larger(in_label, in_blank)
    task.buffers["found"][task.number] = (top != -math.inf) | (in_blank != in_blank)
    # States are numbered as in the reference: blank u is 2u, and label u is 2u + 1.
    state = Var(maximum(2 * sequence.count - 1 + index(ends_in_blank), 0))
    for t in (index(classes.shape[0]) - 1 - i for i in loop(0, classes.shape[0])):
        u, is_label = state.value >> 1, state.value & 1
        classes[t] = where(is_label == 1, sequence.labels[u + 1], blank)
        with when(t < sequence.steps):
            bits = index(moves[t, u])
            skips = (bits == 3) & (is_label == 1) & (sequence.labels[u + 1] != sequence.labels[u])
            state.value = maximum(state.value - (bits >> is_label & 1) - index(skips), 0)


def _best_path(call: Call) -> tuple[Array, Array]:
    def shapes(batch: int) -> Arrays:
        steps, places = call.log_probs.shape[1], call.labels.shape[1] + call.cpu.lanes
        return {
            "classes": ShapeDtypeStruct((batch, steps), call.labels.dtype),
            "found": ShapeDtypeStruct((batch,), bool),
            "moves": ShapeDtypeStruct((batch, steps, places), jnp.uint8),
        }

    found = _run(call, "ctc_align", _alignment_kernel, {"log_probs": call.log_probs}, shapes)
    return found["classes"], found["found"]


LIKELIHOOD = Passes(Call, _likelihood, _gradient, _unsupported_reason)
BEST_PATH = Passes(Call, _best_path, None, _unsupported_reason)
