"""Strided views of flat buffers: validation, joint simplification, reads and writes."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops.core.arguments import static_int

# Up to about this stride, rewriting a vector's whole span is as fast as a scatter, and needs no
# array of indices. Beyond it the span's length dominates.
_DENSE_STRIDE = 8
# NumPy's search for a shared address can take exponential time. This many steps take milliseconds.
_MOST_CANDIDATES = 10**5
# Marking this many addresses takes about a second.
_WIDEST_MARKED = 2**28


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Pattern:
    """A view of a flat buffer: element i lies at `offset + sum(i[k] * strides[k])`.

    All three are counted in elements and known at trace time. A pattern passes through `jit` and
    `vmap` as a static value.

    Attributes:
        offset: the address of the first element.
        shape: the size of each axis.
        strides: the step along each axis, of any sign.
    """

    offset: int
    shape: Sequence[int]
    strides: Sequence[int]

    def __post_init__(self) -> None:
        object.__setattr__(self, "offset", static_int(self.offset, "offset"))
        for name in ("shape", "strides"):
            values = getattr(self, name)
            if not np.iterable(values):
                raise TypeError(f"{name} must be a tuple with an entry per axis, got {values!r}")
            object.__setattr__(self, name, tuple(static_int(n, name) for n in values))
        if len(self.shape) != len(self.strides) or min(self.shape, default=0) < 0:
            raise ValueError(
                f"a Pattern needs a size of at least 0 and a stride for each axis, got shape "
                f"{self.shape} and strides {self.strides}"
            )


class Axis(NamedTuple):
    """An axis of the joint shape. A stride of 0 sums into the target, or repeats the source."""

    size: int
    target: int
    source: int


class Joint(NamedTuple):
    """Two views over one shape."""

    target_offset: int
    source_offset: int
    axes: tuple[Axis, ...]


def check_inside(view: Any, name: str, size: int) -> None:
    """Raises unless `view` is a pattern whose addresses lie in a buffer of `size` elements."""
    if not isinstance(view, Pattern):
        raise TypeError(f"{name} must be a Pattern(offset, shape, strides), got {view!r}")
    low, high = _extent(view)
    if 0 not in view.shape and (low < 0 or high >= size):
        raise ValueError(
            f"{name} lies outside its buffer: {view} has addresses from {low} to {high}, "
            f"and the buffer has {size} elements"
        )


def overlap(a: Pattern, b: Pattern) -> bool:
    """Tells exactly whether two views share an address, or raises if that would take long."""
    if 0 in (*a.shape, *b.shape):
        return False
    # NumPy solves the integer problem from the strides alone; the memory is never touched.
    memory = np.empty(max(_extent(a)[1], _extent(b)[1]) + 1, np.uint8)

    def array(view: Pattern) -> Any:
        axes = [(n, s) for n, s in zip(view.shape, view.strides, strict=True) if n > 1 and s]
        shape, strides = [n for n, _ in axes], [s for _, s in axes]
        return np.ndarray(shape, np.uint8, memory, view.offset, strides)

    try:
        return np.shares_memory(array(a), array(b), max_work=_MOST_CANDIDATES)
    except np.exceptions.TooHardError:
        return _marks_overlap(a, b)


def _marks_overlap(a: Pattern, b: Pattern) -> bool:
    """Marks each view's addresses as the bits of one integer, in time linear in their span."""
    (lows, highs) = zip(_extent(a), _extent(b), strict=True)
    if max(highs) - min(lows) > _WIDEST_MARKED:
        raise ValueError(
            f"cannot tell in good time whether the target overlaps itself or the source: {a} and "
            f"{b} interleave over too many addresses; split the update, or pass a source_buffer"
        )

    def marks(view: Pattern, low: int) -> int:
        bits = 1 << (low - min(lows))
        for size, stride in sorted(
            zip(view.shape, map(abs, view.strides), strict=True), key=math.prod
        ):
            covered = 1
            while covered < size:
                more = min(covered, size - covered)
                bits, covered = bits | bits << more * stride, covered + more
        return bits

    return bool(marks(a, lows[0]) & marks(b, lows[1]))


