"""The backward pass through time. It finds the gradients of the gates and of the first state.

`d_h` and `d_c` start as the last state's cotangents. Padded steps get gradients of 0.
"""

from collections.abc import Iterator
from typing import Any

import jax

from jaxops.llvm.codegen import formulas, ir
from jaxops.llvm.codegen.buffers import Buffer
from jaxops.llvm.codegen.control import Span, loop, when
from jaxops.llvm.codegen.tasks import Task
from jaxops.llvm.codegen.values import Value, where
from jaxops.llvm.recurrent.group import ROWS, Form, Group
from jaxops.llvm.recurrent.panels import multiply, strip_width, strips, units


def kernel(form: Form, task: Task) -> None:
    """Takes the size `rows`, of a group, and the transposed weights."""
    group = Group(form, task)
    size = group["d_h"].traced_shape[1]
    for step in loop(0, group.longest):
        t, backwards = group.time(group.longest - 1 - step), (step & 1) == 1
        if "projection" in group:
            d_out = group.by_step("d_projected").at(t)
            for row, span in _elements(group, size):
                d_out[row, span] = _take_d_hidden(group, t, row, span)
            for row, span, d in _products(group, d_out, "projection", form.size, backwards):
                _through_update(group, t, row, span, d)
        else:
            for row, span in _elements(group, size):
                _through_update(group, t, row, span, _take_d_hidden(group, t, row, span))
        for stage in reversed(form.recurrent):
            d_gates = group.by_step(f"d_gates.{stage}").at(t)
            for row, span, d in _products(group, d_gates, f"weight_h.{stage}", size, backwards):
                with when(t < group.lengths[row]):
                    if stage != form.recurrent[0]:
                        d = _through_feed(group, stage, t, row, span, d)
                    group["d_h"][row, span] += d


def _elements(group: Group, size: int) -> Iterator[tuple[Value, Span]]:
    """Runs an elementwise phase."""
    for strip in group.team.share(strips(size)):
        for row in group.rows():
            for span, _ in units(strip, size):
                yield row, span


def _products(
    group: Group, left: Buffer, weight: str, size: int, backwards: Value
) -> Iterator[tuple[Value, Span, Value]]:
    """Runs a phase that multiplies by a weight of `size` columns, and yields the results."""
    sums = group.task.scratch("sums", ROWS, strip_width(ir.current().cpu, size))
    for strip in group.team.share(strips(size), backwards):
        multiply(left, group.shared(weight).at(strip, 0), sums)
        for row in group.rows():
            for span, local in units(strip, size):
                yield row, span, sums[row, local]


def _take_d_hidden(group: Group, t: Value, row: Value, span: Span) -> Value:
    """Returns the cotangent of the step's output, and leaves 0 in `d_h` for the step to add to."""
    valid, carried = t < group.lengths[row], group["d_h"][row, span]
    group["d_h"][row, span] = where(valid, 0, carried)
    return where(valid, carried + group["d_hidden"][row, t, span], 0)


def _through_update(group: Group, t: Value, row: Value, span: Span, d_h: Value) -> None:
    def both_passes(d_new: Any, *operands: Any) -> Any:
        new, pull = jax.vjp(group.form.cell.update, *operands)
        return new[0], *pull(d_new)

    stages, is_lstm = len(group.form.gates), "d_c" in group
    gates = tuple(x[row, at] for x, at in group.gates("saved gates", stages, t, span))
    name, valid = "c" if is_lstm else "h", t < group.lengths[row]
    state = (group.by_step(f"saved {name}")[t, row, span],) * (1 + is_lstm)
    d_new = (d_h, group["d_c"][row, span]) if is_lstm else (d_h,)
    h, d_gates, d_old, d_vectors = formulas.apply(
        both_passes, d_new, gates, state, group.vectors(span)
    )
    for (x, at), d in zip(group.gates("d_gates", stages, t, span), d_gates, strict=True):
        x[row, at] = where(valid, d, 0)
    if "projection" in group:
        group.by_step("inner")[t, row, span] = h
    with when(valid):
        group[f"d_{name}"][row, span] = d_old[-1]
        for i, d in enumerate(d_vectors):
            group["d_vectors"][row, i, span] += d


def _through_feed(group: Group, stage: int, t: Value, row: Value, span: Span, d: Value) -> Value:
    """Adds to the gradients of the earlier stages' gates, and returns that of h."""

    def both_passes(d: Any, *operands: Any) -> Any:
        fed, pull = jax.vjp(group.form.cell.feed, *operands)
        return fed, *pull(d)

    gates = tuple(x[row, at] for x, at in group.gates("saved gates", stage, t, span))
    fed, d_gates, d_h = formulas.apply(
        both_passes, d, gates, group.by_step("saved h")[t, row, span]
    )
    group.by_step("inner")[t, row, span] = fed
    for (x, at), more in zip(group.gates("d_gates", stage, t, span), d_gates, strict=True):
        x[row, at] += more
    return d_h
