"""The part of a space that a block has in hand: one chunk of one tile."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.skeleton.plan import Plan
from pallas_kernels.skeleton.program import SUM, Members, Operator, State

# Mosaic passes vectors of up to 16 bytes between warps. For wider ones each warp reads them all.
_EXCHANGED_ELEMENTS = 4


def load(ref: Any, layout: Any) -> Array:
    return plgpu.load(ref, layout=layout, optimized=False)


def store(ref: Any, value: Array) -> None:
    # An optimized store refuses to compile unless it fills whole sectors, free of bank conflicts.
    # Mosaic asks that of any array of one element, but not of a scalar.
    if value.size == 1:
        while value.ndim:
            value = value.max(axis=0)
        ref[(0,) * len(ref.shape)] = value
    elif hasattr(plgpu, "store"):
        plgpu.store(ref, value, optimized=False)
    else:  # jax 0.11, where assignment makes no such demand.
        ref[...] = value


@dataclasses.dataclass(frozen=True)
class Window:
    """A chunk of a tile. Its arrays have two axes, in the order that they have in memory.

    Attributes:
        plan: the kernel's plan.
        batch: the index along each batch dimension.
        first_slice: where the tile starts.
        start: where the chunk starts along the slices.
        whole: the length of the chunk's whole steps.
        slides: whether it has one more step, which ends where the slices end.
    """

    plan: Plan
    batch: Sequence[Any]
    first_slice: Any
    start: Any
    whole: int
    slides: bool = False

    @property
    def length(self) -> int:
        return self.whole + self.slides * self.plan.step

    @property
    def layout(self) -> Any:
        return self.plan.threads.layout

    def read(self, ref: Any) -> Array:
        """Loads this window of an operand, which may have size 1 along any dimension."""
        plan, space = self.plan, self.plan.space
        along, across = (ref.shape[d] == space.shape[d] for d in (space.reduced, space.across))
        slices = pl.ds(self.first_slice, plan.width) if across else 0
        if not along and not across:
            return self.full(_widened(ref[self._index(ref, 0, 0)]))
        if not along:
            line = load(ref.at[self._index(ref, 0, slices)], self.layout.reduce(plan.axis))
            return self.spread(_widened(line))
        refs = [ref.at[self._index(ref, piece, slices)] for piece in self._pieces()]
        if across:
            return jnp.concatenate([load(r, self.layout) for r in refs], plan.axis)
        line = jnp.concatenate([load(r, self.layout.reduce(1 - plan.axis)) for r in refs])
        return self._broadcast(_widened(line), plan.axis)

    def write(self, ref: Any, value: Array) -> None:
        """Stores this window of a full-sized output. Elements that it has twice are equal."""
        slices = pl.ds(self.first_slice, self.plan.width)
        for piece, part in self._parts(value, self.plan.axis):
            store(ref.at[self._index(ref, piece, slices)], part)

    def write_line(self, ref: Any, value: Array) -> None:
        """Stores one value for each position into a one-dimensional output."""
        for piece, part in self._parts(value, 0):
            store(ref.at[piece], part)

    def slot(self, ref: Any, start: Any) -> Any:
        """Returns room for the window in shared memory, where no step slides or is misaligned."""
        along, across = pl.ds(start, self.length), slice(None)
        return ref.at[(across, along) if self.plan.axis else (along, across)]

    def full(self, value: Any) -> Array:
        return plgpu.layout_cast(jnp.full(self.plan.tile_shape(self.length), value), self.layout)

    def spread(self, value: Any) -> Any:
        """Gives each element its slice's value."""
        return self._broadcast(value, 1 - self.plan.axis)

    def positions(self) -> Array:
        """Returns each element's position in its slice."""
        lines = [self._iota(piece.size, self.plan.axis) + piece.start for piece in self._pieces()]
        return self._broadcast(jnp.concatenate(lines), self.plan.axis)

    def slices(self) -> Array:
        """Returns the index of each element's slice."""
        return self.spread(self._iota(self.plan.width, 1 - self.plan.axis) + self.first_slice)

    def by_slice(self, state: State) -> Members:
        """Groups the elements' states by slice. Combining them takes shuffles, and barriers."""

        def reduce(operator: Operator, x: Any) -> Any:
            if isinstance(x, float):  # A count, known without looking.
                return x * (self.whole + self.slides * (self.plan.length % self.plan.step))
            return self.reduce(operator, self._once_each(operator, x), self.plan.axis)

        return Members(state, reduce, self.spread)

    def by_thread(self, state: State) -> Members:
        """Groups the elements' states by their place in a step, so that no thread needs another."""
        axis, step = self.plan.axis, self.plan.step
        steps = self.length // step

        def reduce(operator: Operator, x: Any) -> Any:
            if isinstance(x, float) and not self.slides:
                return x * steps
            x = self._once_each(operator, self.full(x) if isinstance(x, float) else x)
            return _fold_steps(operator, x, step, axis)

        return Members(state, reduce, lambda x: jnp.concatenate([x] * steps, axis))

    def reduce(self, operator: Operator, x: Array, axis: int) -> Array:
        """Reduces one axis of an array, across the threads that hold it."""
        threads = self.plan.threads
        if operator is SUM and x.shape[axis] == threads.shape[axis]:
            # A product would be fused into the addition of a neighbour's, which rounds it for one
            # thread and not the other. Threads that store to one address must agree.
            x = x + 0
        if axis == 1 or threads.warps[0] == 1 or threads.vector <= _EXCHANGED_ELEMENTS:
            return operator.along(x, axis=axis)

        def exchange(ref: Any) -> Array:
            store(ref, rows)
            return operator.along(load(ref, threads._replace(warps=(1, 1)).layout), axis=0)

        rows = _fold_steps(operator, x, threads.shape[0], 0)
        return pl.run_scoped(exchange, plgpu.SMEM(rows.shape, rows.dtype))

    def _once_each(self, operator: Operator, x: Array) -> Array:
        """Blanks the elements of a step that slid back, as far as the step before has them."""
        if not self.slides:
            return x
        axis, step = self.plan.axis, self.plan.step
        last = dataclasses.replace(self, whole=step, slides=False)
        fresh = last._broadcast(self._iota(step, axis), axis) >= -self.plan.length % step
        (_, head), (_, tail) = self._parts(x, axis)
        return jnp.concatenate([head, jnp.where(fresh, tail, operator.identity(x.dtype))], axis)

    def _pieces(self) -> list[Any]:
        slid = pl.ds(self.plan.length - self.plan.step, self.plan.step)
        return [pl.ds(self.start, self.whole), slid][: 1 + self.slides]

    def _parts(self, x: Array, axis: int) -> list[tuple[Any, Array]]:
        return [
            (piece, _part(x, start, piece.size, axis))
            for piece, start in zip(self._pieces(), (0, self.whole), strict=False)
        ]

    def _index(self, ref: Any, along: Any, across: Any) -> tuple[Any, ...]:
        space = self.plan.space
        index = {
            d: i if ref.shape[d] > 1 else 0 for d, i in zip(space.batch, self.batch, strict=True)
        }
        index |= {space.reduced: along, space.across: across}
        return tuple(index[d] for d in sorted(index))

    def _iota(self, size: int, axis: int) -> Array:
        return plgpu.broadcasted_iota(jnp.int32, (size,), 0, layout=self.layout.reduce(1 - axis))

    def _broadcast(self, line: Array, axis: int) -> Array:
        tile = lax.broadcast_in_dim(line, self.plan.tile_shape(self.length), (axis,))
        return plgpu.layout_cast(tile, self.layout)


def _fold_steps(operator: Operator, x: Array, step: int, axis: int) -> Array:
    steps = (_part(x, start, step, axis) for start in range(0, x.shape[axis], step))
    return functools.reduce(operator.pair, steps)


def _part(x: Array, start: int, size: int, axis: int) -> Array:
    # `lax.slice_in_dim` passes strides, which Mosaic refuses even if they are 1.
    starts, ends = [0] * x.ndim, list(x.shape)
    starts[axis], ends[axis] = start, start + size
    return lax.slice(x, starts, ends)


def _widened(x: Array) -> Array:
    # Mosaic has few operations on 8-bit types, and it is cheaper to widen before broadcasting.
    return x.astype(jnp.int32 if jnp.issubdtype(x.dtype, jnp.integer) else jnp.float32)
