"""The passes over a block of slices. A program is written once, for both rows and columns.

A statistic, which has one number for each slice of the block, is a buffer in scratch. Arithmetic on
statistics is vectorized across the slices, so a short row does not wait for its own square root.
"""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from jaxops.llvm.codegen import ir
from jaxops.llvm.codegen.buffers import Buffer
from jaxops.llvm.codegen.control import Span, Var, branch, loop, when
from jaxops.llvm.codegen.tasks import FINISHED, Task
from jaxops.llvm.codegen.values import (
    Index,
    Operand,
    Value,
    clip,
    index,
    iota,
    lanes,
    minimum,
    shuffle,
    splat,
    where,
)
from jaxops.llvm.rows.combiners import Combiner, Merge, State
from jaxops.llvm.rows.plan import MOST_COLUMNS, MOST_ROWS, Layout

T = TypeVar("T")
# So many terms are combined with each other first, which keeps the total off the critical path.
_GROUP = 4
# The processor's own prefetcher stops at the end of each page.
_AHEAD = 4096
# The buffer in which parts leave their statistics, and how many each may leave.
PARTS, MOST_JOINED = "parts", 4


@dataclasses.dataclass
class Elements:
    """One vector of a block. `at[name]` is that part of an operand or a result.

    Attributes:
        indices: along each axis. The last is a span.
        lead: how far along a row it lies from the first vector of its group.
    """

    block: "Block"
    indices: Sequence[Any]
    lead: int = 0

    def __getitem__(self, name: str) -> Value:
        row, span = self._row(name, self.indices), self.indices[-1]
        broadcasts = row.traced_shape[0] < self.block.layout.shape[-1]
        return splat(row[0]) if broadcasts else row[span]

    def __setitem__(self, name: str, x: Value) -> None:
        self._row(name, self.indices)[self.indices[-1]] = x

    def _row(self, name: str, indices: Sequence[Any]) -> Buffer:
        buffer = self.block.task.buffers[name]
        broadcasts = buffer.read_only and name != "x"
        return (buffer.broadcast_at if broadcasts else buffer.at)(*indices[:-1])

    def prefetch(self, distance: Index, vectors: int) -> None:
        """Starts to load the vectors of "x" that lie so many elements on."""
        self._row("x", self.indices).part(self.indices[-1].start + distance).prefetch(
            vectors * lanes()
        )

    def add(self, name: str, x: Value) -> None:
        """Adds the elements that take part to one of the program's `sums`."""
        block, indices = self.block, list(self.indices)
        x = self.masked(x)
        if name in block.shared:
            own: Any = block.share
            if not block.layout.by_rows:
                x, own = self._within(x, 0), Span(own * lanes(), lanes())
            indices[block.layout.block_axis] = own
        row = self._row(name, indices)
        row[indices[-1]] += x

    def masked(self, x: Value, fill: Operand = 0) -> Value:
        """Replaces the elements that the operand "where" leaves out."""
        return where(self["where"], x, fill) if self.block.has("where") else x

    def _within(self, x: Value, fill: Operand) -> Value:
        length = self.indices[-1].length
        return x if length == lanes() else where(iota() < length, x, fill)

    @property
    def position(self) -> Value:
        """Each element's row-major position in its slice, as int32."""
        layout, position = self.block.layout, index(0)
        for a in layout.reduced:
            i = self.indices[a]
            position = position * self.block.shape[a] + (i.start if isinstance(i, Span) else i)
        # Written so, a group of vectors needs one broadcast.
        first = splat((position - self.lead).astype("int32"))
        return first + (iota() + self.lead) if layout.by_rows else first


