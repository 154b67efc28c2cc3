"""Layer norm and RMS norm over adjacent axes, forward and backward."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_kernels.gpus import Capability
from pallas_kernels.skeleton.combiners import MOMENTS, ROOT_MEAN_SQUARE, partwise, power_of_two
from pallas_kernels.skeleton.program import SUM, Program, Stage, State, Values
from pallas_kernels.skeleton.schedule import run
from pallas_kernels.skeleton.space import Shape, too_small, unsupported_shape, unsupported_type

# Large slices are first scaled by this, so that neither x - mean overflows nor the reciprocal of
# the deviation underflows.
_HEADROOM = 2.0**-4
_GRADIENTS = {"x": "dx", "scale": "d_scale", "bias": "d_bias"}


class Call(NamedTuple):
    """A call as jaxops names it. The operands are all of one rank."""

    x: Array
    axes: Shape
    epsilon: float
    centered: bool
    capability: Capability
    interpret: bool
    wanted: frozenset[str] = frozenset()
    scale: Array | None = None
    bias: Array | None = None

    @property
    def families(self) -> tuple[str, ...]:
        return ("normalization",)


def unsupported_reason(call: Call) -> str | None:
    """Returns why the kernels cannot take this call, or None."""
    for name in _GRADIENTS:
        if (operand := getattr(call, name)) is None:
            continue
        if reason := unsupported_type(name, operand.dtype):
            return reason
        if name != "x" and any(n != 1 for a, n in enumerate(operand.shape) if a not in call.axes):
            return f"the kernels take one {name} for all slices"
    return unsupported_shape(call.x, call.axes)


def slower_reason(call: Call) -> str | None:
    """Returns why XLA should be the better choice, or None."""
    return too_small(call.x)


def forward(call: Call) -> tuple[Array, ...]:
    """Returns (y, mean, variance) if `centered`, else (y,)."""
    x, axes, epsilon, centered, capability, interpret, _, scale, bias = call

    def per_element(v: Values) -> Values:
        y = _scaled(v, _normalized(v, centered))
        return {"y": (y if bias is None else y + v["bias"]).astype(x.dtype)}

    statistics = ("mean", "variance") if centered else ()
    program = Program(_name(centered), [_statistics(epsilon, centered)], statistics, per_element)
    operands = {"x": x, "scale": _aligned(scale, x, axes), "bias": _aligned(bias, x, axes)}
    outputs = run(program, operands, axes, capability, interpret)
    return outputs["y"], *(outputs[name].squeeze(axes) for name in statistics)


def backward(call: Call, _: Sequence[Array], cotangents: Sequence[Any]) -> dict[str, Array]:
    """Returns the gradients of x, scale and bias.

    The statistics are taken from x again. That costs no memory traffic, and the variance of the
    forward pass may have overflowed.
    """
    x, axes, epsilon, centered, capability, interpret, wanted, scale, _bias = call
    dy, d_mean, d_variance = cotangents if centered else (*cotangents, None, None)
    share = 1 / math.prod(x.shape[a] for a in axes)
    names = [name for operand, name in _GRADIENTS.items() if operand in wanted]

    def moments_of_dy(v: Values) -> State:
        dz = _scaled(v, v["dy"])
        return (dz * _normalized(v, centered), dz)[: 1 + centered]

    def averages(state: State) -> Values:
        return {name: s * share for name, s in zip(("slope", "offset"), state, strict=False)}

    def gradient(name: str, v: Values) -> Array:
        if name == "d_bias":
            return v["dy"]
        z = _normalized(v, centered)
        if name == "d_scale":
            return v["dy"] * z
        dx = _scaled(v, v["dy"]) - z * v["slope"]
        dx = (dx - v["offset"] if centered else dx) * v["headroom"] * v["gain"]
        if d_mean is not None:
            dx += v["d_mean"] * share
        if d_variance is not None:
            dx += _deviation(v, centered) * (v["d_variance"] * (2 * share) / v["headroom"])
        return dx.astype(x.dtype)

    stages = [
        _statistics(epsilon, centered, backward=True),
        Stage(partwise([SUM] * (1 + centered)), moments_of_dy, averages),
    ]
    parameter_shape = tuple(size if a in axes else 1 for a, size in enumerate(x.shape))
    program = Program(
        f"{_name(centered)}_backward",
        stages[: 2 if "x" in wanted else int("scale" in wanted)],
        per_element=lambda v: {name: gradient(name, v) for name in names},
        summed_to={name: parameter_shape for name in names if name != "dx"},
    )
    arrays = {
        "x": x,
        "dy": jnp.zeros((1,) * x.ndim, x.dtype) if dy is None else dy,
        "scale": _aligned(scale, x, axes),
        "d_mean": None if d_mean is None else jnp.expand_dims(d_mean, axes),
        "d_variance": None if d_variance is None else jnp.expand_dims(d_variance, axes),
    }
    gradients = run(program, arrays, axes, capability, interpret)
    return {name: _sum_like(gradients[_GRADIENTS[name]], getattr(call, name)) for name in wanted}


def _sum_like(gradient: Array, operand: Array) -> Array:
    shared = [a for a, n in enumerate(operand.shape) if n != gradient.shape[a]]
    return gradient.sum(shared, keepdims=True).astype(operand.dtype)


def _name(centered: bool) -> str:
    return "layer_norm" if centered else "rms_norm"


def _aligned(parameter: Array | None, x: Array, axes: Shape) -> Array | None:
    shape = [n if a in axes else 1 for a, n in enumerate(x.shape)]
    return None if parameter is None else jnp.broadcast_to(parameter, shape)


def _statistics(epsilon: float, centered: bool, backward: bool = False) -> Stage:
    floor = np.float32(min(math.sqrt(epsilon), float(np.finfo(np.float32).max) / 2))

    def finish(state: State) -> Values:
        deviation = state[-1]
        # sqrt(variance + epsilon), though either square may be out of range.
        unit, inverse = power_of_two(jnp.maximum(deviation, floor))
        divisor = jnp.sqrt(jnp.square(deviation * inverse) + jnp.square(floor * inverse)) * unit
        headroom = jnp.where(divisor > 1, _HEADROOM, 1.0)
        results = {"headroom": headroom, "gain": 1 / (divisor * headroom)}
        if backward and not floor:  # A slice that is then 0 / 0 has no gradient.
            results["gain"] = jnp.where(divisor == 0, 0, results["gain"])
        if not centered:
            return results
        _, mean, correction, _ = state
        return results | {
            "center": mean * headroom,
            "correction": correction * headroom,
            # Beside an infinite mean the correction is NaN.
            "mean": jnp.where(jnp.isnan(correction), mean, mean + correction),
            "variance": jnp.square(deviation),
        }

    if centered:
        return Stage(MOMENTS, lambda v: (1.0, v["x"], 0.0, 0.0), finish)
    return Stage(ROOT_MEAN_SQUARE, lambda v: (1.0, v["x"]), finish)


def _deviation(v: Values, centered: bool) -> Array:
    """Returns (x - mean) * headroom."""
    x = v["x"] * v["headroom"]
    return (x - v["center"]) - v["correction"] if centered else x


def _normalized(v: Values, centered: bool) -> Array:
    return _deviation(v, centered) * v["gain"]


def _scaled(v: Values, z: Array) -> Array:
    return z * v["scale"] if "scale" in v else z
