"""Reduces by folding: an axis is cut into a few equal parts, which are combined elementwise.

XLA:CPU runs most reductions as scalar loops, but vectorizes elementwise code and spreads it over
all cores. So the first fold reads its input at the speed of memory, whatever the combining step,
and leaves a small fraction of it for the next.
"""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array, lax

from jaxops.numerics.moments import masked
from jaxops.xla import tuning
from jaxops.xla.tuning import LANES

T = TypeVar("T")


class Part(NamedTuple):
    """One part of an axis.

    Attributes:
        take: cuts the part out of an array of the whole shape, or of one that broadcasts to it.
        start: the position along the axis of its first element.
        steps: how far along the axis each of its elements lies from the first.
        fresh: False at the elements that the previous part holds too. None if there are none.
    """

    take: Callable[[Array], Array]
    start: int
    steps: Array
    fresh: Array | None

    def take_mask(self, where: Array | None) -> Array | None:
        """Cuts the part out of a mask that may be absent."""
        return None if where is None else self.take(where)


def merge_axes(
    x: Array, where: Array | None, axes: tuple[int, ...]
) -> tuple[Array, Array | None, tuple[int, ...]]:
    """Merges neighbouring axes that are treated alike, which moves no data."""
    mask_shape = x.shape if where is None else where.shape
    present = [a for a in range(x.ndim) if x.shape[a] != 1]
    runs = [
        list(r) for _, r in itertools.groupby(present, lambda a: (a in axes, mask_shape[a] == 1))
    ]

    def merged(array: Array) -> Array:
        return array.reshape([math.prod(array.shape[a] for a in run) for run in runs])

    reduced = tuple(i for i, run in enumerate(runs) if run[0] in axes)
    return merged(x), None if where is None else merged(where), reduced


def longest(shape: Sequence[int], axes: Sequence[int]) -> int:
    """Returns the axis to fold next."""
    return max(axes, key=lambda a: shape[a])


def streams_well(x: Array, axis: int) -> bool:
    """Tells whether consecutive parts of `axis` are long enough to be read at full speed."""
    return math.prod(x.shape[axis:]) * x.dtype.itemsize >= tuning.PARTS * tuning.STREAM_BYTES


def along_short_rows(x: Array, axes: tuple[int, ...]) -> bool:
    """Tells whether `axes` is the last axis alone, and too short to stream well."""
    return axes == (x.ndim - 1,) and not streams_well(x, x.ndim - 1)


