"""A user's function of scalars, traced, and the ways in which it is run again."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Literal

from jaxops.core.arguments import accumulation_dtype
from jaxops.core.sharding import vary_like

# These only pick numbers out of their first operand, whatever its type.
_PICKING = frozenset({"dynamic_slice", "gather", "slice", "squeeze", "reshape"})


class Program(NamedTuple):
    """A jaxpr without the values of its constants, which a compilation's key would keep alive."""

    constvars: Sequence[Any]
    invars: Sequence[Any]
    eqns: Sequence[Any]
    outvars: Sequence[Any]

    @classmethod
    def of(cls, jaxpr: Any) -> "Program":
        return cls(jaxpr.constvars, jaxpr.invars, jaxpr.eqns, jaxpr.outvars)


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
        """Gives the same, but no derivative unless the call `counts`, even if its own is NaN.

        A number is gated as it leaves its array, before `vmap` would sum its cotangents. Until then
        it is at least float32, so that the sum is.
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


def trace(
    function: Callable[..., Any], *dtypes: Any, identity: Any = None
) -> tuple[Mod, tuple[Any, ...], Any]:
    """Returns a function of scalars as a `Mod`, the arrays that it closes over, and its result.

    `identity` is the user's callable, if `function` wraps one.
    """
    scalars = [jax.ShapeDtypeStruct((), dtype) for dtype in dtypes]
    # The lambda keeps JAX from reusing an old trace. Without `jit`, no call hides an array.
    with jax.disable_jit():
        closed, result = jax.make_jaxpr(lambda *xs: function(*xs), return_shape=True)(*scalars)
    text = str(closed.jaxpr)
    # The text shows all but the rules of a custom derivative, and what a callback does.
    opaque = "custom_" in text or "callback" in text
    same = _Same(function if identity is None else identity) if opaque else None
    return Mod(Program.of(closed.jaxpr), (text, same)), tuple(closed.consts), result


class _Same:
    """Compares a callable by its identity, since it need not be hashable."""

    def __init__(self, function: Any) -> None:
        self.parts = getattr(function, "__func__", function), getattr(function, "__self__", None)

    def __hash__(self) -> int:
        return hash(tuple(map(id, self.parts)))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and [*map(id, self.parts)] == [*map(id, other.parts)]


def hoisted(mod: Mod, arrays: Sequence[Any]) -> tuple[Mod, tuple[Any, ...]]:
    """Does now what needs no scalar argument. Returns the rest, and the arrays that it reads."""
    values = dict(zip(mod.jaxpr.constvars, arrays, strict=True))
    varying = mod.dependents(mod.jaxpr.invars)
    for eqn in mod.steps:
        if varying.isdisjoint(eqn.outvars):
            operands = read(values, eqn.invars)
            known = operands and all(isinstance(x, np.ndarray) for x in operands)
            if known and not eqn.outvars[0].aval.shape:
                # It stays a literal. The default device may be one that can only be compiled for.
                with jax.ensure_compile_time_eval(), jax.default_device(None):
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


def variables(atoms: Sequence[Any]) -> list[Any]:
    return [x for x in atoms if not isinstance(x, Literal)]


def read(values: dict[Any, Any], atoms: Sequence[Any]) -> list[Any]:
    return [_literal(x) if isinstance(x, Literal) else values[x] for x in atoms]


def _literal(x: Any) -> np.ndarray:
    return np.asarray(x.val, x.aval.dtype)


def apply(eqn: Any, operands: Sequence[Any]) -> list[Any]:
    """Runs an equation, perhaps on another mesh than the one that it was traced on, or on none."""
    if eqn.primitive.name == "pvary":
        return list(operands)
    params = eqn.params | {key: None for key in eqn.params if key.endswith("sharding")}
    results = eqn.primitive.bind(
        *vary_like(list(operands)), **eqn.primitive.get_bind_params(params)
    )
    return list(results) if eqn.primitive.multiple_results else [results]
