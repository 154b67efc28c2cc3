"""Softmax, log-softmax and log-sum-exp over adjacent axes, forward and backward."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from pallas_kernels.gpus import Capability
from pallas_kernels.skeleton.combiners import EXPONENTIALS, exp, finite, partwise
from pallas_kernels.skeleton.program import SUM, Program, Stage, State, Values, where_masked
from pallas_kernels.skeleton.schedule import run
from pallas_kernels.skeleton.space import Shape, too_small, unsupported_shape, unsupported_type


class Call(NamedTuple):
    """A call as jaxops names it."""

    x: Array
    kind: str
    axes: Shape
    capability: Capability
    interpret: bool
    where: Array | None = None

    @property
    def families(self) -> tuple[str, ...]:
        return ("softmax",)


def unsupported_reason(call: Call) -> str | None:
    """Returns why the kernels cannot take this call, or None."""
    return unsupported_type("x", call.x.dtype) or unsupported_shape(call.x, call.axes, call.where)


def slower_reason(call: Call) -> str | None:
    """Returns why XLA should be the better choice, or None."""
    if call.kind == "log_softmax":
        return "XLA fuses it with a loss that picks a few entries, where a kernel would write all"
    return too_small(call.x)


def forward(call: Call) -> tuple[Array]:
    """Returns the result of `kind`. A log-sum-exp drops the axes, and is float32."""
    x, kind, axes, capability, interpret, where = call

    def per_element(v: Values) -> Values:
        if kind == "softmax":
            y = _probability(v)
        else:
            y = where_masked(v, (v["x"] - v["shift"]) - v["log_total"], -jnp.inf)
        return {"y": y.astype(x.dtype)}

    operands = {"x": x, "where": where}
    if kind == "logsumexp":
        program = Program(kind, [_LOG_SUM], per_slice=["y"])
        return (run(program, operands, axes, capability, interpret)["y"].squeeze(axes),)
    program = Program(kind, [_NORMALIZER], per_element=per_element)
    return (run(program, operands, axes, capability, interpret)["y"],)


def backward(call: Call, outputs: Sequence[Array], cotangents: Sequence[Any]) -> dict[str, Array]:
    """Returns the gradient of x. A cotangent has no effect where `where` is false."""
    x, kind, axes, capability, interpret, where = call
    (y,), (dy,) = outputs, cotangents
    # Probabilities come from x again, unless the forward pass left them in full precision.
    saved = kind == "softmax" and y.dtype == jnp.float32
    probability = (lambda v: v["y"]) if saved else _probability

    def weighted(v: Values) -> State:
        return (where_masked(v, v["dy"] * probability(v) if kind == "softmax" else v["dy"], 0),)

    def per_element(v: Values) -> Values:
        if kind == "softmax":
            dx = probability(v) * (v["dy"] - v["dy_total"])
        elif kind == "log_softmax":
            dx = jnp.where(v["peak"] == -jnp.inf, 0, v["dy"] - probability(v) * v["dy_total"])
        else:
            dx = jnp.where(v["x"] == -jnp.inf, 0, probability(v) * v["dy"])
        return {"dx": where_masked(v, dx, 0).astype(x.dtype)}

    stages, arrays = ([], {"y": y}) if saved else ([_NORMALIZER], {"x": x})
    if kind == "logsumexp":
        dy = jnp.expand_dims(dy, axes)
    else:
        stages.append(Stage(partwise([SUM]), weighted, lambda state: {"dy_total": state[0]}))
    program = Program(f"{kind}_backward", stages, per_element=per_element)
    operands = {**arrays, "dy": dy, "where": where}
    return {"x": run(program, operands, axes, capability, interpret)["dx"]}


def _logit(v: Values) -> Array:
    return where_masked(v, v["x"], -jnp.inf)


def _probability(v: Values) -> Array:
    # Written as in the combiner, so that a slice held in registers is exponentiated once.
    return where_masked(v, exp(_logit(v) - v["shift"]) * v["reciprocal"], 0)


def _normalizer(state: State) -> Values:
    peak, total = state
    # Over nothing every exponential is 0, and stays 0. Beside +inf no share is defined.
    total = jnp.where(peak == -jnp.inf, 1, jnp.where(peak == jnp.inf, jnp.nan, total))
    return {
        "peak": peak,
        "shift": finite(peak),
        "reciprocal": 1 / total,
        "log_total": jnp.log(total),
    }


_NORMALIZER = Stage(EXPONENTIALS, lambda v: (_logit(v), 1.0), _normalizer)
_LOG_SUM = _NORMALIZER._replace(finish=lambda state: {"y": state[0] + jnp.log(state[1])})
