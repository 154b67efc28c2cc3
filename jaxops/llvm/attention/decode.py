"""The forward pass for few queries, which memory bounds. Keys and values are read in place.

A task is one query, with all its heads, on one part of its keys. It takes a run of keys through all
heads, which is memory's order. Further tasks, one for each query, then join the parts.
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
    count, value_size = plan.key_parts(sequences * few, keys), value.shape[-1]
    parts = ShapeDtypeStruct((sequences, few, count, heads, value_size + 2), "float32")
    features = operands["key"].shape[-1] + value_size
    found = launch(
        "decode",
        functools.partial(kernel, options._replace(paired=False)),
        cpu,
        operands,
        {**results, "parts": parts},
        tasks=sequences * few * (count + 1),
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


def kernel(options: Options, task: Task) -> None:
    """Takes "parts" as `[sequences, few, parts, heads, value size + 2]`.

    It leaves out a sequence that has more than `few` queries.
    """
    parts = task.buffers["parts"].specialized(2)
    _, few, count = parts.shape[:3]
    attending = parts.shape[0] * few * count
    joins = task.number >= attending
    part, time = task.number // few % count, task.number % few
    number = where(joins, (task.number - attending) // few, task.number // few // count)
    sequence = sequence_of(task.buffers, options, number)
    with when((time < sequence.queries) & (index(sequence.queries) <= few)):
        for joining in branch(joins):
            if joining:
                task.wait(FINISHED, lambda other: other // few // count == number)
                _join(sequence, time, parts.at(number, time))
                continue
            start, end = map(index, sequence.key_range(time))
            length = ((end - start + count - 1) // count + (RUN - 1)) // RUN * RUN
            start += part * length
            end = minimum(start + length, end)
            _attend(task, sequence, time, start, end, parts.at(number, time, part))


def _attend(
    task: Task, sequence: Sequence, time: Value, start: Value, end: Value, result: Buffer
) -> None:
    size, value_size, group = sequence.size("query"), sequence.size("value"), sequence.group
    heads, scale = sequence.key_heads * group, sequence.scale()
    queries = task.scratch("queries", heads, whole_vectors(size))
    sums = task.scratch("sums", heads, whole_vectors(value_size))
    tops, lane_totals = task.scratch("tops", heads), task.scratch("totals", heads, lanes())
    whole = Span(0, lanes())
    for n in loop(0, heads):
        products.copy_row(
            lambda span: sequence["query"][time, n, span] * scale, size, queries.at(n)
        )
        products.copy_row(lambda _: splat(0.0), value_size, sums.at(n))
        tops[n], lane_totals[n, whole] = HIDDEN, 0

    terms, weights = (task.scratch(name, group, RUN) for name in ("terms", "weights"))
    lane_sums, factors = (
        task.scratch("products", group, RUN, lanes()),
        task.scratch("factors", group),
    )
    places = task.scratch("places", 1 + ("page_table" in sequence), 2 * RUN, dtype="int32")
    stored, scales = task.scratch("stored", RUN, dtype="int32"), task.scratch("scales", 2, RUN)
    for first in loop(start, end, RUN):
        _write_places(sequence, first, places, stored)
        stored_scales = [
            ((i, span), by_head)
            for i, name in enumerate(("key", "value"))
            for span in spans(0, RUN)
            if (by_head := sequence.scales(name, _place(places, span)))
        ]
        for head in loop(0, sequence.key_heads):
            run = _Run(sequence, time, head, first, minimum(end - first, RUN), places)
            with when(_write_terms(run, stored, terms)):
                own, hides = head * group, Var(splat(constant(False, bool)))
                _multiply_keys(run, queries.part(own), lane_sums)
                for place, by_head in stored_scales:
                    scales[place] = by_head.broadcast_at(head).item()
                for g in loop(0, group):
                    scores = _logits(run, own + g, lane_sums.at(g), scales.at(0), terms.at(g))
                    largest = functools.reduce(maximum, scores, splat(tops[own + g]))
                    shift = logits.finite_top(top := across(maximum, largest))
                    factors[g] = (factor := softmax_exp(splat(tops[own + g] - shift)))[0]
                    lane_total = lane_totals[own + g, whole] * factor
                    for span, x in zip(spans(0, RUN), scores, strict=True):
                        lane_total += (p := softmax_exp(x - shift))
                        p = logits.dropped(sequence, _pairs(run, own + g, span), p)
                        if "value_scale" in sequence:
                            p = where(x == HIDDEN, 0, p * scales[1, span])
                        weights[g, span] = p
                        hides.value |= (x == HIDDEN) & _is_inside(run, span)
                    tops[own + g], lane_totals[own + g, whole] = top, lane_total
                _add_values(run, weights, factors, sums.part(own), any_lane(hides.value))

    for n in loop(0, heads):
        for span in vectors(value_size, unroll=8):
            result[n, span] = sums[n, span]
        result[n, value_size + _TOP] = tops[n]
        result[n, value_size + _TOTAL] = total(lane_totals[n, whole])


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
    for g in loop(0, sequence.group):
        head = run.head * sequence.group + g
        for start in loop(0, RUN, lanes()):
            span = Span(start, lanes())
            visible = _is_inside(run, span)
            if "page_table" in sequence:
                visible &= stored[span] != 0
            keys = Span(run.first + minimum(start, run.count), clip(run.count - start, 0, lanes()))
            given = logits.given_term(sequence, head, run.time, keys)
            terms[g, span] = term = logits.full_term(
                sequence, _pairs(run, head, span), visible, given
            )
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
