"""Merges a call's axes into a few dimensions without moving data, and says which calls cannot be.

Sharding and `vmap` change the kept axes after a call has been accepted. So the kernel takes kept
axes of any size, and only speed is ever a reason to refuse one that is small.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import jax.numpy as jnp
from jax import Array

Shape: TypeAlias = tuple[int, ...]

FLOATS = ("float32", "float16", "bfloat16")
# Positions, and offsets within a block's window, are int32. The margin is for the window itself.
MAX_EXTENT = 2**31 - 2**20
# Memory is fetched in sectors of this many bytes. A shorter run leaves most of a warp idle.
_SECTOR_BYTES = 32
# Below this many elements a call takes as long as its launch, however it is laid out.
_SMALL = 2**18
# Reading fewer elements takes less time than one more launch.
_WORTH_A_LAUNCH = 2**18


class Space(NamedTuple):
    """The merged dimensions. Along each one, every array is whole or has size 1.

    Attributes:
        original: the shape to which all the arrays broadcast.
        groups: the axes of that shape that make up each dimension.
        reduced: the dimension along which slices run.
    """

    original: Shape
    groups: tuple[Shape, ...]
    reduced: int

    @property
    def shape(self) -> Shape:
        return self.merged(self.original)

    @property
    def across(self) -> int:
        """The last kept dimension. A block takes neighbouring slices along it."""
        last = len(self.groups) - 1
        return last - 1 if self.reduced == last else last

    @property
    def batch(self) -> Shape:
        """The other kept dimensions. A block has one index along each."""
        return tuple(d for d in range(len(self.groups)) if d not in (self.reduced, self.across))

    def merged(self, shape: Shape) -> Shape:
        return tuple(math.prod(shape[a] for a in group) for group in self.groups)

    def merge(self, x: Array) -> Array:
        """Reshapes an operand. One that has only some of the reduced axes is given the rest."""
        axes = self.groups[self.reduced]
        if any(x.shape[a] > 1 for a in axes):
            shape = [self.original[a] if a in axes else size for a, size in enumerate(x.shape)]
            x = jnp.broadcast_to(x, shape)
        return x.reshape(self.merged(x.shape))


def space_of(shapes: Sequence[Shape], axes: Shape) -> Space:
    """Returns the fewest dimensions that suit arrays of these shapes, all of one rank."""
    original = jnp.broadcast_shapes(*shapes)

    def kind(axis: int) -> tuple[bool, ...] | None:
        return None if axis in axes else tuple(shape[axis] > 1 for shape in shapes)

    groups: list[Shape] = []
    for key, run in itertools.groupby((a for a, size in enumerate(original) if size > 1), kind):
        groups.append(())
        for axis in run:
            if key and math.prod(original[a] for a in (*groups[-1], axis)) > MAX_EXTENT:
                groups.append(())
            groups[-1] += (axis,)
    if all(group[0] in axes for group in groups):
        groups.insert(0, ())
    for dimension, group in enumerate(groups):
        if group and group[0] in axes:
            return Space(original, tuple(groups), dimension)
    return Space(original, (*groups, ()), len(groups))


def unsupported_type(name: str, dtype: Any, accepted: Sequence[str] = FLOATS) -> str | None:
    """Returns why the kernels cannot take `name` in this type, or None."""
    if jnp.dtype(dtype).name in accepted:
        return None
    return f"{name} is {jnp.dtype(dtype).name}, and the kernels take {', '.join(accepted)}"


def unsupported_shape(x: Array, axes: Shape, where: Array | None = None) -> str | None:
    """Returns why the kernels cannot reduce `x` over `axes`, or would be slow at it, or None."""
    if not all(isinstance(size, int) for size in x.shape):
        return "the shape is symbolic"
    if x.size == 0 or not axes:
        return "there is nothing to reduce"
    long_axes = [a for a in axes if x.shape[a] > 1] or [x.ndim - 1]
    if any(x.shape[a] > 1 and a not in axes for a in range(long_axes[0], long_axes[-1])):
        return f"the axes {axes} are not adjacent"
    if max(math.prod(x.shape[long_axes[0] :]), *x.shape) > MAX_EXTENT:
        return f"an axis, or the memory that a slice spans, has over {MAX_EXTENT} elements"
    if x.size <= _SMALL:
        return None

    length = math.prod(x.shape[a] for a in axes)
    if length == 1:
        return "a slice has one element, which XLA fuses into its neighbours"
    space = space_of([x.shape] if where is None else [x.shape, where.shape], axes)
    if (run := space.shape[-1] * x.dtype.itemsize) < _SECTOR_BYTES:
        return f"memory would be read in runs of {run} bytes, and {_SECTOR_BYTES} are needed"
    if where is not None and math.prod(where.shape[a] for a in axes) not in (1, length):
        return "`where` has only some of the reduced axes, and would have to be expanded"
    return None


def too_small(x: Array) -> str | None:
    """Returns why XLA should be the better choice for an input of this size, or None."""
    if x.size < _WORTH_A_LAUNCH:
        return "the array is small, and XLA can save a launch by fusing it with its neighbours"
    return None
