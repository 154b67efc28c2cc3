"""Lazy arrays for paged or quantized caches, materialized only one piece at a time."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax.numpy as jnp
from jax import Array, lax

from jaxops.core.casts import rescaled
from jaxops.xla import narrow

Index: TypeAlias = Array | int
# A start and a size on each of an array's leading axes.
Region: TypeAlias = Sequence[tuple[Index, int]]
# Takes a piece out of an array, given its start and its size on every axis, and `cut`'s `uses`.
Take: TypeAlias = Callable[[Array, list[Array], list[int], int | None], Array]


@dataclasses.dataclass(frozen=True)
class View:
    """Stands in for an array that is only ever passed to `cut`."""

    shape: tuple[int, ...]
    dtype: Any
    read: Callable[[Region, int | None], Array]


def fitted(shape: Sequence[int], region: Region) -> tuple[list[Array], list[int]]:
    """Returns the starts and sizes of `region` in an array whose axes of size 1 are broadcast."""
    region = [*region, *((0, n) for n in shape[len(region) :])]
    spans = [(0, n) if n <= size else (i, size) for (i, size), n in zip(region, shape, strict=True)]
    return [jnp.asarray(i, jnp.int32) for i, _ in spans], [size for _, size in spans]


def cut(x: Array | View, region: Region, uses: int | None = None) -> Array:
    """Returns a piece of `x`.

    For elementwise code that reads each vector `uses` times, the piece gets a new axis before the
    last, of that size or 1. XLA materializes a gather whose result is broadcast, so a view may
    repeat the gather instead.
    """
    return (
        x.read(region, uses) if isinstance(x, View) else _slice(x, *fitted(x.shape, region), uses)
    )


def _slice(x: Array, starts: list[Array], sizes: list[int], uses: int | None) -> Array:
    piece = lax.dynamic_slice(x, starts, sizes, allow_negative_indices=False)
    return piece if uses is None else piece[..., None, :]


def viewed(stored: Array, shape: tuple[int, ...], on_cpu: bool, take: Take = _slice) -> View:
    """Returns the array of `shape` whose pieces `take` finds in `stored`."""
    as_bytes = on_cpu and narrow.is_converted_whole(stored.dtype)

    def read(region: Region, uses: int | None) -> Array:
        starts, sizes = fitted(shape, region)
        if not as_bytes:
            return take(stored, starts, sizes, uses)
        # Depending on the step keeps the bitcast in the loop, where it fuses. If hoisted, it would
        # copy the array.
        tied, starts = lax.optimization_barrier((stored, starts))
        source, widen = narrow.as_integers(tied)
        return widen(take(source, starts, sizes, uses))

    return View(shape, jnp.dtype(jnp.float32) if as_bytes else stored.dtype, read)


def scaled(x: Array | View, scale: Array | View | None) -> Any:
    """Returns `x * scale`, in the scale's dtype. The scale has the rank of `x`."""
    if scale is None:
        return x

    def read(region: Region, uses: int | None) -> Array:
        return rescaled(cut(x, region, uses).astype(scale.dtype), cut(scale, region, uses and 1))

    return View(jnp.broadcast_shapes(x.shape, scale.shape), scale.dtype, read)
