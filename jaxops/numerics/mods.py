"""A user's score or mask function as a jaxpr, and the ways to evaluate it."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops.core.arguments import accumulation_dtype
from jaxops.numerics.programs import Program, apply, frozen, read, variables

__all__ = ["Mod", "Program", "apply", "hoisted", "read", "trace", "variables"]

# These only pick numbers out of their first operand, whatever its dtype.
_PICKING = frozenset({"dynamic_slice", "gather", "slice", "squeeze", "reshape"})


@dataclasses.dataclass(frozen=True)
class Mod:
    """A function of the arrays that it closed over, and then of its scalar arguments.

    Attributes:
        jaxpr: has those arrays as its constants, and one result.
        key: is equal for two functions that compute the same, so that they share a compilation.
    """

    jaxpr: Program = dataclasses.field(compare=False, repr=False)
    key: Hashable = dataclasses.field(default_factory=object, repr=False)

    @functools.cached_property
    def steps(self) -> list[Any]:
        """The equations that the result needs."""
        needed, steps = set(variables(self.jaxpr.outvars)), []
        for eqn in reversed(self.jaxpr.eqns):
            if needed.intersection(eqn.outvars):
                needed.update(variables(eqn.invars))
                steps.append(eqn)
        return steps[::-1]

    @functools.cached_property
    def reads(self) -> tuple[bool, ...]:
        """Tells which of the scalar arguments the result depends on."""
        used = {x for eqn in self.steps for x in variables(eqn.invars)}
        used.update(variables(self.jaxpr.outvars))
        return tuple(x in used for x in self.jaxpr.invars)

    def dependents(self, sources: Sequence[Any]) -> set[Any]:
        """Returns the variables `sources`, and all that depend on one."""
        found = set(sources)
        for eqn in self.steps:
            if found.intersection(variables(eqn.invars)):
                found.update(eqn.outvars)
        return found

    def values(self, arrays: Sequence[Any], *scalars: Any) -> dict[Any, Any]:
        """Returns the value of each variable."""
        values = dict(
            zip([*self.jaxpr.constvars, *self.jaxpr.invars], [*arrays, *scalars], strict=True)
        )
        for eqn in self.steps:
            values.update(zip(eqn.outvars, apply(eqn, read(values, eqn.invars)), strict=True))
        return values

    def __call__(self, arrays: Sequence[Any], *scalars: Any) -> Array:
        return jnp.asarray(read(self.values(arrays, *scalars), self.jaxpr.outvars)[0])

    def gated(self, arrays: Sequence[Array], counts: Array, *scalars: Array) -> Array:
        """Evaluates the function. Gradients are zero where `counts` is false, and never NaN there.

        A value is gated right after it is read from its array, before `vmap` would sum its
        cotangents. Up to that point it is at least float32, so that the sum is too.
        """

        def gate(x: Any, like: Any) -> Array:
            return jnp.where(counts, x, lax.stop_gradient(x)).astype(like.aval.dtype)

        inputs = [*self.jaxpr.constvars, *self.jaxpr.invars]
        values = dict(zip(inputs, [*arrays, *scalars], strict=True))
        bare = {x for x in inputs if jnp.issubdtype(x.aval.dtype, jnp.floating)}
        values |= {x: values[x].astype(accumulation_dtype(values[x].dtype)) for x in bare}

        def operands(atoms: Sequence[Any]) -> list[Any]:
            pairs = zip(read(values, atoms), atoms, strict=True)
            return [gate(y, x) if bare.intersection(variables([x])) else y for y, x in pairs]

        for eqn in self.steps:
            if eqn.primitive.name in _PICKING and bare.intersection(variables(eqn.invars)):
                results = apply(eqn, read(values, eqn.invars))
                bare.update(eqn.outvars)
            else:
                results = apply(eqn, operands(eqn.invars))
            values.update(zip(eqn.outvars, results, strict=True))
        return jnp.asarray(operands(self.jaxpr.outvars)[0])


def trace(function: Callable[..., Any], *dtypes: Any) -> tuple[Mod, tuple[Any, ...], Any]:
    """Returns a function of scalars as a `Mod`, the arrays that it closes over, and its result."""
    scalars = [jax.ShapeDtypeStruct((), dtype) for dtype in dtypes]
    # The lambda keeps JAX from reusing an old trace. Without `jit`, no call hides an array.
    with jax.disable_jit():
        closed, result = jax.make_jaxpr(lambda *xs: function(*xs), return_shape=True)(*scalars)
    return Mod(*frozen(closed.jaxpr)), tuple(closed.consts), result


def hoisted(mod: Mod, arrays: Sequence[Any]) -> tuple[Mod, tuple[Any, ...]]:
    """Precomputes what needs no scalar argument. Returns the rest, and the arrays that it reads."""
    values = dict(zip(mod.jaxpr.constvars, arrays, strict=True))
    varying = mod.dependents(mod.jaxpr.invars)
    for eqn in mod.steps:
        if varying.isdisjoint(eqn.outvars):
            operands = read(values, eqn.invars)
            known = operands and all(isinstance(x, np.ndarray) for x in operands)
            if known and not eqn.outvars[0].aval.shape:
                # It stays a literal. The default device may be one that can only be compiled for.
                with (
                    jax.ensure_compile_time_eval(),
                    jax.default_device(None),
                    jax.transfer_guard("allow"),  # No data of the user's moves.
                ):
                    results = [*map(_known, apply(eqn, operands))]
            else:
                results = apply(eqn, operands)
            values.update(zip(eqn.outvars, results, strict=True))

    def rest(*scalars: Array) -> Any:
        own = values | dict(zip(mod.jaxpr.invars, scalars, strict=True))
        for eqn in mod.steps:
            if not varying.isdisjoint(eqn.outvars):
                own.update(zip(eqn.outvars, apply(eqn, read(own, eqn.invars)), strict=True))
        return read(own, mod.jaxpr.outvars)[0]

    closed = jax.make_jaxpr(rest)(
        *(jax.ShapeDtypeStruct((), x.aval.dtype) for x in mod.jaxpr.invars)
    )
    return Mod(Program.of(closed.jaxpr)), tuple(closed.consts)


def _known(x: Any) -> Any:
    is_key = jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
    return x if is_key or isinstance(x, jax.core.Tracer) else np.asarray(x)
