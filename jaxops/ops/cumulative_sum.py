"""Cumulative sums."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxops.core import dispatch
from jaxops.core.arguments import as_array, canonical_axes, static_flag, static_int
from jaxops.core.backends import Implementation, Passes
from jaxops.core.foreign import accepts_foreign
from jaxops.core.op import Layout, Op
from jaxops.core.tracing import compiled
from jaxops.ops.reductions.arguments import DType, axis_labels, read_dtype, total_dtype
from jaxops.reference import cumulative_sum as reference


def _layout(x: Array, axis: int) -> Layout:
    labels, _ = axis_labels(x.ndim, (axis,))
    return {"x": labels}, [labels]


def _pallas() -> Passes[Any]:
    from pallas_kernels import cumulative_sum as kernels

    return Passes(
        kernels.Call,
        kernels.forward,
        unsupported_reason=kernels.unsupported_reason,
        slower_reason=kernels.slower_reason,
    )


def _llvm() -> Passes[Any]:
    from jaxops.llvm import cumulative_sum

    return cumulative_sum.PASSES


_OP = Op(reference.cumulative_sum, _layout, {"pallas": _pallas, "llvm": _llvm})


@accepts_foreign
def cumulative_sum(
    x: ArrayLike,
    /,
    *,
    axis: int | None = None,
    dtype: DTypeLike | None = None,
    include_initial: bool = False,
    implementation: Implementation | None = None,
) -> Array:
    """Returns the cumulative sum along an axis. Half precision accumulates in float32.

    As in NumPy, the total never decreases at a positive element and is unchanged at a zero. The GPU
    kernel may violate this by a rounding error.

    Args:
        x: an array of any numeric or boolean dtype.
        axis: the axis to sum along. Optional for a 1-D array.
        dtype: as in `sum`.
        include_initial: whether to prepend a 0.
        implementation: the back end to use; by default the fastest that supports the call.

    Example:
        >>> jaxops.cumulative_sum(jnp.array([1, 2, 3]), include_initial=True).tolist()
        [0, 1, 3, 6]
    """
    x = as_array(x, "x")
    if x.ndim == 0 or (axis is None and x.ndim > 1):
        raise ValueError(
            f"x must be a vector or come with an axis, got shape {x.shape} and {axis=}"
        )
    (axis,) = canonical_axes(0 if axis is None else static_int(axis, "axis"), x.ndim)
    return _cumulative_sum(
        x,
        axis=axis,
        dtype=total_dtype(x.dtype) if dtype is None else read_dtype(dtype, "dtype"),
        include_initial=static_flag(include_initial, "include_initial"),
        implementation=implementation,
    )


@compiled
def _cumulative_sum(
    x: Array,
    *,
    axis: int,
    dtype: DType,
    include_initial: bool,
    implementation: Implementation | None,
) -> Array:
    (totals,) = dispatch.run(
        _OP, "cumulative_sum", {"x": x.astype(dtype)}, implementation, axis=axis
    )
    return jnp.pad(totals, [(int(include_initial and a == axis), 0) for a in range(x.ndim)])
