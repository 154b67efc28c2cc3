"""The forward pass for few queries, which memory bounds. Keys and values are read in place.

A task is one part of a sequence's keys. It takes a run of them through all heads, which is memory's
order. Further tasks, one for each sequence, then join the parts.
"""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any

from jax import Array, ShapeDtypeStruct

from jaxops.core.cpu import Cpu
from jaxops.llvm.attention import logits, plan, products
from jaxops.llvm.attention.logits import HIDDEN, Pairs
from jaxops.llvm.attention.products import whole_vectors
from jaxops.llvm.attention.sequence import Options, Place, Row, Sequence, sequence_of
from jaxops.llvm.codegen import ir
from jaxops.llvm.codegen.buffers import Buffer
from jaxops.llvm.codegen.control import Span, Var, branch, loop, spans, tiles, vectors, when
from jaxops.llvm.codegen.elementary import softmax_exp
from jaxops.llvm.codegen.launch import launch
from jaxops.llvm.codegen.tasks import FINISHED, Task
from jaxops.llvm.codegen.tile import tile, totals
from jaxops.llvm.codegen.values import (
    Index,
    Value,
    across,
    any_lane,
    clip,
    constant,
    fma,
    index,
    iota,
    lanes,
    maximum,
    minimum,
    splat,
    total,
    where,
)

RUN = 32
# A row of "parts" holds a head's weighted sum, and then these.
_TOP, _TOTAL = 0, 1


