"""Tasks that work through a series of phases together, such as the steps of a recurrence.

Each phase has one part for each member. A member does its own part, whose data stay in its cache,
and then any that nobody has claimed. So it waits only for parts that are running, and never for a
thread that has not started.
"""

from collections.abc import Iterator

import jax.numpy as jnp
from jax import Array

from jaxops.llvm.codegen import ir
from jaxops.llvm.codegen.buffers import CACHE_LINE
from jaxops.llvm.codegen.control import Var, loop, when, while_
from jaxops.llvm.codegen.tasks import Task, add_to_word, load_word, wait_until, word_address
from jaxops.llvm.codegen.values import Value, index, where

_WORDS = CACHE_LINE // 8
# Members finish a phase at about the same time, so each polls this often before it yields its core.
_POLLS = 4000


def counters(teams: int, members: int) -> Array:
    """Returns the result "counters" of a launch with `teams * members` tasks.

    A team has a cache line for the parts that are done, and one for the claims of each part.
    """
    return jnp.zeros((teams, 1 + members, CACHE_LINE // 4), jnp.int32)


class Team:
    """A task's view of its team. What outlives a phase must lie in a result, not in scratch.

    Attributes:
        number: the team's.
        member: the task's number within it.
    """

    def __init__(self, task: Task) -> None:
        lines = task.buffers["counters"]
        self._members = index(lines.shape[1]) - 1
        self.number, self.member = task.number // self._members, task.number % self._members
        self._lines, self._phase = lines.at(self.number).address, Var(index(0))

    def share(self, count: int, backwards: Value | None = None) -> Iterator[Value]:
        """Runs one phase, in which the members together count from 0 to `count`."""
        phase, members = self._phase.value, self._members
        for i in loop(self.member, self.member + members):
            part = where(i < members, i, i - members)
            claims = (1 + part) * _WORDS
            with when(load_word(self._lines, claims) == phase), when(self._claim(claims, phase)):
                first, end = (count * (part + n) // members for n in range(2))
                for j in loop(first, end):
                    yield j if backwards is None else where(backwards, first + end - 1 - j, j)
                add_to_word(self._lines, 0, 1)
        done, polls = (phase + 1) * members, Var(index(0))
        with while_(lambda: (load_word(self._lines, 0) < done) & (polls.value < _POLLS)):
            polls.value += 1
        wait_until(self._lines, 0, done)
        self._phase.value = phase + 1

    def _claim(self, word: Value, phase: Value) -> Value:
        place = word_address(self._lines, word)
        pair = ir.emit(f"cmpxchg ptr {place}, {phase}, {phase + 1} acq_rel acquire")
        return Value(ir.emit(f"extractvalue {{i64, i1}} {pair}, 1"), bool)
