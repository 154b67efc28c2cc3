"""The backward pass. It takes one strip at a time, and recomputes its states.

A first sweep keeps the state at the start of each chunk. Then, from the last chunk to the first,
it recomputes the state before each step, P, and walks back. With a the decay, u the update and G
the gradient of the state after a step, output included:

    d_u = k @ G            d_r = -beta * d_u, the gradient of what the key recalled
    d_q = a * (P @ d_o) + k * (u . d_o)
    d_k = G @ u + a * (P @ d_r)
    d_log_decay = a * (G * P).sum(1) + a * k * (P @ d_r)
    G = a * (G + outer(k, d_r))

The decay's gradient also follows from d_q and d_k, as a difference of long sums. That would save a
product, but leave only rounding errors where the decay is strong.
"""

import functools
from collections.abc import Sequence

from jaxops.llvm.attention.linear.strip import CHUNK, Chunk, Strip
from jaxops.llvm.codegen.buffers import Buffer
from jaxops.llvm.codegen.control import Span, Var, branch, loop, vectors, when
from jaxops.llvm.codegen.tasks import Task
from jaxops.llvm.codegen.tile import totals
from jaxops.llvm.codegen.values import Value, fma, index, lanes, maximum, splat, total

# The gradients that are sums over strips. Each is `[B, T, heads, parts, features]`, in float32.
SUMMED = ("d_query", "d_key", "d_log_decay", "d_beta")
# Each row of a strip costs a sum across lanes, so this pass gains from wider strips.
MOST_COLUMNS = 64


