"""The forward pass for many queries: a task is a block, with a running softmax."""

import functools
import math

from jaxops.llvm.attention import logits, products
from jaxops.llvm.attention.block import CHUNK, Block, Step, Watch
from jaxops.llvm.attention.logits import HIDDEN, Pairs
from jaxops.llvm.attention.products import strip_spans, whole_vectors
from jaxops.llvm.attention.sequence import Options, Sequence, sequence_of
from jaxops.llvm.codegen.buffers import Buffer
from jaxops.llvm.codegen.control import Span, Var, branch, loop, unrolled, vectors, when, while_
from jaxops.llvm.codegen.elementary import softmax_exp
from jaxops.llvm.codegen.tasks import Task
from jaxops.llvm.codegen.tile import pair
from jaxops.llvm.codegen.values import Value, index, lanes, maximum, minimum, splat


def kernel(options: Options, task: Task) -> None:
    """Takes the sizes `rows`, of a block, and `blocks`, of a head. The last blocks come first."""
    blocks, rows = task.sizes["blocks"], task.sizes["rows"]
    number, block = task.number // blocks, blocks - 1 - task.number % blocks
    heads = _key_heads(task, options)
    sequence = sequence_of(task.buffers, options, number // heads)
    _attend(task, sequence, number % heads, block * rows)


def packed_kernel(options: Options, task: Task) -> None:
    """Attends over packed sequences, except those with at most `few` queries.

    The blocks of sequence b are numbered from `b + starts[b] * group // rows`, which leaves room.
    """
    blocks, rows, starts = task.sizes["blocks"], task.sizes["rows"], task.buffers["query_starts"]
    head, block = task.number // blocks, blocks - 1 - task.number % blocks
    group = task.buffers["query"].traced_shape[-2] // _key_heads(task, options)

    def first_block(b: Value) -> Value:
        return b + index(starts[b]) * group // rows

    low, high = Var(index(0)), Var(index(starts.shape[0] - 1))
    with while_(lambda: high.value - low.value > 1):
        middle = (low.value + high.value) // 2
        for later in branch(first_block(middle) <= block):
            (low if later else high).value = middle
    sequence = sequence_of(task.buffers, options, low.value)
    first = (block - first_block(low.value)) * rows
    inside = (first >= 0) & (first < sequence.queries * group)
    with when(inside & (task.sizes["few"] < sequence.queries)):
        _attend(task, sequence, head, first)


def _key_heads(task: Task, options: Options) -> int:
    return task.buffers["key"].traced_shape[-3 if options.heads_first else -2]


def _attend(task: Task, sequence: Sequence, head: Value, first: Value) -> None:
    size, value_size = sequence.size("query"), sequence.size("value")
    paired = sequence.options.paired
    block = Block(task, sequence, head, first, task.sizes["rows"], size + value_size)
    queries = block.load_queries()
    sums = block.strip_scratch("sums", whole_vectors(value_size))
    tops, totals = block.strip_scratch("tops"), block.strip_scratch("totals")
    for strip in loop(0, block.strips):
        for span in strip_spans():
            tops[strip, span], totals[strip, span] = HIDDEN, 0
        for h in loop(0, whole_vectors(value_size)):
            for span in strip_spans():
                sums[strip, h, span] = 0

    keys, watch = block.chunk_scratch("keys", size, paired), Watch()
    shape = CHUNK, products.padded(value_size)
    values = task.scratch("values", *shape, dtype="uint32" if paired else "float32")
    scores = block.pair_scratch("logits")
    weights = block.pair_scratch("weights", "uint32") if paired else scores
    factors = task.scratch("factors", products.strip_width())
    for start, end in block.chunks():

        def copy() -> None:
            block.copy_keys("key", start, end, keys)
            watch.reset()
            if paired:
                _copy_paired_values(block, start, end, values, watch)
            else:
                block.copy_keys("value", start, end, values, watch)

        for step in block.steps(start, end, copy):
            block.write_logits(step, keys, queries, scores)
            _softmax(
                block, step, scores, weights, tops.at(step.strip), totals.at(step.strip), factors
            )
            offset, count = (x // 2 if paired else x for x in (step.offset, step.count))
            own, careful = sums.at(step.strip), watch.found
            products.add_over_keys(
                values.part(offset),
                count,
                value_size,
                weights,
                own,
                block.width(step.strip),
                careful,
                factors,
            )
    _store(block, sums, tops, totals)


def _copy_paired_values(
    block: Block, start: Value, end: Value, target: Buffer, watch: Watch
) -> None:
    for key in loop(start, end, 2):
        rows = [watch(block.sequence.cached("value", key + i, block.head)) for i in range(2)]
        for span in vectors(block.sequence.size("value"), unroll=4):
            target[(key - start) // 2, Span(span.start, lanes())] = pair(
                *(row(span) for row in rows)
            )


def _softmax(
    block: Block,
    step: Step,
    scores: Buffer,
    weights: Buffer,
    tops: Buffer,
    totals: Buffer,
    factors: Buffer,
) -> None:
    """Writes a step's weights, and the factors that bring earlier sums to the new maximum."""
    paired, last = block.sequence.options.paired, step.count - 1
    for span, time, head in block.columns(step.strip):
        largest = [Var(tops[span]) for _ in range(8)]  # Independent, to hide their latency.
        for i in loop(0, step.count, len(largest)):
            for j, each in enumerate(largest):
                each.value = maximum(scores[minimum(i + j, last), span], each.value)
        top = functools.reduce(maximum, (each.value for each in largest))
        shift, total = logits.finite_top(top), Var(splat(0.0))

        def weight(i: Value) -> Value:
            p = softmax_exp(scores[i, span] - shift)
            total.value += p
            return logits.dropped(block.sequence, Pairs(head, time, step.first + i), p)

        if paired:
            for i in loop(0, step.count // 2):
                weights[i, span] = pair(weight(2 * i), weight(2 * i + 1))
        else:
            for i in unrolled(step.count, 2):
                weights[i, span] = weight(i)
        factors[span] = factor = softmax_exp(tops[span] - shift)
        tops[span], totals[span] = top, totals[span] * factor + total.value


def _store(block: Block, sums: Buffer, tops: Buffer, totals: Buffer) -> None:
    sequence, size = block.sequence, block.sequence.size("value")
    for strip in loop(0, block.strips):
        for span, _, head in block.columns(strip):
            results = logits.finish(sequence, head, tops[strip, span], totals[strip, span])
            totals[strip, span], tops[strip, span] = results
    factors, lse = (x.reshape(math.prod(x.traced_shape)) for x in (totals, tops))
    for number, time, head, row in block.rows_of(sums, size):
        sequence["lse"][time, head], out = lse[number], sequence["out"].at(time, head)
        for span in vectors(size, unroll=8):
            out[span] = row[span] * factors[number]
