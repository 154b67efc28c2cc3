"""Layer norm and RMS norm."""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, overload

import jax
from jax import Array
from jax.typing import ArrayLike

from jaxops.core import dispatch
from jaxops.core.arguments import (
    as_real,
    broadcasts_to,
    check_broadcasts_to,
    static_flag,
    static_float,
)
from jaxops.core.backends import Implementation, Passes
from jaxops.core.foreign import accepts_foreign
from jaxops.core.op import Layout, Op
from jaxops.core.tracing import compiled
from jaxops.numerics.moments import lowered_to_float
from jaxops.ops.reductions.arguments import (
    Axis,
    Slices,
    at_rank,
    axis_labels,
    inexact_dtype,
    read_slices,
)
from jaxops.reference import normalization as reference
from jaxops.xla import normalization as xla


class LayerNormResult(NamedTuple):
    """A layer norm's output, and the statistics of each slice of its input."""

    y: Array
    mean: Array
    variance: Array


def _layout(x: Array, axes: tuple[int, ...], centered: bool) -> Layout:
    labels, kept = axis_labels(x.ndim, axes)
    operands = dict.fromkeys(("x", "scale", "bias", "where"), labels)
    return operands, (labels, kept, kept)[: 3 if centered else 1]


def _pallas() -> Passes[Any]:
    from pallas_kernels import normalization as kernels

    return Passes(
        kernels.Call,
        kernels.forward,
        kernels.backward,
        kernels.unsupported_reason,
        kernels.slower_reason,
    )


def _llvm() -> Passes[Any]:
    from jaxops.llvm import normalization

    return normalization.PASSES


_OP = Op(reference.normalize, _layout, {"pallas": _pallas, "llvm": _llvm, "xla": xla.PASSES})


@overload
def layer_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    axis: Axis = -1,
    epsilon: float = 1e-5,
    return_stats: Literal[False] = False,
    implementation: Implementation | None = None,
    where: ArrayLike | None = None,
) -> Array: ...


@overload
def layer_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    axis: Axis = -1,
    epsilon: float = 1e-5,
    return_stats: Literal[True],
    implementation: Implementation | None = None,
    where: ArrayLike | None = None,
) -> LayerNormResult: ...


@accepts_foreign
def layer_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    axis: Axis = -1,
    epsilon: float = 1e-5,
    return_stats: bool = False,
    implementation: Implementation | None = None,
    where: ArrayLike | None = None,
) -> Array | LayerNormResult:
    """Returns `(x - mean) / sqrt(variance + epsilon) * scale + bias` over each slice.

    It is computed in at least float32. A large common offset costs no accuracy, and nothing
    overflows or underflows where the input and the result are normal numbers.

    Args:
        x: real numbers. Integers and booleans become the default floating-point dtype.
        scale: broadcasts to the shape of the normalized axes, in ascending order, or else to the
            shape of `x`, which allows a separate scale for each head, channel or example. None
            means 1.
        bias: broadcasts like `scale`. None means 0.
        axis: the axis or axes to normalize over. None means all axes.
        epsilon: a static number, at least 0.
        return_stats: whether to return the statistics too.
        implementation: the back end to use; by default the fastest that supports the call.
        where: booleans that broadcast to `x`. A masked element outputs 0, and affects neither the
            statistics nor a gradient, even if it is NaN. A fully masked slice has statistics of 0.

    Returns:
        `y`, of the shape and dtype of `x`, or `(y, mean, variance)`. The statistics lack the
        normalized axes, are at least float32 and are differentiable. The variance divides by the
        number of elements and excludes `epsilon`.

    Example:
        >>> y = jaxops.layer_norm(10000 + jnp.arange(4.0))
        >>> tuple(round(value, 3) for value in y.tolist())
        (-1.342, -0.447, 0.447, 1.342)
    """
    return_stats = static_flag(return_stats, "return_stats")
    outputs = _check_and_normalize(
        "layer_norm", x, scale, bias, where, axis, epsilon, return_stats, implementation
    )
    return LayerNormResult(*outputs) if return_stats else outputs[0]


@accepts_foreign
def rms_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    *,
    axis: Axis = -1,
    epsilon: float = 1e-6,
    implementation: Implementation | None = None,
    where: ArrayLike | None = None,
) -> Array:
    """Returns `x / sqrt(mean(x ** 2) + epsilon) * scale` over each slice.

    The arguments, dtypes and numerical range are as in `layer_norm`.

    Example:
        >>> jaxops.rms_norm(jnp.array([1760, -1760], jnp.float16)).tolist()
        [1.0, -1.0]
    """
    return _check_and_normalize(
        "rms_norm", x, scale, None, where, axis, epsilon, False, implementation
    )[0]


def _check_and_normalize(
    name: str,
    x: ArrayLike,
    scale: ArrayLike | None,
    bias: ArrayLike | None,
    where: ArrayLike | None,
    axis: Axis,
    epsilon: float,
    return_stats: bool,
    implementation: Implementation | None,
) -> Sequence[Array]:
    slices = read_slices(name, x, axis, where, real=True)
    epsilon = static_float(epsilon, "epsilon")
    if not 0 <= epsilon < math.inf:
        raise ValueError(f"epsilon must be finite and at least 0, got {epsilon}; try 1e-5")
    return _normalize(
        slices.x,
        _read_parameter(scale, "scale", slices),
        _read_parameter(bias, "bias", slices),
        slices.where,
        name=name,
        axes=slices.axes,
        epsilon=epsilon,
        return_stats=return_stats,
        implementation=implementation,
    )


def _read_parameter(parameter: ArrayLike | None, name: str, slices: Slices) -> Array | None:
    """Returns a scale or bias at the rank of `x`."""
    if parameter is None:
        return None
    parameter, (x, _, axes) = as_real(parameter, name), slices
    if broadcasts_to(parameter.shape, slices.shape):
        sizes = dict(zip(reversed(axes), reversed(parameter.shape), strict=False))
        return parameter.reshape([sizes.get(a, 1) for a in range(x.ndim)])
    form = f"the shape of the normalized axes = {slices.shape}, or to x.shape"
    check_broadcasts_to(parameter.shape, x.shape, name, form)
    return at_rank(parameter, x.ndim)


@compiled
def _normalize(
    x: Array,
    scale: Array | None,
    bias: Array | None,
    where: Array | None,
    *,
    name: str,
    axes: tuple[int, ...],
    epsilon: float,
    return_stats: bool,
    implementation: Implementation | None,
) -> Sequence[Array]:
    where, centered, peak = at_rank(where, x.ndim), name == "layer_norm", None
    if centered:
        x, peak = lowered_to_float(x, where, axes)
    numbers = {"x": x, "scale": scale, "bias": bias}
    operands = jax.tree.map(lambda a: a.astype(inexact_dtype(a.dtype)), tuple(numbers.values()))
    y, *stats = dispatch.run(
        _OP,
        name,
        dict(zip(numbers, operands, strict=True), where=where),
        implementation,
        axes=axes,
        epsilon=epsilon,
        centered=centered,
    )
    if peak is not None:
        stats[0] += peak.squeeze(axes)
    return [y, *stats] if return_stats else [y]
