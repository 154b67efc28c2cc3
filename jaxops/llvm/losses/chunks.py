"""The kernels of `linear_cross_entropy`. A chunk of classes meets one block of tokens at a time.

The tokens that count come first, and the operand "count" says how many they are. x comes in strips
as wide as a register tile, in two layouts: "by_token" is `[tokens / width, inputs, width]`, and
"by_input" is `[inputs / width, tokens, width]`. The logits are `[classes, tokens]`, so lanes are
tokens, and a row's statistics need no shuffle.
"""

import math
from collections.abc import Callable, Iterator

from jaxops.core.cpu import Cpu
from jaxops.llvm.codegen import ir
from jaxops.llvm.codegen.buffers import Buffer
from jaxops.llvm.codegen.control import Span, Var, loop, spans, unrolled, vectors
from jaxops.llvm.codegen.elementary import softmax_exp
from jaxops.llvm.codegen.tasks import Task
from jaxops.llvm.codegen.tile import tile, tile_shape
from jaxops.llvm.codegen.values import (
    Index,
    Value,
    clip,
    index,
    iota,
    lanes,
    maximum,
    minimum,
    splat,
    total,
    where,
)
from jaxops.llvm.linear.weights import Weight
from jaxops.llvm.losses.logits import capped, logit_gradient

# The classes of a chunk and the tokens of a block: a multiple of every tile's sides, whose logits
# stay in the second-level cache.
CHUNK = BLOCK = 192
# The most numbers of a strip that a matmul keeps in the first-level cache.
_STRIP = 5120
# A part of the classes leaves these for each token. The shortfall is a sum over so many classes.
PARTIAL = ("peak", "total", "picked", "shortfall", "classes")


def strip_width(cpu: Cpu) -> int:
    return tile_shape(cpu)[1] * cpu.lanes


