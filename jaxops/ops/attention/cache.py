"""Writes new keys or values into a cache, contiguous or paged."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxops.core import arguments
from jaxops.core.backends import Implementation, Passes
from jaxops.core.casts import saturate
from jaxops.core.dispatch import run
from jaxops.core.foreign import accepts_foreign
from jaxops.core.op import Layout, Op
from jaxops.core.partitioning import may_be_auto_sharded
from jaxops.core.tracing import compiled
from jaxops.reference.attention import cache as reference


@accepts_foreign
def update_cache(
    cache: ArrayLike,
    update: ArrayLike,
    position: ArrayLike,
    *,
    axis: int = -3,
    implementation: Implementation | None = None,
) -> Array:
    """Returns `cache` with `update` written along `axis`, starting at `position`.

    Unlike `lax.dynamic_update_slice`, it never shifts an update to make it fit, which would
    overwrite earlier tokens. If the update does not fit, a concrete position raises an error, and a
    traced position drops the tokens outside the cache. A donated cache is updated in place.

    Args:
        cache: `[..., S, K, H]`, or any layout with the time on `axis`.
        update: shaped like `cache` except along `axis`. It is cast to the cache's dtype, saturating
            at that dtype's range. Writing floats to an integer cache raises an error: `quantize`
            them first.
        position: a scalar, or one position per batch row, shaped like the cache's leading axes.
        axis: the time axis. With `heads_first` it is -2.
        implementation: the back end to use; by default the fastest that supports the call.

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
    _check_kind(update, cache, "cache")
    return _update_cache(cache, update, start, axis=axis, fits=known, implementation=implementation)


@accepts_foreign
def write_pages(
    pages: ArrayLike,
    update: ArrayLike,
    slots: ArrayLike,
    *,
    implementation: Implementation | None = None,
) -> Array:
    """Returns the pool `pages` with each row of `update` written to its slot.

    Slots that are negative or past the end are skipped, so -1 marks padding. A donated pool is
    updated in place. If several rows have the same slot, it is unspecified which is written.

    Args:
        pages: `[P, page, ...]`: keys, values or their scales.
        update: `[n, ...]`. It is cast as in `update_cache`.
        slots: `[n]`, each `page_index * page + row_in_page`.
        implementation: as in `update_cache`.

    Example:
        >>> pages = jnp.array([[1, 2], [3, 4]])
        >>> jaxops.write_pages(pages, jnp.array([7, 9]), jnp.array([1, -1])).tolist()
        [[1, 7], [3, 4]]
    """
    pages, update = arguments.as_array(pages, "pages"), arguments.as_array(update, "update")
    slots = arguments.as_positions(slots, "slots")
    if pages.ndim < 2:
        raise ValueError(f"pages must have shape [P, page, ...], got {pages.shape}; reshape it")
    if slots.ndim != 1:
        raise ValueError(f"slots must have shape [n], got {slots.shape}; flatten it and update")
    if update.shape != (shape := (*slots.shape, *pages.shape[2:])):
        raise ValueError(
            f"update must have shape {shape}, a row of pages for each of the slots, got "
            f"{update.shape}; flatten its batch and time axes into one"
        )
    _check_kind(update, pages, "pages")
    return _write_pages(pages, update, slots, implementation=implementation)


def _check_kind(update: Array, cache: Array, name: str) -> None:
    if _kind(update) > _kind(cache):
        raise TypeError(
            f"update is {update.dtype} and {name} is {cache.dtype}, so each number would lose a "
            "part; write the values and the scale that jaxops.quantize gives, or cast with "
            f"update.astype({name}.dtype) if the loss is intended"
        )


def _kind(x: Array) -> int:
    """Ranks booleans, integers, real numbers and complex ones."""
    return sum(jnp.issubdtype(x.dtype, k) for k in (jnp.number, jnp.inexact, jnp.complexfloating))


def _cache_layout(cache: Array, position: Array, axis: int, times: Array | None = None) -> Layout:
    # Positions are global, so an indexed axis can be sharded only together with its global indices.
    labels = tuple(f"axis{i}" for i in range(cache.ndim))
    unsplit_time = (*labels[:axis], None, *labels[axis + 1 :])
    own = unsplit_time if times is None else labels
    operands = {"update": unsplit_time, "position": labels[: position.ndim], "times": (own[axis],)}
    return {"cache": own, **operands}, [own]


def _pool_layout(cache: Array) -> Layout:
    labels = tuple(f"axis{i}" for i in range(cache.ndim))
    numbers = {f"numbers.{i}": (labels[i],) for i in range(2)}
    place = dict.fromkeys(("place.0", "place.1"), (None,))
    return {"cache": labels, "update": (None, *labels[2:]), **numbers, **place}, [labels]


def _llvm() -> Passes[Any]:
    from jaxops.llvm.attention import cache

    return cache.PASSES


_UPDATE = Op(reference.update_cache, _cache_layout, {"llvm": _llvm}, hints=frozenset({"fits"}))
_WRITE = Op(reference.write_pages, _pool_layout, {"llvm": _llvm})


@compiled
def _update_cache(
    cache: Array,
    update: Array,
    position: Array,
    *,
    axis: int,
    fits: bool,
    implementation: Implementation | None,
) -> Array:
    room, count = cache.shape[axis], update.shape[axis]
    if cache.size == 0 or count == 0:
        return cache
    start = position if fits else arguments.clamp_positions(position, -count, room)
    operands = {"cache": cache, "update": saturate(update, cache.dtype), "position": start}
    split = jax.typeof(cache).sharding.spec[axis] is not None
    if split or may_be_auto_sharded([cache]):
        operands["times"] = jnp.arange(room, dtype=jnp.int32)
    fits &= not split  # What fits the cache need not fit one device's part of it.
    return run(_UPDATE, "update_cache", operands, implementation, axis=axis, fits=fits)[0]


@compiled
def _write_pages(
    pages: Array, update: Array, slots: Array, *, implementation: Implementation | None
) -> Array:
    if pages.size == 0 or update.size == 0:
        return pages
    slots = arguments.clamp_positions(slots, -1, np.iinfo(np.int32).max)
    page, row = jnp.divmod(slots, pages.shape[1])
    operands = {
        "cache": pages,
        "update": saturate(update, pages.dtype),
        "place": (page, row),
        "numbers": tuple(jnp.arange(n, dtype=jnp.int32) for n in pages.shape[:2]),
    }
    return run(_WRITE, "write_pages", operands, implementation)[0]