@dataclasses.dataclass
class Block:
    """Some slices that are neighbours along the block axis, or one part of them.

    Attributes:
        shared: the `sums` that all slices along that axis add to.
        outer: the index along each other kept axis.
        share: the number of the task's share of the block axis.
        first, count: the slices.
        part: the number of the part.
    """

    task: Task
    layout: Layout
    shared: frozenset[str]
    outer: dict[int, Index]
    share: Value
    first: Value
    count: Value
    part: Value

    @property
    def shape(self) -> tuple[Index, ...]:
        return self.task.buffers["x"].shape

    def has(self, name: str) -> bool:
        return name in self.task.buffers

    def dtype(self, name: str) -> np.dtype[Any]:
        return self.task.buffers[name].dtype

    @property
    def length(self) -> Value:
        """The number of each slice's elements in this part, masked or not."""
        lengths = (index(stop) - start for start, stop in map(self._range, self.layout.reduced))
        return functools.reduce(Value.__mul__, lengths)

    def reduce(
        self, combiner: Combiner, term: Callable[..., State], *statistics: Buffer
    ) -> list[Buffer]:
        """Combines `term(elements, *statistics)` over the elements of each slice that take part."""
        totals = [self._statistic(x.dtype) for x in combiner.identity]
        append = combiner.append or combiner.merge

        def advanced(state: State, group: Sequence[Elements], given: State) -> State:
            terms = _interleaved(functools.partial(self._term, combiner, term), group, given)
            joined = functools.reduce(append, terms)
            return append(state, [x.astype(y.dtype) for x, y in zip(joined, state, strict=True)])

        if self.layout.by_rows:
            whole = Span(0, lanes())
            by_lane = [
                self.task.scratch("lanes", MOST_ROWS, lanes(), dtype=x.dtype) for x in totals
            ]
            for row in loop(0, self.count):
                given = [splat(x[row]) for x in statistics]
                running = [Var(splat(x)) for x in combiner.identity]
                for group in self._along_row(row):
                    state = advanced([x.value for x in running], group, given)
                    for variable, x in zip(running, state, strict=True):
                        variable.value = x
                _assign(by_lane, (row, whole), [x.value for x in running])
            for span in self._slices():
                states = [[x[span.start + i, whole] for x in by_lane] for i in range(lanes())]
                _assign(totals, span, _across(combiner.merge, states))
            return totals
        for span in self._slices():
            _assign(totals, span, combiner.identity)
        for span, group in self._down_columns():
            state, given = ([x[span] for x in side] for side in (totals, statistics))
            _assign(totals, span, advanced(list(map(_opaque, state)), group, given))
        return totals

    def _term(self, combiner: Combiner, term: Any, at: Elements, *given: Value) -> State:
        values, fills = map(splat, term(at, *given)), combiner.identity
        pairs = [(x, fill.astype(x.dtype)) for x, fill in zip(values, fills, strict=True)]
        if self.layout.by_rows:
            pairs = [(at._within(x, fill), fill) for x, fill in pairs]
        return [at.masked(x, fill) for x, fill in pairs]

    def each(self, write: Callable[..., None], *statistics: Buffer) -> None:
        """Calls `write(elements, *statistics)` on all elements."""
        if self.layout.by_rows:
            for row in loop(0, self.count):
                given = [splat(x[row]) for x in statistics]
                for group in self._along_row(row):
                    _interleaved(write, group, given)
            return
        for span, group in self._down_columns():
            given = [x[span] for x in statistics]
            _interleaved(write, group, given)

    def compute(self, function: Callable[..., State], *statistics: Buffer) -> list[Buffer]:
        """Returns the statistics `function(*statistics)`."""
        # This first evaluation only tells the dtypes, and is optimized away.
        dtypes = [x.dtype for x in function(*(x[Span(0, lanes())] for x in statistics))]
        results = list(map(self._statistic, dtypes))
        for span in self._slices():
            _assign(results, span, function(*(x[span] for x in statistics)))
        return results

    def sample(self, positions: Buffer | None = None) -> Buffer:
        """Returns each slice's first element of "x" in this part, whatever the mask.

        `positions` along a row choose others, and are clamped.
        """
        found, x = self._statistic("float32"), self.task.buffers["x"]
        corner = {a: self._range(a)[0] for a in self.layout.reduced}
        if not self.layout.by_rows:
            for span, (at,) in self._across_columns([corner]):
                found[span] = at["x"]
            return found
        for row in loop(0, self.count):
            indices = self._indices(corner, self.first + row)
            if positions is not None:
                indices[-1] = clip(index(positions[row]), 0, self.shape[-1] - 1)
            found[row] = x[tuple(indices)]
        return found

    def load(self, name: str) -> Buffer:
        """Returns an operand that has one number for each slice."""
        source = self._of_slices(name)
        statistic = self._statistic(source.dtype if source.dtype.kind in "iu" else "float32")
        self._copy(statistic, source)
        return statistic

    def store(self, **statistics: Buffer) -> None:
        """Writes results that have one number for each slice."""
        for name, statistic in statistics.items():
            self._copy(self._of_slices(name), statistic)

    @contextlib.contextmanager
    def joined(self, merge: Merge, statistics: Sequence[Buffer]) -> Iterator[None]:
        """Merges the other parts' statistics into these. Only the last part runs the body."""
        task, groups, last = self.task, self.task.sizes["groups"], self.task.sizes["parts"] - 1
        own = task.number - self.part * groups

        def left_by(number: Value) -> list[Buffer]:
            rows = [task.buffers[PARTS].at(number, i) for i in range(len(statistics))]
            return [
                dataclasses.replace(row, dtype=x.dtype, shape=(row.shape[0] // 2,))
                for row, x in zip(rows, statistics, strict=True)
            ]

        for is_last in branch(self.part == last):
            if not is_last:
                for span in self._slices():
                    _assign(left_by(task.number), span, [x[span] for x in statistics])
                continue
            with when(last > 0):
                task.wait(FINISHED, lambda other: other % groups == own)
            for number in loop(own, task.number, groups):
                for span in self._slices():
                    sides = ([x[span] for x in side] for side in (left_by(number), statistics))
                    _assign(statistics, span, merge(*sides))
            yield

    def _statistic(self, dtype: Any) -> Buffer:
        size = MOST_ROWS if self.layout.by_rows else MOST_COLUMNS
        return self.task.scratch("a statistic", size, dtype=dtype)

    def _slices(self) -> Iterator[Span]:
        """Covers a statistic with whole vectors, whose excess lanes hold anything."""
        for start in loop(0, self.count, lanes()):
            yield Span(start, lanes())

    def _of_slices(self, name: str) -> Buffer:
        kept, buffer = self.layout.kept, self.task.buffers[name]
        order = [*(kept.index(a) for a in self.outer), kept.index(self.layout.block_axis)]
        return buffer.transpose(*order).at(*self.outer.values()).part(self.first, self.count)

    def _copy(self, target: Buffer, source: Buffer) -> None:
        whole: Index = 0
        if self.layout.block_axis == self.layout.kept[-1]:
            whole = self.count & -lanes()
            for start in loop(0, whole, lanes()):
                target[Span(start, lanes())] = source[Span(start, lanes())]
        for i in loop(whole, self.count):
            target[i] = source[i]

    def _range(self, axis: int) -> tuple[Index, Index]:
        if axis != self.layout.part_axis:
            return 0, self.shape[axis]
        start = self.part * self.task.sizes["part"]
        return start, minimum(start + self.task.sizes["part"], self.shape[axis])

    def _indices(self, reduced: dict[int, Any], along_block: Any) -> list[Any]:
        indices = {**self.outer, **reduced, self.layout.block_axis: along_block}
        return [indices[a] for a in range(len(indices))]

    def _nested(self, axes: Sequence[int]) -> Iterator[dict[int, Any]]:
        if not axes:
            yield {}
            return
        for i in loop(*self._range(axes[0])):
            for rest in self._nested(axes[1:]):
                yield {axes[0]: i, **rest}

    def _vectors(self, start: Index, stop: Index, group: int) -> Iterator[list[Span]]:
        """Covers a range of the last axis, of which only the end has a partial vector.

        That vector's length is fixed in the kernel, since few processors have a masked load.
        """
        whole = index(stop) & -lanes()
        for starts in _groups(start, whole, lanes(), group):
            yield [Span(i, lanes()) for i in starts]
        if rest := self.layout.shape[-1] % lanes():
            with when(whole < stop):
                yield [Span(whole, rest)]

    def _along_row(self, row: Value) -> Iterator[list[Elements]]:
        *leading, last = self.layout.reduced
        for indices in self._nested(leading):
            for spans in self._vectors(*self._range(last), _GROUP):
                places = (self._indices(indices | {last: s}, self.first + row) for s in spans)
                group = [Elements(self, place, i * lanes()) for i, place in enumerate(places)]
                group[0].prefetch(_AHEAD // self.dtype("x").itemsize, len(spans))
                yield group

    def _down_columns(self) -> Iterator[tuple[Span, list[Elements]]]:
        *leading, last = self.layout.reduced
        for indices in self._nested(leading):
            for rows in _groups(*self._range(last), 1, _GROUP):
                yield from self._across_columns([indices | {last: i} for i in rows])

    def _across_columns(self, rows: Sequence[Any]) -> Iterator[tuple[Span, list[Elements]]]:
        """Yields the span of a statistic, with the elements of those slices in each of `rows`."""
        for (span,) in self._vectors(self.first, self.first + self.count, 1):
            group = [Elements(self, self._indices(row, span)) for row in rows]
            for at in group:
                at.prefetch(_GROUP * self.shape[-1], 1)
            yield Span(span.start - self.first, lanes()), group


def _groups(start: Index, stop: Index, step: int, size: int) -> Iterator[list[Value]]:
    """Counts in groups of `size`, and then singly. `step` divides the range."""
    middle = start
    if size > 1:
        middle = (index(stop) - start & -step * size) + start
        for first in loop(start, middle, step * size):
            yield [first + i * step for i in range(size)]
    for first in loop(middle, stop, step):
        yield [first]


def _interleaved(write: Callable[..., T], group: Sequence[Elements], given: State) -> list[T]:
    """Deals out the instructions of `write`, which must not branch, for each vector in turn.

    An exponential is so long a chain that a processor would not overlap it with enough others.
    """
    body, results, chains = ir.current().body, [], []
    for at in group:
        start = len(body)
        results.append(write(at, *given))
        chains.append(body[start:])
        del body[start:]
    body += itertools.chain.from_iterable(zip(*chains, strict=True))
    return results


def _opaque(x: Value) -> Value:
    """Keeps LLVM from making a masked store of a load, a select and a store. It is slow on AMD."""
    return x.like(ir.emit(f"freeze {x}"))


def _assign(buffers: Sequence[Buffer], key: Any, values: State) -> None:
    for buffer, x in zip(buffers, values, strict=True):
        buffer[key] = x


def _across(merge: Merge, states: Sequence[State]) -> State:
    """Merges the lanes of as many states as there are lanes. Lane i of the result is state i's."""
    n, size = len(states), 1
    while len(states) > 1:
        evens = [i + (n - size) * (i // size % 2) for i in range(n)]
        sides = evens, [i + size for i in evens]
        states = [
            merge(*([shuffle(x, picks, y) for x, y in zip(a, b, strict=True)] for picks in sides))
            for a, b in zip(states[::2], states[1::2], strict=True)
        ]
        size *= 2
    return states[0]
