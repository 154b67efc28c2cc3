"""The statistics of a cross-entropy, and their gradient, each in one read of the logits."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_kernels.attention.softmax import capping_tanh
from pallas_kernels.gpus import Capability
from pallas_kernels.skeleton.combiners import EXPONENTIALS, exp, finite
from pallas_kernels.skeleton.program import (
    POSITION,
    SUM,
    Combiner,
    Group,
    Program,
    Stage,
    State,
    Values,
)
from pallas_kernels.skeleton.schedule import run
from pallas_kernels.skeleton.space import too_small, unsupported_shape, unsupported_type

_STATISTICS = ("peak", "log_total", "picked", "shortfall")


class Call(NamedTuple):
    """A call as jaxops names it. A label of -1 marks a row that is ignored."""

    logits: Array
    labels: Array
    smoothed: bool
    capability: Capability
    interpret: bool
    soft_cap: float | None = None

    @property
    def families(self) -> tuple[str, ...]:
        return ("cross-entropy",)


def unsupported_reason(call: Call) -> str | None:
    """Returns why the kernels cannot take this call, or None."""
    logits = call.logits
    return unsupported_type("logits", logits.dtype) or unsupported_shape(logits, (logits.ndim - 1,))


def slower_reason(call: Call) -> str | None:
    """Returns why XLA should be the better choice, or None."""
    return too_small(call.logits)


def forward(call: Call) -> tuple[Array, ...]:
    """Returns the statistics that `jaxops.numerics.entropy` defines."""

    def lift(v: Values) -> State:
        z = _capped(v["logits"], call.soft_cap)
        state = (z, 1.0, jnp.where(v[POSITION] == v["labels"], z, 0.0))
        return (*state, 1.0, 0.0) if call.smoothed else state

    def finish(state: State) -> Values:
        peak, total, picked, *gaps = state
        # Beside +inf no share is defined.
        results = (peak, jnp.where(peak == jnp.inf, peak - peak, jnp.log(total)), picked)
        shortfall = [gaps[1] / call.logits.shape[-1]] if gaps else []
        return dict(zip(_STATISTICS, [*results, *shortfall], strict=False))

    identity = (*EXPONENTIALS.identity, *[np.float32(0)] * (3 if call.smoothed else 1))
    stage = Stage(Combiner(identity, lambda group: _collapse(group, call.smoothed)), lift, finish)
    program = Program("cross_entropy", [stage], per_slice=_STATISTICS[: 3 + call.smoothed])
    found = {name: x[..., 0] for name, x in _run(call, program).items()}
    zeros = jnp.zeros_like(found["peak"])
    return tuple(jnp.where(call.labels >= 0, found.get(name, zeros), 0) for name in _STATISTICS)


def _collapse(group: Group, smoothed: bool) -> State:
    """A state is `EXPONENTIALS`', the label's logit, and perhaps a count and its sum of gaps."""

    def gaps(state: State, top: Array) -> Array:
        peak, count, own = state[0], state[3], state[4]
        return own + (top - peak if isinstance(count, float) else _times(count, top - peak))

    peak, total = EXPONENTIALS.collapse(group)
    state = peak, total, group.fold(SUM, lambda state: state[2])
    if not smoothed:
        return state
    return *state, group.fold(SUM, lambda state: state[3]), group.fold(SUM, gaps, finite(peak))


def _times(count: Array, gap: Array) -> Array:
    return jnp.where(count > 0, count * gap, 0.0)


def backward(call: Call, outputs: Sequence[Array], cotangents: Sequence[Any]) -> dict[str, Array]:
    """Returns the gradient of the logits."""
    peak, log_total = outputs[:2]
    _, d_log_total, d_picked, d_shortfall = (
        jnp.zeros_like(peak) if c is None else c for c in cotangents
    )

    def per_element(v: Values) -> Values:
        z = _capped(v["logits"], call.soft_cap)
        gradient = v["share"] * exp(z - v["peak"])
        gradient += jnp.where(v[POSITION] == v["labels"], v["picked"], 0.0)
        if call.smoothed:
            gradient += v["each"]
        if call.soft_cap is not None:
            gradient *= jnp.where(z == -jnp.inf, 1.0, 1 - jnp.square(z * (1 / call.soft_cap)))
        return {"gradient": jnp.where(v["labels"] >= 0, gradient, 0.0).astype(call.logits.dtype)}

    rows = {"peak": peak, "share": d_log_total * jnp.exp(-log_total), "picked": d_picked}
    if call.smoothed:
        rows["each"] = -d_shortfall / call.logits.shape[-1]
    program = Program("cross_entropy_backward", [], per_element=per_element)
    return {"logits": _run(call, program, **rows)["gradient"]}


def _capped(z: Array, cap: float | None) -> Array:
    """A logit of -inf excludes its class, and stays as it is."""
    if cap is None:
        return z
    return jnp.where(z == -jnp.inf, z, cap * capping_tanh(z * (1 / cap), cap))


def _run(call: Call, program: Program, **rows: Array) -> dict[str, Array]:
    operands: dict[str, Array | None] = {"logits": call.logits}
    operands |= {name: x[..., None] for name, x in {"labels": call.labels, **rows}.items()}
    return run(program, operands, (call.logits.ndim - 1,), call.capability, call.interpret)
