"""Merges an array's axes, and cuts its slices into blocks and tasks.

If the last axis is reduced, the slices are rows, and a vector holds elements of one slice. If it
is kept, they are columns, and a vector holds one element of each of several slices.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

from jaxops.core import cpu as host
from jaxops.core.cpu import Cpu
from jaxops.core.origin import Origin
from jaxops.core.partitioning import on_auto_mesh
from jaxops.llvm import arrays

Shape: TypeAlias = tuple[int, ...]
# The most slices in a block, each of which has its statistics in scratch.
MOST_ROWS, MOST_COLUMNS = 128, 4096
# The elements in a block. Rows stay in the first-level cache. Columns need long runs to stream
# well, so they settle for the second.
_ROW_BLOCK, _COLUMN_BLOCK, _FEWEST_COLUMNS = 2**12, 2**16, 64
# With fewer tasks for each core, the last ones would leave cores idle.
_TASKS_PER_CORE = 8
# Rows are cut finer still, except where threads would then fault on the same huge page.
_FINER, _HUGE = 4, 2**23
# A part of a block with fewer elements, in all or in each slice, spends too much on being joined.
_SMALLEST_PART, _SHORTEST_PART = 2**15, 256
# A task adds to a parameter's gradient in float32, so many times at most. With fewer slices than
# the second number, the tasks' gradients would be a large fraction of the input.
_MOST_ADDITIONS, _FEWEST_ADDITIONS = 512, 16
# Below this many elements a call costs more than its reduction, and the formula compiles faster.
_SMALLEST = 2**12
# Positions and sizes are int32.
_LONGEST = 2**31 - 2**12


class Layout(NamedTuple):
    """An array's axes, merged into runs that every operand treats alike.

    Attributes:
        runs: the original axes in each merged one. It has a kept and a reduced one, perhaps empty.
        shape: the merged shape.
        reduced: the merged axes that make up a slice.
    """

    runs: tuple[Shape, ...]
    shape: Shape
    reduced: Shape

    def merged(self, shape: Sequence[int]) -> Shape:
        """Returns the merged shape of an operand."""
        return tuple(math.prod(shape[a] for a in run) for run in self.runs)

    @property
    def kept(self) -> Shape:
        return tuple(a for a in range(len(self.shape)) if a not in self.reduced)

    @property
    def by_rows(self) -> bool:
        return len(self.shape) - 1 in self.reduced

    @property
    def length(self) -> int:
        """The elements in a slice."""
        return math.prod(self.shape[a] for a in self.reduced)

    @property
    def block_axis(self) -> int:
        """The kept axis along which a block's slices lie."""
        if not self.by_rows:
            return self.kept[-1]
        return max(self.kept, key=lambda a: (min(self.shape[a], MOST_ROWS), a))

    @property
    def part_axis(self) -> int:
        """The reduced axis along which a block may be cut into parts."""
        return max(self.reduced, key=lambda a: self.shape[a])


def layout_of(shape: Shape, axes: Shape, others: Iterable[Shape] = ()) -> Layout:
    """Takes the shape of `x`, its reduced axes, and the shapes that broadcast to it."""
    others = list(others)
    present = [a for a, n in enumerate(shape) if n != 1]
    groups = itertools.groupby(present, lambda a: (a in axes, *(s[a] == 1 for s in others)))
    runs = [(key[0], tuple(run)) for key, run in groups]
    if all(is_reduced for is_reduced, _ in runs):
        runs.insert(0, (False, ()))
    if not any(is_reduced for is_reduced, _ in runs):
        runs.append((True, ()))
    return Layout(
        tuple(run for _, run in runs),
        tuple(math.prod(shape[a] for a in run) for _, run in runs),
        tuple(a for a, (is_reduced, _) in enumerate(runs) if is_reduced),
    )


class Sizes(NamedTuple):
    """What a kernel reads at run time. A task takes one part of one share of the block axis.

    Attributes:
        block: the slices in a block.
        share, shares: the slices of a task, and the number of such shares.
        part, parts: the length of a part along its axis, and the number of parts.
        groups: the tasks for each part.
    """

    block: int
    share: int
    shares: int
    part: int
    parts: int
    groups: int


def sizes_of(layout: Layout, cpu: Cpu, *, passes: int, joins: bool, adds: bool) -> Sizes:
    """Cuts the work for a kernel that reads a block in so many `passes`.

    It `joins` if it can take a block in parts, and `adds` if it sums a parameter's gradient.
    """
    slices, length = layout.shape[layout.block_axis], layout.length
    outer = math.prod(layout.shape) // (slices * length)
    wanted = -(-host.cores() * _TASKS_PER_CORE // outer)
    if layout.by_rows:
        step, block = 1, min(max(_ROW_BLOCK // length, 1), MOST_ROWS)
    else:
        cached = max(_COLUMN_BLOCK // length, _FEWEST_COLUMNS)
        step, block = cpu.lanes, MOST_COLUMNS if joins else min(cached, MOST_COLUMNS)
        if not joins or length < 2 * _SHORTEST_PART:
            block = min(block, max(slices // wanted, _FEWEST_COLUMNS))
        block = _rounded_up(-(-slices // -(-slices // block)), step)
    finer = layout.by_rows and not (joins or adds) and math.prod(layout.shape) < _HUGE
    share = _rounded_up(-(-slices // (wanted * (_FINER if finer else 1))), block)
    if adds:
        share = min(max(share, _FEWEST_ADDITIONS * step), _MOST_ADDITIONS * step)

    part = whole = layout.shape[layout.part_axis]
    if joins:
        elements = min(block, slices) * length
        parts = wanted // -(-slices // share)
        if passes > 1:
            parts = max(parts, elements // _COLUMN_BLOCK)
        parts = min(parts, elements // _SMALLEST_PART, length // _SHORTEST_PART)
        if parts > 1:
            along_vectors = layout.part_axis == len(layout.shape) - 1
            share, part = block, _rounded_up(-(-whole // parts), cpu.lanes if along_vectors else 1)
    shares = -(-slices // share)
    return Sizes(block, share, shares, part, -(-whole // part), outer * shares)


def _rounded_up(n: int, step: int) -> int:
    return -(-n // step) * step


def unsupported_reason(axes: Shape, **operands: Any) -> str | None:
    """Takes the reduced axes, and the operands by name with `x` first. One may be None."""
    if reason := arrays.unsupported_reason(**operands):
        return reason
    shape = next(iter(operands.values())).shape
    length = math.prod(shape[a] for a in axes)
    return (
        "positions do not fit int32" if max(length, math.prod(shape) // length) > _LONGEST else None
    )


def storing_reason(origin: Origin, insisted: bool, fuses_products: bool = False) -> str | None:
    """Returns why a reduction must not have its input stored, unless the call names the kernel.

    Its formula `fuses_products` if it is one plain sum or maximum.
    """
    if insisted or origin is Origin.STORED or (origin is Origin.PRODUCT and not fuses_products):
        return None
    return "a kernel would store an input that the formula computes as it reads"


def slower_reason(x: Any, axes: Shape, smallest: int = _SMALLEST) -> str | None:
    """Returns why the formula is the better choice. A kernel wins from `smallest` elements on."""
    if x.size < smallest:
        return "the formula is as fast at this size"
    if on_auto_mesh([x]):
        return "the compiler may shard a reduced axis, which a kernel would gather"
    return None
