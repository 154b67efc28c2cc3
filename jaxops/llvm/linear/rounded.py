"""Multiplies integer weights by rows of x that are rounded to 16 bits.

A step reads a weight's bytes as words of 16 bits, and shifts each field of the words down. x is
stored in the order in which that leaves the weights. The eight columns that add up in one 32-bit
lane are neighbours: they lie in one group of the weight, and share the unit of x's rounding.
"""

import functools
from collections.abc import Iterator, Sequence

from jaxops.llvm.codegen import ir
from jaxops.llvm.codegen.control import Span, Var, loop, spans, tiles
from jaxops.llvm.codegen.tasks import Task
from jaxops.llvm.codegen.values import (
    Value,
    fma,
    intrinsic,
    lanes,
    maximum,
    shuffle,
    splat,
    where,
)
from jaxops.llvm.linear.weights import Weight
from jaxops.llvm.linear.work import Form, Work

# The columns of a lane, and the place of the units among a step's vectors.
_WIDTH, _UNIT = 8, 4
# For each size of weight, the two columns that each of `_fields` has in a lane.
_PAIRS = {4: [(0, 4), (1, 5), (2, 6), (3, 7)], 8: [(0, 2), (1, 3), (4, 6), (5, 7)]}
_MULTIPLY_ADD = {
    4: ("sse2", "llvm.x86.sse2.pmadd.wd"),
    8: ("avx2", "llvm.x86.avx2.pmadd.wd"),
    16: ("avx512bw", "llvm.x86.avx512.pmaddw.d.512"),
}
_LARGEST = 2**15 - 1
# A smaller unit would be subnormal, and so 0.
_SMALLEST_UNIT = 2.0**-126
# Adding it rounds a float32 to an integer, which is left in the low bits.
_ROUNDER = 1.5 * 2**23


class Rounded:
    """A task's rows of x, rounded into scratch. Each step has its words, its units and its sums."""

    def __init__(self, task: Task, form: Form, work: Work) -> None:
        self.step, self.has_offset = _WIDTH * lanes(), work.weight.offset is not None
        self._pairs = _PAIRS[form.bits]
        shape = form.block, -(-form.columns // self.step), _UNIT + 1 + self.has_offset
        self._stored = task.scratch("rounded", *shape, lanes(), dtype="int32")
        for row in loop(0, work.rows):
            for start, length in tiles(form.columns, self.step):
                vectors = [work.x[row, span] for span in spans(start, length)]
                vectors += [splat(0.0)] * (_WIDTH - len(vectors))
                target = self._stored.at(row, start // self.step)
                for i, x in enumerate(self._round(_by_lane(vectors))):
                    target[i, Span(0, lanes())] = x.view("int32")

    def _round(self, columns: list[Value]) -> Iterator[Value]:
        largest = abs(columns[0]).view("int32")
        for x in columns[1:]:  # As integers, so that NaN wins.
            largest = maximum(abs(x).view("int32"), largest)
        unit = maximum(_SMALLEST_UNIT, largest.view("float32") * (1 / _LARGEST))
        # An infinite unit leaves 0 for finite numbers, and NaN for the infinite ones.
        scaled = [x * (1 / unit) for x in columns]
        pairs = zip(scaled, columns, strict=True)
        shifted = [where(y != y, intrinsic("copysign", 1, x), y) + _ROUNDER for y, x in pairs]
        for low, high in self._pairs:
            yield shifted[low].view("int32") & 0xFFFF | shifted[high].view("int32") << 16
        yield unit
        if self.has_offset:
            yield functools.reduce(Value.__add__, (x - _ROUNDER for x in shifted)) * unit

    def tile_width(self, height: int) -> int:
        """Returns the outputs of a tile."""
        return (8 if lanes() == 16 else 4) // height

    def add_step(
        self,
        sums: Sequence[Sequence[Var]],
        row: Value,
        column: Value,
        weights: Sequence[Weight],
        start: Value,
        length: int,
    ) -> None:
        """Adds the products of `length` columns, a step at most, to the sums of a tile.

        They begin at `column` in x, and at `start` in the weights.
        """
        number, whole = column.astype("uint64") // self.step, Span(0, lanes())
        for c, weight in enumerate(weights):
            words = self._fields(weight, start, length)
            scale, offset = (
                None if x is None else weight.of_groups(x, start, length, _WIDTH)
                for x in weight[1:3]
            )
            for r, own in enumerate(sums):
                x = self._stored.at(row + r, number)
                product = _lane_sums(words, [x[i, whole] for i in range(_UNIT)]).astype("float32")
                unit, total = x[_UNIT, whole].view("float32"), own[c].value
                if offset is not None:
                    total = fma(x[_UNIT + 1, whole].view("float32"), offset, total)
                own[c].value = (
                    fma(product, unit, total)
                    if scale is None
                    else fma(product * unit, scale, total)
                )
                ir.fence(own[c].value)

    def _fields(self, weight: Weight, start: Value, length: int) -> list[Value]:
        count, bits = -(-length * weight.bits // 8), weight.bits
        first = start.astype("uint64") // (8 // bits)
        stored = weight.values.load_bits(Span(first, count))
        stored = shuffle(stored, [min(i, stored.length) for i in range(bits * lanes())])
        whole, count = stored.view("int32"), bits // 4
        kind = "int16" if stored.dtype.kind == "i" else "uint16"
        words = [shuffle(whole, range(i, whole.length, count)).view(kind) for i in range(count)]
        return [x << 16 - bits - low >> 16 - bits for x in words for low in range(0, 16, bits)]


def _by_lane(vectors: list[Value]) -> list[Value]:
    """Deals out consecutive numbers, so that each lane of the results holds neighbours."""
    if len(vectors) == 1:
        return vectors
    pairs = list(zip(vectors[::2], vectors[1::2], strict=True))
    even, odd = (
        _by_lane([shuffle(a, range(first, 2 * lanes(), 2), b) for a, b in pairs])
        for first in (0, 1)
    )
    return [x for pair in zip(even, odd, strict=True) for x in pair]


def _lane_sums(words: Sequence[Value], rounded: Sequence[Value]) -> Value:
    """Multiplies 16-bit numbers, and adds all the products that lie in each 32-bit lane."""
    pairs = [(a.astype("int16"), b.view("int16")) for a, b in zip(words, rounded, strict=True)]
    feature, name = _MULTIPLY_ADD[lanes()]
    if ir.current().cpu.has(feature):
        like = rounded[0]
        calls = (ir.call(name, like.type, (a.type, a.name), (b.type, b.name)) for a, b in pairs)
        return functools.reduce(Value.__add__, map(like.like, calls))
    products = (a.astype("int32") * b.astype("int32") for a, b in pairs)
    wide = functools.reduce(Value.__add__, products)
    even, odd = (shuffle(wide, range(first, wide.length, 2)) for first in (0, 1))
    return even + odd
