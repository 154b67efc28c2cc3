"""Joins attention over disjoint sets of keys."""

import jax.numpy as jnp
from jax import Array, lax


def merge(outputs: Array, residuals: Array) -> tuple[Array, Array]:
    """Takes the parts along the first axis, and returns the output and log-sum-exp over all."""
    top = lax.stop_gradient(residuals.max(0))
    empty = top == -jnp.inf
    shares = jnp.exp(residuals - jnp.where(empty, 0, top))
    total = jnp.where(empty, 1, shares.sum(0))
    # A part that saw no key may hold anything.
    outputs = jnp.where(residuals[..., None] == -jnp.inf, 0, outputs)
    return (outputs * (shares / total)[..., None]).sum(0), top + jnp.log(total)
