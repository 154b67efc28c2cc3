"""Writes new keys or values into a cache."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops.core import arguments, sharding
from jaxops.core.casts import saturate
from jaxops.core.foreign import accepts_foreign
from jaxops.core.tracing import compiled


@accepts_foreign
def update_cache(
    cache: ArrayLike, update: ArrayLike, position: ArrayLike, *, axis: int = -3
) -> Array:
    """Returns `cache` with `update` written along `axis`, from `position` on.

    Unlike `lax.dynamic_update_slice`, it never moves an update to make it fit, which would
    overwrite earlier tokens. A concrete position that does not fit raises. Under a traced one,
    the tokens that fall outside the cache are dropped. A donated cache is updated in place.

    Args:
        cache: `[..., S, K, H]`, or any layout with the time on `axis`.
        update: the same shape but for its length on `axis`. It is cast to the cache's type,
            and a number beyond that type's range is written as the nearest one in it.
        position: a scalar, or one for each batch row: its axes are the cache's leading ones.
        axis: the time axis. With `heads_first` it is -2.

    Example:
        >>> cache = jnp.zeros((2, 4))
        >>> jaxops.update_cache(cache, jnp.ones((2, 2)), jnp.array([0, 2]), axis=1).tolist()
        [[1.0, 1.0, 0.0, 0.0], [0.0, 0.0, 1.0, 1.0]]
    """
    cache, update = arguments.as_array(cache, "cache"), arguments.as_array(update, "update")
    axis = arguments.static_int(axis, "axis")
    if not -cache.ndim <= axis < cache.ndim:
        raise ValueError(
            f"axis {axis} is out of range for a cache of shape {cache.shape}; name its time axis"
        )
    axis %= cache.ndim
    rest = [(x.shape[:axis], x.shape[axis + 1 :]) for x in (cache, update)]
    if update.ndim != cache.ndim or rest[0] != rest[1]:
        raise ValueError(
            f"update must have the cache's shape {cache.shape} on all but axis {axis}, got "
            f"{update.shape}; keep the time axis even for one token, and check axis="
        )
    start = arguments.as_positions(position, "position")
    batch = cache.shape[: min(start.ndim, axis)]
    arguments.check_broadcasts_to(start.shape, batch, "position", "the cache's leading axes")
    room, count = cache.shape[axis], update.shape[axis]
    known = isinstance(start, np.ndarray) and not jax.export.is_symbolic_dim(room - count)
    if known and ((start < 0) | (start > room - count)).any():
        raise ValueError(
            f"position {start} does not leave room for {count} tokens in a cache of {room}; "
            "allocate a longer cache, or write at a position from 0 up that fits"
        )
    if _kind(update) > _kind(cache):
        warnings.warn(
            f"update is {update.dtype} and cache is {cache.dtype}, so each number loses a part; "
            "scale and cast the update yourself, or give the cache a type that holds it",
            stacklevel=3,
        )
    return _update_cache(cache, update, start, axis=axis, fits=known)


def _kind(x: Array) -> int:
    """Ranks booleans, integers, real numbers and complex ones."""
    return sum(jnp.issubdtype(x.dtype, k) for k in (jnp.number, jnp.inexact, jnp.complexfloating))


@compiled
def _update_cache(cache: Array, update: Array, position: Array, *, axis: int, fits: bool) -> Array:
    room, count = cache.shape[axis], update.shape[axis]
    if cache.size == 0 or count == 0:
        return cache
    rank = position.ndim

    def write(cache: Array, update: Array, position: Array) -> tuple[Array]:
        update = saturate(update, cache.dtype)
        if fits and not rank:  # Unlike a scatter, this fuses with the code around it.
            return (lax.dynamic_update_slice_in_dim(cache, update, position, axis),)
        start = jnp.broadcast_to(
            arguments.clamp_positions(position, -count, room), cache.shape[:rank]
        )

        def one_row(cache: Array, update: Array, start: Array) -> Array:
            times = start + jnp.arange(count, dtype=jnp.int32)
            target = cache.at[(slice(None),) * (axis - rank) + (times,)]
            return target.set(
                update,
                mode="drop",
                wrap_negative_indices=False,
                indices_are_sorted=True,
                unique_indices=True,
            )

        for _ in range(rank):
            one_row = jax.vmap(one_row)
        return (one_row(cache, update, start),)

    labels = tuple(f"axis{i}" for i in range(cache.ndim))
    unsplit_time = (*labels[:axis], None, *labels[axis + 1 :])
    by_row = sharding.visible_labels(labels[:rank], position.shape)
    signature = sharding.Signature((labels, unsplit_time, by_row), (labels,))
    return sharding.with_inferred_shardings(write, signature, (cache, update, position))[0]
