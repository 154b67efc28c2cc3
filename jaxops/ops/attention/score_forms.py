"""Extracts the part of a score function that is an additive bias, independent of the score.

Most score functions are only a bias. For any other, the positions that it always sets to -inf
become the bias, so that padding is known before the matmul.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops.numerics import mods
from jaxops.numerics.mods import Mod

Closure = tuple[Mod, tuple[Any, ...]]


def split(mod: Mod, arrays: Sequence[Any]) -> tuple[Closure | None, Closure | None]:
    """Returns a bias that depends only on the indices, and the function to apply after it."""
    mod, arrays = mods.hoisted(mod, arrays)
    score, *indices = mod.jaxpr.invars
    zero, dtypes = np.zeros((), score.aval.dtype), [x.aval.dtype for x in indices]
    if _only_adds(mod):
        bias = lambda *xs: mod(arrays, zero, *xs)  # noqa: E731
        return mods.hoisted(*mods.trace(bias, *dtypes)[:2]), None

    def hiding(*xs: Array) -> Array | None:
        hidden = _hidden(mod, mod.values(lax.stop_gradient(arrays), zero, *xs))
        return (
            None if hidden is False else jnp.where(hidden, zero - np.inf, zero).astype(zero.dtype)
        )

    hider, own, result = mods.trace(hiding, *dtypes)
    return None if result is None else mods.hoisted(hider, own), (mod, arrays)


def _is_copy(eqn: Any) -> bool:
    same_type = eqn.invars[0].aval.dtype == eqn.outvars[0].aval.dtype
    return eqn.primitive.name == "convert_element_type" and same_type


def _only_adds(mod: Mod) -> bool:
    """Tells whether the result is the score plus something else, or -inf."""
    score = mod.jaxpr.invars[0]
    moving, shifted = mod.dependents([score]), {score}

    def kind(x: Any) -> str:
        if not mods.variables([x]):
            return "-inf" if x.val == -np.inf else "fixed"
        return "shifted" if x in shifted else "other" if x in moving else "fixed"

    for eqn in mod.steps:
        if moving.isdisjoint(eqn.outvars):
            continue
        name, kinds = eqn.primitive.name, [*map(kind, eqn.invars)]
        if (
            (name in ("add", "sub") and kinds == ["shifted", "fixed"])
            or (name == "add" and kinds == ["fixed", "shifted"])
            or (name == "select_n" and kinds[0] == "fixed" and {*kinds[1:]} <= {"shifted", "-inf"})
            or (_is_copy(eqn) and kinds == ["shifted"])
        ):
            shifted.update(eqn.outvars)
    return kind(mod.jaxpr.outvars[0]) == "shifted"


def _hidden(mod: Mod, values: dict[Any, Any]) -> Any:
    """Returns whether the result is -inf for every score. Plain False says that it never is."""
    moving: set[Any] = mod.dependents(mod.jaxpr.invars[:1])
    found: dict[Any, Any] = {}

    def moves(x: Any) -> bool:
        return not moving.isdisjoint(mods.variables([x]))

    def equals(x: Any, infinity: float) -> Any:
        if moves(x):
            return found.get(x, False) if infinity < 0 else False
        (value,) = mods.read(values, [x])
        return bool(value == infinity) if isinstance(value, np.ndarray) else value == infinity

    for eqn in mod.steps:
        name, (first, *others) = eqn.primitive.name, eqn.invars or [None]
        if not moves(eqn.outvars[0]) or eqn.outvars[0].aval.shape:
            continue
        flags: list[Any] = []
        if name in ("add", "min", "convert_element_type"):
            flags = [equals(x, -np.inf) for x in eqn.invars]
        elif name == "sub":
            flags = [equals(first, -np.inf), equals(others[0], np.inf)]
        elif name == "select_n" and not moves(first):
            cases = [equals(x, -np.inf) for x in others]
            if any(case is not False for case in cases):
                flags = [lax.select_n(*mods.read(values, [first]), *map(jnp.asarray, cases))]
        if flags := [flag for flag in flags if flag is not False]:
            found[eqn.outvars[0]] = functools.reduce(jnp.logical_or, flags)
    return equals(mod.jaxpr.outvars[0], -np.inf)