def overlaps_itself(view: Pattern) -> bool:
    """Tells exactly whether two elements of a view have one address."""
    # If so, their indices first differ on some axis, where one of them can be taken to be 0.
    return 0 not in view.shape and any(
        overlap(
            Pattern(view.offset, view.shape[k + 1 :], view.strides[k + 1 :]),
            Pattern(view.offset + stride, (size - 1, *view.shape[k + 1 :]), view.strides[k:]),
        )
        for k, (size, stride) in enumerate(zip(view.shape, view.strides, strict=True))
    )


def _extent(view: Pattern) -> tuple[int, int]:
    spans = [(n - 1) * stride for n, stride in zip(view.shape, view.strides, strict=True)]
    return view.offset + sum(min(s, 0) for s in spans), view.offset + sum(max(s, 0) for s in spans)


def reduce_jointly(target: Pattern, source: Pattern) -> Joint:
    """Returns the same pairs of addresses over the fewest axes, with the target running forward."""
    shape = np.broadcast_shapes(tuple(target.shape), tuple(source.shape))

    def strides(view: Pattern) -> list[int]:
        own = [s if n > 1 else 0 for n, s in zip(view.shape, view.strides, strict=True)]
        return [0] * (len(shape) - len(own)) + own

    offsets, axes = (target.offset, source.offset), []
    for size, t, s in zip(shape, strides(target), strides(source), strict=True):
        if (t, s) < (0, 0):
            offsets, t, s = (offsets[0] + (size - 1) * t, offsets[1] + (size - 1) * s), -t, -s
        if size != 1:
            axes.append(Axis(size, t, s))

    merged: list[Axis] = []
    for axis in sorted(axes, key=lambda axis: (axis.target, abs(axis.source))):
        for i, (size, t, s) in enumerate(merged):
            if (axis.target, axis.source) == (size * t, size * s):
                merged[i] = Axis(size * axis.size, t, s)
                break
        else:
            merged.append(axis)
    return Joint(*offsets, tuple(reversed(merged)))


def read(buffer: Array, view: Pattern) -> Array:
    """Returns the elements of a view with no stride of 0. Up to one axis, that is a slice."""
    if len(view.shape) > 1:
        return buffer.at[_addresses(view)].get(
            mode="promise_in_bounds", wrap_negative_indices=False
        )
    (low, high), (stride,) = _extent(view), view.strides or (1,)
    values = lax.slice(buffer, [low], [high + 1], [abs(stride)])
    return (values if stride > 0 else values[::-1]).reshape(view.shape)


def add_into(buffer: Array, view: Pattern, values: Array) -> Array:
    """Adds `values`, in their own dtype, to a view with positive strides and no overlap."""
    values = jnp.broadcast_to(values, view.shape)
    (low, high), (stride, *others) = _extent(view), view.strides or (1,)
    if others or stride > _DENSE_STRIDE:
        updated = lax.optimization_barrier((read(buffer, view) + values).astype(buffer.dtype))
        return buffer.at[_addresses(view)].set(
            updated, mode="promise_in_bounds", unique_indices=True, wrap_negative_indices=False
        )
    span = buffer[low : high + 1]
    spread = lax.pad(values.ravel(), jnp.zeros((), values.dtype), [(0, 0, stride - 1)])
    # Adding 0 in between would turn -0.0 into 0.0, and flush denormals.
    updated = jnp.where(
        jnp.arange(len(span)) % stride == 0, (span + spread).astype(span.dtype), span
    )
    return lax.dynamic_update_slice(buffer, updated, [low])


def _addresses(view: Pattern) -> Array:
    indices = jnp.indices(view.shape, int, sparse=True)
    steps = (i * stride for i, stride in zip(indices, view.strides, strict=True))
    return sum(steps, jnp.asarray(view.offset))
