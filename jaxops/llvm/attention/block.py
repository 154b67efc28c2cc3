"""A block of one key head's queries, and its walk over the keys, which both passes share.

A block's rows are its queries, each with the heads of its group. They are cut into strips, which
lie along the lanes, so a softmax needs no shuffle and a range of keys is one comparison. Keys come
in chunks that are copied to scratch: that widens them, scales them and follows a page table.
"""

import dataclasses
from collections.abc import Callable, Iterator

from jaxops.core.cpu import Cpu
from jaxops.llvm.attention import logits, products
from jaxops.llvm.attention.logits import HIDDEN, Pairs
from jaxops.llvm.attention.products import padded, strip_width, tile_rows, whole_vectors
from jaxops.llvm.attention.sequence import Row, Sequence
from jaxops.llvm.codegen import ir
from jaxops.llvm.codegen.buffers import Buffer
from jaxops.llvm.codegen.control import Span, Var, branch, loop, when
from jaxops.llvm.codegen.tasks import Task
from jaxops.llvm.codegen.tile import tile_shape
from jaxops.llvm.codegen.values import (
    Index,
    Value,
    across,
    any_lane,
    constant,
    index,
    iota,
    lanes,
    maximum,
    minimum,
    splat,
    where,
)

_NO_KEY = 2**31 - 1
_PARTIAL, _FULL = 1, 2  # As in `BlockMask.blocks`.


