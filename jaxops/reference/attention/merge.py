"""Joins attention over disjoint sets of keys."""

import functools
from collections.abc import Iterable

import jax.numpy as jnp
from jax import Array, lax


def merge(outputs: Iterable[Array], residuals: Iterable[Array]) -> tuple[Array, Array]:
    """Returns the merged output and log-sum-exp. It avoids `stack`, which XLA may materialize."""
    given = list(residuals)
    # A part with an infinite sink takes all the weight, where inf - inf would be NaN.
    residuals = [jnp.where(x == jnp.inf, jnp.finfo(x.dtype).max, x) for x in given]
    top = lax.stop_gradient(functools.reduce(jnp.maximum, residuals))
    empty = top == -jnp.inf
    shares = [jnp.exp(residual - jnp.where(empty, 0, top)) for residual in residuals]
    total = jnp.where(empty, 1, sum(shares))
    # A part that saw no key may hold anything.
    terms = (
        jnp.where(residual[..., None] == -jnp.inf, 0, output) * (share / total)[..., None]
        for output, residual, share in zip(outputs, residuals, shares, strict=True)
    )
    lse = top + jnp.log(total)
    for x in given:
        lse = jnp.where(x == jnp.inf, x, lse)
    return functools.reduce(jnp.add, terms), lse
