"""Writes into a cache. The update has the cache's dtype, and what falls outside it is dropped.

The cache may be one device's shard. `times` and `numbers` then hold the global indices of its part.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax


def update_cache(
    cache: Array, update: Array, position: Array, axis: int, fits: bool, times: Array | None = None
) -> tuple[Array]:
    """Writes along `axis`, from one position for all or one for each of the leading rows."""
    rank = position.ndim
    position = position if times is None else position - times[0]
    if fits and not rank:  # Unlike a scatter, this fuses with the code around it.
        return (lax.dynamic_update_slice_in_dim(cache, update, position, axis),)

    def one_row(cache: Array, update: Array, start: Array) -> Array:
        written = start + jnp.arange(update.shape[axis - rank], dtype=jnp.int32)
        target = cache.at[(slice(None),) * (axis - rank) + (written,)]
        return target.set(
            update,
            mode="drop",
            wrap_negative_indices=False,
            indices_are_sorted=True,
            unique_indices=True,
        )

    for _ in range(rank):
        one_row = jax.vmap(one_row)
    return (one_row(cache, update, jnp.broadcast_to(position, cache.shape[:rank])),)


def write_pages(
    cache: Array, update: Array, place: tuple[Array, ...], numbers: tuple[Array, ...]
) -> tuple[Array]:
    """Writes each row of the update to its place in `[P, page, ...]`: a page, and a row in it."""
    place = tuple(index - own[0] for index, own in zip(place, numbers, strict=True))
    return (cache.at[place].set(update, mode="drop", wrap_negative_indices=False),)