def block_length(x: Array, axis: int) -> int:
    """Returns how much of `axis` to fold at a time, so that what is left stays in cache."""
    n, size = x.shape[axis], x.size * x.dtype.itemsize
    if size <= tuning.HUGE_BYTES or axis == x.ndim - 1:
        return n
    return min(
        max(n * tuning.BLOCK_BYTES // size // tuning.ALIASED_PARTS, 1) * tuning.ALIASED_PARTS, n
    )


def cut_block(x: Array, axis: int, offset: Array, n: int) -> list[Part]:
    """Cuts the `n` elements of `axis` from `offset` on. The parts' positions count from there."""
    length = -(-n // tuning.ALIASED_PARTS)
    return [_consecutive_part(x.ndim, axis, n, i, length, offset) for i in range(0, n, length)]


def cut(x: Array, axis: int, *, finely: bool = False, stored: bool = True) -> list[Part]:
    """Cuts `axis` into parts of equal length that cover it, in ascending order of `start`.

    `finely` allows up to 64 parts of the last axis, which leave less for later folds. XLA keeps so
    many in one fusion only if the combining step is short. Unless `x` is `stored`, the parts are
    consecutive: XLA would store it to interleave them.
    """
    n, inner = x.shape[axis], math.prod(x.shape[axis + 1 :])
    is_last = axis == x.ndim - 1
    if finely and stored and is_last and streams_well(x, axis):
        return _interleaved_streams(axis, n, 4)
    huge = finely and x.size * x.dtype.itemsize > tuning.HUGE_BYTES
    if stored and is_last and not streams_well(x, axis):
        for number in range(tuning.MOST_PARTS if huge else tuning.INTERLEAVED_PARTS, 3, -1):
            if n % (number * LANES) == 0:
                return _interleaved_parts(axis, n, number)
        if n >= 4 * tuning.PARTS * LANES:
            return _interleaved_streams(axis, n, 2)
    length = -(-n // (tuning.PARTS if stored else tuning.COMPUTED_PARTS))
    if is_last and n > tuning.PARTS:
        # Whole vectors leave no scalar remainder, and an odd number of them never aliases.
        length = (-(-length // LANES) | 1) * LANES
    elif n > tuning.PARTS and length * inner * x.dtype.itemsize % tuning.PAGE_BYTES == 0:
        length = -(-n // tuning.ALIASED_PARTS)
    return [_consecutive_part(x.ndim, axis, n, start, length) for start in range(0, n, length)]


def _consecutive_part(
    ndim: int, axis: int, n: int, start: int, length: int, offset: Array | None = None
) -> Part:
    # The last part steps back to fit. Padding instead would copy the input.
    overlap = max(start + length - n, 0)
    start -= overlap

    def take(x: Array) -> Array:
        if x.shape[axis] == 1:
            return x
        if offset is None:
            return lax.slice_in_dim(x, start, start + length, axis=axis)
        return lax.dynamic_slice_in_dim(
            x, offset + start, length, axis, allow_negative_indices=False
        )

    steps = lax.broadcasted_iota(jnp.int32, [length if a == axis else 1 for a in range(ndim)], axis)
    return Part(take, start, steps, steps >= overlap if overlap else None)


def _interleaved_parts(axis: int, n: int, number: int) -> list[Part]:
    """Deals the vectors of the last axis out in turn. Each part has two axes in place of it."""
    steps = _vector_steps(n, number)
    return [Part(_vectors(axis, 0, n, number, i), i * LANES, steps, None) for i in range(number)]


def _interleaved_streams(axis: int, n: int, streams: int) -> list[Part]:
    """Does the same for any length, in several stretches of whole turns, of which two overlap."""

    def rounded_up(number: int) -> int:
        return -(-n // (streams * number * LANES)) * number * LANES

    number = min(range(tuning.PARTS, tuning.PARTS * 3 // 4 - 1, -1), key=rounded_up)
    length = rounded_up(number)
    steps = _vector_steps(length, number)
    parts = []
    for stream, i in itertools.product(range(streams), range(number)):
        start = min(stream * length, n - length) + i * LANES
        # No two parts start from the same slice, for XLA would copy a slice that they shared.
        turn = number - 1 if stream else 0
        take = _vectors(axis, start - turn * LANES, length, number, turn)
        fresh = start + steps >= stream * length if stream == streams - 1 else None
        parts.append(Part(take, start, steps, fresh))
    return parts


def _vectors(axis: int, start: int, length: int, number: int, i: int) -> Callable[[Array], Array]:
    def take(x: Array) -> Array:
        if x.shape[axis] == 1:
            return x[..., None]
        turns = lax.slice_in_dim(x, start, start + length, axis=axis)
        turns = turns.reshape(*x.shape[:axis], -1, number * LANES)
        return turns[..., i * LANES : (i + 1) * LANES]

    return take


def _vector_steps(length: int, number: int) -> Array:
    turn = jnp.arange(length // (number * LANES), dtype=jnp.int32)
    return turn[:, None] * (number * LANES) + jnp.arange(LANES, dtype=jnp.int32)


def fold(
    combine: Callable[[Array, Array], Array],
    x: Array,
    axes: tuple[int, ...],
    identity: Any,
    read: Callable[[Part], Array],
    stored: bool = True,
) -> Array:
    """Reduces `x`, keeping the axes. `read` gives the terms of a part of it."""
    while True:
        parts = cut(x, longest(x.shape, axes), stored=stored)
        terms = [masked(read(part), part.fresh, identity) for part in parts]
        x = finish(pairwise(combine, terms), x.ndim)
        if all(x.shape[a] == 1 for a in axes):
            return x
        read, stored = operator.methodcaller("take", x), True


def finish(folded: Array, ndim: int) -> Array:
    """Ends a fold's fusion, and merges the two axes into which interleaved parts split the last."""
    folded = lax.optimization_barrier(folded)
    return folded if folded.ndim == ndim else lax.collapse(folded, ndim - 1)


def pairwise(combine: Callable[[T, T], T], items: Sequence[T]) -> T:
    """Combines `items`, in order, as a balanced tree: its steps can overlap, and round less."""
    if len(items) == 1:
        return items[0]
    half = len(items) // 2
    return combine(pairwise(combine, items[:half]), pairwise(combine, items[half:]))
