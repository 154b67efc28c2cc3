"""A bitonic sorting network, whose time does not depend on the keys.

It sorts a matrix [vectors, lanes] column by column, so nearly all comparisons are between whole
vectors and need no shuffle. Each pass over memory makes up to three rounds of comparisons.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from jaxops.llvm.codegen.buffers import Buffer
from jaxops.llvm.codegen.control import Span, loop
from jaxops.llvm.codegen.tile import transposed
from jaxops.llvm.codegen.values import Value, lanes, maximum, minimum, shuffle

# The vectors that a pass holds in registers.
HELD = 8
# Passes over runs of at most this size finish one block before the next, while it is in cache.
_BLOCK_BYTES = 2**15


class _Pass(NamedTuple):
    """Works on runs of `size` vectors, and leaves `parts` parts of each in order with each other.

    If `merges`, the halves of a run are sorted. Otherwise the run is bitonic.
    """

    size: int
    parts: int
    merges: bool


def sort(keys: Buffer, work: Buffer) -> None:
    """Sorts a power of two of keys, at least `lanes * max(lanes, HELD)`. `work` is as large."""
    count, whole = keys.traced_shape[0] // lanes(), Span(0, lanes())
    source, rows = keys.reshape(count, lanes()), work.reshape(count, lanes())
    for first in loop(0, count, HELD):
        for i, x in enumerate(_sorted([source[first + i, whole] for i in range(HELD)])):
            rows[first + i, whole] = x
    sizes = (2**level for level in range(HELD.bit_length(), count.bit_length()))
    _run(rows, [each for size in sizes for each in _passes(size, merges=True)])
    for level in range(1, lanes().bit_length()):
        _merge_columns(rows, 2**level)
        _run(rows, list(_passes(count, merges=False)))
    for first in loop(0, count, lanes()):
        for lane, x in enumerate(transposed([rows[first + i, whole] for i in range(lanes())])):
            keys[Span(first + lane * count, lanes())] = x


def _ordered(a: Value, b: Value) -> tuple[Value, Value]:
    return minimum(a, b), maximum(a, b)


def _cleaned(held: list[Value], merges: bool) -> list[Value]:
    """Sorts a bitonic list, or if `merges` one whose halves are sorted."""
    if (half := len(held) // 2) == 0:
        return held
    step = -1 if merges else 1
    pairs = [_ordered(a, b) for a, b in zip(held[:half], held[half:][::step], strict=True)]
    low, high = [a for a, _ in pairs], [b for _, b in pairs][::step]
    return _cleaned(low, False) + _cleaned(high, False)


def _sorted(held: list[Value]) -> list[Value]:
    half = len(held) // 2
    return _cleaned(_sorted(held[:half]) + _sorted(held[half:]), True) if half else held


def _passes(size: int, merges: bool) -> Iterator[_Pass]:
    while size > 1:
        yield _Pass(size, parts := min(size, HELD), merges)
        size, merges = size // parts, False


def _run(rows: Buffer, passes: list[_Pass]) -> None:
    count = rows.traced_shape[0]
    block = min(_BLOCK_BYTES // (lanes() * rows.dtype.itemsize), count)
    for fits, group in itertools.groupby(passes, lambda each: each.size <= block):
        length, own = block if fits else count, list(group)
        for first in loop(0, count, length):
            for each in own:
                for start in loop(0, length, each.size):
                    _compare(rows.part(first + start, each.size), each)


def _compare(run: Buffer, each: _Pass) -> None:
    stride, whole = each.size // each.parts, Span(0, lanes())
    for i in loop(0, stride):
        # A merge pairs each vector with its mirror image in the other half.
        halves = run.part(i), run.part(stride - 1 - i if each.merges else i)
        places = [halves[2 * j // each.parts].at(j * stride) for j in range(each.parts)]
        for place, x in zip(places, _cleaned([p[whole] for p in places], each.merges), strict=True):
            place[whole] = x


def _merge_columns(rows: Buffer, group: int) -> None:
    """Makes the rounds of a merge of `group` columns that compare different lanes."""
    count, whole, n = rows.traced_shape[0], Span(0, lanes()), lanes()

    def swapped(x: Value, bits: int) -> Value:
        return shuffle(x, [lane ^ bits for lane in range(n)])

    def blended(low: Value, high: Value, bit: int) -> Value:
        return shuffle(low, [lane + n * bool(lane & bit) for lane in range(n)], high)

    for i in loop(0, count // 2):
        low, high = _ordered(rows[i, whole], swapped(rows[count - 1 - i, whole], group - 1))
        first, last = blended(low, high, group // 2), blended(high, low, group // 2)
        for row, x in ((i, first), (count - 1 - i, swapped(last, group - 1))):
            for bit in (group >> level for level in range(2, group.bit_length())):
                x = blended(*_ordered(x, swapped(x, bit)), bit)
            rows[row, whole] = x
