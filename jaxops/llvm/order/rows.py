"""The kernels of `sort`, `argsort` and `top_k`."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from jaxops.core.backends import Passes
from jaxops.core.cpu import Cpu
from jaxops.llvm import arrays
from jaxops.llvm.arrays import Arrays, as_one_batch
from jaxops.llvm.codegen.buffers import Buffer
from jaxops.llvm.codegen.control import Span, Var, loop, when, while_
from jaxops.llvm.codegen.launch import launch
from jaxops.llvm.codegen.masks import true_lanes
from jaxops.llvm.codegen.tasks import Task
from jaxops.llvm.codegen.values import (
    Index,
    Value,
    across,
    any_lane,
    constant,
    index,
    iota,
    lanes,
    minimum,
    splat,
    where,
)
from jaxops.llvm.order import keys as coding
from jaxops.llvm.order import network
from jaxops.llvm.order.keys import Order

# A top-k tests so many numbers at a time against the worst that it keeps.
_GROUP = 32
# A shorter row leaves most of the smallest network idle.
_SHORTEST = 5
# Up to so many keys are sooner picked one by one than sorted.
_FEW = 8


class Call(NamedTuple):
    """The reference's operands and options, and the processor."""

    x: Array
    axis: int
    descending: bool
    cpu: Cpu
    k: int | None = None
    where: Array | None = None


def _unsupported_reason(call: Call) -> str | None:
    dtype = call.x.dtype
    if dtype.itemsize > 4 or not (
        dtype.kind in "biu" or dtype in (jnp.float32, jnp.float16, jnp.bfloat16)
    ):
        return f"x is {dtype}"
    if reason := arrays.unsupported_shape(call.x):
        return reason
    if call.x.shape[call.axis] > 2**coding.POSITION_BITS:
        return f"the axis is longer than 2**{coding.POSITION_BITS}"
    return "k is 0" if call.k == 0 else None


def _slower_reason(call: Call) -> str | None:
    return (
        "so short an axis is as soon sorted by XLA" if call.x.shape[call.axis] < _SHORTEST else None
    )


def _run(
    call: Call, name: str, kernel: Callable[..., None], wanted: int, like: Any, lanes: int
) -> tuple[Array]:
    """Runs a kernel whose network holds at least `wanted` keys. `like` is a row of its result."""
    room = 1 << max(wanted - 1, 4 * network.HELD - 1).bit_length()
    while lanes * max(lanes, network.HELD) > room:
        lanes //= 2

    def run(batched: Arrays, _: Arrays) -> Arrays:
        rows, size = batched["x"].shape
        return launch(
            name,
            functools.partial(kernel, Order(call.x.dtype, call.descending), room),
            call.cpu._replace(lanes=lanes),
            batched,
            {"y": ShapeDtypeStruct((rows, *like.shape), like.dtype)},
            tasks=rows,
            nanoseconds=rows * (size / 4 + room * math.log2(room) / 4),
        )

    given = {"x": call.x} | ({} if call.where is None else {"where": call.where})
    moved = {
        key: jnp.moveaxis(jnp.broadcast_to(x, call.x.shape), call.axis, -1)
        for key, x in given.items()
    }
    y = as_one_batch(run, {key: x.reshape(-1, x.shape[-1]) for key, x in moved.items()}, {})["y"]
    return (jnp.moveaxis(y.reshape(*moved["x"].shape[:-1], -1), -1, call.axis),)


def _values(call: Call) -> tuple[Array]:
    size = call.x.shape[call.axis]
    return _run(
        call, "sort", _values_kernel, size, ShapeDtypeStruct((size,), call.x.dtype), call.cpu.lanes
    )


