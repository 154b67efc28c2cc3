"""A task's share of a matmul: some rows, some outputs, and perhaps a part of the sum."""

from collections.abc import Iterator
from typing import NamedTuple

from jaxops.llvm.codegen.buffers import Buffer
from jaxops.llvm.codegen.control import Var, while_
from jaxops.llvm.codegen.tasks import Task
from jaxops.llvm.codegen.values import Index, Value, index, minimum
from jaxops.llvm.linear.weights import Weight


class Form(NamedTuple):
    """What a kernel is specialized on, besides its dtypes.

    Attributes:
        columns, bits: as in `Weight`.
        height: the rows of the tallest register tile.
        block: the most rows of a task.
    """

    columns: int
    bits: int
    height: int
    block: int


class Work(NamedTuple):
    """A task's `rows` of x and y, and the outputs from `first` that it computes, `span` at most."""

    x: Buffer
    weight: Weight
    y: Buffer
    rows: Value
    first: Value
    span: Value
    part: Value


def work_of(task: Task, form: Form) -> Work:
    """Takes x `[..., M, I]` and y `[parts, ..., M, O]`.

    The weight has x's leading axes, of which any may have size 1. The sizes cut M into `blocks` of
    so many `rows`, and O into `spans` of `span`.
    """
    x, y, sizes = task.buffers["x"], task.buffers["y"], task.sizes
    number, digits = task.number, []
    for size in (sizes["spans"], y.shape[0], sizes["blocks"], *reversed(x.shape[:-2])):
        digits.append(number % size)
        number //= size
    span, part, block, *batch = digits
    batch.reverse()
    start = block * sizes["rows"]
    rows = minimum(sizes["rows"], x.shape[-2] - start)
    x, y = x.at(*batch).part(start, rows), y.at(part, *batch).part(start, rows)
    stored = (task.buffers.get(name) for name in ("weight", "scale", "offset"))
    values, scale, offset = (a and a.specialized().broadcast_at(*batch) for a in stored)
    assert values is not None
    weight = Weight(values, scale, offset, form.columns, form.bits)
    return Work(x, weight, y, rows, span * sizes["span"], sizes["span"], part)


def row_tiles(rows: Index, height: int) -> Iterator[tuple[Value, int]]:
    """Covers the rows with (first, height): tiles of `height`, then ever shorter ones."""
    row = Var(index(0))
    for each in (height, *(h for h in (4, 2, 1) if h < height)):
        with while_(lambda: row.value + each <= rows):
            yield row.value, each
            row.value += each
