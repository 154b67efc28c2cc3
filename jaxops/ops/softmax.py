"""Softmax, log-softmax and log-sum-exp."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxops.core import dispatch
from jaxops.core.arguments import static_flag
from jaxops.core.backends import Implementation, Passes
from jaxops.core.foreign import accepts_foreign
from jaxops.core.op import Layout, Op
from jaxops.core.tracing import compiled_inline
from jaxops.numerics.moments import lowered_to_float
from jaxops.ops.reductions.arguments import Axis, at_rank, axis_labels, read_slices
from jaxops.reference import softmax as reference
from jaxops.xla import softmax as xla


def _layout(x: Array, kind: str, axes: tuple[int, ...]) -> Layout:
    labels, kept = axis_labels(x.ndim, axes)
    return {"x": labels, "where": labels}, (kept if kind == "logsumexp" else labels,)


def _pallas() -> Passes[Any]:
    from pallas_kernels import softmax as kernels

    return Passes(
        kernels.Call,
        kernels.forward,
        kernels.backward,
        kernels.unsupported_reason,
        kernels.slower_reason,
    )


def _llvm() -> Passes[Any]:
    from jaxops.llvm import softmax

    return softmax.PASSES


_OP = Op(
    reference.softmax,
    _layout,
    {"pallas": _pallas, "llvm": _llvm, "xla": xla.PASSES},
    hints=frozenset({"insisted"}),
)


@accepts_foreign
def softmax(
    x: ArrayLike,
    *,
    axis: Axis = -1,
    where: ArrayLike | None = None,
    implementation: Implementation | None = None,
) -> Array:
    """Returns `exp(x) / sum(exp(x))` over each slice, computed in at least float32.

    Args:
        x: real numbers. Integers and booleans become the default floating-point dtype.
        axis: the axis or axes to normalize over. None means all axes.
        where: booleans that broadcast to `x`. A masked element outputs 0, and affects neither the
            other results nor a gradient, even if it is NaN.
        implementation: the back end to use; by default the fastest that supports the call.

    Returns:
        An array with the shape and dtype of `x`. A slice that is entirely -inf or masked has zero
        output and zero gradient. A slice with NaN or +inf gives NaN.

    Example:
        >>> jaxops.softmax(jnp.array([[3.0, 3.0], [-jnp.inf, -jnp.inf]])).tolist()
        [[0.5, 0.5], [0.0, 0.0]]
    """
    x, where, axes = read_slices("softmax", x, axis, where, real=True)
    return _run(x, where, kind="softmax", axes=axes, implementation=implementation)


@accepts_foreign
def log_softmax(
    x: ArrayLike,
    *,
    axis: Axis = -1,
    where: ArrayLike | None = None,
    implementation: Implementation | None = None,
) -> Array:
    """Returns `x - logsumexp(x)` over each slice. The arguments are as in `softmax`.

    A masked element outputs -inf and has zero gradient.

    Example:
        >>> jaxops.log_softmax(jnp.array([5.0, 9.0]), where=jnp.array([True, False])).tolist()
        [0.0, -inf]
    """
    x, where, axes = read_slices("log_softmax", x, axis, where, real=True)
    return _run(x, where, kind="log_softmax", axes=axes, implementation=implementation)


@accepts_foreign
def logsumexp(
    x: ArrayLike,
    *,
    axis: Axis = None,
    keepdims: bool = False,
    where: ArrayLike | None = None,
    implementation: Implementation | None = None,
) -> Array:
    """Returns `log(sum(exp(x)))` for each slice of real numbers, without overflow.

    The result is at least float32. For a slice that is empty, fully masked or all -inf, the result
    is -inf and the gradient is 0. The arguments are as in `sum`.

    Example:
        >>> float(jaxops.logsumexp(jnp.array([1000.0, -jnp.inf])))
        1000.0
    """
    x, where, axes = read_slices("logsumexp", x, axis, where, real=True)
    return _run(
        x,
        where,
        kind="logsumexp",
        axes=axes,
        keepdims=static_flag(keepdims, "keepdims"),
        implementation=implementation,
    )


@compiled_inline
def _run(
    x: Array,
    where: Array | None,
    *,
    kind: str,
    axes: tuple[int, ...],
    implementation: Implementation | None,
    keepdims: bool = False,
) -> Array:
    where = at_rank(where, x.ndim)
    x, peak = lowered_to_float(x, where, axes)
    options = {"kind": kind, "axes": axes, "insisted": implementation == "llvm"}
    (y,) = dispatch.run(_OP, kind, {"x": x, "where": where}, implementation, **options)
    if kind == "logsumexp" and peak is not None:
        y += peak.squeeze(axes)
    return jnp.expand_dims(y, axes) if keepdims else y
