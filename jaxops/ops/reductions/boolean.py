"""`any`, `all` and `count_nonzero`."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops.core import dispatch
from jaxops.core.arguments import static_flag
from jaxops.core.backends import Implementation, Passes
from jaxops.core.foreign import accepts_foreign
from jaxops.core.op import Layout, Op
from jaxops.core.tracing import compiled_inline
from jaxops.ops.reductions.arguments import Axis, at_rank, axis_labels, read_slices
from jaxops.reference.reductions import boolean as reference


def _layout(x: Array, axes: tuple[int, ...]) -> Layout:
    labels, kept = axis_labels(x.ndim, axes)
    return {"x": labels, "where": labels}, [kept]


def _llvm() -> Passes[Any]:
    from jaxops.llvm import reductions

    return reductions.BOOLEAN_PASSES


_OP = Op(reference.reduce, _layout, {"llvm": _llvm}, hints=frozenset({"insisted"}))


@accepts_foreign
def any(
    x: ArrayLike,
    /,
    *,
    axis: Axis = None,
    keepdims: bool = False,
    where: ArrayLike | None = None,
    implementation: Implementation | None = None,
) -> Array:
    """Tests whether any element is nonzero. NaN is nonzero. The arguments are as in `sum`.

    Example:
        >>> jaxops.any(jnp.array([[0.0, 0.0], [0.0, jnp.nan]]), axis=1).tolist()
        [False, True]
    """
    return _read_and_run("any", x, axis, keepdims, where, implementation)


@accepts_foreign
def all(
    x: ArrayLike,
    /,
    *,
    axis: Axis = None,
    keepdims: bool = False,
    where: ArrayLike | None = None,
    implementation: Implementation | None = None,
) -> Array:
    """Tests whether all elements of each slice are nonzero. The arguments are as in `sum`.

    Example:
        >>> jaxops.all(jnp.array([[1, 0], [2, 3]]), axis=1).tolist()
        [False, True]
    """
    return _read_and_run("all", x, axis, keepdims, where, implementation)


@accepts_foreign
def count_nonzero(
    x: ArrayLike,
    /,
    *,
    axis: Axis = None,
    keepdims: bool = False,
    where: ArrayLike | None = None,
    implementation: Implementation | None = None,
) -> Array:
    """Counts the nonzero elements of each slice. The arguments are as in `sum`.

    Example:
        >>> jaxops.count_nonzero(jnp.array([[1, 0], [2, 3]]), axis=1).tolist()
        [1, 2]
    """
    return _read_and_run("count_nonzero", x, axis, keepdims, where, implementation)


def _read_and_run(
    kind: str, x: Any, axis: Axis, keepdims: Any, where: Any, implementation: Implementation | None
) -> Array:
    x, where, axes = read_slices(kind, x, axis, where)
    keepdims = static_flag(keepdims, "keepdims")
    return _run(x, where, kind=kind, axes=axes, keepdims=keepdims, implementation=implementation)


@compiled_inline
def _run(
    x: Array,
    where: Array | None,
    *,
    kind: str,
    axes: tuple[int, ...],
    keepdims: bool,
    implementation: Implementation | None,
) -> Array:
    operands = {"x": lax.stop_gradient(x), "where": at_rank(where, x.ndim)}
    options = {"kind": kind, "axes": axes, "insisted": implementation == "llvm"}
    (y,) = dispatch.run(_OP, kind, operands, implementation, **options)
    return jnp.expand_dims(y, axes) if keepdims else y
