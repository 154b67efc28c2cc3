"""The smallest and largest elements, and their positions."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxops.core.backends import Implementation
from jaxops.core.foreign import accepts_foreign
from jaxops.numerics.reductions import MAX, MIN
from jaxops.ops.reductions.arguments import Axis, DType, Slices, read_slices
from jaxops.ops.reductions.canonical import reduce_slices


class ValuesAndIndices(NamedTuple):
    """The selected elements, and their row-major positions within the reduced axes."""

    values: Array
    indices: Array


@accepts_foreign
def max(
    x: ArrayLike,
    /,
    *,
    axis: Axis = None,
    keepdims: bool = False,
    where: ArrayLike | None = None,
    implementation: Implementation | None = None,
) -> Array:
    """Returns the largest element of each slice, in the dtype of `x`.

    NaN propagates. Tied elements share the gradient equally. A fully masked slice returns the
    dtype's lowest value, and reducing an axis of size 0 is an error. The arguments are as in `sum`.

    Example:
        >>> jaxops.max(jnp.array([[1, 7], [4, 2]]), axis=0).tolist()
        [4, 7]
    """
    return _pick("max", x, axis, keepdims, where, implementation)[0]


@accepts_foreign
def min(
    x: ArrayLike,
    /,
    *,
    axis: Axis = None,
    keepdims: bool = False,
    where: ArrayLike | None = None,
    implementation: Implementation | None = None,
) -> Array:
    """Returns the smallest element of each slice. See `max` for the details.

    Example:
        >>> jaxops.min(jnp.array([[1, 7], [4, 2]]), axis=0).tolist()
        [1, 2]
    """
    return _pick("min", x, axis, keepdims, where, implementation)[0]


@accepts_foreign
def argmax(
    x: ArrayLike,
    /,
    *,
    axis: Axis = None,
    keepdims: bool = False,
    where: ArrayLike | None = None,
    implementation: Implementation | None = None,
) -> Array:
    """Returns the position of each slice's largest element: the indices of `max_with_index`.

    Example:
        >>> int(jaxops.argmax(jnp.array([1, jnp.nan, 7, jnp.nan])))
        1
        >>> int(jaxops.argmax(jnp.array([1, 9, 7]), where=jnp.array([True, False, True])))
        2
    """
    return _pick("argmax", x, axis, keepdims, where, implementation)[1]


@accepts_foreign
def argmin(
    x: ArrayLike,
    /,
    *,
    axis: Axis = None,
    keepdims: bool = False,
    where: ArrayLike | None = None,
    implementation: Implementation | None = None,
) -> Array:
    """Returns the position of each slice's smallest element: the indices of `min_with_index`.

    Example:
        >>> jaxops.argmin(jnp.array([[[4, 3], [1, 1]]]), axis=(1, 2)).tolist()
        [2]
    """
    return _pick("argmin", x, axis, keepdims, where, implementation)[1]


@accepts_foreign
def max_with_index(
    x: ArrayLike,
    *,
    axis: Axis = None,
    keepdims: bool = False,
    where: ArrayLike | None = None,
    implementation: Implementation | None = None,
) -> ValuesAndIndices:
    """Returns each slice's largest element and its position, from one read of `x`.

    Ties resolve to the first element, and a slice with NaN returns its first NaN. The whole
    gradient goes to the selected element. Reducing an axis of size 0 is an error. The arguments are
    as in `sum`.

    Returns:
        `values`, in the dtype of `x`, and `indices`: row-major positions within the reduced axes,
        in the default integer dtype. A fully masked slice returns index -1 and the dtype's lowest
        value.

    Example:
        >>> values, indices = jaxops.max_with_index(jnp.array([[1, 7, 7], [4, 2, 3]]), axis=1)
        >>> values.tolist(), indices.tolist()
        ([7, 4], [1, 0])
    """
    return ValuesAndIndices(*_pick("max_with_index", x, axis, keepdims, where, implementation))


@accepts_foreign
def min_with_index(
    x: ArrayLike,
    *,
    axis: Axis = None,
    keepdims: bool = False,
    where: ArrayLike | None = None,
    implementation: Implementation | None = None,
) -> ValuesAndIndices:
    """Returns each slice's smallest element and its position. See `max_with_index` for details.

    Example:
        >>> jaxops.min_with_index(jnp.array([[1, 7, 7], [4, 2, 3]]), axis=1).indices.tolist()
        [0, 1]
    """
    return ValuesAndIndices(*_pick("min_with_index", x, axis, keepdims, where, implementation))


def check_not_empty(name: str, slices: Slices) -> None:
    """Raises if the slices have no element to pick."""
    if slices.length == 0:
        raise ValueError(
            f"{name} of an empty slice is undefined: x has shape {slices.x.shape} and axis is "
            f"{slices.axes}; reduce over axes that have elements"
        )


def check_index_fits(index_dtype: DType, slices: Slices) -> None:
    """Raises unless `index_dtype` holds every position, and a value that stands for -1."""
    if not jnp.issubdtype(index_dtype, jnp.integer):
        raise TypeError(f"index_dtype must be an integer type, got {index_dtype}; use jnp.int32")
    most = jnp.iinfo(index_dtype).max + (jnp.iinfo(index_dtype).min < 0)
    if not jax.export.is_symbolic_dim(slices.length) and slices.length > most:
        raise ValueError(
            f"index_dtype {index_dtype} is too narrow for slices of {slices.length} elements; "
            "use a wider type (64 bits need jax_enable_x64)"
        )


def _pick(
    name: str,
    x: ArrayLike,
    axis: Axis,
    keepdims: bool,
    where: ArrayLike | None,
    implementation: Implementation | None,
) -> Sequence[Array]:
    slices = read_slices(name, x, axis, where, real=True)
    check_not_empty(name, slices)
    index_dtype = None
    if name not in ("min", "max"):
        index_dtype = jax.dtypes.canonicalize_dtype(int)
        check_index_fits(index_dtype, slices)
    return reduce_slices(
        slices,
        name=name,
        reduction=MAX if "max" in name else MIN,
        keepdims=keepdims,
        dtype=slices.x.dtype,
        index_dtype=index_dtype,
        implementation=implementation,
    )