def _positions(call: Call) -> tuple[Array]:
    size = call.x.shape[call.axis]
    k = call.k or size
    # Its keys are twice as wide.
    lanes, like = max(call.cpu.lanes // 2, 4), ShapeDtypeStruct((k,), jnp.int32)
    return _run(call, "argsort", _positions_kernel, min(size, 2 * k + _GROUP), like, lanes)


def _row(task: Task, name: str, dtype: str) -> Buffer:
    return arrays.viewed(task.buffers[name], dtype, *task.buffers[name].shape).at(task.number)


def _cover(size: Index) -> Iterator[Span | Value]:
    """Yields whole vectors, and then the positions that are left."""
    whole = index(size) & -lanes()
    yield from (Span(start, lanes()) for start in loop(0, whole, lanes()))
    yield from loop(whole, size)


def _clear(keys: Buffer, first: Index, last_key: Value) -> None:
    for start in loop(index(first) & -lanes(), keys.shape[0], lanes()):
        keys[Span(start, lanes())] = last_key


def _values_kernel(order: Order, room: int, task: Task) -> None:
    x, y = (_row(task, name, order.bits) for name in "xy")
    keys, work = (task.scratch(name, room, dtype="int32") for name in ("keys", "work"))
    _clear(keys, x.shape[0], constant(coding.LAST_RANK, "int32"))
    negative_zeros = Var(splat(constant(False, bool)))
    for at in _cover(x.shape[0]):
        keys[at] = order.rank(x[at])
        negative_zeros.value |= x[at] == order.sign
    network.sort(keys, work)
    for at in _cover(x.shape[0]):
        y[at] = order.number(keys[at])
    if order.is_floating:
        with when(any_lane(negative_zeros.value)):
            _restore_zeros(order, x, y)


def _restore_zeros(order: Order, x: Buffer, y: Buffer) -> None:
    """Zeros are equal, so their signs keep the order that they have in `x`."""
    place = Var(index(0))
    with while_(lambda: y[place.value] != 0):
        place.value += 1
    for i in loop(0, x.shape[0]):
        with when((x[i] & ~order.sign) == 0):
            y[place.value] = x[i]
            place.value += 1


def _positions_kernel(order: Order, room: int, task: Task) -> None:
    """Sorts the first numbers. Later ones that beat the k-th replace the rest, in rounds."""
    x, y = _row(task, "x", order.bits), _row(task, "y", "int32")
    keys, work = (task.scratch(name, room, dtype="float64") for name in ("keys", "work"))
    size, k = index(x.shape[0]), index(y.shape[0])

    def present(at: Span | Value) -> Value:
        return (
            task.buffers["where"][task.number, at]
            if "where" in task.buffers
            else constant(True, bool)
        )

    def key(at: Span | Value) -> Value:
        position = at.start + iota() if isinstance(at, Span) else at
        return coding.with_position(order.rank(x[at]), position, present(at))

    seen, unsorted = Var(minimum(size, room)), Var(constant(True, bool))
    _clear(keys, seen.value, constant(math.inf, "float64"))
    for at in _cover(seen.value):
        keys[at] = key(at)
    with while_(lambda: unsorted.value):
        if task.buffers["y"].traced_shape[1] <= _FEW:
            _pick_first(keys, work, k)
        else:
            network.sort(keys, work)
        count = Var(k)
        if task.buffers["x"].traced_shape[1] > room:
            bound = coding.last_rank_before(keys[k - 1])
            with while_(lambda: (seen.value < size) & (count.value <= room - _GROUP)):
                start = minimum(seen.value, size - _GROUP)  # The last group steps back to fit.
                group = Span(start, _GROUP)
                for lane in true_lanes((order.rank(x[group]) <= bound) & present(group)):
                    with when(start + lane >= seen.value):
                        keys[count.value] = key(start + lane)
                        count.value += 1
                seen.value += _GROUP
        unsorted.value = count.value > k
    for at in _cover(k):
        y[at] = coding.position_of(keys[at])


def _pick_first(keys: Buffer, work: Buffer, k: Value) -> None:
    """Writes the k lowest distinct keys over the first ones."""
    last = Var(constant(0, "float64"))
    for i in loop(0, k):
        lowest = Var(splat(constant(math.inf, "float64"), 4 * lanes()))
        for start in loop(0, keys.shape[0], 4 * lanes()):
            group = keys[Span(start, 4 * lanes())]
            lowest.value = minimum(where(group > last.value, group, math.inf), lowest.value)
        work[i] = last.value = across(minimum, lowest.value)
    for i in loop(0, k):
        keys[i] = work[i]


VALUES = Passes(Call, _values, None, _unsupported_reason, _slower_reason)
POSITIONS = Passes(Call, _positions, None, _unsupported_reason, _slower_reason)
