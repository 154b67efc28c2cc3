"""Reduces by folding: an axis is cut into a few equal parts, which are combined elementwise.

XLA:CPU runs most reductions as scalar loops, but vectorizes elementwise code and spreads it over
all cores. So the first fold reads its input at the speed of memory, whatever the combining step,
and leaves a small fraction of it for the next.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array, lax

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


def streams_well(x: Array, axis: int) -> bool:
    """Tells whether consecutive parts of `axis` are long enough to be read at full speed."""
    return math.prod(x.shape[axis:]) * x.dtype.itemsize >= tuning.PARTS * tuning.STREAM_BYTES


def cut(x: Array, axis: int, *, stored: bool = True) -> list[Part]:
    """Cuts `axis` into parts of equal length that cover it, in ascending order of `start`.

    Unless `x` is `stored`, the parts are consecutive: XLA would store it to interleave them.
    """
    n, inner = x.shape[axis], math.prod(x.shape[axis + 1 :])
    is_last = axis == x.ndim - 1
    if stored and is_last and not streams_well(x, axis):
        for number in range(tuning.INTERLEAVED_PARTS, 3, -1):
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


def _consecutive_part(ndim: int, axis: int, n: int, start: int, length: int) -> Part:
    # The last part steps back to fit. Padding instead would copy the input.
    overlap = max(start + length - n, 0)
    start -= overlap

    def take(x: Array) -> Array:
        if x.shape[axis] == 1:
            return x
        return lax.slice_in_dim(x, start, start + length, axis=axis)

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
