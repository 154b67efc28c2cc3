"""The weight's gradient: for each expert, `left.T @ right` over its rows.

A task is a block of one expert's result. It gathers a run of rows at a time: of `left` to be
broadcast, and of `right` in strips of a tile's width.
"""

from jaxops.llvm.codegen import ir
from jaxops.llvm.codegen.control import Span, loop, spans, unrolled, vectors
from jaxops.llvm.codegen.tasks import Task
from jaxops.llvm.codegen.tile import tile, tile_shape
from jaxops.llvm.codegen.values import index, lanes, minimum

# A block is whole tiles in every plan. With a run of rows, it stays in the second-level cache.
HEIGHT, WIDTH, _RUN = 96, 256, 128


def kernel(task: Task) -> None:
    """Writes "sums" `[E, A, B]`. "left_rows" and "right_rows" give each place's row."""
    buffers, (tall, wide) = task.buffers, tile_shape(ir.current().cpu)
    result, strip = buffers["sums"], wide * lanes()
    downs, acrosses = (
        (result.shape[1] + HEIGHT - 1) // HEIGHT,
        (result.shape[2] + WIDTH - 1) // WIDTH,
    )
    expert = task.number // acrosses // downs
    top, start = task.number // acrosses % downs * HEIGHT, task.number % acrosses * WIDTH
    height, width = minimum(result.shape[1] - top, HEIGHT), minimum(result.shape[2] - start, WIDTH)
    # What lies past the block's edge in these reaches only sums that are not stored.
    left, right = (
        task.scratch("left", _RUN, HEIGHT),
        task.scratch("right", WIDTH // strip, _RUN, strip),
    )
    sums = task.scratch("block", HEIGHT, WIDTH)
    for a in loop(0, HEIGHT):
        for span in vectors(WIDTH, unroll=4):
            sums[a, span] = 0

    begin = index(buffers["starts"][expert])
    end = begin + buffers["counts"][expert]
    for first in loop(begin, end, _RUN):
        count = minimum(end - first, _RUN)
        for i in loop(0, count):
            row = buffers["left"].at(buffers["left_rows"][first + i]).part(top)
            for span in vectors(height):
                left[i, Span(span.start, lanes())] = row[span]
            row = buffers["right"].at(buffers["right_rows"][first + i]).part(start)
            for span in vectors(width):
                right[span.start // strip, i, Span(span.start % strip, lanes())] = row[span]
        for b in loop(0, width, strip):
            panel = right.at(b // strip)
            for a in loop(0, height, tall):
                found = tile(
                    tall,
                    wide,
                    unrolled(count, 2),
                    lambda r, i: left[i, a + r],
                    lambda i, c: panel[i, Span(c * lanes(), lanes())],
                )
                for r, own in enumerate(found):
                    for span, total in zip(spans(b, strip), own, strict=True):
                        sums[a + r, span] += total

    for a in loop(0, height):
        for span in vectors(width):
            result.at(expert, top + a).part(start)[span] = sums[a, Span(span.start, lanes())]