def kernel(scale: float, task: Task) -> None:
    """Takes the sizes `workers`, `head_parts` and `strip_parts`.

    The value heads of a key head, and the strips of each, are cut into so many parts, each with
    sums of its own. A task takes every `workers`-th part, and has its own row of "checkpoints".
    """
    chunk, buffers = Chunk(task, scale, MOST_COLUMNS), task.buffers
    (batch, _, key_heads, _), heads = buffers["key"].shape, buffers["value"].shape[2]
    head_parts, strip_parts = task.sizes["head_parts"], task.sizes["strip_parts"]
    group, parts, walk = index(heads) // key_heads, head_parts * strip_parts, _Walk(chunk)
    for item in loop(task.number, parts * key_heads * batch, task.sizes["workers"]):
        sequence, key_head, part = (
            item // parts // key_heads,
            item // parts % key_heads,
            item % parts,
        )
        strip_part = part % strip_parts
        sums = _zeroed(buffers, SUMMED[:2], sequence, key_head, part)
        for member in loop(part // strip_parts, group, head_parts):
            head = key_head * group + member
            sums |= _zeroed(buffers, SUMMED[2:], sequence, head, strip_part)
            for number in loop(strip_part, chunk.strips, strip_parts):
                walk.run(Strip(chunk, sequence, head, number), sums)


def _zeroed(
    buffers: dict[str, Buffer], names: Sequence[str], sequence: Value, head: Value, part: Value
) -> dict[str, Buffer]:
    """Returns a part's sums `[T, features]`."""
    sums = {
        name: buffers[name].transpose(0, 2, 3, 1).at(sequence, head, part)
        for name in names
        if name in buffers
    }
    for rows in sums.values():
        for step in loop(0, rows.shape[0]):
            for span in vectors(rows.traced_shape[-1]):
                rows[step, span] = 0
    return sums


def _dot(xs: Sequence[Value], ys: Sequence[Value]) -> Value:
    """Returns a vector whose lanes sum to the dot product."""
    pairs = zip(xs[1:], ys[1:], strict=True)
    return functools.reduce(
        lambda so_far, pair: fma(pair[0], pair[1], so_far), pairs, xs[0] * ys[0]
    )


class _Walk:
    """The scratch for a strip's backward pass.

    Attributes:
        partial: for d_query, d_key and d_log_decay, a vector to sum for each of a few rows of P.
    """

    def __init__(self, chunk: Chunk) -> None:
        self.chunk, task = chunk, chunk.task
        self.states = task.scratch("states", CHUNK + 1, chunk.size, chunk.width)
        self.gradient = task.scratch("gradient", chunk.size, chunk.width)
        self.d_outputs = task.scratch("d_outputs", CHUNK, chunk.width)
        self.partial = task.scratch("partial", 3, lanes(), lanes())
        self.checkpoints = task.buffers["checkpoints"].specialized(2).at(task.number)

    def run(self, strip: Strip, sums: dict[str, Buffer]) -> None:
        state, chunks = self.states.at(0), (strip.length + CHUNK - 1) // CHUNK
        strip.load_state("state", state)
        for number in loop(0, chunks):
            strip.copy(state, self.checkpoints.at(number))
            with when(number + 1 < chunks):
                strip.load_chunk(number * CHUNK, queries=False)
                strip.advance(number * CHUNK, self.states, CHUNK)
        strip.load_state("d_last", self.gradient)
        for done in loop(0, chunks):
            first = (chunks - 1 - done) * CHUNK
            strip.copy(self.checkpoints.at(first // CHUNK), state)
            strip.load_chunk(first)
            strip.advance(first, self.states, -CHUNK, keep=True)
            self._walk_back(strip, first, sums)
        if "d_state" in strip.buffers:
            strip.store_state(self.gradient, "d_state")
        strip.clear_padding("d_value")

    def _row(self, rows: Buffer, i: Value) -> list[Value]:
        return [rows[i, span] for span in self.chunk.spans]

    def _walk_back(self, strip: Strip, first: Value, sums: dict[str, Buffer]) -> None:
        chunk, count = self.chunk, strip.count(first)
        for t in loop(0, count):
            for span, place in strip.columns:
                self.d_outputs[t, span] = strip.row("d_output", first + t)[place]
        d_updates = [Var(splat(0.0)) for _ in chunk.spans]
        self._enter(count - 1, d_updates)
        for done in loop(0, count):
            t = count - 1 - done
            strip.prefetch(first + t - CHUNK, (), ("d_output", "d_value"))
            for rows in sums.values():
                rows.at(first + t).prefetch(min(rows.traced_shape[-1], 256))
            errors, d_values = self._row(chunk.errors, t), [x.value for x in d_updates]
            updates, d_recalled = errors, None
            if chunk.is_delta:
                sums["d_beta"][first + t, 0] += total(_dot(d_values, errors))
                updates, d_values = ([x * chunk.betas[t] for x in xs] for xs in (errors, d_values))
                d_recalled = [-x for x in d_values]
            for (_, place), x in zip(strip.columns, d_values, strict=True):
                strip.row("d_value", first + t)[place] = x
            own = {name: x.at(first + t) for name, x in sums.items()}
            self._add_to_sums(t, updates, d_recalled, own)
            self._leave(t, d_recalled, d_updates)
            for _ in strip.resets_at(first + t):
                strip.clear(self.gradient)
                with when(t > 0):
                    self._enter(t - 1, d_updates)

    def _enter(self, t: Value, d_updates: list[Var]) -> None:
        """Adds the gradient of step t's output to the state's, and finds that of its update."""
        chunk, d_output = self.chunk, self._row(self.d_outputs, t)
        for each in d_updates:
            each.value = 0.0
        for h in loop(0, chunk.size):
            query, key = chunk.queries[t, h], chunk.keys[t, h]
            for span, d_o, d_u in zip(chunk.spans, d_output, d_updates, strict=True):
                self.gradient[h, span] = g = fma(query, d_o, self.gradient[h, span])
                d_u.value = fma(key, g, d_u.value)

    def _leave(self, t: Value, d_recalled: list[Value] | None, d_updates: list[Var]) -> None:
        """Takes the gradient back through step t. The same pass enters the chunk's step before."""
        chunk, before = self.chunk, maximum(t - 1, 0)
        for enters in branch(t > 0):
            d_output = self._row(self.d_outputs, before)
            for each in d_updates:
                each.value = 0.0
            for h in loop(0, chunk.size):
                decay, key = chunk.decays[t, h], chunk.keys[t, h]
                query, earlier_key = chunk.queries[before, h], chunk.keys[before, h]
                for c, span in enumerate(chunk.spans):
                    g = self.gradient[h, span]
                    g = decay * (g if d_recalled is None else fma(key, d_recalled[c], g))
                    if enters:
                        g = fma(query, d_output[c], g)
                        d_updates[c].value = fma(earlier_key, g, d_updates[c].value)
                    self.gradient[h, span] = g

    def _add_to_sums(
        self,
        t: Value,
        updates: list[Value],
        d_recalled: list[Value] | None,
        sums: dict[str, Buffer],
    ) -> None:
        """Takes as many rows at a time as a vector has lanes, so that `partial` stays small."""
        chunk, d_decay, whole = self.chunk, sums.get("d_log_decay"), Span(0, lanes())
        by_row = d_decay is not None and d_decay.traced_shape[-1] != 1
        d_output, of_head = self._row(self.d_outputs, t), Var(splat(0.0))
        own = total(_dot(updates, d_output))

        def summed(which: int) -> Value:
            return totals([self.partial[which, i, whole] for i in range(lanes())])

        for span in vectors(chunk.size):
            for i in loop(0, span.length):
                h = span.start + i
                before, gradient = self._row(self.states.at(t), h), self._row(self.gradient, h)
                d_key, d_factor = _dot(gradient, updates), _dot(gradient, before)
                if d_recalled is not None:
                    recalled = _dot(before, d_recalled)
                    d_key = fma(chunk.decays[t, h], recalled, d_key)
                    d_factor = fma(chunk.keys[t, h], recalled, d_factor)
                self.partial[0, i, whole], self.partial[1, i, whole] = _dot(before, d_output), d_key
                if by_row:
                    self.partial[2, i, whole] = d_factor
                elif d_decay is not None:
                    of_head.value += d_factor
            decay, key = (x[t, Span(span.start, lanes())] for x in (chunk.decays, chunk.keys))
            sums["d_query"][span] += chunk.scale * fma(decay, summed(0), key * own)
            sums["d_key"][span] += summed(1)
            if d_decay is not None and by_row:
                d_decay[span] += decay * summed(2)
        if d_decay is not None and not by_row:
            d_decay[0] += chunk.decays[t, 0] * total(of_head.value)