def most_rows(cpu: Cpu, features: int) -> int:
    """Returns the most rows of a block, so that their `features` numbers each fill 256 KiB."""
    width = tile_shape(cpu)[1] * cpu.lanes
    return max(min(2**16 // features, 512) // width, 1) * width


# The keys of a chunk: whole tiles and vectors, whose logits stay in the first cache.
CHUNK = 96


@dataclasses.dataclass(frozen=True)
class Step:
    """A strip's work on `count` keys from `first`, which is `offset` keys into their chunk.

    Attributes:
        partial: whether `Block.terms` holds these pairs' terms. If not, all of them are 0.
    """

    strip: Value
    first: Value
    count: Value
    offset: Value
    partial: Value | bool


class Block:
    """The rows from `first`, at most `size`. Lanes past the last row repeat it."""

    def __init__(
        self, task: Task, sequence: Sequence, head: Value, first: Value, size: Value, features: int
    ) -> None:
        self.task, self.sequence, self.head, self.first = task, sequence, head, first
        self.count = minimum(size, sequence.queries * sequence.group - first)
        self.strips = (self.count + (strip_width() - 1)) // strip_width()
        self.most_strips = most_rows(ir.current().cpu, features) // strip_width()
        self.terms = self.pair_scratch("terms")
        self._given = task.scratch("given terms", lanes(), padded(CHUNK))
        self._ranges = self.strip_scratch("ranges", 2, dtype="int32")
        # Of each strip: the keys that some row sees, and those that all of them see.
        self._bounds = task.scratch("bounds", self.most_strips, 4, dtype="int32")
        self.start, self.end = self._read_ranges()
        self._next_key, self._last_key, self._next_row = (Var(index(0)) for _ in range(3))

    def strip_scratch(self, name: str, *shape: int, dtype: str = "float32") -> Buffer:
        """Returns `[strips, *shape, width]`."""
        return self.task.scratch(name, self.most_strips, *shape, strip_width(), dtype=dtype)

    def pair_scratch(self, name: str, dtype: str = "float32") -> Buffer:
        """Returns `[keys, width]`, with room for a tile or a vector beyond a chunk."""
        return self.task.scratch(name, CHUNK + 16, strip_width(), dtype=dtype)

    def chunk_scratch(self, name: str, size: int, paired: bool = False) -> Buffer:
        shape = CHUNK + tile_rows(), padded(products.depth(size, paired))
        return self.task.scratch(name, *shape, dtype="uint32" if paired else "float32")

    def locate(self, row: Value) -> tuple[Value, Value]:
        """Returns the time and the head of a row, or of a vector of rows."""
        group = self.sequence.group
        last = (self.first + self.count - 1).astype("uint32")
        row = minimum(self.first.astype("uint32") + row.astype("uint32"), last)
        head = self.head if group == 1 else self.head * group + index(row % group)
        return (row // group).astype("int32"), head

    def columns(self, strip: Value) -> Iterator[tuple[Span, Value, Value]]:
        """Loops over a strip's vectors. Yields each one's span, times and heads."""
        for column in loop(0, self.width(strip), lanes()):
            rows = (strip * strip_width() + column).astype("int32") + iota()
            yield Span(column, lanes()), *self.locate(rows)

    def width(self, strip: Value) -> Index:
        return products.used_width(self.rows_in(strip))

    def rows_in(self, strip: Value, span: Span | None = None) -> Value:
        """Returns the number of true rows in a strip, or in one of its vectors."""
        start, length = span or (0, strip_width())
        return minimum(self.count - strip * strip_width() - start, length)

    def _read_ranges(self) -> tuple[Value, Value]:
        first, last = Var(index(_NO_KEY)), Var(index(0))
        for strip in loop(0, self.strips):
            bounds = [Var(splat(constant(x, "int32"))) for x in (_NO_KEY, 0, 0, _NO_KEY)]
            choices = (minimum, maximum, maximum, minimum)
            for span, time, _ in self.columns(strip):
                start, end = map(splat, self.sequence.key_range(time))
                start, end = where(start < end, start, _NO_KEY), where(start < end, end, 0)
                self._ranges[strip, 0, span], self._ranges[strip, 1, span] = start, end
                for bound, choose, x in zip(bounds, choices, (start, end) * 2, strict=True):
                    bound.value = choose(bound.value, x)
            for i, (bound, choose) in enumerate(zip(bounds, choices, strict=True)):
                self._bounds[strip, i] = across(choose, bound.value)
            first.value = minimum(first.value, self._bounds[strip, 0])
            last.value = maximum(last.value, self._bounds[strip, 1])
        return self._aligned(first.value, last.value)

    def _aligned(self, start: Value, end: Value) -> tuple[Value, Value]:
        start, end = index(start), index(end)
        return (start & -2, end + 1 & -2) if self.sequence.options.paired else (start, end)

    def load(self, name: str, factor: Value | None = None) -> Buffer:
        """Returns the block's rows of an operand along the lanes, `[strips, depth, width]`.

        They are pairs if the products are.
        """
        size, paired = self.sequence.size(name), self.sequence.options.paired
        depth, dtype = products.depth(size, paired), "uint32" if paired else "float32"
        strips = self.strip_scratch(name, whole_vectors(depth), dtype=dtype)
        rows = self.task.scratch(f"rows of {name}", lanes(), padded(depth), dtype=dtype)
        for strip in loop(0, self.strips):
            for column in loop(0, self.width(strip), lanes()):
                for i in loop(0, lanes()):
                    row = strip * strip_width() + column + i
                    self.sequence[name].at(*self.locate(row + lanes())).prefetch(size, 3)
                    products.copy_row(self.row(name, row, factor), size, rows.at(i))
                products.to_lanes(rows, depth, strips.at(strip), column)
        return strips

    def row(self, name: str, row: Value, factor: Value | None = None) -> Row:
        x = self.sequence[name].at(*self.locate(row))
        return x.__getitem__ if factor is None else lambda span: x[span] * factor

    def rows_of(self, strips: Buffer, size: int) -> Iterator[tuple[Value, Value, Value, Buffer]]:
        """Loops over the true rows of what lies along the lanes: number, time, head and numbers."""
        rows = self.task.scratch(f"rows of {strips.name}", lanes(), padded(size))
        for first in loop(0, self.count, lanes()):
            products.from_lanes(
                strips.at(first // strip_width()), first % strip_width(), size, rows
            )
            for i in loop(0, minimum(self.count - first, lanes())):
                yield first + i, *self.locate(first + i), rows.at(i)

    def chunks(self) -> Iterator[tuple[Value, Value]]:
        """Loops over the first key and the end of each chunk. All blocks cut at the same keys."""
        for edge in loop(self.start - self.start % CHUNK, self.end, CHUNK):
            self._next_key.value = end = minimum(edge + CHUNK, self.end)
            self._last_key.value = minimum(end + CHUNK, self.end)
            yield maximum(edge, self.start), end

    def prefetch(self) -> None:
        """Starts to load a row of the next chunk, or else of the results.

        Few loads can be under way at once, so they are spread over the tiles of a product.
        """
        sequence, key = self.sequence, self._next_key.value
        for keys_remain in branch(key < self._last_key.value):
            if keys_remain:
                for name in ("key", "value", "d_key", "d_value"):
                    if name in sequence:
                        sequence.prefetch(name, key, self.head)
                self._next_key.value = key + 1
            elif name := next((n for n in ("d_query", "out") if n in sequence), ""):
                with when((key == self.end) & (self._next_row.value < self.count)):
                    for i in range(2):
                        row = sequence[name].at(*self.locate(self._next_row.value + i))
                        row.prefetch(sequence.size(name))
                    self._next_row.value += 2

    def steps(self, start: Value, end: Value, copy: Callable[[], None]) -> Iterator[Step]:
        """Loops over the strips that see a key of a chunk. `copy` runs before the first of them."""
        sequence, copied, lost = self.sequence, Var(constant(False, bool)), self._lost(start, end)
        for strip in loop(0, self.strips):
            low, high = self._aligned(self._bounds[strip, 0], self._bounds[strip, 1])
            low, high = maximum(low, start), minimum(high, end)
            cut = (low < self._bounds[strip, 2]) | (high > self._bounds[strip, 3]) | lost
            needed, masked = Var(low < high), Var(cut)
            if "blocks" in sequence:
                with when(needed.value):
                    least, most = self._block_states(strip, low, high)
                    needed.value, masked.value = most >= _PARTIAL, cut | (least < _FULL)
            step = Step(
                strip, low, high - low, low - start, logits.has_terms(sequence) or masked.value
            )
            with when(needed.value & step.partial):
                needed.value = self._write_terms(step)
            with when(needed.value):
                with when(~copied.value):
                    copy()
                    copied.value = True
                yield step

    def _lost(self, start: Value, end: Value) -> Value:
        """Tells whether the page of any of these keys is not in the pool."""
        lost = Var(constant(False, bool))
        if "page_table" in self.sequence:
            size = self.sequence["key"].shape[1]
            for key in loop(start - start % size, end, size):
                lost.value |= ~self.sequence.is_stored(key)
        return lost.value

    def _block_states(self, strip: Value, start: Value, end: Value) -> tuple[Value, Value]:
        blocks, size = self.sequence["blocks"], self.sequence.options.block_size
        top, bottom = (self.locate(strip * strip_width() + i)[0] for i in (0, strip_width() - 1))
        least, most = Var(constant(_FULL, blocks.dtype)), Var(constant(0, blocks.dtype))
        group = self.sequence.group
        for member in loop(0, 1 if blocks.traced_shape[0] == 1 else group):
            for row in loop(top // size, bottom // size + 1):
                for column in loop(start // size, (end - 1) // size + 1):
                    state = blocks.broadcast_at(self.head * group + member, row, column).item()
                    least.value, most.value = (
                        minimum(least.value, state),
                        maximum(most.value, state),
                    )
        return least.value, most.value

    def _write_terms(self, step: Step) -> Value:
        """Tells whether any pair is visible."""
        sequence, seen = self.sequence, Var(splat(constant(False, bool)))
        shapes = [sequence[name].traced_shape for name in ("bias", "mask") if name in sequence]
        by_row = any(times > 1 or min(heads, sequence.group) > 1 for heads, times, _ in shapes)
        for span, time, head in self.columns(step.strip):
            if by_row:
                self._copy_given_terms(step, span)
            start, end = (self._ranges[step.strip, i, span] for i in range(2))
            for i in loop(0, step.count):
                key = step.first + i
                visible = (start <= key.astype("int32")) & (key.astype("int32") < end)
                if "page_table" in sequence:
                    visible &= sequence.is_stored(key)
                given = (
                    self.terms[i, span]
                    if by_row
                    else logits.given_term(sequence, self.head, 0, key)
                )
                term = logits.full_term(sequence, Pairs(head, time, key), visible, given)
                self.terms[i, span] = term
                seen.value |= term != HIDDEN
        return any_lane(seen.value)

    def _copy_given_terms(self, step: Step, span: Span) -> None:
        count = minimum(step.count, self.sequence.keys - step.first)
        whole = count & -lanes()
        for i in loop(0, lanes()):
            time, head = self.locate(step.strip * strip_width() + span.start + i)

            def copy(start: Value, length: Index) -> None:
                term = logits.given_term(
                    self.sequence, head, time, Span(step.first + start, length)
                )
                self._given[i, Span(start, lanes())] = term

            for start in loop(0, whole, lanes()):
                copy(start, lanes())
            with when(whole < count):
                copy(whole, count - whole)
        products.to_lanes(self._given, step.count, self.terms, span.start)

    def write_logits(
        self,
        step: Step,
        keys: Buffer,
        queries: Buffer,
        result: Buffer,
        capped: Buffer | None = None,
    ) -> None:
        """Writes a step's logits, and perhaps its capped products. Paired queries have no scale."""
        sequence, options = self.sequence, self.sequence.options
        depth = products.depth(sequence.size("query"), options.paired)
        products.with_keys(
            keys.part(step.offset),
            step.count,
            depth,
            queries.at(step.strip),
            self.width(step.strip),
            result,
            self.prefetch,
        )
        adjusts = options.paired or options.soft_cap is not None or options.score_mod is not None
        for partial in branch(step.partial):
            for span, time, head in self.columns(step.strip) if partial or adjusts else ():
                for i in loop(0, step.count):
                    x = result[i, span] * sequence.scale() if options.paired else result[i, span]
                    x = logits.capped(sequence, x)
                    if capped is not None:
                        capped[i, span] = x
                    term = self.terms[i, span] if partial else None
                    result[i, span] = logits.scored(
                        sequence, Pairs(head, time, step.first + i), x, term
                    )

    def load_queries(self) -> Buffer:
        return self.load("query", None if self.sequence.options.paired else self.sequence.scale())

    def copy_keys(
        self, name: str, start: Value, end: Value, target: Buffer, watch: "Watch | None" = None
    ) -> None:
        """Copies a chunk of "key" or "value"."""
        for key in loop(start, end):
            self.sequence.prefetch(name, key + 16, self.head)
            row = self.sequence.cached(name, key, self.head)
            products.copy_row(
                watch(row) if watch else row, self.sequence.size(name), target.at(key - start)
            )


class Watch:
    """Notes whether any number that it has seen since `reset` is infinite or NaN."""

    def __init__(self) -> None:
        self._largest = Var(splat(constant(0, "int32")))

    def reset(self) -> None:
        self._largest.value = 0

    def __call__(self, row: Row) -> Row:
        def watched(span: Span) -> Value:
            x = row(span)
            self._largest.value = maximum(self._largest.value, abs(x).view("int32"))
            return x

        return watched

    @property
    def found(self) -> Value:
        return any_lane(self._largest.value >= 0x7F800000)
