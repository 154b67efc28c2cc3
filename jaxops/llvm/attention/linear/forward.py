"""The forward pass, a step at a time: a task is a strip."""

from jaxops.llvm.attention.linear.strip import CHUNK, Chunk, Strip
from jaxops.llvm.codegen.control import loop
from jaxops.llvm.codegen.tasks import Task

# With 128 rows, a strip is then half of the smallest first-level cache.
MOST_COLUMNS = 32


def kernel(scale: float, has_state: bool, task: Task) -> None:
    """Writes "output" and "state", which holds the initial one if the call `has_state`."""
    chunk, heads = Chunk(task, scale, MOST_COLUMNS), task.buffers["value"].shape[2]
    head = task.number // chunk.strips
    strip = Strip(chunk, head // heads, head % heads, task.number % chunk.strips)
    state = task.scratch("strip", 1, chunk.size, chunk.width)
    strip.load_state("state" if has_state else None, state.at(0))
    for first in loop(0, strip.length, CHUNK):
        strip.load_chunk(first)
        strip.advance(first, state, CHUNK, output=True)
    strip.store_state(state.at(0), "state")
    strip.clear_padding("output")
