"""The matmul with a weight `[O, I]`. Lanes run along the inputs, so nothing is transposed.

Each result is a dot product, whose lanes are added at the end. A task takes its weights a panel at
a time: all rows of x meet one panel while the next is on its way from memory.
"""

import math
from collections.abc import Sequence
from typing import Literal, TypeAlias

from jaxops.llvm.codegen import ir
from jaxops.llvm.codegen.buffers import CACHE_LINE, Buffer, prefetch
from jaxops.llvm.codegen.control import Var, branch, loop, spans, tiles, vectors
from jaxops.llvm.codegen.tasks import Task
from jaxops.llvm.codegen.tile import tile_shape, totals
from jaxops.llvm.codegen.values import Value, fma, index, lanes, maximum, minimum, splat
from jaxops.llvm.linear.rounded import Rounded
from jaxops.llvm.linear.weights import Weight
from jaxops.llvm.linear.work import Form, Work, row_tiles, work_of

# A multiple of every tile's outputs, and the outputs of a panel.
WHOLE_TILES, _PANEL = 24, 48
# The most columns of a pass, so that a tile's rows of x stay in the first-level cache.
_CHUNK = 768
# In bytes: enough to cover memory's latency.
_AHEAD = 3072
# The fewest rows that repay converting a weight through memory.
FEWEST_TO_CONVERT = 32

# Weights are converted to float32 in registers, or once for many rows; or else x is rounded.
Method: TypeAlias = Literal["direct", "converted", "rounded"]


class _Floats:
    """Multiplies in float32. It has the members of `Rounded`."""

    def __init__(self, x: Buffer) -> None:
        self._x, self.step = x, 4 * lanes()

    def tile_width(self, height: int) -> int:
        if height == 1:
            return 4
        # As many sums as the usual tile has, for four rows.
        return math.prod(tile_shape(ir.current().cpu)) // 4

    def add_step(
        self,
        sums: Sequence[Sequence[Var]],
        row: Value,
        column: Value,
        weights: Sequence[Weight],
        start: Value,
        length: int,
    ) -> None:
        rows = [self._x.at(row + r).part(column) for r in range(len(sums))]
        for span in spans(0, length):
            loaded = [weight.floats(start + span.start, span.length) for weight in weights]
            for x, own in zip(rows, sums, strict=True):
                vector = x[span]
                for w, each in zip(loaded, own, strict=True):
                    each.value = fma(vector, w, each.value)
            if len(sums) == 4:  # The full tile has no register to spare.
                ir.fence(sums[-1][-1].value)


def kernel(form: Form, method: Method, task: Task) -> None:
    """Takes the operands and sizes of `work_of`."""
    task.buffers["x"] = task.buffers["x"].specialized()
    work = work_of(task, form)
    end = minimum(work.first + work.span, work.y.shape[1])
    fewest_passes = FEWEST_TO_CONVERT // form.height if method == "converted" else 1
    stream = _Stream(work, (work.rows + form.height - 1) // form.height, fewest_passes)
    products = Rounded(task, form, work) if method == "rounded" else _Floats(work.x)
    cut = method != "rounded" and form.height == 4
    chunks = -(-form.columns // _CHUNK) if cut else 1
    chunk = -(-form.columns // (chunks * products.step)) * products.step
    copy = task.scratch("panel", _PANEL, chunk) if method == "converted" else None
    for panel in loop(work.first, end, _PANEL):
        stream.begin(panel)
        count, weight = minimum(end - panel, _PANEL), work.weight.part(panel)
        for column, columns in tiles(form.columns, chunk):
            source, own = weight, column  # The chunk's weights, and its first column in them.
            if copy is not None:
                source, own = _convert(weight, count, column, columns, copy), index(0)
            for row, height in row_tiles(work.rows, form.height):
                width = products.tile_width(height)
                for first in loop(0, count, width):
                    outputs = [minimum(first + c, count - 1) for c in range(width)]
                    weights = [source.row(o) for o in outputs]
                    sums = [[Var(splat(0.0)) for _ in outputs] for _ in range(height)]
                    for start, length in tiles(columns, products.step):
                        stream.advance(width * length * form.bits // 8)
                        products.add_step(sums, row, column + start, weights, own + start, length)
                    y = work.y.part(row).from_column(panel)
                    _store(sums, y, outputs, column > 0 if chunks > 1 else None)


def _convert(weight: Weight, count: Value, column: Value, columns: int, target: Buffer) -> Weight:
    for o in loop(0, count):
        for span in vectors(columns, unroll=4):
            target[o, span] = weight.row(o).floats(column + span.start, span.length)
    return Weight(target, None, None, columns, 32)


class _Stream:
    """Prefetches the weights in memory's order, spread evenly over the passes of a panel."""

    def __init__(self, work: Work, passes: Value, fewest_passes: int) -> None:
        self._weight, values = work.weight, work.weight.values
        self._fewest_passes = fewest_passes
        row = values.traced_shape[-1] * values.dtype.itemsize
        # With several passes, the whole of the next panel must arrive before its first.
        self._ahead = minimum(passes - 1, 1) * (_PANEL * row) + max(_AHEAD, 4 * row)
        self._share = maximum(index(256) // passes, 1)  # Like `_byte`, in 256ths.
        self._byte, self._first = Var(index(0)), ""
        for byte in loop(0, _AHEAD, CACHE_LINE):
            prefetch(values.at(work.first).address, byte)
        self._prefetch_scales(work.first)

    def begin(self, panel: Value) -> None:
        """Starts on the panel whose first output that is."""
        self._first, self._byte.value = self._weight.values.at(panel).address, self._ahead << 8
        self._prefetch_scales(panel + _PANEL)

    def advance(self, size: int) -> None:
        """Moves on by one pass's share of so many bytes."""
        lines = math.ceil(size / (CACHE_LINE * self._fewest_passes))
        for _ in range(lines):
            prefetch(self._first, self._byte.value >> 8)
            self._byte.value += self._share * (size // lines)

    def _prefetch_scales(self, panel: Value) -> None:
        for x in filter(None, (self._weight.scale, self._weight.offset)):
            for byte in loop(0, _PANEL * x.traced_shape[-1] * x.dtype.itemsize, CACHE_LINE):
                prefetch(x.at(panel).address, byte)


def _store(
    sums: Sequence[Sequence[Var]], y: Buffer, outputs: Sequence[Value], adds: Value | None
) -> None:
    places = [(r, o) for r in range(len(sums)) for o in outputs]
    found, results = [each.value for own in sums for each in own], []
    for first in range(0, len(found), lanes()):
        some = found[first : first + lanes()]
        vector = totals(some + [splat(0.0)] * (lanes() - len(some)))
        results += [vector[lane] for lane in range(len(some))]
    for adding in branch(False if adds is None else adds):
        # All are read first, since the last output may be there twice.
        new = [x + y[place] if adding else x for x, place in zip(results, places, strict=True)]
        for x, place in zip(new, places, strict=True):
            y[place] = x
