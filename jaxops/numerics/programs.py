"""A traced function as plain data, which can be a compilation's key and outlive its closure.

A jaxpr is neither. It holds each custom derivative as a Python function that is traced later, and
may by then read other values. So the rules are traced at once, and become part of the program.
"""

import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from jaxops.core.sharding import vary_like

_CUSTOM_CALLS = ("custom_jvp_call", "custom_vjp_call")
# A rule may call a new custom function at every order. From this order on, rules are left untraced.
_MOST_ORDERS = 4


class Program(NamedTuple):
    """A jaxpr without the values of its constants, which a compilation's key would keep alive."""

    constvars: Sequence[Any]
    invars: Sequence[Any]
    eqns: Sequence[Any]
    outvars: Sequence[Any]

    @classmethod
    def of(cls, jaxpr: Any) -> "Program":
        return cls(jaxpr.constvars, jaxpr.invars, jaxpr.eqns, jaxpr.outvars)


@dataclasses.dataclass(eq=False, repr=False)
class _Rule:
    """A custom call's derivative.

    Attributes:
        moving: the positions of the operands that have a derivative.
        program: takes the operands, and then the tangents of those (for a VJP, the cotangents of
            the floating-point results). Gives the results, and then the derivatives.
        consts: the values of its constants.
    """

    moving: Sequence[int]
    program: Program
    consts: Sequence[np.ndarray]

    def __call__(self, *arguments: Any) -> list[Any]:
        return _evaluate(self.program, [*self.consts, *arguments])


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
    operands = vary_like(list(operands))
    if "rule" in eqn.params:
        return list(_custom_function(eqn)(*operands))
    params = eqn.params | {key: None for key in eqn.params if key.endswith("sharding")}
    results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(params))
    return list(results) if eqn.primitive.multiple_results else [results]


def _evaluate(program: Program, inputs: Sequence[Any]) -> list[Any]:
    values = dict(zip([*program.constvars, *program.invars], inputs, strict=True))
    for eqn in program.eqns:
        values.update(zip(eqn.outvars, apply(eqn, read(values, eqn.invars)), strict=True))
    return vary_like([*map(jnp.asarray, read(values, program.outvars))], inputs)


def _is_smooth(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.inexact)


def _custom_function(eqn: Any) -> Callable[..., Sequence[Any]]:
    """Returns the function that an equation from `frozen` calls, with its derivative."""
    rule, count = eqn.params["rule"], len(eqn.outvars)

    def call(*xs: Any) -> list[Any]:
        return _evaluate(eqn.params["call_jaxpr"], xs)

    def jvp(xs: Any, tangents: Any) -> tuple[list[Any], list[Any]]:
        ys = rule(*xs, *(tangents[i] for i in rule.moving))
        found = iter(ys[count:])
        none = jax.dtypes.float0
        tangents = [next(found) if _is_smooth(y) else np.zeros(y.shape, none) for y in ys[:count]]
        return ys[:count], tangents

    def forward(*xs: Any) -> tuple[list[Any], Any]:
        zeros = [np.zeros(y.aval.shape, y.aval.dtype) for y in eqn.outvars if _is_smooth(y.aval)]
        return rule(*xs, *zeros)[:count], xs

    def backward(xs: Any, cotangents: Any) -> tuple[Any, ...]:
        given = (c for c, y in zip(cotangents, eqn.outvars, strict=True) if _is_smooth(y.aval))
        found = dict(zip(rule.moving, rule(*xs, *given)[count:], strict=True))
        return tuple(map(found.get, range(len(xs))))

    if rule is None:
        return call
    function: Any
    if eqn.primitive.name == "custom_jvp_call":
        (function := jax.custom_jvp(call)).defjvp(jvp)
    else:
        (function := jax.custom_vjp(call)).defvjp(forward, backward)
    return function


