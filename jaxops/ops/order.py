"""Sorting and top-k."""

import importlib
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops.core import dispatch, sharding
from jaxops.core.arguments import static_flag, static_int
from jaxops.core.autodiff import differentiated_as
from jaxops.core.backends import Implementation
from jaxops.core.foreign import accepts_foreign
from jaxops.core.op import Layout, Op
from jaxops.core.tracing import compiled, with_current_settings
from jaxops.numerics.moments import masked
from jaxops.numerics.reductions import MAX, MIN
from jaxops.ops.reductions.arguments import at_rank, axis_labels, read_slices
from jaxops.ops.reductions.extremes import ValuesAndIndices
from jaxops.reference import order as reference
from jaxops.xla import order as xla


def _layout(x: Array, axis: int) -> Layout:
    labels, _ = axis_labels(x.ndim, (axis,))
    return {"x": labels, "where": labels}, [labels]


def _kernels() -> Any:
    return importlib.import_module("jaxops.llvm.order")


_VALUES = Op(reference.sort, _layout, {"llvm": lambda: _kernels().VALUES})
_POSITIONS = Op(
    reference.positions,
    _layout,
    {"llvm": lambda: _kernels().POSITIONS, "xla": xla.PASSES},
    loops_over_batch=True,
)


@accepts_foreign
def sort(
    x: ArrayLike,
    /,
    *,
    axis: int = -1,
    descending: bool = False,
    stable: bool = True,
    implementation: Implementation | None = None,
) -> Array:
    """Sorts an array along an axis. NaN sorts as the largest value.

    Args:
        x: an array of any numeric or boolean dtype.
        axis: the axis to sort along.
        descending: whether the largest come first.
        stable: has no effect, since the sort is always stable.
        implementation: the back end to use; by default the fastest that supports the call.

    Example:
        >>> jaxops.sort(jnp.array([2.0, jnp.nan, -1.0])).tolist()
        [-1.0, 2.0, nan]
    """
    x, axis, descending = _read("sort", x, axis, descending, stable)
    return _sort(x, axis=axis, descending=descending, implementation=implementation)


@accepts_foreign
def argsort(
    x: ArrayLike,
    /,
    *,
    axis: int = -1,
    descending: bool = False,
    stable: bool = True,
    implementation: Implementation | None = None,
) -> Array:
    """Returns the indices that sort an array along an axis. The arguments are as in `sort`.

    Example:
        >>> jaxops.argsort(jnp.array([5, 7, 5]), descending=True).tolist()
        [1, 0, 2]
    """
    x, axis, descending = _read("argsort", x, axis, descending, stable)
    return _argsort(x, axis=axis, descending=descending, implementation=implementation)


@accepts_foreign
def top_k(
    x: ArrayLike,
    k: int,
    *,
    axis: int = -1,
    largest: bool = True,
    where: ArrayLike | None = None,
    implementation: Implementation | None = None,
) -> ValuesAndIndices:
    """Returns the k largest or smallest values along an axis, sorted, and their indices.

    NaN is the largest value, and ties resolve to the lowest index.

    Args:
        x: real numbers or booleans.
        k: how many to return, at most the length of the axis.
        axis: the axis to select along.
        largest: whether to return the largest values, in descending order, or else the smallest, in
            ascending order.
        where: booleans that broadcast to `x`. If fewer than k elements are unmasked, the remaining
            results have index -1 and the dtype's lowest value (its highest with `largest=False`).
        implementation: the back end to use; by default the fastest that supports the call.

    Example:
        >>> values, at = jaxops.top_k(jnp.array([3.0, 9.0, 3.0]), 3, where=[True, False, True])
        >>> values.tolist(), at.tolist()
        ([3.0, 3.0, -inf], [0, 2, -1])
    """
    x, where, (axis,) = read_slices("top_k", x, static_int(axis, "axis"), where, real=True)
    k, size = static_int(k, "k"), x.shape[axis]
    if k < 0 or (isinstance(size, int) and k > size):
        raise ValueError(f"k must be between 0 and the length of the axis, {size}, got {k}")
    largest = static_flag(largest, "largest")
    return _top_k(x, where, k=k, axis=axis, descending=largest, implementation=implementation)


def _read(name: str, x: Any, axis: Any, descending: Any, stable: Any) -> tuple[Array, int, bool]:
    x, _, (axis,) = read_slices(name, x, static_int(axis, "axis"), None)
    static_flag(stable, "stable")
    return x, axis, static_flag(descending, "descending")


def _positions(name: str, x: Array, where: Array | None = None, **options: Any) -> Array:
    operands = {"x": lax.stop_gradient(x), "where": at_rank(where, x.ndim)}
    return dispatch.run(_POSITIONS, name, operands, **options)[0]


def _take(x: Array, at: Array, axis: int, missing: Any = None) -> Array:
    """An index of -1 gives the value `missing`."""

    def take(x: Array, at: Array) -> tuple[Array]:
        values = jnp.take_along_axis(x, at, axis, mode="clip")
        return (values if missing is None else masked(values, at >= 0, missing),)

    labels, _ = axis_labels(x.ndim, (axis,))
    signature = sharding.Signature((labels, labels), (labels,))
    return sharding.with_inferred_shardings(take, signature, (x, at))[0]


@compiled
def _sort(x: Array, *, axis: int, descending: bool, implementation: Implementation | None) -> Array:
    options: Any = {"axis": axis, "descending": descending, "implementation": implementation}
    alone = with_current_settings(lambda x: dispatch.run(_VALUES, "sort", {"x": x}, **options))
    gathered = with_current_settings(lambda x: [_take(x, _positions("sort", x, **options), axis)])
    return differentiated_as(alone, gathered)(x)[0]


@compiled
def _argsort(
    x: Array, *, axis: int, descending: bool, implementation: Implementation | None
) -> Array:
    at = _positions("argsort", x, axis=axis, descending=descending, implementation=implementation)
    return at.astype(jax.dtypes.result_type(int))


@compiled
def _top_k(
    x: Array,
    where: Array | None,
    *,
    k: int,
    axis: int,
    descending: bool,
    implementation: Implementation | None,
) -> ValuesAndIndices:
    options = {"k": k, "axis": axis, "descending": descending, "implementation": implementation}
    at = _positions("top_k", x, where, **options)
    worst = None if where is None else (MAX if descending else MIN).identity(x.dtype)
    return ValuesAndIndices(_take(x, at, axis, worst), at.astype(jax.dtypes.result_type(int)))
