"""The matmuls of a strip of queries, which lie along the lanes, and the copies that feed them."""

from collections.abc import Callable, Iterator

from jaxops.llvm.attention.sequence import Row
from jaxops.llvm.codegen import ir
from jaxops.llvm.codegen.buffers import Buffer
from jaxops.llvm.codegen.control import Span, branch, loop, spans, tiles, unrolled, vectors
from jaxops.llvm.codegen.tile import pair, tile, tile_shape, transpose_square
from jaxops.llvm.codegen.values import Index, Value, fma, index, lanes, where


def tile_rows() -> int:
    return tile_shape(ir.current().cpu)[0]


def strip_width() -> int:
    return tile_shape(ir.current().cpu)[1] * lanes()


def strip_spans() -> list[Span]:
    return spans(0, strip_width())


def whole_vectors(size: int) -> int:
    return -(-size // lanes()) * lanes()


def padded(size: int) -> int:
    """Returns a length for rows of scratch, at which a column spreads over a cache's sets."""
    size = whole_vectors(size)
    return size + 16 if size % 32 == 0 else size


def depth(size: int, paired: bool) -> int:
    """Returns the length of a row after `copy_row`."""
    steps, rest = divmod(size, 2 * lanes())
    return steps * lanes() + min(rest, lanes()) if paired else size


def copy_row(row: Row, size: int, target: Buffer) -> None:
    """Copies to whole vectors. A uint32 target gets pairs, each from two neighbouring vectors."""
    if target.dtype.kind == "f":
        for span in vectors(size, unroll=8):
            target[Span(span.start, lanes())] = row(span)
        return
    for start, length in tiles(size, 2 * lanes()):
        first, *rest = map(row, spans(start, length))
        second = rest[0] if rest else first.like("zeroinitializer")
        target[Span(start // 2, lanes())] = pair(first, second)


def to_lanes(rows: Buffer, size: Index, strip: Buffer, column: Index) -> None:
    """Transposes as many rows as there are lanes, into one vector's columns of a strip."""
    for start in loop(0, size, lanes()):
        transpose_square(rows, start, strip.part(start), column)


def from_lanes(strip: Buffer, column: Index, size: Index, rows: Buffer) -> None:
    for start in loop(0, size, lanes()):
        transpose_square(strip.part(start), column, rows, start)


def used_width(rows: Value) -> Index:
    """Returns how much of a strip is computed, if it has so many true rows."""
    width = strip_width()
    return where(rows <= width // 2, index(width // 2), width) if width > 2 * lanes() else width


def _widths(width: Index) -> Iterator[list[Span]]:
    """Branches on a `used_width`, and yields its vectors."""
    for whole in branch(width == strip_width()):
        yield spans(0, strip_width() if whole else strip_width() // 2)


def _steps(count: Index) -> Iterator[Value]:
    """Unrolling gains 2% on a large tile, which is not worth the time to compile it."""
    return unrolled(count, 1 if ir.current().cpu.registers == 32 else 2)


def with_keys(
    keys: Buffer,
    count: Value,
    size: int,
    strip: Buffer,
    width: Index,
    result: Buffer,
    before_tile: Callable[[], None],
) -> None:
    """Sets `result[i, q]` to the sum of `keys[i, h] * strip[h, q]`, in whole tiles."""
    for first in loop(0, count, tile_rows()):
        before_tile()
        own, target = keys.part(first), result.part(first)
        for columns in _widths(width):
            sums = tile(
                tile_rows(),
                len(columns),
                _steps(size),
                lambda r, h: own[r, h],
                lambda h, c: strip[h, columns[c]],
            )
            for r, row in enumerate(sums):
                for span, x in zip(columns, row, strict=True):
                    target[r, span] = x


def add_over_keys(
    values: Buffer,
    count: Value,
    size: int,
    weights: Buffer,
    strip: Buffer,
    width: Index,
    careful: Value,
    factors: Buffer | None = None,
) -> None:
    """Adds the sum of `values[i, h] * weights[i, q]` to `strip[h, q]`, times `factors[q]`.

    A `careful` product leaves out weights of zero, so that a hidden NaN stays out. It is rare.
    """
    for skips in branch(careful):
        for columns in [strip_spans()] if skips else _widths(width):
            for first, rows in tiles(size, 1 if skips else tile_rows()):
                own, target = values.from_column(first), strip.part(first)
                sums = tile(
                    rows,
                    len(columns),
                    _steps(count),
                    lambda r, i: own[i, r],
                    lambda i, c: weights[i, columns[c]],
                    skip_zeros="right" if skips else None,
                )
                for c, span in enumerate(columns):
                    kept = 1.0 if factors is None else factors[span]
                    for r, row in enumerate(sums):
                        target[r, span] = fma(target[r, span], kept, row[c])


def add_over_queries(
    weights: Buffer,
    count: Value,
    rows: Buffer,
    queries: Value,
    size: int,
    result: Buffer,
    careful: Value,
) -> None:
    """Adds the sum of `weights[i, q] * rows[q, h]` to `result[i, h]`, in whole tiles."""
    for skips in branch(careful):
        height = 1 if skips else tile_rows()
        for start, length in tiles(whole_vectors(size), strip_width()):
            columns, own_rows = spans(0, length), rows.from_column(start)
            for first in loop(0, count, height):
                own, target = weights.part(first), result.part(first).from_column(start)
                sums = tile(
                    height,
                    len(columns),
                    _steps(queries),
                    lambda r, q: own[r, q],
                    lambda q, c: own_rows[q, columns[c]],
                    skip_zeros="left" if skips else None,
                )
                for r, row in enumerate(sums):
                    for span, x in zip(columns, row, strict=True):
                        target[r, span] += x