def frozen(jaxpr: Any, callers: Mapping[Hashable, _Rule] | None = None) -> tuple[Program, Hashable]:
    """Traces a jaxpr's custom derivatives. Returns it with them, and a key for what it computes.

    Most rules call their own function again. `callers` are the rules that led here, by their keys.
    """
    callers, eqns, keys = callers or {}, list(jaxpr.eqns), []
    for i, eqn in enumerate(eqns):
        if eqn.primitive.name not in _CUSTOM_CALLS:
            continue
        if len(callers) == _MOST_ORDERS or (rule := _traced_rule(eqn)) is None:
            keys.append(object())
            continue
        bare = _without_rule(eqn)
        own = _key((bare.primitive, bare.params, _without_rules(rule.program), *rule.consts))
        if own in callers:
            rule = callers[own]
            keys.append([*callers].index(own))
        else:
            rule.program, deeper = frozen(rule.program, {**callers, own: rule})
            keys.append((own, deeper))
        eqns[i] = bare.replace(params=bare.params | {"rule": rule})
    return Program.of(jaxpr)._replace(eqns=eqns), (_key(_without_rules(jaxpr)), *keys)


def _without_rules(jaxpr: Any) -> Program:
    eqns = [_without_rule(e) if e.primitive.name in _CUSTOM_CALLS else e for e in jaxpr.eqns]
    return Program.of(jaxpr)._replace(eqns=eqns)


def _without_rule(eqn: Any) -> Any:
    return eqn.replace(params={"call_jaxpr": _without_rules(_body(eqn)), "rule": None})


def _body(eqn: Any) -> Any:
    return getattr(eqn.params["call_jaxpr"], "jaxpr", eqn.params["call_jaxpr"])


def _traced_rule(eqn: Any) -> _Rule | None:
    """Returns None if the rule fails or closes over a traced value. JAX then keeps the rule."""
    operands, results = ([x.aval for x in atoms] for atoms in (eqn.invars, eqn.outvars))
    moving = [i for i, x in enumerate(operands) if i >= eqn.params["num_consts"] and _is_smooth(x)]
    forward = eqn.primitive.name == "custom_jvp_call"

    def derivative(xs: list[Any], seeds: list[Any]) -> Any:
        def call(*live: Any) -> tuple[list[Any], list[Any]]:
            given = dict(zip(moving, live, strict=True))
            ys = apply(eqn, [given.get(i, x) for i, x in enumerate(xs)])
            return [*filter(_is_smooth, ys)], ys

        live = [xs[i] for i in moving]
        if forward:
            _, tangents, ys = jax.jvp(call, live, seeds, has_aux=True)
            return ys, tangents
        _, pull, ys = jax.vjp(call, *live, has_aux=True)
        return ys, pull(seeds)

    seeds = [operands[i] for i in moving] if forward else [*filter(_is_smooth, results)]
    try:
        with jax.disable_jit():
            closed = jax.make_jaxpr(derivative)(operands, seeds)
        consts = [np.array(x) for x in jax.device_get(closed.consts)]
    except Exception:  # A call that is never differentiated must not fail for its rule.
        return None
    return _Rule(moving, Program.of(closed.jaxpr), consts)


def _key(x: Any) -> Hashable:
    """Returns a by-value key for a program or a parameter. A callback is its own key."""
    if hasattr(x, "eqns"):
        return _program_key(getattr(x, "jaxpr", x)), _key(getattr(x, "consts", ()))
    if isinstance(x, dict):
        return tuple((name, _key(x[name])) for name in sorted(x))
    if isinstance(x, tuple | list):
        return tuple(map(_key, x))
    if isinstance(x, np.ndarray | np.generic | float):
        return (x := np.asarray(x)).dtype, x.shape, x.tobytes()
    return x if isinstance(x, Hashable) and not isinstance(x, jax.Array) else object()


def _program_key(program: Any) -> Hashable:
    made = (x for eqn in program.eqns for x in eqn.outvars)
    numbers = {x: i for i, x in enumerate([*program.constvars, *program.invars, *made])}

    def atoms(xs: Sequence[Any]) -> Hashable:
        return tuple(_key(_literal(x)) if isinstance(x, Literal) else numbers[x] for x in xs)

    eqns = tuple((eqn.primitive, atoms(eqn.invars), _key(eqn.params)) for eqn in program.eqns)
    return len(program.constvars), tuple(x.aval for x in numbers), eqns, atoms(program.outvars)
