"""Runs attention's `Mod`s on pairs of a query and a key."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops.numerics.mods import Mod


class Pairs(NamedTuple):
    """A function's last four arguments. Each broadcasts to `[..., N, T, S]`, and has that rank."""

    batch: Array
    head: Array
    query: Array
    key: Array

    @classmethod
    def of(cls, indices: Sequence[Array], queries: Array, keys: Array) -> "Pairs":
        """`indices` are the sequences' numbers, the heads' and the queries' offset, `[..., N]`."""
        batch, head, offset = (x[..., None, None] for x in indices)
        return cls(
            batch, head, offset + queries[:, None], jnp.expand_dims(keys, range(batch.ndim - 1))
        )

    def run(self, mod: Mod, arrays: Sequence[Array], *score: Array) -> Array:
        """Returns each pair's result, with size 1 on any axis that makes no difference.

        The `arrays` have the batch axes in front.
        """
        return self._map(lambda arrays, *xs: mod(arrays, *xs), arrays, self._arguments(mod, score))

    def run_visible(self, mod: Mod, arrays: Sequence[Array], visible: Any, *score: Array) -> Array:
        """Evaluates the function on unmasked pairs. Masked pairs give -inf and no gradient."""
        visible &= self.run(mod, lax.stop_gradient(arrays), *lax.stop_gradient(score)) != -jnp.inf
        found = self._map(mod.gated, arrays, [visible, *self._arguments(mod, score)])
        return jnp.where(visible, found, -jnp.inf)

    def _arguments(self, mod: Mod, score: Sequence[Array]) -> list[Array]:
        pairs = zip([*score, *self], mod.reads, strict=True)
        return [x if read else jnp.zeros((1,) * x.ndim, x.dtype) for x, read in pairs]

    def _map(self, function: Callable[..., Array], arrays: Sequence[Array], scalars: Any) -> Array:
        rank, count = self.key.ndim, len(arrays)
        arrays = [jnp.expand_dims(x, range(rank - 3, rank)) for x in arrays]
        return _broadcasting(lambda *xs: function(xs[:count], *xs[count:]), rank, *arrays, *scalars)


def _broadcasting(function: Callable[..., Array], rank: int, *arrays: Array) -> Array:
    """Maps over `rank` leading axes. An array of size 1 there is shared, and so is its work."""
    if rank == 0:
        return function(*arrays)
    axes = [None if x.shape[0] == 1 else 0 for x in arrays]
    arrays = tuple(
        x if axis == 0 else lax.squeeze(x, [0]) for x, axis in zip(arrays, axes, strict=True)
    )

    def inner(*arrays: Array) -> Array:
        return _broadcasting(function, rank - 1, *arrays)

    return jax.vmap(inner, axes)(*arrays) if 0 in axes else inner(*arrays)[None]