def _matrix(task: Task, name: str, rows: int, columns: int) -> Buffer:
    """Returns scratch whose rows are whole strips, and whose columns spread over a cache's sets."""
    step = max(strip_width(ir.current().cpu), 32)
    return task.scratch(name, rows, -(-columns // step) * step + 16)


def _add_product(
    result: Buffer, rows: Index, steps: Index, left: Callable[[Value, Value], Value], strip: Buffer
) -> None:
    """Adds the sum of `left(r, k) * strip[k, :]` to `result[r, :]`, in whole tiles of rows."""
    cpu = ir.current().cpu
    height, columns = tile_shape(cpu)[0], spans(0, strip_width(cpu))
    for first in loop(0, rows, height):
        targets = [result.at(first + r) for r in range(height)]
        for target in targets:
            target.prefetch(strip_width(cpu), locality=3)
        sums = tile(
            height,
            len(columns),
            unrolled(steps, 1 if cpu.registers == 32 else 4),
            lambda r, k, first=first: left(first + r, k),  # type: ignore[misc]
            lambda k, c: strip[k, columns[c]],
        )
        for target, row in zip(targets, sums, strict=True):
            for span, x in zip(columns, row, strict=True):
                target[span] += x


class _Chunk:
    """Some classes, whose weights are copied to scratch as float32."""

    def __init__(self, task: Task, first: Value, bits: int | None) -> None:
        self.task, self.first, self.width = task, first, strip_width(ir.current().cpu)
        self.inputs = task.buffers["by_token"].traced_shape[1]
        values = task.buffers["weight"].specialized()
        scale, offset = (x and x.specialized() for x in map(task.buffers.get, ("scale", "offset")))
        stored = Weight(values, scale, offset, self.inputs, bits or 8 * values.dtype.itemsize)
        self.classes = minimum(values.shape[0] - first, CHUNK)
        self.weight = _matrix(task, "a chunk's weights", CHUNK, self.inputs)
        self.logits = _matrix(task, "logits", CHUNK, BLOCK)
        padded = -(-self.inputs // self.width) * self.width
        for v in loop(0, CHUNK):  # A tile's excess rows repeat the last one.
            source = stored.row(first + minimum(v, self.classes - 1))
            for span in spans(padded - self.width, self.width):
                self.weight[v, span] = 0
            for span in vectors(self.inputs, unroll=4):
                self.weight[v, span] = source.floats(*span)

    def blocks(self) -> Iterator[tuple[Value, Value]]:
        """Computes the logits of each block, and yields its first token and its length."""
        x, width = self.task.buffers["by_token"].specialized(2), self.width
        count = clip(index(self.task.buffers["count"][0]), 0, x.shape[0] * width)
        depth = -(-self.inputs // -(-self.inputs * width // _STRIP))
        for first in loop(0, count, BLOCK):
            tokens = minimum(count - first, BLOCK)
            for v in loop(0, CHUNK):
                for span in vectors(BLOCK, unroll=4):
                    self.logits[v, span] = 0
            for start in loop(0, self.inputs, depth):
                weight, steps = self.weight.from_column(start), minimum(self.inputs - start, depth)
                for t in loop(0, tokens, width):
                    strip, left = x.at((first + t) // width).part(start), _entries(weight)
                    _add_product(self.logits.from_column(t), self.classes, steps, left, strip)
            yield first, tokens

    def logit(self, v: Value, span: Span, cap: float | None) -> Value:
        z, bias = self.logits[v, span], self.task.buffers.get("bias")
        return capped(z if bias is None else z + bias[self.first + v], cap)


def _entries(matrix: Buffer) -> Callable[[Value, Value], Value]:
    return lambda r, k: matrix[r, k]


def forward(bits: int | None, smoothed: bool, cap: float | None, task: Task) -> None:
    """A task takes the size `part` of classes, and updates its "statistics", as `PARTIAL` lists."""
    statistics, start = task.buffers["statistics"].at(task.number), task.number * task.sizes["part"]
    stop = minimum(start + task.sizes["part"], task.buffers["weight"].shape[0])
    for first_class in loop(start, stop, CHUNK):
        chunk = _Chunk(task, first_class, bits)
        for first, tokens in chunk.blocks():
            for t in loop(0, tokens, lanes()):
                own, span = Span(t, lanes()), Span(first + t, lanes())
                old = {name: statistics[i, span] for i, name in enumerate(PARTIAL)}
                label = task.buffers["labels"][span] - first_class.astype("int32")
                peak, picked = Var(old["peak"]), Var(old["picked"])
                for v in loop(0, chunk.classes):
                    chunk.logits[v, own] = z = chunk.logit(v, own, cap)
                    peak.value = maximum(z, peak.value)
                    picked.value = where(label == v.astype("int32"), z, picked.value)
                terms, gaps = Var(splat(0.0)), Var(splat(0.0))
                for v in loop(0, chunk.classes):
                    gap = chunk.logits[v, own] - peak.value
                    terms.value += softmax_exp(gap)
                    if smoothed:
                        gaps.value -= gap
                rise = peak.value - old["peak"]
                earlier = where(old["classes"] > 0, old["shortfall"] + rise * old["classes"], 0)
                new = (
                    peak.value,
                    old["total"] * softmax_exp(-rise) + terms.value,
                    picked.value,
                    earlier + gaps.value,
                    old["classes"] + chunk.classes.astype("float32"),
                )
                for i, x in enumerate(new):
                    statistics[i, span] = x


def backward(bits: int | None, cap: float | None, task: Task) -> None:
    """A task takes one chunk. The tasks add in turn to "d_x", which is laid out as "by_input"."""
    buffers, chunk = task.buffers, _Chunk(task, task.number * CHUNK, bits)
    width, d_logits = chunk.width, chunk.logits
    strips = math.ceil(chunk.inputs / width)
    d_weight = _matrix(task, "a chunk's gradient", CHUNK, chunk.inputs)
    d_bias, whole = task.scratch("its bias's", CHUNK, lanes()), Span(0, lanes())
    for v in loop(0, CHUNK):
        d_bias[v, whole] = 0
        for span in vectors(strips * width, unroll=4):
            d_weight[v, span] = 0
    for first, tokens in chunk.blocks():
        for t in loop(0, tokens, lanes()):
            own, span = Span(t, lanes()), Span(first + t, lanes())
            label = buffers["labels"][span] - chunk.first.astype("int32")
            rows = [buffers[n][span] for n in ("peak", "share", "picked", "each") if n in buffers]
            counts = iota() < (tokens - t).astype("int32")
            for v in loop(0, chunk.classes):
                hit = label == v.astype("int32")
                d_logits[v, own] = d = logit_gradient(chunk.logit(v, own, cap), hit, rows, cap)
                if "d_bias" in buffers:
                    d_bias[v, whole] += where(counts, d, 0)
        if "d_weight" in buffers:
            for i in loop(0, strips):
                strip = buffers["by_input"].specialized().at(i).part(first)
                left = _entries(d_logits)
                _add_product(d_weight.from_column(i * width), chunk.classes, tokens, left, strip)
        if "d_x" in buffers:
            for i in loop(0, strips):
                progress = first // BLOCK * strips + i + 1
                task.wait(progress, lambda _: True)
                result, left = (
                    buffers["d_x"].specialized().at(i),
                    _entries(d_logits.transpose(1, 0)),
                )
                strip = chunk.weight.from_column(i * width)
                _add_product(result.part(first), tokens, chunk.classes, left, strip)
                task.publish(progress)
    for v in loop(0, chunk.classes):
        if "d_bias" in buffers:
            buffers["d_bias"][chunk.first + v] = total(d_bias[v, whole])
        if "d_weight" in buffers:
            for span in vectors(chunk.inputs, unroll=4):
                buffers["d_weight"].specialized()[chunk.first + v, span] = d_weight[v, span]
