"""Writes into a float8 cache on a CPU, in place.

XLA:CPU has no such write. It converts the whole cache to float16 and back, and copies it twice if
it is cast to bytes. So NumPy makes the write, on XLA's own buffer.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.experimental.buffer_callback import buffer_callback

from jaxops.core.backends import Passes
from jaxops.core.casts import is_float8
from jaxops.xla import narrow, tuning


class Call(NamedTuple):
    """The operands and options of either write, and their target."""

    cache: Array
    update: Array
    on_cpu: bool
    partitioned: bool
    exported: bool
    place: tuple[Array, ...] = ()
    numbers: tuple[Array, ...] = ()
    position: Array | None = None
    times: Array | None = None
    axis: int = 0


def unsupported_reason(call: Call) -> str | None:
    """Returns why the formula should run instead, or None."""
    converts = narrow.is_converted_whole if call.place else is_float8
    if not (call.on_cpu and converts(call.cache.dtype)):
        return "the formula writes in place, except to float8 on a CPU"
    if call.partitioned or call.exported:
        return "its call to the host can be neither split by the compiler nor exported"
    if call.cache.size < tuning.SMALLEST_HOST_WRITE:
        return "converting so small a cache is as fast"
    return None


def forward(call: Call) -> tuple[Array]:
    """Returns the cache with the update in it."""
    write: Callable[..., None]
    if call.position is None:
        write = _write_rows
        indices = [index - own[0] for index, own in zip(call.place, call.numbers, strict=True)]
    else:
        write = functools.partial(_write_from, axis=call.axis)
        indices = [call.position if call.times is None else call.position - call.times[0]]

    bits = f"int{8 * call.cache.itemsize}"

    def on_host(_: Any, cache: Any, __: Any, update: Any, *indices: Any) -> None:
        write(*(np.asarray(x).view(bits) for x in (cache, update)), *map(np.asarray, indices))

    result = jax.ShapeDtypeStruct(call.cache.shape, call.cache.dtype)
    run = buffer_callback(on_host, result, input_output_aliases={0: 0}, vmap_method="sequential")
    return (run(call.cache, call.update, *indices),)


def _write_rows(pages: Any, update: Any, page: Any, row: Any) -> None:
    inside = (page >= 0) & (page < len(pages)) & (row >= 0) & (row < pages.shape[1])
    pages[page[inside], row[inside]] = update[inside]


def _write_from(cache: Any, update: Any, position: Any, axis: int) -> None:
    cache, update = (np.moveaxis(x, axis, position.ndim) for x in (cache, update))
    times = position[..., None] + np.arange(update.shape[position.ndim])
    times = np.broadcast_to(times, update.shape[: times.ndim])
    inside = np.nonzero((times >= 0) & (times < cache.shape[position.ndim]))
    cache[*inside[:-1], times[inside]] = update[inside]


PASSES = Passes(Call, forward, unsupported_reason=unsupported_reason)
