"""Runs a user's function of scalars inside a kernel, on a vector of pairs, and its derivatives."""

import dataclasses
import functools
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from jaxops.llvm.codegen import formats
from jaxops.llvm.codegen.buffers import Buffer
from jaxops.llvm.codegen.primitives import RULES, rounded
from jaxops.llvm.codegen.values import Value, clip, constant, index
from jaxops.numerics import mods
from jaxops.numerics.mods import Mod, Program

_INDEXING = ("dynamic_slice", "slice", "squeeze")
_CALLS = ("custom_jvp_call", "custom_vjp_call", "jit")


class Lookup(NamedTuple):
    """A number that a function reads from its closed-over array `array`, and its cotangent."""

    array: int
    position: Value
    cotangent: Value


def _body(eqn: Any) -> Any:
    closed = eqn.params.get("call_jaxpr", eqn.params.get("jaxpr"))
    return getattr(closed, "jaxpr", closed)


def _equations(eqns: Sequence[Any]) -> Iterator[Any]:
    for eqn in eqns:
        yield eqn
        if eqn.primitive.name in _CALLS:
            yield from _equations(_body(eqn).eqns)


def unsupported_reason(mod: Mod) -> str | None:
    """Returns what a function does that a kernel cannot, or None."""
    atoms = [*mod.jaxpr.constvars, *mod.jaxpr.outvars]
    for eqn in _equations(mod.steps):
        name, own = eqn.primitive.name, [*eqn.invars, *eqn.outvars]
        if name not in (*RULES, *_INDEXING, *_CALLS):
            return f"uses {name}" + "; index an array as array[i, j]" * (name == "gather")
        if name in _CALLS and _body(eqn).constvars:
            return f"calls {eqn.params.get('name')}, which closes over an array"
        if name not in _INDEXING and any(x.aval.shape for x in own):
            return f"applies {name} to more than a scalar"
        if name in _INDEXING and isinstance(eqn.invars[0], Literal):
            return "indexes a literal"
        atoms += own
    odd = [x.aval.dtype for x in atoms if not formats.is_supported(x.aval.dtype)]
    return f"computes in {odd[0]}" if odd else None


def run(mod: Mod, arrays: Sequence[Buffer], scalars: Sequence[Value]) -> Value:
    values = _evaluate(mod.jaxpr, mod.steps, [*map(_dense, arrays), *scalars])
    return _read(values, mod.jaxpr.outvars[0])


def _dense(x: Buffer) -> Buffer:
    return x.specialized(len(x.shape))


def _read(values: dict[Any, Any], x: Any) -> Value:
    if isinstance(x, Literal):
        number = np.asarray(mods.read(values, [x])[0])
        is_float = jnp.issubdtype(number.dtype, jnp.floating)
        return constant(number, "float32" if is_float else number.dtype)
    return values[x].item() if isinstance(values[x], Buffer) else values[x]


def _evaluate(jaxpr: Any, eqns: Sequence[Any], inputs: Sequence[Any]) -> dict[Any, Any]:
    """Returns each variable's value. An array, or what indexing leaves of one, is a `Buffer`."""
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))
    for eqn in eqns:
        name, result = eqn.primitive.name, eqn.outvars[0]
        if name in _INDEXING:
            starts = [_read(values, x) for x in eqn.invars[1:]]
            values[result] = _indexed(eqn, values[eqn.invars[0]], starts)
            continue
        operands = [_read(values, x) for x in eqn.invars]
        if name in _CALLS:
            inner = _evaluate(body := _body(eqn), body.eqns, operands)
            values.update(zip(eqn.outvars, [_read(inner, x) for x in body.outvars], strict=True))
        else:
            values[result] = rounded(RULES[name](*operands, **eqn.params), result.aval.dtype)
    return values


def _indexed(eqn: Any, x: Buffer, starts: Sequence[Any]) -> Buffer:
    shape, strides, start = eqn.outvars[0].aval.shape, x.strides, x.start
    if eqn.primitive.name == "squeeze":
        strides = tuple(n for i, n in enumerate(strides) if i not in eqn.params["dimensions"])
    else:
        starts = eqn.params.get("start_indices", starts)
        for i, size, taken, stride in zip(starts, x.traced_shape, shape, strides, strict=True):
            if size > taken:  # As in XLA, an index out of range is clamped.
                start = start + _clamped(i, size - taken) * stride
        steps = eqn.params.get("strides") or [1] * len(shape)
        strides = tuple(a * b for a, b in zip(strides, steps, strict=True))
    return dataclasses.replace(x, shape=shape, strides=strides, traced_shape=shape, start=start)


def _clamped(i: Value | int, last: int) -> Value:
    if not isinstance(i, Value):
        return index(i)
    return index(clip(i, 0, min(last, jnp.iinfo(i.dtype).max)))


def _lookups(mod: Mod, wanted: Collection[int]) -> dict[Any, int]:
    """Returns the scalar variables that are picked out of the wanted arrays, with their array."""
    sources = {mod.jaxpr.constvars[i]: i for i in sorted(wanted)}
    for eqn in mod.steps:
        if eqn.primitive.name in _INDEXING and eqn.invars[0] in sources:
            sources[eqn.outvars[0]] = sources[eqn.invars[0]]
    return {x: i for x, i in sources.items() if not x.aval.shape}


def derivative(mod: Mod, wanted: Collection[int]) -> Mod:
    """Returns a program that gives the cotangents of the score, if any, and of the lookups.

    It takes the arrays, the scalars, the lookups' values, and the result's cotangent.
    """
    jaxpr, lookups = mod.jaxpr, list(_lookups(mod, wanted))
    inputs = [*jaxpr.constvars, *jaxpr.invars]
    moving = [*jaxpr.invars[:-4], *lookups]

    def function(fixed: dict[Any, Any], *xs: Any) -> Any:
        given = dict(zip(moving, xs, strict=True))
        values = fixed | given
        for eqn in mod.steps:
            if eqn.outvars[0] not in given:
                results = mods.apply(eqn, mods.read(values, eqn.invars))
                values.update(zip(eqn.outvars, results, strict=True))
        return jnp.asarray(mods.read(values, jaxpr.outvars)[0])

    def pull(*xs: Any) -> Any:
        values = dict(zip([*inputs, *lookups], xs[:-1], strict=True))
        return jax.vjp(functools.partial(function, values), *map(values.get, moving))[1](xs[-1])

    avals = [x.aval for x in (*inputs, *lookups, *jaxpr.outvars)]
    with jax.disable_jit():
        closed = jax.make_jaxpr(pull)(*(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in avals))
    return Mod(Program.of(closed.jaxpr))


def pull_back(
    mod: Mod,
    wanted: Collection[int],
    arrays: Sequence[Buffer],
    scalars: Sequence[Value],
    cotangent: Value,
) -> tuple[Value, list[Lookup]]:
    """Returns the score's cotangent, which a bias function leaves as it is, and the lookups'."""
    arrays, lookups, program = (
        [*map(_dense, arrays)],
        _lookups(mod, wanted),
        derivative(mod, wanted),
    )
    values = _evaluate(mod.jaxpr, mod.steps, [*arrays, *scalars])
    inputs = [*arrays, *scalars, *(values[x] for x in lookups), cotangent]
    derived = _evaluate(program.jaxpr, program.steps, inputs)
    results = [_read(derived, x) for x in program.jaxpr.outvars]
    if len(scalars) > 4:
        cotangent = results.pop(0)
    return cotangent, [
        Lookup(i, index(values[x].start) - arrays[i].start, result)
        for (x, i), result in zip(lookups.items(), results, strict=True)
    ]
