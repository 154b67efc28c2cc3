"""The forward pass for few queries, which memory bounds. Keys and values are read in place.

A task is one query, with all its heads, on one part of its keys. It takes a run of keys through all
heads, which is memory's order. The task of a query's last part joins the parts.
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
from jaxops.llvm.attention.sequence import Options, Row, Sequence, sequence_of
from jaxops.llvm.codegen import ir
from jaxops.llvm.codegen.buffers import Buffer
from jaxops.llvm.codegen.control import Span, Var, branch, loop, spans, tiles, vectors, when
from jaxops.llvm.codegen.elementary import exp
from jaxops.llvm.codegen.launch import launch
from jaxops.llvm.codegen.tasks import FINISHED, Task
from jaxops.llvm.codegen.tile import tile, totals
from jaxops.llvm.codegen.values import (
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
        tasks=sequences * few * count,
        nanoseconds=4 * plan.nanoseconds(cpu, sequences * few * heads, keys, features),
    )
    return {name: found[name] for name in results}


@dataclasses.dataclass(frozen=True)
class _Run:
    """`count` keys from `first`, of one key head, for the query at `time`."""

    sequence: Sequence
    time: Value
    head: Value
    first: Value
    count: Value


def kernel(options: Options, task: Task) -> None:
    """Takes "parts" as `[sequences, few, parts, heads, value size + 2]`.

    It leaves out a sequence that has more than `few` queries.
    """
    parts = task.buffers["parts"].specialized(2)
    _, few, count = parts.shape[:3]
    number, part, time = task.number // few // count, task.number // few % count, task.number % few
    sequence = sequence_of(task.buffers, options, number)
    with when((time < sequence.queries) & (index(sequence.queries) <= few)):
        start, end = map(index, sequence.key_range(time))
        length = ((end - start + count - 1) // count + (RUN - 1)) // RUN * RUN
        start += part * length
        _attend(
            task, sequence, time, start, minimum(start + length, end), parts.at(number, time, part)
        )
        with when(part == count - 1):
            task.wait(
                FINISHED, lambda other: (other // few // count == number) & (other % few == time)
            )
            _join(sequence, time, parts.at(number, time))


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
    stored = task.scratch("stored", RUN, dtype="int32")
    for first in loop(start, end, RUN):
        count = minimum(end - first, RUN)
        if "page_table" in sequence:
            for i in loop(0, RUN):
                stored[i] = sequence.is_stored(first + i)
        for head in loop(0, sequence.key_heads):
            run, own = _Run(sequence, time, head, first, count), head * group
            with when(_write_terms(run, stored, terms)):
                _multiply_keys(run, queries.part(own), lane_sums)
                hides = Var(constant(False, bool))
                for g in loop(0, group):
                    scores = _logits(run, own + g, lane_sums.at(g), terms.at(g))
                    largest = functools.reduce(maximum, scores, splat(tops[own + g]))
                    shift = logits.finite_top(top := across(maximum, largest))
                    factors[g] = factor = exp(tops[own + g] - shift, nonpositive=True)
                    lane_total = lane_totals[own + g, whole] * factor
                    for span, x in zip(spans(0, RUN), scores, strict=True):
                        lane_total += (p := exp(x - shift, nonpositive=True))
                        weights[g, span] = logits.dropped(sequence, _pairs(run, own + g, span), p)
                        hides.value |= any_lane((x == HIDDEN) & _is_inside(run, span))
                    tops[own + g], lane_totals[own + g, whole] = top, lane_total
                _add_values(run, weights, factors, sums.part(own), hides.value)

    for n in loop(0, heads):
        for span in vectors(value_size, unroll=8):
            result[n, span] = sums[n, span]
        result[n, value_size + _TOP] = tops[n]
        result[n, value_size + _TOTAL] = total(lane_totals[n, whole])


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
        keys = [sequence.cached("key", run.first + first + i, run.head) for i in range(width)]
        for i in range(width):
            sequence.prefetch("key", run.first + first + i + RUN, run.head)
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


def _logits(run: _Run, head: Value, lane_sums: Buffer, terms: Buffer) -> list[Value]:
    for start in loop(0, RUN, lanes()):
        span = Span(start, lanes())
        x = totals([lane_sums[start + i, Span(0, lanes())] for i in range(lanes())])
        x = logits.capped(run.sequence, x)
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
                        sequence.prefetch("value", run.first + i + RUN, run.head, start, length)
                        yield i, sequence.cached("value", run.first + i, run.head)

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
