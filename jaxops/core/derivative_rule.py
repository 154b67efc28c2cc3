"""Attaches a derivative rule to a function that JAX does not differentiate itself.

`jax.custom_jvp` has two drawbacks here. JAX may strip it from the body of a `scan` that it
has differentiated once, and it lowers its function as a call, which hides an operand's `Origin`.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

# (operands, results, the operands' tangents) -> the results' tangents. None stands for zeros.
Rule: TypeAlias = Callable[[Sequence[Array], Sequence[Array], Sequence[Any]], Sequence[Any]]


def with_rule(
    function: Callable[..., Sequence[Array]], rule: Rule, operands: Sequence[Array]
) -> Sequence[Array]:
    """Returns `function(*operands)`, whose derivative is that of `rule`."""
    results = function(*lax.stop_gradient(operands))
    return _rule_p.bind(*operands, *results, rule=rule, count=len(operands))


def _results(*arrays: Any, count: int, **_: Any) -> list[Any]:
    return list(arrays[count:])


def _jvp(arrays: Sequence[Array], tangents: Sequence[Any], *, rule: Rule, count: int) -> Any:
    results = _rule_p.bind(*arrays, rule=rule, count=count)
    given = [None if isinstance(t, ad.Zero) else t for t in tangents[:count]]
    moves = any(t is not None for t in given)
    found = rule(arrays[:count], results, given) if moves else [None] * len(results)
    zeros = (ad.Zero(jax.typeof(y).to_tangent_aval()) for y in results)
    return results, [zero if t is None else t for t, zero in zip(found, zeros, strict=True)]


def _batch(arrays: Sequence[Array], axes: Sequence[int | None], *, rule: Rule, count: int) -> Any:
    results = jax.vmap(lambda *xs: xs[count:], tuple(axes))(*arrays)
    own = list(axes[:count])

    def mapped(operands: Sequence[Array], results: Sequence[Array], tangents: Any) -> Any:
        return jax.vmap(rule, (own, 0, own))(list(operands), results, list(tangents))

    return _rule_p.bind(*arrays[:count], *results, rule=mapped, count=count), [0] * len(results)


_rule_p = Primitive("jaxops_rule")
_rule_p.multiple_results = True
_rule_p.def_impl(_results)
_rule_p.def_abstract_eval(_results)
mlir.register_lowering(_rule_p, lambda _, *values, **params: _results(*values, **params))
ad.primitive_jvps[_rule_p] = _jvp
batching.primitive_batchers[_rule_p] = _batch
