"""Sums, products, extremes and norms over adjacent axes, with indices in the same pass."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_kernels.gpus import Capability
from pallas_kernels.skeleton import combiners
from pallas_kernels.skeleton.program import (
    MAX,
    MIN,
    POSITION,
    PRODUCT,
    SUM,
    Operator,
    Program,
    Stage,
    State,
    Values,
    where_masked,
)
from pallas_kernels.skeleton.schedule import run
from pallas_kernels.skeleton.space import FLOATS, Shape, shape_refusal, type_refusal


class _Reduction(NamedTuple):
    """Applies `operator` to `term` of each element."""

    operator: Operator
    term: Callable[[Array], Array] = lambda x: x


_ACCUMULATIONS = {
    "sum": _Reduction(SUM),
    "prod": _Reduction(PRODUCT),
    "prod_no_zeros": _Reduction(PRODUCT, lambda x: jnp.where(x == 0, 1, x)),
    "norm1": _Reduction(SUM, jnp.abs),
}
_EXTREMES = {"min": _Reduction(MIN), "max": _Reduction(MAX), "absmax": _Reduction(MAX, jnp.abs)}
_TAKE_INTEGERS = ("sum", "prod", "prod_no_zeros", "min", "max")


def refusal(
    x: Array, where: Array | None, *, combine: str, axes: Shape, dtype: Any, **_: Any
) -> str | None:
    """Returns why the kernel cannot take this reduction, or None."""
    if combine not in (*_ACCUMULATIONS, *_EXTREMES, "mean", "norm2"):
        return f"there is no kernel for {combine!r}"
    if combine.startswith("prod") and jax.__version_info__ < (0, 12):
        return "Mosaic GPU multiplies across threads only from jax 0.12 on"
    inputs = (*FLOATS, "int32") if combine in _TAKE_INTEGERS else FLOATS
    return (
        type_refusal("x", x.dtype, inputs)
        or type_refusal("the result", dtype, ("int32",) if x.dtype == jnp.int32 else FLOATS)
        or shape_refusal(x, axes, where)
    )


def forward(
    x: Array,
    where: Array | None,
    *,
    combine: str,
    axes: Shape,
    with_index: bool,
    propagate_nan: bool,
    dtype: Any,
    index_dtype: Any,
    capability: Capability,
    interpret: bool,
    **_: Any,
) -> tuple[Array, ...]:
    """Returns (values,) or (values, indices), without the reduced axes."""
    wide = np.int32 if x.dtype == jnp.int32 else np.float32
    if combine in _EXTREMES:
        stage = _extreme(combine, with_index, propagate_nan, wide, dtype)
    elif combine == "mean":
        stage = _mean(None if where is not None else math.prod(x.shape[a] for a in axes), dtype)
    elif combine == "norm2":
        stage = Stage(combiners.NORM, lambda v: (where_masked(v, v["x"], 0),), _values_in(dtype))
    else:
        operator, term = _ACCUMULATIONS[combine]
        stage = Stage(
            combiners.partwise([operator], wide),
            lambda v: (where_masked(v, term(v["x"]), operator.identity(wide)),),
            _values_in(dtype),
        )
    names = ("values", "indices") if with_index else ("values",)
    program = Program(f"{combine}_with_index" if with_index else combine, [stage], names)
    outputs = run(program, {"x": x, "where": where}, axes, capability, interpret)
    types = zip(names, (dtype, index_dtype), strict=False)
    return tuple(outputs[name].squeeze(axes).astype(to) for name, to in types)


def _values_in(dtype: Any) -> Callable[[State], Values]:
    return lambda state: {"values": state[0].astype(dtype)}


def _mean(length: int | None, dtype: Any) -> Stage:
    """Divides by `length`, or else counts the elements that take part."""

    def lift(v: Values) -> State:
        return (
            (v["x"],) if length else (where_masked(v, v["x"], 0), jnp.where(v["where"], 1.0, 0.0))
        )

    def finish(state: State) -> Values:
        return {"values": (state[0] / (float(length) if length else state[1])).astype(dtype)}

    return Stage(combiners.partwise([SUM] if length else [SUM, SUM]), lift, finish)


def _extreme(combine: str, with_index: bool, propagate_nan: bool, wide: Any, dtype: Any) -> Stage:
    operator, term = _EXTREMES[combine]
    identity = wide(0) if combine == "absmax" else operator.identity(wide)

    def lift(v: Values) -> State:
        def or_else(part: Array, absent: Any) -> Array:
            if not propagate_nan and wide is np.float32:
                part = jnp.where(jnp.isnan(v["x"]), absent, part)
            return where_masked(v, part, absent)

        value = or_else(term(v["x"]), identity)
        return (value, or_else(v[POSITION], combiners.NOWHERE)) if with_index else (value,)

    def finish(state: State) -> Values:
        value, position = state
        indices = jnp.where(position == combiners.NOWHERE, -1, position)
        return {"values": value.astype(dtype), "indices": indices}

    if with_index:
        return Stage(combiners.first_extreme(operator, wide), lift, finish)
    return Stage(combiners.partwise([operator], wide), lift, _values_in(dtype))