def run(
    options: Options,
    cpu: Cpu,
    operands: Mapping[str, Any],
    results: Mapping[str, Any],
    shape: tuple[int, int, int],
    keys: int,
) -> dict[str, Array]:
    """Returns "out" and "lse". `shape` counts the sequences, their most queries, and the heads."""
    (sequences, few, heads), value = shape, operands["value"]
    count, value_size = plan.key_parts(sequences, keys), value.shape[-1]
    parts = ShapeDtypeStruct((sequences, few, count, heads, value_size + 2), "float32")
    features = operands["key"].shape[-1] + value_size
    most_queries = plan.few_queries(cpu, heads // value.shape[-3 if options.heads_first else -2])
    found = launch(
        "decode",
        functools.partial(kernel, most_queries, options._replace(paired=False)),
        cpu,
        operands,
        {**results, "parts": parts},
        tasks=sequences * (count + 1),
        nanoseconds=4 * plan.nanoseconds(cpu, sequences * few * heads, keys, features),
    )
    return {name: found[name] for name in results}


@dataclasses.dataclass(frozen=True)
class _Run:
    """`count` keys from `first`, of one key head, for the query at `time`.

    Attributes:
        places: `[axes of a place, keys]`, for this run and the next.
    """

    sequence: Sequence
    time: Value
    head: Value
    first: Value
    count: Value
    places: Buffer

    def prefetch(self, name: str, i: Value, start: Index, length: int) -> None:
        """Starts to load the features that the next head, or the next run, has for row i."""
        wraps = self.head + 1 == self.sequence.key_heads
        place, head = (
            _place(self.places, i + where(wraps, index(RUN), 0)),
            where(wraps, 0, self.head + 1),
        )
        self.sequence[name].at(*place, head).part(start).prefetch(length)


def kernel(most_queries: int, options: Options, task: Task) -> None:
    """Takes "parts" as `[sequences, queries, parts, heads, value size + 2]`.

    It leaves out a sequence that has more queries than that.
    """
    parts = task.buffers["parts"].specialized(2)
    sequences, few, count = parts.shape[:3]
    joins, part = task.number >= sequences * count, task.number % count
    number = where(joins, task.number - sequences * count, task.number // count)
    sequence = sequence_of(task.buffers, options, number)
    with when(index(sequence.queries) <= few):
        for joining in branch(joins):
            if joining:
                task.wait(FINISHED, lambda other: other // count == number)
                for time in loop(0, sequence.queries):
                    _join(sequence, time, parts.at(number, time))
            else:
                state = _State(task, sequence, most_queries)
                _attend(task, state, *_part_of_keys(sequence, part, count))
                state.store(parts.at(number).transpose(1, 0).at(part))


def _part_of_keys(sequence: Sequence, part: Value, count: Index) -> tuple[Value, Value]:
    """Cuts the keys that any query sees into `count` parts, at whole runs."""
    first, last = Var(index(sequence.keys)), Var(index(0))
    for time in loop(0, sequence.queries):
        start, end = sequence.key_range(time)
        with when(start < end):
            first.value, last.value = minimum(first.value, start), maximum(last.value, end)
    length = ((maximum(last.value - first.value, 0) + count - 1) // count + (RUN - 1)) // RUN * RUN
    start = first.value + part * length
    return start, minimum(start + length, last.value)


class _State:
    """The scaled queries and their running softmax, each `[queries, heads, ...]`."""

    def __init__(self, task: Task, sequence: Sequence, most_queries: int) -> None:
        size, value_size, scale = sequence.size("query"), sequence.size("value"), sequence.scale()
        shape = most_queries, sequence.key_heads * sequence.group
        self.sequence = sequence
        self.queries = task.scratch("queries", *shape, whole_vectors(size))
        self.sums = task.scratch("sums", *shape, whole_vectors(value_size))
        self.tops, self.totals = (
            task.scratch("tops", *shape),
            task.scratch("totals", *shape, lanes()),
        )
        for row in self._rows():
            query = sequence["query"].at(*row)
            products.copy_row(lambda span: query[span] * scale, size, self.queries.at(*row))
            products.copy_row(lambda _: splat(0.0), value_size, self.sums.at(*row))
            self.tops[row], self.totals[*row, Span(0, lanes())] = HIDDEN, 0

    def _rows(self) -> Iterator[tuple[Value, Value]]:
        for time in loop(0, self.sequence.queries):
            for head in loop(0, self.tops.shape[1]):
                yield time, head

    def weigh(self, row: tuple[Value, Value], scores: list[Value]) -> tuple[list[Value], Value]:
        """Returns a run's weights, and the factor that brings earlier sums to the new maximum."""
        before, totals = self.tops[row], self.totals.at(*row)
        self.tops[row] = top = across(maximum, functools.reduce(maximum, scores, splat(before)))
        shift = logits.finite_top(top)
        factor, *weights = (softmax_exp(x - shift) for x in (splat(before), *scores))
        kept = totals[Span(0, lanes())] * factor
        totals[Span(0, lanes())] = functools.reduce(Value.__add__, weights, kept)
        return weights, factor[0]

    def store(self, result: Buffer) -> None:
        size = self.sequence.size("value")
        for row in self._rows():
            for span in vectors(size, unroll=8):
                result[*row, span] = self.sums[*row, span]
            result[*row, size + _TOP] = self.tops[row]
            result[*row, size + _TOTAL] = total(self.totals[*row, Span(0, lanes())])


def _attend(task: Task, state: _State, start: Value, end: Value) -> None:
    sequence, group = state.sequence, state.sequence.group
    terms, weights = (task.scratch(name, group, RUN) for name in ("terms", "weights"))
    lane_sums, factors = (
        task.scratch("products", group, RUN, lanes()),
        task.scratch("factors", group),
    )
    places = task.scratch("places", 1 + ("page_table" in sequence), 2 * RUN, dtype="int32")
    stored, scales = task.scratch("stored", RUN, dtype="int32"), task.scratch("scales", 2, RUN)
    for run in _runs(sequence, start, end, places, stored, scales):
        with when(_write_terms(run, stored, terms)):
            first_head, hides = run.head * group, Var(splat(constant(False, bool)))
            _multiply_keys(run, state.queries.at(run.time).part(first_head), lane_sums)
            for g in loop(0, group):
                head = first_head + g
                scores = _logits(run, head, lane_sums.at(g), scales.at(0), terms.at(g))
                own, factors[g] = state.weigh((run.time, head), scores)
                for span, x, p in zip(spans(0, RUN), scores, own, strict=True):
                    p = logits.dropped(sequence, _pairs(run, head, span), p)
                    scaled = "value_scale" in sequence
                    weights[g, span] = where(x == HIDDEN, 0, p * scales[1, span]) if scaled else p
                    hides.value |= (x == HIDDEN) & _is_inside(run, span)
            sums = state.sums.at(run.time).part(first_head)
            _add_values(run, weights, factors, sums, any_lane(hides.value))


def _runs(
    sequence: Sequence, start: Value, end: Value, places: Buffer, stored: Buffer, scales: Buffer
) -> Iterator[_Run]:
    """Loops over the runs, and writes each one's places and scales, and which keys are stored."""
    for first in loop(start, end, RUN):
        _write_places(sequence, first, places, stored)
        all_scales = [
            ((i, span), by_head)
            for i, name in enumerate(("key", "value"))
            for span in spans(0, RUN)
            if (by_head := sequence.scales(name, _place(places, span)))
        ]
        for head in loop(0, sequence.key_heads):
            for place, by_head in all_scales:
                scales[place] = by_head.broadcast_at(head).item()
            for time in loop(0, sequence.queries):
                yield _Run(sequence, time, head, first, minimum(end - first, RUN), places)


def _place(places: Buffer, i: Value | Span) -> Place:
    return tuple(places[axis, i] for axis in range(places.traced_shape[0]))


def _write_places(sequence: Sequence, first: Value, places: Buffer, stored: Buffer) -> None:
    for start in loop(0, 2 * RUN, lanes()):
        keys, span = (first + start).astype("int32") + iota(), Span(start, lanes())
        for axis, x in enumerate(sequence.place(keys)):
            places[axis, span] = x
        if "page_table" in sequence:
            with when(start < RUN):
                stored[span] = sequence.is_stored(keys)


def _pairs(run: _Run, head: Value, span: Span) -> Pairs:
    return Pairs(head, run.time, (run.first + span.start).astype("int32") + iota())


def _is_inside(run: _Run, span: Span) -> Value:
    return iota() < (run.count - span.start).astype("int32")


def _write_terms(run: _Run, stored: Buffer, terms: Buffer) -> Value:
    """Tells whether any pair is visible."""
    sequence, seen = run.sequence, Var(splat(constant(False, bool)))
    first_key, end = sequence.key_range(run.time)
    for g in loop(0, sequence.group):
        head = run.head * sequence.group + g
        for start in loop(0, RUN, lanes()):
            span = Span(start, lanes())
            pairs = _pairs(run, head, span)
            visible = _is_inside(run, span) & (first_key <= pairs.key) & (pairs.key < end)
            if "page_table" in sequence:
                visible &= stored[span] != 0
            keys = Span(run.first + minimum(start, run.count), clip(run.count - start, 0, lanes()))
            given = logits.given_term(sequence, head, run.time, keys)
            terms[g, span] = term = logits.full_term(sequence, pairs, visible, given)
            seen.value |= term != HIDDEN
    return any_lane(seen.value)


def _tile_shape(group: int) -> tuple[int, int]:
    """Returns the heads of a tile, and the vectors that each of them sums."""
    registers = ir.current().cpu.registers
    heads = min(group, 4)
    return heads, max(n for n in (1, 2, 4, 8) if n * (heads + 1) <= registers * 3 // 4)


def _multiply_keys(run: _Run, queries: Buffer, result: Buffer) -> None:
    """Sets `result[g, i]` to a vector whose sum is the product of head g with key i."""
    sequence, (height, width) = run.sequence, _tile_shape(run.sequence.group)
    width = min(width, 4)
    for first in loop(0, run.count, width):
        keys = [
            sequence.stored("key", _place(run.places, first + i), run.head) for i in range(width)
        ]
        for i in range(width):
            run.prefetch("key", first + i, 0, sequence.size("key"))
        for head, count in tiles(sequence.group, height):
            sums = tile(
                count,
                width,
                vectors(sequence.size("key"), unroll=2),
                lambda g, span: queries[head + g, Span(span.start, lanes())],
                lambda span, i: keys[i](span),
            )
            for g, row in enumerate(sums):
                for i, x in enumerate(row):
                    result[head + g, first + i, Span(0, lanes())] = x


def _logits(
    run: _Run, head: Value, lane_sums: Buffer, scales: Buffer, terms: Buffer
) -> list[Value]:
    for start in loop(0, RUN, lanes()):
        span = Span(start, lanes())
        x = totals([lane_sums[start + i, Span(0, lanes())] for i in range(lanes())])
        x = logits.capped(run.sequence, x * scales[span] if "key_scale" in run.sequence else x)
        terms[span] = logits.scored(run.sequence, _pairs(run, head, span), x, terms[span])
    return [terms[span] for span in spans(0, RUN)]


def _add_values(run: _Run, weights: Buffer, factors: Buffer, sums: Buffer, hides: Value) -> None:
    sequence, size = run.sequence, run.sequence.size("value")
    for careful in branch(hides):
        height, width = _tile_shape(1 if careful else sequence.group)
        for head, count in tiles(sequence.group, height):
            for start, length in tiles(size, width * lanes()):
                columns = spans(start, length)

                def keys() -> Iterator[tuple[Value, Row]]:
                    for i in loop(0, run.count):
                        run.prefetch("value", i, start, length)
                        yield i, sequence.stored("value", _place(run.places, i), run.head)

                results = tile(
                    count,
                    len(columns),
                    keys(),
                    lambda g, key: weights[head + g, key[0]],
                    lambda key, c: key[1](columns[c]),
                    skip_zeros="left" if careful else None,
                )
                for g, row in enumerate(results):
                    for span, x in zip(columns, row, strict=True):
                        place = head + g, Span(span.start, lanes())
                        sums[place] = fma(sums[place], factors[head + g], x)


def _join(sequence: Sequence, time: Value, parts: Buffer) -> None:
    size, count = sequence.size("value"), parts.shape[0]
    for n in loop(0, parts.shape[1]):
        top, mass = Var(constant(HIDDEN)), Var(constant(0))
        for part in loop(0, count):
            top.value = maximum(parts[part, n, size + _TOP], top.value)
        for part in loop(0, count):
            parts[part, n, size + _TOP] = share = logits.share(
                parts[part, n, size + _TOP], top.value
            )
            mass.value += share * parts[part, n, size + _TOTAL]
        factor, sequence["lse"][time, n] = logits.finish(sequence, n, top.value, mass.value)
        for span in vectors(size):
            result = Var(splat(0.0))
            for part in loop(0, count):
                result.value = fma(parts[part, n, span], parts[part, n, size + _TOP], result.value)
            sequence["out"][time, n, span] = result.value * factor
