"""`any`, `all` and `count_nonzero`."""

import jax.numpy as jnp
from jax import Array


def reduce(
    *, x: Array, kind: str, axes: tuple[int, ...], where: Array | None = None
) -> tuple[Array]:
    """`kind` is "any", "all" or "count_nonzero"."""
    if kind == "count_nonzero":
        return (jnp.sum(x != 0, axes, int, where=where),)
    return ((jnp.any if kind == "any" else jnp.all)(x != 0, axes, where=where),)
