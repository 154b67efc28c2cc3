"""Sums, products, extremes and norms over adjacent axes, with indices in the same pass."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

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
from pallas_kernels.skeleton.space import (
    FLOATS,
    Shape,
    too_small,
    unsupported_shape,
    unsupported_type,
)

_OPERATORS = {"add": SUM, "multiply": PRODUCT, "max": MAX, "min": MIN}


class Call(NamedTuple):
    """A call as jaxops names it.

    Of `reduction` the kernel reads `name`, `operator.name`, `lift`, `identity`, `order`, `picks`,
    `centered` and `averaged`, as `jaxops.numerics.reductions` defines them.
    """

    x: Array
    reduction: Any
    axes: Shape
    propagate_nan: bool
    dtype: Any
    capability: Capability
    interpret: bool
    partitioned: bool = False
    where: Array | None = None
    index_dtype: Any = None

    @property
    def families(self) -> tuple[str, ...]:
        return ("reduction",)

    @property
    def operator(self) -> Operator:
        return _OPERATORS[self.reduction.operator.name]


def unsupported_reason(call: Call) -> str | None:
    """Returns why the kernel cannot take this reduction, or None."""
    x, reduction = call.x, call.reduction
    if reduction.centered or reduction.order not in (None, 1, 2, math.inf):
        return f"there is no kernel for {reduction.name!r}"
    if call.operator is PRODUCT and jax.__version_info__ < (0, 12):
        return "Mosaic GPU multiplies across threads only from jax 0.12 on"
    takes_integers = reduction.order is None and not reduction.averaged
    return (
        unsupported_type("x", x.dtype, (*FLOATS, "int32") if takes_integers else FLOATS)
        or unsupported_type(
            "the result", call.dtype, ("int32",) if x.dtype == jnp.int32 else FLOATS
        )
        or unsupported_shape(x, call.axes, call.where)
    )


def slower_reason(call: Call) -> str | None:
    """Returns why XLA should be the better choice, or None."""
    spec = jax.typeof(call.x).sharding.spec
    split = call.partitioned or any(spec[a] is not None for a in call.axes)
    if split and call.index_dtype is None:
        return "a reduced axis may be sharded, and a kernel would gather it"
    if call.index_dtype is None and call.reduction.order != 2:
        return "XLA reads the input once too, and fuses the code that computes it"
    return too_small(call.x)


def forward(call: Call) -> tuple[Array, ...]:
    """Returns (values,) or (values, indices), without the reduced axes."""
    x, where, reduction, axes, dtype = call.x, call.where, call.reduction, call.axes, call.dtype
    wide = np.int32 if x.dtype == jnp.int32 else np.float32
    if reduction.picks:
        stage = _extreme(call, wide)
    elif reduction.averaged:
        stage = _mean(None if where is not None else math.prod(x.shape[a] for a in axes), dtype)
    elif reduction.order == 2:  # Its terms would leave the range, so norms are combined instead.
        stage = Stage(combiners.NORM, lambda v: (where_masked(v, v["x"], 0),), _values_in(dtype))
    else:
        stage = Stage(
            combiners.partwise([call.operator], wide),
            lambda v: (where_masked(v, reduction.lift(v["x"]), reduction.identity(wide)),),
            _values_in(dtype),
        )
    names = ("values",) if call.index_dtype is None else ("values", "indices")
    program = Program(reduction.name + "_with_index" * (len(names) > 1), [stage], names)
    outputs = run(program, {"x": x, "where": where}, axes, call.capability, call.interpret)
    types = zip(names, (dtype, call.index_dtype), strict=False)
    results = tuple(outputs[name].squeeze(axes).astype(to) for name, to in types)
    return _checked_product(call, results[0]) if call.operator is PRODUCT else results


def _checked_product(call: Call, product: Array) -> tuple[Array]:
    """Takes XLA's product where a thread's strided share may have left the range."""
    if product.dtype == jnp.int32:
        return (product,)
    valid = jnp.isfinite(product) & (product != 0)

    def by_formula() -> Array:
        terms = call.reduction.lift(call.x.astype(jnp.float32))
        return jnp.where(valid, product, terms.prod(call.axes, where=call.where).astype(call.dtype))

    return (lax.cond(valid.all(), lambda: product, by_formula),)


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


def _extreme(call: Call, wide: Any) -> Stage:
    operator, term, dtype = call.operator, call.reduction.lift, call.dtype
    identity, with_index = call.reduction.identity(wide), call.index_dtype is not None

    def lift(v: Values) -> State:
        def or_else(part: Array, absent: Any) -> Array:
            if not call.propagate_nan and wide is np.float32:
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
