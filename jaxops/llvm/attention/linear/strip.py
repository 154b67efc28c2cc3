"""A strip of columns of one head's state, and the recurrence on it.

The columns of a state are independent, and a strip stays in the first-level cache. Lanes run along
the columns, and the elements of queries, keys and decays are broadcast. Operands have one batch
axis. They are widened into scratch a chunk of steps at a time.
"""

from collections.abc import Iterator, Sequence

from jaxops.core.cpu import Cpu
from jaxops.llvm.codegen import ir
from jaxops.llvm.codegen.buffers import Buffer
from jaxops.llvm.codegen.control import Span, Var, loop, spans, unrolled, vectors, when
from jaxops.llvm.codegen.elementary import exp
from jaxops.llvm.codegen.tasks import Task
from jaxops.llvm.codegen.values import Index, Value, clip, fma, index, lanes, minimum, splat

# The backward pass holds a strip for each step of a chunk, in the second-level cache.
CHUNK = 16
# A step keeps three rows of a strip in registers.
_MOST_VECTORS = 4


def strip_shape(cpu: Cpu, value_size: int, most_columns: int) -> tuple[int, int]:
    """Returns the number of strips in a head, and their width, which is whole vectors."""
    count = -(-value_size // min(most_columns, _MOST_VECTORS * cpu.lanes))
    return count, -(-value_size // (count * cpu.lanes)) * cpu.lanes


class Chunk:
    """The scratch for a chunk's operands. A row has a step, and its excess lanes hold 0.

    Attributes:
        size, padded_size: the rows of a state, and the same in whole vectors.
        spans: the vectors of a strip's row.
        recalling: each key times its decay, which reads the state of the step before.
        errors: `v - k @ S` under the delta rule, and else `v`.
    """

    def __init__(self, task: Task, scale: float, most_columns: int) -> None:
        self.task, self.scale = task, scale
        self.size, self.value_size = (task.buffers[x].traced_shape[-1] for x in ("key", "value"))
        self.padded_size = -(-self.size // lanes()) * lanes()
        self.strips, self.width = strip_shape(ir.current().cpu, self.value_size, most_columns)
        self.spans, self.is_delta = spans(0, self.width), "beta" in task.buffers
        self.queries, self.keys, self.decays, self.recalling = (
            task.scratch(name, CHUNK, self.padded_size)
            for name in ("queries", "keys", "decays", "recalling")
        )
        self.values, self.errors = (
            task.scratch(name, CHUNK, self.width) for name in ("values", "errors")
        )
        self.betas = task.scratch("betas", CHUNK)


class Strip:
    """A strip of one head of one sequence. `t` counts steps in the chunk that starts at `first`."""

    def __init__(self, chunk: Chunk, sequence: Value, head: Value, number: Value) -> None:
        self.chunk, self.sequence, self.head = chunk, sequence, head
        self.buffers = buffers = chunk.task.buffers
        _, self.steps, heads, _ = buffers["value"].shape
        self.key_head = head // (index(heads) // buffers["key"].shape[2])
        self.length = index(self.steps)
        if "lengths" in buffers:
            self.length = clip(index(buffers["lengths"][sequence]), 0, self.steps)
        self.first_column = number * chunk.width
        # Each vector of the strip, with its place in a row of the value.
        self.columns = [(span, self._place(self.first_column + span.start)) for span in chunk.spans]

    def _place(self, start: Value) -> Span:
        size = self.chunk.value_size
        if size % self.chunk.width == 0:
            return Span(start, lanes())
        return Span(minimum(start, size), clip(size - start, 0, lanes()))

    def row(self, name: str, step: Index) -> Buffer:
        """Returns what an array `[B, T, heads, ...]` holds for this head."""
        head = self.key_head if name in ("query", "key") else self.head
        return self.buffers[name].at(self.sequence, step, head)

    def count(self, first: Value) -> Value:
        """Returns the steps of a chunk that are no padding."""
        return minimum(self.length - first, CHUNK)

    def resets_at(self, step: Value) -> Iterator[None]:
        """Yields once, in a branch that is taken if a segment starts at `step`."""
        if "resets" in self.buffers:
            with when(self.buffers["resets"][self.sequence, step]):
                yield

    def clear(self, state: Buffer) -> None:
        for h in loop(0, self.chunk.size):
            for span in self.chunk.spans:
                state[h, span] = 0

    def copy(self, source: Buffer, target: Buffer) -> None:
        for h in loop(0, self.chunk.size):
            for span in self.chunk.spans:
                target[h, span] = source[h, span]

    def _state(self, name: str) -> Buffer:
        """Returns the head's part of an array `[..., N, H, V]`, which has any batch axes."""
        states, rest, indices = self.buffers[name], self.sequence, [self.head]
        for size in reversed(states.shape[:-3]):
            rest, indices = rest // size, [rest % size, *indices]
        return states.at(*indices)

    def load_state(self, name: str | None, target: Buffer) -> None:
        """Reads the strip from an array of states. Without one, it is 0."""
        if name is None or name not in self.buffers:
            self.clear(target)
            return
        source = self._state(name)
        for h in loop(0, self.chunk.size):
            for span, place in self.columns:
                target[h, span] = source[h, place]

    def store_state(self, source: Buffer, name: str) -> None:
        target = self._state(name)
        for h in loop(0, self.chunk.size):
            for span, place in self.columns:
                target[h, place] = source[h, span]

    def load_chunk(self, first: Value, queries: bool = True) -> None:
        """Fills the chunk's scratch. The queries take the scale."""
        chunk, decay = self.chunk, self.buffers.get("log_decay")
        by_row = decay is not None and decay.traced_shape[-1] != 1
        for t in loop(0, self.count(first)):
            query, key, value = (self.row(name, first + t) for name in ("query", "key", "value"))
            factor = splat(1.0)
            if decay is not None and not by_row:
                factor = splat(exp(self.row("log_decay", first + t)[0]))
            for span in vectors(chunk.size):
                whole = Span(span.start, lanes())
                if by_row:
                    factor = exp(self.row("log_decay", first + t)[span])
                chunk.keys[t, whole], chunk.decays[t, whole] = key[span], factor
                if chunk.is_delta:
                    chunk.recalling[t, whole] = key[span] * factor
                if queries:
                    chunk.queries[t, whole] = query[span] * chunk.scale
            for span, place in self.columns:
                chunk.values[t, span] = value[place]
            if chunk.is_delta:
                chunk.betas[t] = self.row("beta", first + t).item()

    def prefetch(self, step: Value, whole: Sequence[str], columns: Sequence[str]) -> None:
        """Fetches a step's rows, which lie too far apart for the processor to foresee."""
        step = clip(step, 0, self.steps - 1)
        for name in filter(self.buffers.__contains__, whole):
            self.row(name, step).prefetch(min(self.buffers[name].traced_shape[-1], 256))
        for name in filter(self.buffers.__contains__, columns):
            self.row(name, step).part(self.first_column).prefetch(self.chunk.width)

    def advance(
        self, first: Value, states: Buffer, ahead: int, *, output: bool = False, keep: bool = False
    ) -> None:
        """Runs the loaded chunk from `states[0]`: in place, or with `keep` into the next ones.

        One pass over the strip updates it, reads it with the query, and reads it with the next key.
        Meanwhile the operands so many steps `ahead` are fetched.
        """
        chunk, count = self.chunk, self.count(first)
        recalled = [Var(splat(0.0)) for _ in chunk.spans]
        if chunk.is_delta:
            for h in loop(0, chunk.size):
                for span, total in zip(chunk.spans, recalled, strict=True):
                    total.value = fma(chunk.recalling[0, h], states[0, h, span], total.value)
        for t in loop(0, count):
            old, new = (states.at(i if keep else 0) for i in (t, t + 1))
            for _ in self.resets_at(first + t):
                self.clear(old)
                for total in recalled:
                    total.value = 0.0
            self.prefetch(first + t + ahead, ("query", "key", "log_decay"), ("value", "output"))
            updates = []
            for span, total in zip(chunk.spans, recalled, strict=True):
                chunk.errors[t, span] = error = chunk.values[t, span] - total.value
                updates.append(error * chunk.betas[t] if chunk.is_delta else error)
                total.value = 0.0
            read = [Var(splat(0.0)) for _ in chunk.spans]
            following = chunk.recalling.at(minimum(t + 1, count - 1))
            for h in unrolled(chunk.size, 2):
                key, decay, query = chunk.keys[t, h], chunk.decays[t, h], chunk.queries[t, h]
                next_key = following[h]
                for c, span in enumerate(chunk.spans):
                    new[h, span] = s = fma(key, updates[c], old[h, span] * decay)
                    if output:
                        read[c].value = fma(query, s, read[c].value)
                    if chunk.is_delta:
                        recalled[c].value = fma(next_key, s, recalled[c].value)
            if output:
                for (_, place), total in zip(self.columns, read, strict=True):
                    self.row("output", first + t)[place] = total.value

    def clear_padding(self, name: str) -> None:
        """Writes 0 past the length, in an array of the value's shape."""
        for step in loop(self.length, self.steps):
            for _, place in self.columns:
                self.row(name, step)[place] = 0
