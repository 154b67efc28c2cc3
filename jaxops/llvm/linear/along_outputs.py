"""The matmul with a weight `[I, O]`. Lanes run along the outputs, and x is broadcast.

A task takes a run of inputs at a time, strip by strip, and adds to its results in y.
"""

from collections.abc import Iterator

from jaxops.llvm.codegen import ir
from jaxops.llvm.codegen.control import Span, branch, loop, spans, unrolled
from jaxops.llvm.codegen.tasks import Task
from jaxops.llvm.codegen.tile import tile, tile_shape
from jaxops.llvm.codegen.values import Value, lanes, minimum
from jaxops.llvm.linear.work import Form, Work, row_tiles, work_of

# The inputs of a run: for one tile of rows, which is bound by memory, and for more.
_SHORT_RUN, _LONG_RUN = 16, 128


def strip_width(lanes: int, columns: int, height: int) -> int:
    """Takes a tile's `columns` in vectors. A short tile is wider, to keep enough sums in flight."""
    return lanes * (4 if height <= 2 else columns)


def kernel(form: Form, task: Task) -> None:
    """Takes the size `depth`: the inputs of a part."""
    task.buffers["y"] = task.buffers["y"].specialized()
    work, depth = work_of(task, form), task.sizes["depth"]
    width = strip_width(lanes(), tile_shape(ir.current().cpu)[1], form.height)
    for start, length in _strips(work, width):
        for row in loop(0, work.rows):
            for span in spans(start, length):
                work.y[row, span] = 0
    # More rows share a strip that has been converted once.
    shared = form.block > form.height
    run = _LONG_RUN if shared else _SHORT_RUN
    panel = task.scratch("panel", run, width)
    end = minimum((work.part + 1) * depth, work.x.shape[1])
    for first in loop(work.part * depth, end, run):
        count = minimum(end - first, run)
        for start, length in _strips(work, width):
            columns = spans(0, length)

            def stored(i: Value, c: int) -> Value:
                if c == 0:
                    _prefetch(work, first + i + run, start, length)
                return work.weight.row(first + i).floats(start + c * lanes(), columns[c].length)

            def converted(i: Value, c: int) -> Value:
                return panel[i, Span(c * lanes(), lanes())]

            if shared:
                for i in loop(0, count):
                    for c in range(len(columns)):
                        panel[i, Span(c * lanes(), lanes())] = stored(i, c)
            for row, height in row_tiles(work.rows, form.height):
                x, y = work.x.part(row).from_column(first), work.y.part(row).from_column(start)
                steps = unrolled(count, 2 if shared and height == form.height else 1)
                right = converted if shared else stored
                sums = tile(height, len(columns), steps, lambda r, i: x[r, i], right)
                for r, own in enumerate(sums):
                    for span, total in zip(columns, own, strict=True):
                        y[r, span] += total


def _strips(work: Work, width: int) -> Iterator[tuple[Value, int]]:
    outputs = work.weight.columns
    for start in loop(work.first, minimum(work.first + work.span, outputs), width):
        if outputs % width == 0 or outputs < width:
            yield start, min(width, outputs)
        else:
            for whole in branch(start + width <= outputs):
                yield start, width if whole else outputs % width


def _prefetch(work: Work, row: Value, start: Value, length: int) -> None:
    values, halves = work.weight.values, 2 if work.weight.bits == 4 else 1
    values.at(row).part(start // halves).prefetch(-(-length // halves))
