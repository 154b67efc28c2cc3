"""The sequences that one team of tasks takes, in either pass."""

from collections.abc import Iterator
from typing import NamedTuple

from jaxops.llvm.codegen.buffers import Buffer
from jaxops.llvm.codegen.control import Span, Var, loop, vectors, when
from jaxops.llvm.codegen.tasks import Task
from jaxops.llvm.codegen.teams import Team
from jaxops.llvm.codegen.values import Value, index, maximum, minimum
from jaxops.numerics.recurrent import Cell

# The most sequences in a group, and the most pairs of a step and a sequence whose inputs are
# multiplied at once: enough to repay reading the weight, and few enough to stay in cache.
ROWS = 48


class Form(NamedTuple):
    """What a kernel is specialized on.

    Attributes:
        gates: the number of gates in each stage.
        recurrent: the stages that have a `weight_h`.
        size: the units of each gate.
    """

    cell: Cell
    gates: tuple[int, ...]
    recurrent: tuple[int, ...]
    size: int
    reverse: bool


class Group:
    """Views of the operands and results, with the group's own rows of the batch."""

    def __init__(self, form: Form, task: Task) -> None:
        self.form, self.task, self.team = form, task, Team(task)
        lengths, most = task.buffers["lengths"], task.sizes["rows"]
        self._first = self.team.number * most
        self.count = minimum(most, lengths.shape[0] - self._first)
        self.lengths = lengths.part(self._first, self.count)
        longest = Var(index(0))
        for row in self.rows():
            longest.value = maximum(self.lengths[row], longest.value)
        self.longest = longest.value

    def __contains__(self, name: str) -> bool:
        return name in self.task.buffers

    def __getitem__(self, name: str) -> Buffer:
        """Returns an array [B, ..., features]."""
        return self.task.buffers[name].specialized().part(self._first, self.count)

    def by_step(self, name: str) -> Buffer:
        """Returns an array [T, B, features]."""
        by_row = self.task.buffers[name].specialized().transpose(1, 0)
        return by_row.part(self._first, self.count).transpose(1, 0)

    def shared(self, name: str) -> Buffer:
        """Returns a weight."""
        return self.task.buffers[name].specialized(len(self.task.buffers[name].shape))

    def rows(self) -> Iterator[Value]:
        return loop(0, self.count)

    def time(self, step: Value) -> Value:
        """Returns the position of the forward pass's step of that number."""
        return self.longest - 1 - step if self.form.reverse else step

    def vectors(self, span: Span) -> tuple[Value, ...]:
        """Loads the peepholes, or the candidate's bias."""
        if "vectors" not in self:
            return ()
        return tuple(
            self.shared("vectors")[i, span] for i in range(self.shared("vectors").traced_shape[0])
        )

    def gates(self, name: str, stages: int, t: Value, span: Span) -> list[tuple[Buffer, Span]]:
        """Returns the matrix and the span that hold some units of each gate of the first stages."""
        return [
            (
                self.by_step(f"{name}.{stage}").at(t),
                Span(span.start + i * self.form.size, span.length),
            )
            for stage in range(stages)
            for i in range(self.form.gates[stage])
        ]

    def clear_padding(self, *arrays: Buffer) -> None:
        """Writes zeros to the steps of arrays [T, B, features] that no sequence has."""
        with when(self.team.member == 0):
            for x in arrays:
                for t in loop(self.longest, x.shape[0]):
                    for row in self.rows():
                        for span in vectors(x.shape[2]):
                            x[t, row, span] = 0
