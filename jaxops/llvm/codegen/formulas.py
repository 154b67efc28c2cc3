"""Applies an elementwise JAX function to vectors, so that a formula has one definition."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxops.llvm.codegen.elementary import exp, polynomial
from jaxops.llvm.codegen.primitives import RULES
from jaxops.llvm.codegen.values import Value, clip, constant, splat

# A rational fit of tanh(x) / x in x**2, for |x| <= 9.
_TANH_ABOVE = (1.3419826e-08, 2.0661266e-05, 0.0034989961, 0.1338398, 1.0)
_TANH_BELOW = (7.804731e-07, 0.00032910387, 0.025890207, 0.467173, 1.0)


def tanh(x: Value) -> Value:
    """Is within 5e-7, also near 0, and has half the latency of `elementary.tanh`."""
    x = clip(x, -10.0, 10.0)  # The fit is above 1 there.
    square = x * x
    return clip(x * polynomial(square, _TANH_ABOVE) / polynomial(square, _TANH_BELOW), -1.0, 1.0)


# The steps of a recurrence wait for one another, so latency counts.
_RULES = RULES | {"tanh": lambda x, **_: tanh(x), "logistic": lambda x, **_: 1 / (1 + exp(-x))}


def apply(function: Callable[..., Any], *arguments: Any) -> Any:
    """Takes and returns pytrees of vectors of one length. The function sees scalars."""
    leaves = jax.tree.leaves(arguments)
    scalars = jax.tree.map(lambda x: jax.ShapeDtypeStruct((), x.dtype), arguments)
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):  # Not the caller's.
        closed, shapes = jax.make_jaxpr(function, return_shape=True)(*scalars)
    results = (splat(y, leaves[0].length) for y in _evaluate(closed, leaves))
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _evaluate(closed: Any, inputs: Sequence[Value]) -> list[Value]:
    jaxpr = getattr(closed, "jaxpr", closed)
    values = dict(zip(jaxpr.invars, inputs, strict=True))

    def read(x: Any) -> Value:
        return constant(x.val, x.aval.dtype) if hasattr(x, "val") else values[x]  # A literal.

    for eqn in jaxpr.eqns:
        operands = [read(x) for x in eqn.invars]
        if (body := eqn.params.get("call_jaxpr", eqn.params.get("jaxpr"))) is not None:
            values.update(zip(eqn.outvars, _evaluate(body, operands), strict=True))
        else:
            values[eqn.outvars[0]] = _RULES[eqn.primitive.name](*operands, **eqn.params)
    return [read(x) for x in jaxpr.outvars]
