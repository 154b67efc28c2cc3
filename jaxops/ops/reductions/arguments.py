"""Reads the arguments that reductions, softmax and the norm layers share."""

import math
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops.core.arguments import as_array, as_mask, canonical_axes, check_broadcasts_to
from jaxops.core.sharding import Labels

Axis: TypeAlias = int | Sequence[int] | None
DType: TypeAlias = np.dtype[Any]


class Slices(NamedTuple):
    """An array, its optional mask, and the axes that make up one slice."""

    x: Array
    where: Array | None
    axes: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one slice."""
        return tuple(self.x.shape[a] for a in self.axes)

    @property
    def length(self) -> int:
        """The number of elements in one slice."""
        return math.prod(self.shape)


def read_slices(name: str, x: Any, axis: Axis, where: Any, *, real: bool = False) -> Slices:
    """Checks the array, the axes and the mask of the op `name`."""
    x = as_array(x, "x")
    if real and jnp.issubdtype(x.dtype, jnp.complexfloating):
        raise TypeError(f"x must be real for {name}, got {x.dtype}; pass abs(x) or x.real")
    if where is not None:
        where = as_mask(where, "where")
        check_broadcasts_to(where.shape, x.shape, "where", "x.shape")
    return Slices(x, where, canonical_axes(axis, x.ndim))


def read_dtype(dtype: Any, name: str) -> DType:
    """Reads a numeric dtype. As in `jax.numpy`, a 64-bit one needs 64-bit mode."""
    try:
        asked = np.dtype(object) if isinstance(dtype, Array) else jnp.dtype(dtype)
    except (TypeError, ValueError):
        asked = np.dtype(object)
    if not (jnp.issubdtype(asked, jnp.number) or asked.kind == "b"):
        raise TypeError(f"{name} must be a numeric type such as jnp.int32, got {dtype!r}")
    available = jax.dtypes.canonicalize_dtype(asked)
    if available != asked and not any(dtype is python for python in (int, float, complex)):
        warnings.warn(f"{name}={asked} needs jax_enable_x64; using {available}", stacklevel=2)
    return available


def inexact_dtype(dtype: DType) -> DType:
    """Returns `dtype`, or the default floating-point dtype for integers and booleans."""
    return dtype if jnp.issubdtype(dtype, jnp.inexact) else jax.dtypes.canonicalize_dtype(float)


def real_dtype(dtype: DType) -> DType:
    """Returns the dtype of a norm or variance of numbers of dtype `dtype`."""
    return jnp.finfo(inexact_dtype(dtype)).dtype


def total_dtype(dtype: DType) -> DType:
    """Returns the dtype of a sum or product: integers widen to the default width."""
    if jnp.issubdtype(dtype, jnp.inexact):
        return dtype
    unsigned = jnp.issubdtype(dtype, jnp.unsignedinteger)
    return jax.dtypes.canonicalize_dtype(np.uint64 if unsigned else np.int64)


def at_rank(where: Array | None, ndim: int) -> Array | None:
    """Gives a mask the rank of its array."""
    return None if where is None else jnp.expand_dims(where, range(ndim - where.ndim))


def axis_labels(ndim: int, axes: Sequence[int]) -> tuple[Labels, Labels]:
    """Labels the axes of an array and of its result. Only non-reduced axes may be sharded."""
    labels = tuple(None if a in axes else f"kept{a}" for a in range(ndim))
    return labels, tuple(label for label in labels if label)
