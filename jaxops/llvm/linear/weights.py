"""Reads a weight as it is stored: floats, or integers of 8 or 4 bits with scales."""

from collections.abc import Callable
from typing import Any, NamedTuple

from jaxops.llvm.codegen import formats
from jaxops.llvm.codegen.buffers import Buffer
from jaxops.llvm.codegen.control import Span
from jaxops.llvm.codegen.values import Index, Value, fma, lanes, minimum, shuffle, splat, vector_of


class Weight(NamedTuple):
    """A matrix, or one of its rows. Groups run along a row.

    Attributes:
        columns: the numbers in a row.
        bits: those of a stored number. With 4, the low half of a byte comes first.
    """

    values: Buffer
    scale: Buffer | None
    offset: Buffer | None
    columns: int
    bits: int

    def row(self, i: Index) -> "Weight":
        """Selects a row of a matrix."""
        return self._viewed(lambda x: x.at(i))

    def part(self, first: Index) -> "Weight":
        """Leaves out the rows before `first`."""
        return self._viewed(lambda x: x.part(first))

    def _viewed(self, view: Callable[[Buffer], Buffer]) -> "Weight":
        scale, offset = (x and view(x) for x in (self.scale, self.offset))
        return self._replace(values=view(self.values), scale=scale, offset=offset)

    def floats(self, start: Index, length: Any) -> Value:
        """Loads a vector of a row, dequantized. `start` is a multiple of the lanes."""
        if self.bits == 4:
            both = self.values[Span(start // 2, -(-length // 2))]
            both = shuffle(both, [i // 2 for i in range(lanes())])
            wide = both.astype("int32" if both.dtype.kind == "i" else "uint32")
            x = wide << vector_of([28, 24] * (lanes() // 2)).astype(wide.dtype) >> 28
        else:
            x = self.values[Span(start, length)]
        x = (x if x.dtype.kind == "f" else x.astype("int32")).astype("float32")
        if self.scale is None:
            return x
        scale = self.of_groups(self.scale, start, length, 1)
        if self.offset is None:
            return x * scale
        return fma(x, scale, self.of_groups(self.offset, start, length, 1))

    def of_groups(self, numbers: Buffer, start: Index, length: int, width: int) -> Value:
        """Loads a row's scale or offset for each lane, where a lane covers `width` columns.

        `start` is a multiple of what a vector covers. Lanes past `length` repeat the last group.
        """
        groups, step = numbers.traced_shape[0], width * lanes()
        size = self.columns // groups
        columns = [min(i * width, length - 1) for i in range(lanes())]
        if groups == 1 or size % step == 0:
            return splat(numbers[0 if groups == 1 else _quotient(start, size)])
        if step % size == 0:
            bits = numbers.load_bits(Span(_quotient(start, size), -(-length // size)))
            picks = [i // size for i in columns]
            if numbers.dtype.name == "bfloat16":  # One shuffle also widens it, with zeros.
                return shuffle(bits, [j for i in picks for j in (lanes(), i)]).view("float32")
            return formats.decode(shuffle(bits, picks), numbers.dtype)
        return numbers[minimum((vector_of(columns) + start) // size, groups - 1)]


def _quotient(column: Index, size: int) -> Index:
    """Divides a number that is not negative, which takes fewer instructions."""
    return column // size if isinstance(column, int) else column.astype("uint64") // size
