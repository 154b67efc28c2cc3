"""Writes into a cache in place, as bytes.

XLA:CPU has no such write for float8. It converts the whole cache to float16 and back, and copies it
twice if it is cast to bytes. Even a reshape would convert it, so the kernels view it themselves.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxops.core import cpu as host
from jaxops.core.backends import Passes
from jaxops.core.casts import is_float8
from jaxops.core.cpu import Cpu
from jaxops.llvm.arrays import size_of, unsupported_shape, viewed
from jaxops.llvm.codegen.buffers import CACHE_LINE, Buffer
from jaxops.llvm.codegen.control import Span, loop, tiles, when
from jaxops.llvm.codegen.launch import launch
from jaxops.llvm.codegen.tasks import Task
from jaxops.llvm.codegen.values import index, maximum, minimum

_BYTES_PER_NANOSECOND = 16
# An earlier XLA converts all of a bfloat16 array too, to scatter into it.
_XLA_SCATTERS_BFLOAT16 = jax.__version_info__ >= (0, 11)


class Call(NamedTuple):
    """The operands and options of either of the reference's writes."""

    cache: Array
    update: Array
    cpu: Cpu
    place: tuple[Array, ...] = ()
    numbers: tuple[Array, ...] = ()
    position: Array | None = None
    times: Array | None = None
    axis: int = 0


def _unsupported_reason(call: Call) -> str | None:
    if jax.dtypes.itemsize_bits(call.cache.dtype) < 8:
        return f"{call.cache.dtype} is narrower than a byte"
    return unsupported_shape(call.cache, call.update)


def _slower_reason(call: Call) -> str | None:
    dtype = call.cache.dtype
    converts = is_float8(dtype) or (dtype == jnp.bfloat16 and not _XLA_SCATTERS_BFLOAT16)
    return None if converts else f"XLA writes {dtype} in place, and fuses the update's computation"


def _forward(call: Call) -> tuple[Array]:
    cache, update = call.cache, call.update
    time = update.size * update.itemsize / _BYTES_PER_NANOSECOND
    if call.position is None:
        page, row = (at - own[0] for at, own in zip(call.place, call.numbers, strict=True))
        name, kernel, places = "write_pages", _write_pages, {"page": page, "row": row}
        tasks = min(host.cores(), len(update))
    else:
        start = call.position if call.times is None else call.position - call.times[0]
        start = jnp.expand_dims(start, range(start.ndim, call.axis))
        name, kernel = "update_cache", functools.partial(_update_cache, call.axis)
        places = {"start": jnp.broadcast_to(start, cache.shape[: call.axis]).ravel()}
        tasks = math.prod(cache.shape[: call.axis])
    operands, results = {"update": update, **places}, {"cache": cache}
    return (
        launch(name, kernel, call.cpu, operands, results, tasks=tasks, nanoseconds=time)["cache"],
    )


def _as_rows(x: Buffer, axis: int) -> Buffer:
    """Returns bytes: the axes before `axis` as one, that axis, and those after it as one."""
    row = math.prod(x.traced_shape[axis + 1 :]) * x.dtype.itemsize
    return viewed(x, "uint8", size_of(*x.shape[:axis]), x.shape[axis], row)


def _copy(source: Buffer, target: Buffer) -> None:
    for start, length in tiles(source.traced_shape[0], CACHE_LINE):
        target[Span(start, length)] = source[Span(start, length)]


def _update_cache(axis: int, task: Task) -> None:
    """A task writes the tokens of one sequence."""
    cache, update = (_as_rows(task.buffers[x], axis).at(task.number) for x in ("cache", "update"))
    start = index(task.buffers["start"][task.number])
    for t in loop(maximum(-start, 0), minimum(update.shape[0], cache.shape[0] - start)):
        _copy(update.at(t), cache.at(start + t))


def _write_pages(task: Task) -> None:
    """A slot belongs to one task, so the last of the rows that share it is written whole."""
    cache, update = _as_rows(task.buffers["cache"], 1), _as_rows(task.buffers["update"], 0).at(0)
    for i in loop(0, update.shape[0]):
        page, row = (index(task.buffers[name][i]) for name in ("page", "row"))
        inside = (page >= 0) & (page < cache.shape[0]) & (row >= 0) & (row < cache.shape[1])
        with when(inside & ((page + row) % task.sizes["tasks"] == task.number)):
            _copy(update.at(i), cache.at(page, row))


PASSES = Passes(Call, _forward, None, _unsupported_reason, _slower_reason)
