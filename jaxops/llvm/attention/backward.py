"""The backward pass: a task is a block, whose probabilities follow from the log-sum-exp.

A block owns its queries' gradients. It adds to those of the keys, values and bias a chunk at a
time, after the earlier tasks that share them, so the sums are the same in every run.
"""

import math

from jaxops.llvm.attention import functions, logits, products
from jaxops.llvm.attention.block import CHUNK, Block, Step, Watch
from jaxops.llvm.attention.logits import HIDDEN, Pairs
from jaxops.llvm.attention.products import padded, strip_spans, strip_width, whole_vectors
from jaxops.llvm.attention.sequence import Options, sequence_of
from jaxops.llvm.codegen.buffers import Buffer
from jaxops.llvm.codegen.control import Span, Var, branch, loop, vectors, when
from jaxops.llvm.codegen.elementary import softmax_exp
from jaxops.llvm.codegen.tasks import Task
from jaxops.llvm.codegen.values import (
    Value,
    any_lane,
    constant,
    lanes,
    minimum,
    splat,
    total,
    where,
)
from jaxops.numerics.attention_gradients import COARSE_LSE


def features(size: int, value_size: int) -> int:
    """Returns the numbers that a block keeps for each row."""
    return 3 * size + 2 * value_size


def kernel(options: Options, task: Task) -> None:
    """Takes the sizes `rows`, `blocks`, `shared_by_heads` and `shared_by_sequences`.

    Tasks that run at once belong to different heads where there are enough, and then never wait.
    """
    heads = task.buffers["key"].traced_shape[-3 if options.heads_first else -2]
    streams = task.sizes["tasks"] // task.sizes["blocks"]
    stream, number = task.number % streams, task.sizes["blocks"] - 1 - task.number // streams
    sequence = sequence_of(task.buffers, options, stream // heads)
    rows, kept = task.sizes["rows"], features(sequence.size("query"), sequence.size("value"))
    block = Block(task, sequence, stream % heads, number * rows, rows, kept)

    def shares(other: Value) -> Value:
        same_head = (other % heads == block.head) | (task.sizes["shared_by_heads"] != 0)
        same = (other % streams // heads == stream // heads) | (
            task.sizes["shared_by_sequences"] != 0
        )
        return same_head & same

    state = _State(block)
    # A first round mends a log-sum-exp that is too large to be exact. It shares the second's code.
    for round_ in loop(where(state.is_coarse, 0, 1), 2):
        with when(round_ == 1):
            state.normalize()
        for start, end in block.chunks():
            edge, used = start - start % CHUNK + CHUNK, Var(constant(False, bool))
            with when(round_ == 1):
                task.publish(start)
                if "d_bias" in sequence:
                    task.wait(edge, shares)
            for step in block.steps(start, end, lambda: state.copy_chunk(start, end)):
                block.write_logits(step, state.keys, state.queries, state.weights, state.capped)
                for first in branch(round_ == 0):
                    state.add_totals(step) if first else state.add_gradients(step)
                used.value = round_ == 1
            with when(used.value):
                task.wait(edge, shares)
                state.store_chunk(start, end)
    task.publish(2**32)
    state.store_block(number)


def _clear(x: Buffer, rows: Value | int) -> None:
    for i in loop(0, rows):
        for span in vectors(x.traced_shape[-1], unroll=8):
            x[i, span] = 0


def _flat(x: Buffer) -> Buffer:
    return x.reshape(math.prod(x.traced_shape))


class _State:
    """A block's scratch. Only the gradients that are among the sequence's buffers are computed."""

    def __init__(self, block: Block) -> None:
        self.block, self.sequence = block, block.sequence
        sequence, options, task = block.sequence, block.sequence.options, block.task
        self.size, self.value_size = sequence.size("query"), sequence.size("value")
        self.queries, self.d_outs = block.load_queries(), block.load("d_out")
        self.row_watch, self.key_watch = Watch(), Watch()
        self.query_rows = self._load_rows("query", sequence.scale())
        self.d_out_rows = self._load_rows("d_out")
        self.lse, self.baselines, self.totals = map(
            block.strip_scratch, ("lse", "baselines", "totals")
        )
        self.is_coarse = self._load_statistics()

        self.keys = block.chunk_scratch("keys", self.size, options.paired)
        self.wide_keys = (
            block.chunk_scratch("wide keys", self.size) if options.paired else self.keys
        )
        self.values = block.chunk_scratch("values", self.value_size, options.paired)
        self.weights, self.d_logits = map(block.pair_scratch, ("weights", "d_logits"))
        bends = options.soft_cap is not None or options.score_mod is not None
        self.capped = block.pair_scratch("capped") if bends else None
        self.d_queries = block.strip_scratch("d_queries", whole_vectors(self.size))
        for strip in loop(0, block.strips):
            _clear(self.d_queries.at(strip), whole_vectors(self.size))
        self.d_chunks = {
            name: block.chunk_scratch(name, sequence.size(name))
            for name in ("d_key", "d_value")
            if name in sequence
        }
        self.d_bias_rows = task.scratch("rows of d_bias", lanes(), padded(CHUNK))
        # Each lane has its own sums for the arrays that a function closes over.
        self.d_arrays = {
            name: task.scratch(name, x.traced_shape[-1], lanes())
            for name, x in sequence.buffers.items()
            if name.startswith(("d_bias_arrays", "d_score_arrays"))
        }
        for x in self.d_arrays.values():
            _clear(x, x.traced_shape[0])

    def _load_rows(self, name: str, factor: Value | None = None) -> Buffer:
        block, size = self.block, self.sequence.size(name)
        rows = block.task.scratch(
            f"all rows of {name}", block.most_strips * strip_width(), padded(size)
        )
        for i in loop(0, block.count):
            products.copy_row(self.row_watch(block.row(name, i, factor)), size, rows.at(i))
        return rows

    def _load_statistics(self) -> Value:
        """Loads b in `d_logits = p * (d_p - b)`, and the log-sum-exp. Tells if any is coarse."""
        block, sequence, lse, baselines = (
            self.block,
            self.sequence,
            *map(_flat, (self.lse, self.baselines)),
        )
        for i in loop(block.count, block.strips * strip_width()):
            lse[i], baselines[i] = math.inf, 0  # These lanes get no weight.
        for i in loop(0, block.count):
            place, out, dot = block.locate(i), block.row("out", i), Var(splat(0.0))
            for span in vectors(self.value_size, unroll=8):
                dot.value += where(out(span) != 0, out(span) * self.d_out_rows[i, span], 0)
            d_lse = sequence["d_lse"][place] if "d_lse" in sequence else 0.0
            lse[i], baselines[i] = (
                logits.finite_top(sequence["lse"][place]),
                total(dot.value) - d_lse,
            )
        found = Var(constant(False, bool))
        for strip in loop(0, block.strips):
            for span, _, head in block.columns(strip):
                own = self.lse[strip, span]
                found.value |= any_lane(_is_coarse(own))
                sink = logits.sink(sequence, head) if "sinks" in sequence else constant(HIDDEN)
                self.totals[strip, span] = _probability(sink, own)
        return found.value

    def add_totals(self, step: Step) -> None:
        for span, _, _ in self.block.columns(step.strip):
            for i in loop(0, step.count):
                p = _probability(self.weights[i, span], self.lse[step.strip, span])
                self.totals[step.strip, span] += p

    def normalize(self) -> None:
        """Turns the totals into the factors that make each row's probabilities sum to 1."""
        for strip in loop(0, self.block.strips):
            for span in strip_spans():
                x = self.totals[strip, span]
                self.totals[strip, span] = where(
                    _is_coarse(self.lse[strip, span]) & (x != 0), 1 / x, 1
                )

    def copy_chunk(self, start: Value, end: Value) -> None:
        self.key_watch.reset()
        self.block.copy_keys("key", start, end, self.wide_keys, self.key_watch)
        if self.keys is not self.wide_keys:
            self.block.copy_keys("key", start, end, self.keys)
        self.block.copy_keys("value", start, end, self.values)
        for x in self.d_chunks.values():
            _clear(x, end - start)

    def add_gradients(self, step: Step) -> None:
        block, sequence, count = self.block, self.sequence, step.count
        depth = products.depth(self.value_size, sequence.options.paired)
        values, d_outs = self.values.part(step.offset), self.d_outs.at(step.strip)
        products.with_keys(
            values, count, depth, d_outs, block.width(step.strip), self.d_logits, block.prefetch
        )
        self._differentiate_softmax(step)
        if "d_bias" in sequence:
            self._add_to_bias(step)
        if "d_query" in sequence or "d_scale" in sequence:
            keys, sums = self.wide_keys.part(step.offset), self.d_queries.at(step.strip)
            products.add_over_keys(
                keys,
                count,
                self.size,
                self.d_logits,
                sums,
                block.width(step.strip),
                self.key_watch.found,
            )
        factors = {
            "d_key": (self.d_logits, self.query_rows),
            "d_value": (self.weights, self.d_out_rows),
        }
        for name, sums in self.d_chunks.items():
            weights, rows = factors[name]
            _clear(weights.part(count), products.tile_rows() - 1)  # The last tile runs on.
            products.add_over_queries(
                weights,
                count,
                rows.part(step.strip * strip_width()),
                block.rows_in(step.strip),
                sequence.size(name),
                sums.part(step.offset),
                self.row_watch.found,
            )

    def _differentiate_softmax(self, step: Step) -> None:
        """Turns logits into weights, and the weights' cotangents into those of the products."""
        sequence, terms, cap = self.sequence, self.block.terms, self.sequence.options.soft_cap
        for span, time, head in self.block.columns(step.strip):
            lse, baseline, factor = (
                x[step.strip, span] for x in (self.lse, self.baselines, self.totals)
            )
            for i in loop(0, step.count):
                pairs, logit = Pairs(head, time, step.first + i), self.weights[i, span]
                counts = (logit != HIDDEN) & (lse != math.inf)
                p = where(counts, _probability(logit, lse) * factor, 0)
                d = p * (logits.dropped(sequence, pairs, self.d_logits[i, span]) - baseline)
                self.weights[i, span] = logits.dropped(sequence, pairs, p)
                if self.capped is not None and sequence.options.score_mod is not None:
                    term = where(splat(constant(True, bool)) & step.partial, terms[i, span], 0)
                    d = self._pull_back("score", pairs, counts, d, self.capped[i, span] + term)
                if any(name.startswith("d_bias_arrays") for name in self.d_arrays):
                    self._pull_back("bias", pairs, counts, d)
                if "d_bias" in sequence:
                    terms[i, span] = where(counts, d, 0)
                if self.capped is not None and cap is not None:
                    ratio = self.capped[i, span] * (1 / cap)
                    d *= (1 + ratio) * (1 - ratio)
                self.d_logits[i, span] = where(counts, d, 0)

    def _pull_back(self, name: str, pairs: Pairs, counts: Value, d: Value, *score: Value) -> Value:
        prefix, mod = f"d_{name}_arrays.", getattr(self.sequence.options, f"{name}_mod")
        sums = {
            int(key[len(prefix) :]): x for key, x in self.d_arrays.items() if key.startswith(prefix)
        }
        inputs = logits.mod_inputs(self.sequence, name, pairs, *score)
        d, lookups = functions.pull_back(mod, sums, *inputs, d)
        for array, position, cotangent in lookups:
            x = where(counts, cotangent, 0)
            if position.length:
                for lane in range(lanes()):
                    sums[array][position[lane], lane] += x[lane]
            else:
                sums[array][position, Span(0, lanes())] += x
        return d

    def _add_to_bias(self, step: Step) -> None:
        block, rows = self.block, self.d_bias_rows
        count = minimum(step.count, self.sequence.keys - step.first)
        for span, _, _ in block.columns(step.strip):
            products.from_lanes(block.terms, span.start, count, rows)
            for i in loop(0, block.rows_in(step.strip, span)):
                time, head = block.locate(step.strip * strip_width() + span.start + i)
                target = self.sequence["d_bias"].broadcast_at(head, time)
                for keys in vectors(count):
                    if target.traced_shape == (1,):
                        target[0] += total(rows[i, keys])
                    else:
                        target[Span(step.first + keys.start, keys.length)] += rows[i, keys]

    def store_chunk(self, start: Value, end: Value) -> None:
        sequence, head = self.sequence, self.block.head
        for name, sums in self.d_chunks.items():
            for key in loop(start, minimum(end, sequence.keys)):
                sequence.prefetch(name, key + 8, head)
                for span in vectors(sequence.size(name), unroll=8):
                    sequence[name][key, head, span] += sums[key - start, span]

    def store_block(self, number: Value) -> None:
        block, sequence, scale = self.block, self.sequence, self.sequence.scale()
        for i, time, head, row in block.rows_of(self.d_queries, self.size):
            query, dot = block.row("query", i), Var(splat(0.0))
            for span in vectors(self.size, unroll=8):
                if "d_query" in sequence:
                    sequence["d_query"][time, head, span] = row[span] * scale
                if "d_scale" in sequence:
                    dot.value += where(row[span] != 0, row[span] * query(span), 0)
            if "d_scale" in sequence:
                sequence["d_scale"][time, head] = total(dot.value)
        for name, sums in self.d_arrays.items():
            for i in loop(0, sums.traced_shape[0]):
                sequence[name][block.head, number, i] = total(sums[i, Span(0, lanes())])


def _probability(logit: Value, lse: Value) -> Value:
    return softmax_exp(minimum(0, logit - lse))


def _is_coarse(lse: Value) -> Value:
    return (abs(lse) > COARSE_LSE) & (lse != math.inf)
