"""The forward pass. A team's members split the units, and meet after each matmul of the state.

`gates` [teams, strips, gates, ROWS, width] holds the gates of a chunk of steps. `fed` [2, B, P]
holds the state before and after a step, in turn, and `inner` [B, D] feeds a step's second matmul.
"""

import dataclasses

from jaxops.llvm.codegen import formulas, ir
from jaxops.llvm.codegen.buffers import CACHE_LINE, Buffer
from jaxops.llvm.codegen.control import Span, Var, loop, vectors, when
from jaxops.llvm.codegen.tasks import Task
from jaxops.llvm.codegen.values import Value, constant, index, minimum, where
from jaxops.llvm.recurrent.group import ROWS, Form, Group
from jaxops.llvm.recurrent.panels import multiply, strip_width, strips, units


def kernel(form: Form, task: Task) -> None:
    """Takes the size `rows`, of a group."""
    group = Group(form, task)
    gates = task.buffers["gates"].specialized(4).at(group.team.number)
    chunk = index(ROWS) // group.count
    for first in loop(0, group.longest, chunk):
        steps = minimum(chunk, group.longest - first)
        _multiply_inputs(group, first, steps, gates)
        for i in loop(0, steps):
            own = gates.transpose(2, 0, 1).part(i * group.count, group.count).transpose(1, 2, 0)
            _step(group, first + i, own)
    saved = (group.by_step(name) for name in task.buffers if name.startswith("saved"))
    group.clear_padding(group["hidden"].transpose(1, 0), *saved)


def _multiply_inputs(group: Group, first: Value, steps: Value, gates: Buffer) -> None:
    x, copied = group["x"], Var(constant(False, bool))
    size = x.traced_shape[-1]
    # In `x`, the rows of a tile may all fall into one set of the cache.
    rows = group.task.scratch("inputs", ROWS, size + CACHE_LINE // 4).part(0, steps * group.count)
    for strip in group.team.share(strips(group.form.size)):
        with when(~copied.value):
            for i in loop(0, steps):
                for row in group.rows():
                    for span in vectors(size):
                        rows[i * group.count + row, span] = x[row, group.time(first + i), span]
            copied.value = True
        panels, bias = (group.shared(name).at(strip) for name in ("weight_x", "bias"))
        for gate in loop(0, panels.shape[0]):
            own = bias.at(gate)
            for_each = dataclasses.replace(own, shape=(ROWS, own.shape[1]), strides=(0, 1))
            multiply(rows, panels.at(gate), gates.at(strip, gate), for_each)


def _step(group: Group, step: Value, gates: Buffer) -> None:
    form, t = group.form, group.time(step)
    before, after = (group.by_step("fed").at(step + i & 1) for i in range(2))
    # The panels that the last step read last are the ones that are still in cache.
    backwards = (step & 1) == 1
    for stage in form.recurrent:
        left = before if stage == form.recurrent[0] else group["inner"]
        first = sum(form.gates[:stage])
        has_inputs = first < group.shared("weight_x").traced_shape[1]
        for strip in group.team.share(strips(form.size), backwards):
            own, panels = gates.at(strip), group.shared(f"weight_h.{stage}").at(strip)
            for gate in loop(0, form.gates[stage]):
                target = own.at(first + gate)
                multiply(left, panels.at(gate), target, target if has_inputs else None)
            for row in group.rows():
                for span, local in units(strip, form.size):
                    z = tuple(own[i, row, local] for i in range(first + form.gates[stage]))
                    if stage == form.recurrent[-1]:
                        _update(group, t, row, span, z, after)
                    else:
                        fed = formulas.apply(form.cell.feed, z, group["h"][row, span])
                        group["inner"][row, span] = fed
    if "projection" in group:
        size = group["h"].traced_shape[1]
        sums = group.task.scratch("sums", ROWS, strip_width(ir.current().cpu, size))
        for strip in group.team.share(strips(size), backwards):
            multiply(group["inner"], group.shared("projection").at(strip, 0), sums)
            for row in group.rows():
                for span, local in units(strip, size):
                    _store_hidden(group, t, row, span, sums[row, local], after)


def _update(
    group: Group, t: Value, row: Value, span: Span, gates: tuple[Value, ...], after: Buffer
) -> None:
    form = group.form
    # An LSTM's update does not read h, which a projection gives another size.
    state = (group["c"][row, span],) * 2 if "c" in group else (group["h"][row, span],)
    h, *c = formulas.apply(form.cell.update, gates, state, group.vectors(span))
    if "saved h" in group:
        places = group.gates("saved gates", len(form.gates), t, span)
        for (x, at), z in zip(places, gates, strict=True):
            x[row, at] = z
    if c:
        _store_state(group, "c", t, row, span, c[0])
    if "projection" in group:
        group["inner"][row, span] = h
    else:
        _store_hidden(group, t, row, span, h, after)


def _store_state(group: Group, name: str, t: Value, row: Value, span: Span, new: Value) -> Value:
    old = group[name][row, span]
    if "saved h" in group:
        group.by_step(f"saved {name}")[t, row, span] = old
    group[name][row, span] = kept = where(t < group.lengths[row], new, old)
    return kept


def _store_hidden(group: Group, t: Value, row: Value, span: Span, h: Value, after: Buffer) -> None:
    after[row, span] = _store_state(group, "h", t, row, span, h)
    group["hidden"][row, t, span] = where(t < group.lengths[row], h, 0)
