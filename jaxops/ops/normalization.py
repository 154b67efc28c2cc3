"""Layer norm and RMS norm."""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, overload

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxops.core import dispatch, sharding
from jaxops.core.arguments import as_array, check_broadcasts_to, static_float
from jaxops.core.foreign import accepts_foreign
from jaxops.core.preference import Implementation
from jaxops.core.tracing import compiled
from jaxops.ops.reductions.arguments import Axis, axis_labels, inexact_dtype, read_slices
from jaxops.reference import normalization as reference
from jaxops.xla import normalization as xla


class LayerNormResult(NamedTuple):
    """A layer norm's output, and the statistics of each slice of its input."""

    y: Array
    mean: Array
    variance: Array


def _signature(
    x: Array, *_: Any, axes: tuple[int, ...], epsilon: float, centered: bool
) -> sharding.Signature:
    labels, kept = axis_labels(x.ndim, axes)
    whole = (None,) * len(axes)
    return sharding.Signature((labels, whole, whole), (labels, kept, kept)[: 3 if centered else 1])


_OP = dispatch.Op(
    reference=reference.normalize,
    xla=dispatch.Kernel(xla.forward, xla.backward),
    signature=_signature,
    pallas="pallas_kernels.normalization",
)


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
) -> Array | LayerNormResult:
    """Returns `(x - mean) / sqrt(variance + epsilon) * scale + bias` over each slice.

    It is computed in at least float32. A large common offset costs no accuracy, and nothing
    overflows or underflows where the input and the result are normal numbers.

    Args:
        x: real numbers. Integers and booleans become the default floating-point type.
        scale: broadcasts to the shape of the normalized axes, in ascending order. None is 1.
        bias: likewise. None is 0.
        axis: the axis or axes that make up a slice. None stands for all.
        epsilon: a static number, at least 0.
        return_stats: whether to return the statistics too.
        implementation: "pallas", "xla" or "reference"; by default the first that can take the call.

    Returns:
        `y`, of the shape and type of `x`, or `(y, mean, variance)`. The statistics lack the
        normalized axes, are at least float32 and are differentiable. The variance divides by the
        number of elements and excludes `epsilon`.

    Example:
        >>> y = jaxops.layer_norm(10000 + jnp.arange(4.0))
        >>> tuple(round(value, 3) for value in y.tolist())
        (-1.342, -0.447, 0.447, 1.342)
    """
    outputs = _check_and_normalize(
        "layer_norm", x, scale, bias, axis, epsilon, return_stats, implementation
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
) -> Array:
    """Returns `x / sqrt(mean(x ** 2) + epsilon) * scale` over each slice.

    Arguments, types and range are those of `layer_norm`.

    Example:
        >>> jaxops.rms_norm(jnp.array([1760, -1760], jnp.float16)).tolist()
        [1.0, -1.0]
    """
    return _check_and_normalize("rms_norm", x, scale, None, axis, epsilon, False, implementation)[0]


def _check_and_normalize(
    name: str,
    x: ArrayLike,
    scale: ArrayLike | None,
    bias: ArrayLike | None,
    axis: Axis,
    epsilon: float,
    return_stats: bool,
    implementation: Implementation | None,
) -> Sequence[Array]:
    slices = read_slices(name, x, axis, None, real=True)
    epsilon = static_float(epsilon, "epsilon")
    if not 0 <= epsilon < math.inf:
        raise ValueError(f"epsilon must be finite and at least 0, got {epsilon}; try 1e-5")
    return _normalize(
        slices.x,
        _read_parameter(scale, "scale", slices.shape),
        _read_parameter(bias, "bias", slices.shape),
        name=name,
        axes=slices.axes,
        epsilon=epsilon,
        return_stats=bool(return_stats),
        implementation=implementation,
    )


def _read_parameter(parameter: ArrayLike | None, name: str, shape: Sequence[int]) -> Array | None:
    if parameter is None:
        return None
    parameter = as_array(parameter, name)
    if jnp.issubdtype(parameter.dtype, jnp.complexfloating):
        raise TypeError(f"{name} must be real, got {parameter.dtype}; pass {name}.real")
    check_broadcasts_to(parameter.shape, shape, name, "the shape of the normalized axes")
    return parameter


@compiled
def _normalize(
    x: Array,
    scale: Array | None,
    bias: Array | None,
    *,
    name: str,
    axes: tuple[int, ...],
    epsilon: float,
    return_stats: bool,
    implementation: Implementation | None,
) -> Sequence[Array]:
    shape = [x.shape[a] for a in axes]
    parameters = [None if p is None else jnp.broadcast_to(p, shape) for p in (scale, bias)]
    operands = tuple(a if a is None else a.astype(inexact_dtype(a.dtype)) for a in (x, *parameters))
    centered = name == "layer_norm"
    outputs = dispatch.run(
        _OP, name, operands, implementation, axes=axes, epsilon=epsilon, centered=centered
    )
    return outputs if return_stats else outputs[:1]
