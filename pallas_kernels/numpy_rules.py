"""JAX's commonest primitives in NumPy, for the interpreter: binding one costs a compilation."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np


def _plain(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *operands, **_: function(*operands)


def _divide(x: Any, y: Any) -> Any:
    """Integers round towards zero."""
    return (x - np.fmod(x, y)) // y if x.dtype.kind in "iu" else x / y


def _broadcast(
    x: Any, *, shape: Sequence[int], broadcast_dimensions: Sequence[int], **_: Any
) -> Any:
    new_axes = tuple(axis for axis in range(len(shape)) if axis not in broadcast_dimensions)
    return np.broadcast_to(np.expand_dims(x, new_axes), shape)


def _iota(*, shape: Sequence[int], dimension: int, **_: Any) -> Any:
    return np.indices(shape)[dimension]


def _mma(total: Any, a: Any, b: Any) -> Any:
    # Not `@`: BLAS starts threads of its own, which cost more than a tile's product.
    return total + np.einsum("ik,kj->ij", a.astype(total.dtype), b.astype(total.dtype))


def _slice(x: Any, *, start_indices: Any, limit_indices: Any, strides: Any) -> Any:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


# By the primitive's name. The caller casts each result to the type that the equation declares.
NUMPY_RULES: dict[str, Callable[..., Any]] = {
    "abs": _plain(np.abs),
    "add": _plain(np.add),
    "and": _plain(np.bitwise_and),
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda *xs, dimension: np.concatenate(xs, dimension),
    "convert_element_type": _plain(np.asarray),
    "div": _plain(_divide),
    "eq": _plain(np.equal),
    "exp": _plain(np.exp),
    "exp2": _plain(np.exp2),
    "ge": _plain(np.greater_equal),
    "gt": _plain(np.greater),
    "iota": _iota,
    "layout_cast": _plain(np.asarray),
    "le": _plain(np.less_equal),
    "log": _plain(np.log),
    "lt": _plain(np.less),
    "max": _plain(np.maximum),
    "min": _plain(np.minimum),
    "mma": _mma,
    "mul": _plain(np.multiply),
    "ne": _plain(np.not_equal),
    "neg": _plain(np.negative),
    "not": _plain(np.invert),
    "optimization_barrier": lambda *xs: xs,
    "or": _plain(np.bitwise_or),
    "reduce_max": lambda x, *, axes, **_: x.max(tuple(axes)),
    "reduce_min": lambda x, *, axes, **_: x.min(tuple(axes)),
    "reduce_sum": lambda x, *, axes, **_: x.sum(tuple(axes)),
    "rem": _plain(np.fmod),
    "select_n": lambda which, first, second: np.where(which, second, first),
    "slice": _slice,
    "sub": _plain(np.subtract),
    "xor": _plain(np.bitwise_xor),
}
