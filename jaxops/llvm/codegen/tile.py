"""The register tile that serves every matmul, and the shuffles that bring data into its layout."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Literal, TypeVar

from jaxops.core.cpu import Cpu
from jaxops.llvm.codegen import ir
from jaxops.llvm.codegen.buffers import Buffer
from jaxops.llvm.codegen.control import Span, Var
from jaxops.llvm.codegen.values import Index, Value, fma, lanes, shuffle, splat, where

Step = TypeVar("Step")


def tile_shape(cpu: Cpu) -> tuple[int, int]:
    """Returns the rows, and the columns in vectors, that leave registers for a step's operands."""
    if cpu.registers == 32:
        return (6, 4) if cpu.lanes == 16 else (4, 4)
    return (6, 2) if cpu.lanes >= 8 else (4, 2)  # Without FMA, products need registers too.


def tile(
    rows: int,
    columns: int,
    steps: Iterable[Step],
    left: Callable[[int, Step], Value],
    right: Callable[[Step, int], Value],
    skip_zeros: Literal["left", "right"] | None = None,
) -> list[list[Value]]:
    """Returns `result[r][c]`, the sum over the steps of `left(r, step) * right(step, c)`.

    `steps` is a loop. `right` gives a vector, and `left` a scalar or a vector. If they are uint32,
    each lane holds two bfloat16 numbers, as `pair` packs them, and both products are added.
    With `skip_zeros`, a zero on that side adds nothing, even if the other side is NaN.
    """
    sums = [[Var(splat(0.0)) for _ in range(columns)] for _ in range(rows)]
    for step in steps:
        loaded = [right(step, c) for c in range(columns)]
        for r, row in enumerate(sums):
            x = splat(left(r, step))
            for y, accumulator in zip(loaded, row, strict=True):
                accumulator.value = _add_product(x, y, accumulator.value, skip_zeros)
    return [[accumulator.value for accumulator in row] for row in sums]


def pair(first: Value, second: Value) -> Value:
    """Rounds two float32 vectors to bfloat16, half away from zero, and packs them lane by lane."""
    low, high = (x.view("uint32") + 0x8000 for x in (first, second))
    return low >> 16 | high & 0xFFFF0000


def _add_product(x: Value, y: Value, accumulator: Value, skip_zeros: str | None) -> Value:
    if x.dtype.kind == "f":
        result = fma(x, y, accumulator)
        weight = x if skip_zeros == "left" else y
        return where(weight == 0, accumulator, result) if skip_zeros else result
    if ir.current().cpu.has("avx512bf16") and x.length == 16 and not skip_zeros:
        kind = "<32 x bfloat>"
        pairs = [(kind, ir.emit(f"bitcast {value} to {kind}")) for value in (x, y)]
        name, typed = "llvm.x86.avx512bf16.dpbf16ps.512", (accumulator.type, accumulator.name)
        return accumulator.like(ir.call(name, accumulator.type, typed, *pairs))
    # The instruction's own definition, so that any processor can test the plan.
    for a, b in ((x & 0xFFFF0000, y & 0xFFFF0000), (x << 16, y << 16)):
        accumulator = _add_product(a.view("float32"), b.view("float32"), accumulator, skip_zeros)
    return accumulator


def _exchange(a: Value, b: Value, size: int) -> tuple[Value, Value]:
    """Swaps the odd runs of `size` lanes in `a` with the even ones in `b`."""
    n = a.length
    first = [i + (n - size) * (i // size % 2) for i in range(n)]
    return shuffle(a, first, b), shuffle(a, [i + size for i in first], b)


def transposed(rows: Sequence[Value]) -> list[Value]:
    """Transposes as many vectors as there are lanes."""
    rows, n = list(rows), len(rows)
    for size in (1 << level for level in range(int(math.log2(n)))):
        for i in (i for i in range(n) if not i & size):
            rows[i], rows[i + size] = _exchange(rows[i], rows[i + size], size)
    return rows


def totals(rows: Sequence[Value]) -> Value:
    """Returns a vector of the sums of as many vectors as there are lanes."""
    size = 1
    while len(rows) > 1:
        halves = (_exchange(a, b, size) for a, b in zip(rows[::2], rows[1::2], strict=True))
        rows, size = [a + b for a, b in halves], 2 * size
    return rows[0]


def transpose_square(source: Buffer, column: Index, target: Buffer, target_column: Index) -> None:
    """Copies a square of vectors from the first rows of one matrix to those of another."""
    whole = Span(0, lanes())
    source, target = source.from_column(column), target.from_column(target_column)
    for i, x in enumerate(transposed([source[i, whole] for i in range(lanes())])):
        target[i, whole] = x
